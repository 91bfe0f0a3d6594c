//! The janitor under sustained and combined faults, on a real node. docs/contributing/testing.md says what each shows.

mod agent;
mod churn;
mod crashes;
mod disks;
mod disruptions;
#[allow(dead_code, reason = "shared with tests/node")]
#[path = "../node/drills/mod.rs"]
mod drills;
mod footprint;
mod hangs;
mod size;
#[allow(dead_code, reason = "shared with tests/node")]
#[path = "../support/mod.rs"]
mod support;
mod swaps;
mod tracer;
mod writers;

use std::process::ExitCode;

use support::janitor::serve_kubelet;
use support::runner::{self, Suite};

fn main() -> ExitCode {
    let mut suites = vec![
        Suite::new("churn", || serve_kubelet("force"))
            .slow()
            .in_turn(scenarios![churn::pods_churn_while_services_restart]),
        Suite::new("steps", || serve_kubelet("repair"))
            .together(scenarios![
                swaps::unprivileged_pod_swaps,
                swaps::privileged_pod_swaps
            ])
            .in_turn(scenarios![
                crashes::killed_while_parking,
                crashes::killed_while_putting_back,
                crashes::killed_while_quarantining,
            ]),
        Suite::new("disks", disks::serve_on_a_small_disk)
            .slow()
            .in_turn(scenarios![disks::full_disk, disks::read_only_disk]),
        Suite::new("hangs", || serve_kubelet("repair"))
            .slow()
            .in_turn(scenarios![hangs::many_mounts_hang]),
        Suite::new("agent_guard", agent::run_the_charts_pod)
            .slow()
            .together(scenarios![agent::no_pod_loses_a_file_under_load]),
    ];
    if size::is_full() {
        suites.iter_mut().for_each(|suite| suite.minutes = 12 * 60);
    }
    runner::main(suites)
}

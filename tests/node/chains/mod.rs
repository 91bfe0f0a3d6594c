//! Faults that no rule was written for. The pod must stay, the event must name the end of its wait, and nothing on the
//! way may be blamed. A drill that comes from a public bug report names it.

mod disks;
mod lost;
mod processes;
mod services;
mod steps;

use crate::scenarios;
use crate::support::cli::await_finding;
use crate::support::pod::Pod;
use crate::support::runner::Suite;

pub fn one_of_each_kind(suite: Suite) -> Suite {
    suite.together(scenarios![
        processes::unreaped_visitor,
        processes::plugin_waits_for_a_lock,
        processes::runc_kill_hangs,
        processes::stalled_reader,
        steps::pull_never_ends,
        steps::delete_refused,
        lost::runtime_state_lost,
        disks::staging_still_referenced,
    ])
}

pub fn the_others(suite: Suite) -> Suite {
    suite
        .slow()
        .together(scenarios![
            processes::plugin_waits_for_a_server,
            processes::plugin_waits_for_a_scanner,
            processes::hook_hangs_at_the_start,
            steps::pull_waits_its_turn,
            steps::status_refused,
            lost::state_lost_outside_its_cgroups,
            lost::runc_init_is_left,
            disks::mounted_in_another_namespace,
            disks::open_after_a_lazy_unmount,
            disks::open_in_the_staging_mount,
            disks::a_disk_that_is_let_go_is_not_reported,
        ])
        .in_turn(scenarios![
            services::driver_hangs,
            services::kubelet_fails_in_a_loop,
            services::runtime_is_stopped,
            services::ipam_lock_held,
            disks::mapped_across_a_kubelet_restart,
        ])
}

/// On a node with a past, the kubelet's garbage collection would free some space.
pub fn on_a_full_disk(suite: Suite) -> Suite {
    suite
        .slow()
        .together(scenarios![services::runtime_disk_full])
}

/// Deletes the pod, and returns the command that `explain` suggests.
#[track_caller]
fn stays(pod: &Pod, cause: &str, words: &[&str]) -> String {
    pod.delete();
    pod.await_event(&["TeardownBlocked"], words);
    let finding = await_finding(&format!("explain {}", pod.name), cause, words[0]);
    let wrong = ["The shim does not answer", "kill the pod's", "reboot"];
    for event in pod.events() {
        assert!(
            !wrong.iter().any(|it| event.message.contains(it)),
            "{event:?}"
        );
    }
    assert!(pod.object().is_some(), "the pod was forced away");
    pod.assert_unharmed();
    finding["command"].as_str().unwrap_or_default().into()
}

/// The same, after which that command must free the pod.
#[track_caller]
fn goes_as_advised(mut pod: Pod, cause: &str, words: &[&str]) {
    let command = stays(&pod, cause, words);
    pod.holders.clear();
    pod.allow_force();
    pod.sh(&command);
    pod.await_gone();
}

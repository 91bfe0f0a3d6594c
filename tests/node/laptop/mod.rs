//! `kubectl janitor` under the chart's roles, beside a real controller manager.

mod account;
mod api_only;
mod control_plane;
mod diagnoses;
mod freeing;

use std::path::Path;

use crate::scenarios;
use crate::support::runner::{Scenario, Suite};
use crate::support::{janitor, node};

/// This program stands in for the plugin when it is called by the plugin's name.
pub fn is_the_plugin() -> bool {
    let program = std::env::args().next().unwrap_or_default();
    let name = Path::new(&program).file_name().unwrap_or_default();
    name.to_string_lossy().starts_with("kubectl")
}

/// In `observe` mode, so that only `free` repairs.
fn with_a_janitor() -> Vec<Scenario> {
    scenarios![
        diagnoses::held_disk_from_its_namespace_down,
        diagnoses::force_deleted_pod_stays_until_its_disk_is_let_go,
        diagnoses::a_tenant_forges_nothing_and_sees_no_other,
        diagnoses::finalizer_is_removed_once_that_is_safe,
        freeing::free_needs_its_role_and_is_recorded,
        freeing::free_forces_only_with_that_role,
        freeing::free_keeps_the_safety_rules,
    ]
}

pub fn with_the_agent() -> Suite {
    let prepare = || {
        control_plane::start();
        janitor::configure("mode = 'observe'");
        node::run_kubelet_on(node::runtime_socket());
        janitor::start_agent(&[]);
        janitor::await_ready_agent();
    };
    Suite::new("laptop", prepare)
        .together(with_a_janitor())
        .together(scenarios![
            api_only::dead_node,
            api_only::namespace_with_finalizers,
        ])
}

pub fn with_the_proxy() -> Suite {
    let prepare = || {
        control_plane::start();
        janitor::serve_kubelet("observe");
    };
    Suite::new("proxied_laptop", prepare)
        .slow()
        .together(with_a_janitor())
        .in_turn(scenarios![
            diagnoses::refused_status_is_told_by_the_node,
            diagnoses::force_deleted_pod_that_runs_counts_across_a_restart,
            freeing::a_request_that_nobody_takes_is_withdrawn,
        ])
}

pub fn with_neither() -> Suite {
    let prepare = || {
        control_plane::start();
        janitor::stay_out();
    };
    Suite::new("stock_laptop", prepare)
        .slow()
        .together(scenarios![api_only::flags_of_kubectl])
        .then(prepare)
        .together(scenarios![
            api_only::deleted_node,
            api_only::never_scheduled,
            api_only::multi_attach,
            api_only::webhook_refuses_the_last_status,
            api_only::webhook_refuses_the_last_delete,
            api_only::no_diagnosis_leads_to_the_node,
        ])
        .in_turn(scenarios![api_only::dead_api_service])
}

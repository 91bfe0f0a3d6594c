//! Packages, the service, installation and rollouts, on nodes that run systemd as PID 1. Needs root.
//!
//! Each test of the chart has a cluster of its own. The others share a control plane: the rollouts run one after the
//! other on a pool of three nodes, and each other test has its own node.

mod advice;
mod canary;
mod chart;
mod doctor;
mod fleet;
mod harness;
mod helm;
mod install;
#[path = "../proxy/not_taken.rs"]
mod not_taken;
mod packages;
mod platforms;
mod release;
mod revert;
mod service;
mod simulated;
mod upgrade;
mod volumes;
mod way_back;

use std::process::ExitCode;
use std::sync::{Mutex, OnceLock};

use canary::Pool;
use harness::{Cluster, Host};
use libtest_mimic::{Arguments, Trial};

/// The tests mostly wait, so there are more at once than a small machine has cores.
const AT_ONCE: usize = 4;
/// These run only with `--ignored`, or if a filter names them.
const SLOW: [&str; 8] = [
    "advice::",
    "canary::",
    "fleet::",
    "helm::",
    "platforms::",
    "release::",
    "upgrade::a_cluster",
    "way_back::",
];

static CLUSTER: OnceLock<Cluster> = OnceLock::new();
static POOL: Mutex<Option<Pool>> = Mutex::new(None);

fn on_the_pool(test: fn(&Pool)) {
    let mut shared = POOL
        .lock()
        .unwrap_or_else(|_| panic!("an earlier rollout failed, and left the pool unfit"));
    // A failure drops the nodes, which then show their logs.
    let pool = shared
        .take()
        .unwrap_or_else(|| Pool::boot(CLUSTER.get_or_init(Cluster::boot)));
    test(&pool);
    *shared = Some(pool);
}

fn on_a_node(test: fn(Host)) {
    test(CLUSTER.get_or_init(Cluster::boot).add_node().0);
}

/// A small machine has room for only one such cluster.
fn on_its_own_cluster(test: fn()) {
    static ROOM: Mutex<()> = Mutex::new(());
    let _room = ROOM.lock();
    test();
}

fn on_this_machine(test: fn()) {
    test();
}

macro_rules! trials {
    ($($place:ident($module:ident::$test:ident)),* $(,)?) => {
        vec![$(Trial::test(concat!(stringify!($module), "::", stringify!($test)), || {
            $place($module::$test);
            Ok(())
        })),*]
    };
}

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(AT_ONCE);
    // The longest come first.
    let trials = trials![
        on_its_own_cluster(helm::a_release_from_install_to_uninstall),
        on_its_own_cluster(way_back::helm_3_switches_off_beside_a_hung_shim_and_rolls_back),
        on_its_own_cluster(way_back::helm_4_rolls_back_and_uninstalls_past_a_dead_node),
        on_its_own_cluster(way_back::a_prune_takes_the_proxy_off),
        on_its_own_cluster(upgrade::a_cluster_with_the_proxy_and_a_parked_volume),
        on_its_own_cluster(release::a_tag_is_published_signed_and_installed_with_no_value),
        on_its_own_cluster(way_back::renamed_with_the_operators_own_accounts),
        on_its_own_cluster(fleet::a_thousand_nodes),
        on_its_own_cluster(fleet::a_bad_version_on_a_thousand_nodes),
        on_its_own_cluster(fleet::a_hundred_nodes),
        on_the_pool(canary::a_broken_version_stops_at_the_first_node_which_recovers_by_itself),
        on_the_pool(canary::a_good_version_reaches_all_three_in_steps_and_leaves_again),
        on_a_node(service::the_node_stays_ready_through_crashes_a_hang_and_a_broken_config),
        on_a_node(service::twenty_reloads_fail_no_call),
        on_a_node(install::the_deb_frees_a_stuck_pod_and_goes_without_a_trace),
        on_a_node(upgrade::the_install_record_a_parked_volume_and_the_quarantine_outlive_it),
        on_a_node(
            volumes::a_default_install_and_its_crash_fallback_keep_the_files_of_a_nested_mount
        ),
        on_a_node(revert::it_undoes_only_its_own_change_and_leaves_no_kubelet_without_a_runtime),
        on_a_node(install::the_host_reverts_by_itself_when_the_new_binary_cannot_run),
        on_a_node(
            install::uninstall_puts_back_parked_volumes_with_the_proxy_and_the_api_server_down
        ),
        on_a_node(install::a_failed_upgrade_goes_back_to_the_old_binary_though_calls_keep_arriving),
        on_a_node(install::a_wrappers_flag_is_refused_with_the_line_to_add),
        on_a_node(platforms::eks),
        on_a_node(platforms::aks),
        on_a_node(platforms::gke),
        on_a_node(platforms::k3s),
        on_a_node(advice::the_journal_is_read_and_the_named_restart_ends_a_hook),
        on_a_node(doctor::each_fault_is_named_with_its_fix),
        on_this_machine(packages::no_setting_of_the_service_makes_a_mount_namespace),
        on_this_machine(packages::the_deb_and_the_rpm_hold_the_same_program_and_units),
        on_this_machine(chart::the_plain_manifests_agree_with_it),
        on_this_machine(chart::the_agent_keeps_off_the_nodes_that_a_rollout_does),
        on_this_machine(chart::its_readme_is_made_from_its_values),
        on_this_machine(chart::the_usual_values_reach_the_agent_and_the_controller),
        on_this_machine(chart::the_image_is_a_map_or_a_string),
        on_this_machine(chart::a_wrong_value_is_refused_by_name),
        on_this_machine(chart::the_binary_reads_every_setting_that_the_values_can_hold),
    ];
    let is_slow = |name: &str| {
        arguments.filter.is_none() && SLOW.iter().any(|module| name.starts_with(module))
    };
    let mark = |trial: Trial| {
        let is_slow = is_slow(trial.name());
        trial.with_ignored_flag(is_slow)
    };
    let conclusion = libtest_mimic::run(&arguments, trials.into_iter().map(mark).collect());
    drop(
        POOL.lock()
            .unwrap_or_else(std::sync::PoisonError::into_inner)
            .take(),
    );
    CLUSTER.get().into_iter().for_each(Cluster::take_down);
    conclusion.exit_code()
}

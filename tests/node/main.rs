//! End-to-end tests on a real node. docs/contributing/testing.md says how to run and extend them.

mod advice;
mod agent;
mod causes;
mod chains;
mod commands;
mod control;
mod credentials;
mod delays;
mod deletes;
mod distributions;
mod docker;
mod drills;
mod drivers;
mod gate;
mod guards;
mod helpers;
mod injection;
mod laptop;
mod layouts;
mod leftovers;
mod matrix;
mod neighbours;
mod nfs;
mod observing;
mod policy;
mod races;
mod relaying;
mod restarts;
mod runtimes;
mod stock;
#[path = "../support/mod.rs"]
mod support;
mod triggers;
mod untouched;
mod wire;

use std::process::ExitCode;

use drills::{Fate, in_force_mode, in_repair_mode, judged, named};
use support::janitor::{run_agent, serve_kubelet, serve_on_an_old_kernel, stay_out};
use support::runner::{self, Suite};

/// The numbers of the first system calls that these kernels lack.
const AFTER_LINUX_4_18: u32 = 424;
const AFTER_LINUX_5_4: u32 = 436;

fn as_on_a_stock_node(suite: Suite) -> Suite {
    suite
        .together(scenarios![
            helpers::pre_stop_hook_has_a_last_file_saved,
            helpers::so_does_that_of_a_force_deleted_pod,
            helpers::app_starts_after_the_delete,
            deletes::healthy_scratch_is_deleted_at_once,
        ])
        .in_turn(scenarios![helpers::static_pod_returns_to_a_new_empty_dir])
}

/// What must hold with the agent and with the proxy alike.
fn guarded(suite: Suite) -> Suite {
    let suite = suite.together(scenarios![
        deletes::mount_in_a_config_map,
        deletes::mount_on_a_secret,
        deletes::mounts_on_two_empty_dirs,
        deletes::hosts_tmpfs_under_another,
        deletes::pod_that_never_had_a_sandbox,
        deletes::evicted_pod,
        deletes::memory_volume_that_the_host_keeps,
        helpers::recorded_path_is_there_or_missing,
    ]);
    as_on_a_stock_node(suite).in_turn(scenarios![
        helpers::so_does_one_that_left_its_disk_mounted,
        deletes::mount_made_just_before_the_delete,
        deletes::mount_made_during_the_delete,
        deletes::so_is_one_in_an_immutable_volume,
        deletes::only_a_delete_moves_a_volume,
    ])
}

fn triggered(suite: Suite) -> Suite {
    suite.slow().in_turn(scenarios![
        triggers::a_container_dies_on_a_busy_rootfs,
        triggers::a_pod_is_deleted,
    ])
}

/// The longest suites come first, so that the last node does not run alone.
fn main() -> ExitCode {
    if laptop::is_the_plugin() {
        return kubectl_janitor::main();
    }
    let repair = |name| Suite::new(name, || serve_kubelet("repair"));
    let force = |name| Suite::new(name, || serve_kubelet("force"));
    let old_kubelet = |name, node| {
        (repair(name)
            .node(node)
            .together(scenarios![relaying::pod_starts_and_goes]))
        .together(judged(
            named(&["busy_secret", "bind_in_emptydir", "busy_rootfs"]),
            in_repair_mode,
        ))
    };
    let old_containerd = |name, node, prepare| {
        let others = [
            "busy_secret",
            "bind_in_emptydir",
            "hung_shim",
            "hung_fuse_with_reader",
            "cni_del_fails",
        ];
        let live = [
            "sandbox_restart_nested",
            "crash_with_busy_rootfs",
            "hung_shim_of_live_pod",
        ];
        let of_the_runtime: Vec<_> = drills::runtime::ALL
            .iter()
            .map(|drill| drill.name)
            .collect();
        let drills = named(&[&of_the_runtime, &others[..], &live].concat());
        Suite::new(name, prepare)
            .node(node)
            .together(judged(drills, in_force_mode))
    };
    let may_tempt_force =
        |drill: &drills::Drill| !matches!(drill.fate, Fate::Copes | Fate::Repaired);
    let drivers = || {
        scenarios![
            drivers::driver_still_uploading,
            drivers::driver_uploads_between_calls,
            drivers::driver_leaves_a_live_fuse_mount
        ]
    };
    runner::main(vec![
        Suite::new("injection", stay_out)
            .slow()
            .in_turn(scenarios![injection::no_failed_call_leads_a_sweep_to_harm]),
        repair("control")
            .together(scenarios![
                commands::explain_tells_the_stage_the_holder_and_whether_to_force,
                commands::status_lists_a_stuck_pod_on_its_node_and_for_the_cluster,
                commands::quarantined_files_are_listed_and_restored,
                commands::parked_volume_is_listed_and_restored,
                commands::an_item_is_dropped_but_never_through_a_mount,
                commands::the_log_and_explain_tell_of_a_freed_pod,
                commands::a_pods_names_stay_text,
                commands::bad_input_is_named,
                commands::sweep_shows_its_progress_on_a_terminal_alone,
                commands::man_pages_and_completions_are_written,
                neighbours::odd_pods_and_a_locked_state_folder_stop_no_repair,
                control::pod_opts_out,
                control::opted_out_pod_is_still_guarded,
                control::action_is_logged_before_it_is_done,
                control::vol_data_is_put_back,
                control::metrics_count_calls_repairs_and_stuck_pods,
            ])
            .in_turn(scenarios![
                control::node_condition_is_true_to_the_node_across_restarts,
                control::mode_changes_without_a_restart,
                control::a_lost_config_raises_nothing,
                control::a_full_state_folder_brings_back_no_earlier_mode,
                control::one_repair_is_switched_off,
                control::the_skip_annotation_is_switched_off,
                control::rate_limit_pauses_and_reports,
                policy::rules_and_metrics_from_observe_to_force,
                control::health_follows_the_runtime,
            ]),
        Suite::new("sweep", stay_out)
            .together(advice::followed(named(&advice::ONE_OF_EACH_STEP)))
            .in_turn(scenarios![
                leftovers::netns_and_lease_of_no_sandbox,
                leftovers::shim_of_no_sandbox,
                leftovers::sandbox_that_is_being_created,
                leftovers::mount_leaked_into_an_agent,
                leftovers::mount_hidden_from_the_kubelet,
                leftovers::two_thousand_orphaned_folders,
                leftovers::vol_data_with_no_copy,
                leftovers::absent_csi_driver,
                leftovers::cni_del_fails_unseen,
                injection::a_mount_that_gives_no_handle_is_unmounted,
                injection::a_kill_goes_through_a_pidfd_where_the_kernel_has_them,
                leftovers::force_deleted_pod_still_runs,
                leftovers::mount_table_doubles,
                leftovers::list_reply_nears_its_limit,
            ]),
        laptop::with_the_agent(),
        laptop::with_the_proxy(),
        laptop::with_neither(),
        repair("layouts").in_turn(scenarios![
            layouts::a_pods_volumes_on_a_mount_of_their_own,
            layouts::pods_on_a_tmpfs,
            layouts::pods_on_a_bind,
            layouts::pods_behind_a_symlink,
            layouts::empty_dir_with_a_project_quota,
            layouts::pods_disk_is_full,
            layouts::pods_disk_goes_read_only,
            layouts::state_folder_is_full,
            layouts::mount_table_is_over_the_limit,
        ]),
        guarded(Suite::new("gate", run_agent)).in_turn(scenarios![
            gate::its_queue_has_no_limit,
            gate::a_stopped_gate_does_not_freeze_the_node,
            gate::it_guards_between_two_agents,
            gate::a_delete_that_it_missed_is_a_warning,
            gate::an_agent_that_only_observes_ends_it,
            gate::a_kernel_without_permission_events_is_named,
            gate::there_the_proxy_parks_at_the_stop,
        ]),
        guarded(repair("proxied_gate")).slow(),
        guarded(Suite::new("kubelet_1_29", run_agent))
            .node("--kubelet 1.29.4")
            .slow(),
        as_on_a_stock_node(Suite::new("stock_gate", stay_out)).slow(),
        repair("races")
            .together(scenarios![
                deletes::evicted_pod,
                helpers::recorded_path_is_there_or_missing
            ])
            .in_turn(scenarios![
                helpers::so_does_one_that_left_its_disk_mounted,
                races::the_stop_parks_though_the_pods_lock_is_busy,
                races::the_proxy_follows_a_kubelet_that_starts_later,
                races::node_reboots_with_a_memory_volume_parked,
                races::start_is_cancelled,
                injection::no_failed_call_gets_past_the_guard,
                injection::nor_on_a_kernel_without_listmount,
                injection::an_unmount_follows_a_rename_in_a_parked_volume,
                injection::an_old_kernels_table_is_read_again_after_an_unmount,
            ]),
        repair("repair")
            .together(judged(drills::all(), in_repair_mode))
            .together(scenarios![
                untouched::static_pod_before_its_start,
                untouched::static_pod_with_no_mirror,
                untouched::old_sandbox_is_collected,
                relaying::exec_logs_and_port_forward,
            ]),
        repair("causes")
            .together(scenarios![
                causes::the_kubelets_error_is_passed_on_and_bundled,
                causes::a_pending_call_is_named,
                causes::dra_driver_is_gone
            ])
            .in_turn(scenarios![
                causes::lease_was_never_filled_in,
                causes::list_is_over_its_limit
            ]),
        chains::one_of_each_kind(force("chains")),
        chains::one_of_each_kind(Suite::new("agent_chains", run_agent)).slow(),
        chains::the_others(force("more_chains")),
        chains::the_others(Suite::new("agent_more_chains", run_agent)),
        chains::on_a_full_disk(force("full_disk_chains")),
        chains::on_a_full_disk(Suite::new("agent_full_disk_chains", run_agent)),
        repair("static_pods").with_cgroup_v1().in_turn(scenarios![
            causes::frozen_static_pod_is_replaced_with_no_api_server,
            causes::frozen_static_pod_is_listed_as_stuck_with_no_proxy,
        ]),
        Suite::new("advice_drills", stay_out)
            .slow()
            .together(advice::followed(advice::every_drill_with_a_step()))
            .in_turn(scenarios![advice::a_restart_follows_a_sweep]),
        Suite::new("agent_drills", run_agent)
            .slow()
            .together(agent::judged(drills::all().collect()))
            .in_turn(scenarios![
                gate::it_tells_the_next_agent_whose_tmpfs_the_host_has,
                gate::it_warns_when_no_agent_follows
            ]),
        Suite::new("agent", run_agent)
            .together(agent::judged(named(&agent::ONE_OF_EACH_KIND)))
            .in_turn(scenarios![
                agent::it_stands_by_while_the_kubelet_uses_a_proxy,
                agent::a_proxy_that_no_kubelet_uses_switches_nothing_off,
                agent::it_is_not_ready_while_its_sweeps_fail,
                gate::records_that_cannot_be_kept_are_logged_and_hold_no_pod,
                agent::a_proxy_repairs_nothing_until_the_agent_has_let_go,
                agent::it_takes_its_condition_along_when_it_stops,
            ]),
        Suite::new("observe", || serve_kubelet("observe"))
            .slow()
            .together(observing::every_drill_that_sticks()),
        Suite::new("agent_delays", run_agent)
            .slow()
            .in_turn(delays::every_drill_that_goes()),
        repair("proxied_delays")
            .slow()
            .in_turn(delays::every_drill_that_goes()),
        Suite::new("distributions", stay_out)
            .slow()
            .in_turn(scenarios![
                distributions::microk8s,
                distributions::k0s,
                distributions::it_is_not_ready_beside_an_unknown_kubelet,
                distributions::kubelet_and_runtime_share_a_mount_namespace,
            ]),
        triggered(repair("proxied_triggers")),
        triggered(Suite::new("agent_triggers", run_agent)),
        Suite::new("stalls", relaying::serve_a_stalling_runtime)
            .together(scenarios![relaying::statuses_of_twenty_pods_hang])
            .in_turn(scenarios![
                relaying::reconciles_do_not_pile_up_on_a_slow_runtime
            ]),
        Suite::new("stock_runtime", stock::without_the_proxy)
            .slow()
            .in_turn(stock::runtime_troubles()),
        Suite::new("proxied_runtime", stock::with_the_proxy)
            .slow()
            .in_turn(stock::runtime_troubles()),
        Suite::new("proxied_api", stock::with_the_proxy)
            .slow()
            .in_turn(stock::api_troubles())
            .in_turn(scenarios![
                credentials::https_proxy_is_used_as_the_kubelet_uses_it,
                credentials::credential_plugin_hangs_and_recovers,
            ]),
        Suite::new("stock_api", stock::without_the_proxy)
            .slow()
            .in_turn(stock::api_troubles()),
        repair("restarts").in_turn(scenarios![
            restarts::stuck_before_the_proxy_started,
            restarts::killed_while_a_live_pod_is_parked,
            restarts::killed_while_a_deleted_pod_is_parked,
            restarts::runtime_restarts,
            restarts::deleted_while_both_are_down,
        ]),
        force("api").in_turn(scenarios![
            untouched::wrong_node_name,
            untouched::name_of_another_node,
            untouched::api_server_is_down,
            restarts::client_certificate_rotates,
            untouched::static_pod_from_a_folder_that_only_a_flag_names,
        ]),
        force("force")
            .together(drivers())
            .together(judged(drills::all().filter(may_tempt_force), in_force_mode)),
        repair("guards").in_turn(scenarios![
            guards::a_folders_mounts_are_those_of_the_whole_table,
            guards::mount_made_during_the_stop_is_parked,
            guards::mount_moved_in_during_the_stop_is_parked,
            guards::no_start_on_a_volume_that_a_repair_unmounted,
            guards::only_relays_in_a_mount_namespace_of_its_own,
            guards::a_dying_runtime_switches_nothing_off,
            guards::relays_when_no_reconcile_succeeds,
            guards::many_namespaces_follow_the_hosts_mounts,
        ]),
        old_containerd("containerd_1_7", "--containerd 1.7", || {
            serve_on_an_old_kernel(AFTER_LINUX_5_4)
        })
        .slow(),
        old_containerd("containerd_1_6", "--containerd 1.6", || {
            serve_on_an_old_kernel(AFTER_LINUX_4_18)
        })
        .slow(),
        Suite::new("runtimes", runtimes::serve_kubelet)
            .slow()
            .node("--runtimes")
            .together(runtimes::scenarios()),
        force("cgroup2").node("--cgroup2").together(judged(
            named(&[
                "frozen_unified_cgroup",
                "frozen_but_running",
                "busy_secret",
                "busy_rootfs",
                "hung_shim",
            ]),
            in_force_mode,
        )),
        (repair("docker").node("--docker --containerd 1.6 --kubelet 1.23.6"))
            .together(judged(
                named(&["busy_secret", "bind_in_emptydir"]),
                in_repair_mode,
            ))
            .together(judged(
                named(&[
                    "busy_rootfs",
                    "busy_shm",
                    "stacked_shm",
                    "busy_netns",
                    "stacked_netns",
                ]),
                |_, pod| {
                    in_repair_mode(Fate::Copes, pod);
                },
            ))
            .together(scenarios![
                relaying::pod_starts_and_goes,
                docker::no_such_container,
                docker::nsenter_fails,
                docker::network_is_really_gone,
                docker::files_are_copied_out_of_a_long_dead_container,
            ])
            .in_turn(scenarios![docker::dead_sandbox_is_probed_once]),
        old_kubelet("kubelet_1_30", "--kubelet 1.30.3").slow(),
        old_kubelet("kubelet_1_23", "--kubelet 1.23.6 --containerd 1.7").slow(),
        old_kubelet("kubelet_1_18", "--kubelet 1.18.8 --containerd 1.6")
            .with_cgroup_v1()
            .slow(),
        matrix::gate_suite(),
        matrix::suite(),
    ])
}

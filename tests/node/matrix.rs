//! What `scripts/matrix` runs on each kernel: a drill for every kind of fault and every safety rule, on one node, since
//! an emulated one takes minutes to boot.

use crate::drills::{self, Fate, in_force_mode, judged, named};
use crate::support::csi::Backing;
use crate::support::janitor::{run_agent, serve_kubelet, stay_out};
use crate::support::runner::Suite;
use crate::support::spec::Spec;
use crate::support::wait::until;
use crate::{
    control, deletes, drivers, gate, guards, helpers, layouts, leftovers, matrix, nfs, scenarios,
    untouched,
};

const DRILLS: &[&str] = &[
    "healthy",
    "frozen_cgroup",
    "hung_shim",
    "lost_process",
    "hung_fuse_with_reader",
    "busy_rootfs",
    "stacked_netns",
    "unmounted_netns",
    "empty_cni_cache",
    "cni_del_fails",
    "binds_with_odd_names",
    "rbind_in_emptydir",
    "dead_fuse_in_emptydir",
    "busy_secret",
    "stacked_subpath",
    "mount_in_csi_volume",
    "lying_csi_driver",
    "files_under_mountpoint",
    "symlinks_beside_an_immutable_file",
    "deleting_folders",
    "finalizer",
    "busy_block_volume",
    "hung_fuse_of_the_host",
    "sandbox_restart_nested",
    "frozen_but_running",
];

pub fn suite() -> Suite {
    Suite::new("matrix", || serve_kubelet("repair"))
        .in_a_guest()
        .together(nfs::in_repair_mode_scenarios())
        .then(|| serve_kubelet("force"))
        .together(nfs::in_force_mode_scenarios())
        .then(|| serve_kubelet("force"))
        .together(judged(named(DRILLS), in_force_mode))
        .together(scenarios![
            matrix::frozen_filesystem,
            drivers::driver_still_uploading,
            control::vol_data_is_put_back,
            untouched::static_pod_before_its_start,
        ])
        .in_turn(scenarios![
            guards::a_dying_runtime_switches_nothing_off,
            guards::only_relays_in_a_mount_namespace_of_its_own,
            layouts::pods_disk_goes_read_only,
            layouts::the_kubelets_own_quota_is_released,
        ])
        .then(stay_out)
        .in_turn(scenarios![
            leftovers::netns_and_lease_of_no_sandbox,
            leftovers::absent_csi_driver,
            leftovers::mount_leaked_into_an_agent,
        ])
        .then(run_agent)
        .together(nfs::for_the_agent_too(
            "nfs_unmount_hangs_first_with_the_agent",
        ))
}

/// The gate rests on details of fanotify that differ between kernels.
pub fn gate_suite() -> Suite {
    Suite::new("gate_matrix", run_agent)
        .slow()
        .together(scenarios![
            deletes::mount_in_a_config_map,
            deletes::mount_on_a_secret,
            deletes::mounts_on_two_empty_dirs,
            deletes::healthy_scratch_is_deleted_at_once,
            helpers::pre_stop_hook_has_a_last_file_saved,
            gate::its_queue_has_no_limit,
        ])
        .in_turn(scenarios![deletes::mount_made_during_the_delete])
}

/// A write to it sleeps uninterruptibly, and neither a kill nor an abort ends that.
fn frozen_filesystem(name: &str) {
    let script = "while echo >>/v/log; do sleep 2; done";
    let mut pod = Spec::csi(name, Backing::Block).script(script).start();
    pod.sh("fsfreeze --freeze $VOLUME");
    until("the write blocks", || {
        pod.succeeds("grep ^State:.D /proc/$PID/status")
    });
    pod.cure =
        r#"eval "$(cri-janitor explain $NAME -o json | jq -r '.findings[0].command')""#.into();
    pod.blamed = vec![
        "frozen filesystem".into(),
        "/v/log".into(),
        pod.running().process.to_string(),
    ];
    pod.may_leave("the disk staged", |pod| !drills::volumes::is_unstaged(pod));
    in_force_mode(Fate::Held, pod);
}

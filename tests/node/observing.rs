//! `observe` mode names each fault and changes nothing. That also shows that no drill passes without its repair.

use crate::drills::{self, Drill, Fate};
use crate::support::janitor::{self, PARKED, QUARANTINE};
use crate::support::runner::Scenario;
use crate::support::wait::{WATCH, throughout, until};
use crate::support::{cli, node};

pub fn cause_of(drill: &str) -> &'static str {
    match drill {
        "busy_secret"
        | "busy_memory_volume"
        | "busy_file_subpath"
        | "busy_subpath_of_init_container" => "busy-mount",
        "busy_block_volume" | "busy_block_subpath" => "busy-mount",
        "stacked_secret" | "stacked_subpath" => "stacked-mount",
        "mount_in_subpath"
        | "mount_in_secret"
        | "mount_in_csi_volume"
        | "mount_in_shared_volume" => "nested-mount",
        "tmpfs_in_memory_emptydir" => "nested-mount",
        "bind_in_emptydir"
        | "bind_over_emptydir"
        | "bind_over_memory_emptydir"
        | "rbind_in_emptydir" => "exposed-mount",
        "file_bind_in_emptydir" | "binds_with_odd_names" | "stacked_bind_in_emptydir" => {
            "exposed-mount"
        }
        "job_completes" | "termination_log_in_emptydir" | "dead_fuse_in_emptydir" => {
            "exposed-mount"
        }
        "busy_disk_in_emptydir" => "exposed-mount",
        "lying_csi_driver" => "csi-mount-left",
        "files_under_mountpoint" | "odd_files_under_mountpoint" | "file_beside_mountpoint" => {
            "files-under-mount-point"
        }
        "deleting_folders" => "deleting-folder",
        "immutable_file"
        | "immutable_and_append_only_folders"
        | "symlinks_beside_an_immutable_file" => "immutable-file",
        "busy_rootfs" | "busy_sandbox_rootfs" => "busy-rootfs",
        "frozen_cgroup" => "frozen-cgroup",
        "stacked_netns" => "stacked-netns",
        "lost_process" => "lost-process",
        "hung_shim" => "hung-shim",
        "hung_fuse_volume" | "hung_fuse_with_reader" | "hung_fuse_of_the_host" => "hung-mount",
        "cni_del_fails" => "cni-del-fails",
        "finalizer" => "finalizer",
        "signals_refused" => "signal-refused",
        "dra_driver_fails" => "device-claim",
        "raw_block_held" | "raw_blocks_loop_device_held" => "busy-block-device",
        "pre_stop_outlasts_its_grace" | "post_start_of_a_sidecar_hangs" => "lifecycle-hook",
        "volume_answers_eio" | "volume_answers_eacces" | "volume_answers_ehostdown" => {
            "csi-mount-left"
        }
        "busy_image_volume" | "mount_in_image_volume" => "busy-image-volume",
        "empty_plugin_file" => "corrupt-cni-cache",
        "empty_dir_doubles" | "memory_volume_doubles" | "secret_is_bound_once" => {
            "propagated-mount"
        }
        _ => panic!("add the cause of {drill} here"),
    }
}

pub fn every_drill_that_sticks() -> Vec<Scenario> {
    let sticks = |drill: &Drill| !matches!(drill.fate, Fate::Healthy | Fate::Copes | Fate::Lives);
    drills::all()
        .filter(sticks)
        .map(|drill| Scenario::new(drill.name, move |name| observe(drill, name)))
        .collect()
}

fn observe(drill: Drill, name: &str) {
    let pod = (drill.plant)(name);
    pod.delete();
    let reasons: &[&str] = match drill.fate {
        Fate::Repaired => &["WouldRepair"],
        Fate::Held => &["TeardownBlocked"],
        _ => &["WouldRepair", "TeardownBlocked"],
    };
    if drill.goes_on_crio() {
        until("the pod goes", || {
            pod.object().is_none() && !pod.dir.exists()
        });
    } else if ["memory_volume_doubles", "secret_is_bound_once"].contains(&drill.name) {
        // The kubelet gets rid of this pod, but not of the copies.
        pod.await_event(&["WouldRepair"], &pod.blamed);
        assert!(node::is_mounted(&pod.disk.join("sub")), "the copies went");
    } else {
        pod.await_event(reasons, &[""; 0]);
        throughout(WATCH / 2, || {
            assert!(pod.object().is_some() || pod.dir.exists(), "the pod went")
        });
        cli::await_finding(&format!("explain {}", pod.uid), cause_of(drill.name), "");
    }
    pod.assert_no_event(&["Repaired", "RepairFailed"]);
    assert!(
        janitor::set_aside(PARKED, &pod.uid).is_empty()
            && janitor::set_aside(QUARANTINE, &pod.uid).is_empty()
    );
    assert_eq!(janitor::action_log(), Vec::<serde_json::Value>::new());
}

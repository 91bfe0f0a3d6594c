//! Safety rules 2 and 3: what is parked, handed back and pruned. And whether a force delete is safe.

use super::*;
use crate::faults::diagnosis::ForceDelete;

fn with_volume(node: &mut Node, relative: &str, kind: VolumeKind) {
    folder(node.pod()).volumes.push(Volume {
        relative: relative.into(),
        kind,
    });
}

fn parked() -> Parked {
    Parked {
        uid: "a".into(),
        time: 1,
        kind: ParkedAs::Parked,
        origin: "kubernetes.io~empty-dir/e".into(),
    }
}

#[test]
fn a_volume_is_parked_before_anything_in_it_is_unmounted_and_in_spite_of_an_opt_out() {
    let mut node = Node::new();
    node.mount(&format!("{EMPTY_DIR}/data"), "ext4");
    assert_eq!(node.repairs(), [Repair::Park, Repair::Unmount]);
    node.pod().opted_out = true;
    assert_eq!(node.repairs(), [Repair::Park]);
}

#[test]
fn a_pod_that_still_runs_is_never_parked() {
    for presence in [absent(), deleted(ago(100))] {
        for sandbox in [TaskState::Running, TaskState::Ended] {
            let mut node = Node::new();
            make_running(node.pod());
            node.pod().presence = presence.clone();
            let container = Task {
                id: "container".into(),
                ..node.pod().tasks[0].clone()
            };
            node.pod().tasks[0].state = sandbox;
            node.pod().tasks.push(container);
            node.mount(&format!("{EMPTY_DIR}/data"), "ext4");
            assert!(
                !node.repairs().contains(&Repair::Park),
                "{presence:?} {sandbox:?}"
            );
        }
    }
}

#[test]
fn with_a_gate_a_sweep_parks_only_what_the_gate_has_missed() {
    let parking = |marker_gone, guarded_since| {
        let mut node = Node::new();
        node.mount(&format!("{EMPTY_DIR}/data"), "ext4");
        let volume = Volume {
            relative: EMPTY_DIR.into(),
            kind: VolumeKind::Scratch { marker_gone },
        };
        node.pod().folder = Known::Is(Some(Folder {
            volumes: vec![volume],
            ..Folder::default()
        }));
        node.0.guarded_since = guarded_since;
        node.due().into_iter().find_map(|action| {
            if let Action::Park(.., time) = action {
                Some(time)
            } else {
                None
            }
        })
    };
    assert_eq!(parking(None, None), Some(ParkTime::InTime));
    assert_eq!(parking(Some(ago(5)), None), Some(ParkTime::Late));
    assert_eq!(parking(Some(ago(5)), Some(ago(1))), Some(ParkTime::Late));
    assert_eq!(parking(Some(ago(5)), Some(ago(9))), None);
    assert_eq!(parking(None, Some(ago(9))), None);
}

#[test]
fn a_stopped_pod_is_parked_though_nothing_is_known_of_its_processes() {
    let mut node = Node::new();
    node.mount(&format!("{EMPTY_DIR}/data"), "ext4");
    node.pod().cgroups = failed();
    node.pod().folder = failed();
    node.0.inspection = failed();
    assert_eq!(node.repairs(), [Repair::Park]);
    assert!(
        node.finding(Cause::Unreadable)
            .detail
            .contains("too many open files")
    );
}

#[test]
fn an_installed_node_parks_and_releases_in_observe_mode_and_any_other_says_what_may_be_lost() {
    let mut node = Node::new();
    node.0.policy.mode = Mode::Observe;
    node.mount(&format!("{EMPTY_DIR}/data"), "ext4");
    node.pod().parked = vec![Parked {
        origin: "kubernetes.io~empty-dir/other".into(),
        ..parked()
    }];
    assert_eq!(node.repairs(), []);
    assert!(
        node.finding(Cause::ExposedMount)
            .detail
            .ends_with("may be gone already")
    );
    node.0.policy.parks_while_observing = true;
    assert!(matches!(
        node.due()[..],
        [Action::Park(..), Action::Release(..)]
    ));
    assert!(
        node.finding(Cause::ExposedMount)
            .detail
            .starts_with("The kubelet would delete")
    );
    with_volume(
        &mut node,
        EMPTY_DIR,
        VolumeKind::Scratch {
            marker_gone: Some(ago(1)),
        },
    );
    assert!(
        node.finding(Cause::ExposedMount)
            .detail
            .ends_with("may be gone already")
    );
}

#[test]
fn a_live_pod_gets_its_volume_back_in_any_mode() {
    let mut node = Node::new();
    make_running(node.pod());
    node.pod().presence = ApiPresence::Listed(ApiPod::default());
    node.pod().parked = vec![parked()];
    node.0.policy.mode = Mode::Observe;
    assert_eq!(node.due(), [Action::PutBack(parked())]);
}

#[test]
fn scratch_is_handed_back_only_without_mounts_and_flags() {
    let free = || {
        let mut node = Node::new();
        node.pod().parked = vec![parked()];
        node
    };
    fn inside(node: &Node) -> NodePath {
        parked().path(&node.0.layout).join("data")
    }
    assert_guards(
        free,
        Repair::Folders,
        &[
            ("a mount is in it", |node| {
                drop(node.mount(&inside(node).to_string(), "ext4"))
            }),
            ("a file is immutable", |node| {
                let file = inside(node);
                node.inspection().flagged = [("a".into(), vec![file])].into()
            }),
            ("other namespaces were not searched", |node| {
                node.inspection().pods.clear()
            }),
            ("the pod may return", |node| {
                node.pod().presence = ApiPresence::Listed(ApiPod::default())
            }),
            ("the kubelet's namespace has a mount in it", |node| {
                let mounts = vec![Mount {
                    id: 90,
                    point: inside(node),
                    ..Mount::default()
                }]
                .into();
                node.inspection().namespaces.push(Namespace {
                    mounts,
                    ..Namespace::default()
                });
                node.inspection().copies.insert("a".into(), vec![(0, 90)]);
            }),
        ],
    );
}

#[test]
fn files_under_a_mount_point_are_quarantined_once_it_is_bare() {
    let underlying_files = || {
        let mut node = Node::new();
        folder(node.pod()).underlying_files.push(CSI_MOUNT.into());
        node
    };
    assert_guards(
        underlying_files,
        Repair::Quarantine,
        &[
            ("the volume is mounted", |node| {
                drop(node.mount(CSI_MOUNT, "ext4"))
            }),
            ("the pod runs", |node| make_running(node.pod())),
        ],
    );
}

#[test]
fn an_orphaned_folder_is_pruned_only_when_the_kubelet_has_given_it_up() {
    let orphan = || {
        let mut node = Node::new();
        node.pod().presence = absent();
        node
    };
    assert_guards(
        orphan,
        Repair::Folders,
        &[
            ("the pod is still in the API", |node| {
                node.pod().presence = deleted(ago(100))
            }),
            ("it ended long ago but has only just left the API", |node| {
                node.pod().presence = ApiPresence::Absent {
                    since: ago(100),
                    grace: Duration::ZERO,
                    left: ago(1),
                };
            }),
            ("a volume is mounted", |node| {
                drop(node.mount(CSI_MOUNT, "ext4"))
            }),
            ("files lie under a mount point", |node| {
                folder(node.pod()).underlying_files.push(CSI_MOUNT.into())
            }),
            ("the kubelet's housekeeping waits for the runtime", |node| {
                node.0.runtime_unhealthy_at = Some(ago(5))
            }),
            ("its folder could not be read", |node| {
                node.pod().folder = failed()
            }),
            ("other namespaces could not be searched", |node| {
                node.0.inspection = failed()
            }),
            ("its disk is still staged", |node| {
                let csi = CsiVolume {
                    data: Some(VolData::default()),
                    staged: true,
                    ..CsiVolume::default()
                };
                with_volume(node, "volumes/kubernetes.io~csi/pv", VolumeKind::Csi(csi));
            }),
        ],
    );
}

#[test]
fn a_force_delete_is_safe_only_when_nothing_runs_and_no_disk_is_mounted() {
    let is_safe = |change: Change| {
        let mut node = Node::new();
        node.mount(SECRET, "tmpfs");
        change(&mut node);
        ForceDelete::of(&node.0, &node.0.pods[0], &node.plan()).safe
    };
    assert!(is_safe(|_| ()));
    assert!(!is_safe(|node| make_running(node.pod())));
    assert!(!is_safe(|node| drop(node.mount(CSI_MOUNT, "ext4"))));
    assert!(!is_safe(|node| drop(
        node.mount(&format!("{EMPTY_DIR}/data"), "tmpfs")
    )));
    assert!(!is_safe(|node| node.pod().presence = ApiPresence::Unknown));
    assert!(!is_safe(|node| node.pod().cgroups = failed()));
    assert!(!is_safe(|node| node.0.inspection = failed()));
    assert!(!is_safe(|node| (
        node.pod().tasks[0].stop.succeeded,
        node.pod().tasks[0].has_cni_cache
    ) = (false, true)));
}

#[test]
fn every_cause_has_its_row_in_the_manual() {
    let manual = include_str!("../../../../../docs/faults.md");
    let missing: Vec<_> = <Cause as strum::VariantArray>::VARIANTS
        .iter()
        .filter(|cause| !manual.contains(&format!("| `{cause}` |")))
        .collect();
    assert!(missing.is_empty(), "{missing:?}");
}

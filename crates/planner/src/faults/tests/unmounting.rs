//! Safety rules 4 and 5: no unmount loses a write, and none reaches anyone else.

use super::*;

fn shared(device: u32, fs_type: &str) -> Mount {
    let device = Device(9, device);
    let root = "/".into();
    let fs_type = fs_type.into();
    Mount {
        device,
        root,
        fs_type,
        shared: Some(device.1),
        ..Mount::default()
    }
}

#[test]
fn a_busy_mount_goes_lazily_only_where_nothing_can_be_lost() {
    let cases = [
        ("tmpfs", None, true),
        ("fuse.s3", Some(Health::Dead), true),
        ("nfs4", Some(Health::Dead), true),
        ("ext4", None, false),
        ("fuse.s3", Some(Health::Answers), false),
        ("nfs4", Some(Health::Answers), false),
        ("nfs4", None, false),
    ];
    for (place, (fs_type, health, goes)) in [CSI_MOUNT, "volume-subpaths/pv/c/0"]
        .into_iter()
        .flat_map(|place| cases.map(|case| (place, case)))
    {
        let mut node = Node::new();
        let mount = node.mount(place, fs_type);
        health.inspect(|health| node.set_health(&mount, *health));
        node.hold(&mount);
        assert_eq!(
            node.unmounts(),
            Vec::from_iter(goes.then_some((mount.id, UnmountMode::Lazy))),
            "{fs_type} {health:?}"
        );
    }
}

#[test]
fn a_stale_subpath_says_nothing_of_the_other_mounts_of_its_export() {
    let mut node = Node::new();
    let volume = node.mount("volumes/kubernetes.io~nfs/pv", "nfs4");
    let subpath = node.bind(&volume, "volume-subpaths/pv/c/0");
    node.set_health(&volume, Health::Answers);
    node.set_health(&subpath, Health::Dead);
    node.hold(&volume);
    assert_eq!(node.unmounts(), [(subpath.id, UnmountMode::Lazy)]);
    node.bind(&volume, "volume-subpaths/pv/c/0/below");
    assert_eq!(node.unmounts(), []);
}

#[test]
fn a_bind_of_the_nodes_own_disk_may_go_lazily() {
    let mut node = Node::new();
    let bind = node.bind(
        &Mount {
            device: ROOT_DISK,
            fs_type: "ext4".into(),
            ..Mount::default()
        },
        CSI_MOUNT,
    );
    node.hold(&bind);
    assert_eq!(node.unmounts(), [(bind.id, UnmountMode::Lazy)]);
}

#[test]
fn a_busy_disk_pins_all_that_it_hangs_from_and_its_holder_is_named() {
    let mut node = Node::new();
    node.mount(SECRET, "tmpfs");
    let disk = node.mount(&format!("{SECRET}/disk"), "ext4");
    let beside = node.mount(&format!("{SECRET}/m"), "tmpfs");
    node.hold(&disk);
    assert_eq!(node.unmounts(), [(beside.id, UnmountMode::Lazy)]);
    assert!(
        node.finding(Cause::BusyMount)
            .detail
            .contains("PID 42 (backup)")
    );
}

#[test]
fn a_nested_mount_does_not_wait_for_the_kubelets_tries() {
    let mut node = Node::new();
    node.pod().finished_since = Some(now());
    node.mount(SECRET, "tmpfs");
    node.mount(&format!("{SECRET}/m"), "tmpfs");
    assert_eq!(node.unmounts().len(), 2);
}

#[test]
fn a_dead_mount_stays_while_a_disk_lies_below_it() {
    for (below, goes) in [("tmpfs", true), ("ext4", false)] {
        let mut node = Node::new();
        let dead = node.mount(CSI_MOUNT, "fuse.s3");
        node.set_health(&dead, Health::Dead);
        node.mount(&format!("{CSI_MOUNT}/m"), below);
        assert_eq!(
            node.unmounts(),
            Vec::from_iter(goes.then_some((dead.id, UnmountMode::WholeTree)))
        );
    }
}

#[test]
fn a_drivers_own_mount_waits_for_the_patience_and_for_its_subpaths() {
    let left = || {
        let mut node = Node::new();
        let volume = Volume {
            relative: "volumes/kubernetes.io~csi/pv".into(),
            kind: VolumeKind::Other,
        };
        folder(node.pod()).volumes.push(volume);
        node.mount(CSI_MOUNT, "ext4");
        node
    };
    assert_guards(
        left,
        Repair::Unmount,
        &[
            ("the driver still has time", |node| {
                node.pod().finished_since = Some(ago(29))
            }),
            ("a subPath of it is in use", |node| {
                let subpath = node.mount("volume-subpaths/pv/c/0", "ext4");
                node.hold(&subpath);
            }),
        ],
    );
}

/// Whether propagation is cut before a child of the volume goes, when the volume has a peer at `peer`.
fn cuts_for_a_peer_at(peer: &str) -> bool {
    let mut node = Node::new();
    let mut neighbour = finished_pod("b");
    make_running(&mut neighbour);
    node.add(neighbour);
    node.bind(&shared(1, "ext4"), peer);
    node.bind(&shared(1, "ext4"), CSI_MOUNT);
    let child = node.mount(&format!("{CSI_MOUNT}/m"), "tmpfs");
    let steps = node.steps();
    assert!(
        steps
            .iter()
            .all(|step| step.target.point.starts_with("/k/pods/a")),
        "{steps:#?}"
    );
    steps
        .iter()
        .find(|step| step.target.id == child.id)
        .unwrap()
        .cut
        .is_some()
}

#[test]
fn propagation_is_cut_for_the_host_and_a_live_pod_but_not_for_the_staging_mount() {
    assert!(cuts_for_a_peer_at("/mnt/data"));
    assert!(cuts_for_a_peer_at(&format!("/k/pods/b/{CSI_MOUNT}")));
    assert!(!cuts_for_a_peer_at(GLOBAL_MOUNT));
}

#[test]
fn a_stacked_copy_of_the_hosts_own_mount_stays() {
    let mut node = Node::new();
    for place in ["/mnt/data", CSI_MOUNT] {
        node.bind(&shared(1, "ext4"), place);
    }
    for place in ["/mnt/data", CSI_MOUNT] {
        node.bind(&shared(2, "tmpfs"), place);
    }
    assert_eq!(node.unmounts(), []);
    assert!(
        node.finding(Cause::StackedMount)
            .next_step()
            .contains("/mnt/data")
    );
}

#[test]
fn a_skipped_pod_that_holds_back_an_unmount_is_named() {
    let mut node = Node::new();
    node.add(Pod {
        opted_out: true,
        ..finished_pod("b")
    });
    node.0.skipped_pods = vec![finished_pod("unrelated").id, finished_pod("b").id];
    for source in [shared(1, "ext4"), shared(2, "tmpfs")] {
        node.bind(&source, &format!("/k/pods/b/{CSI_MOUNT}"));
        node.bind(&source, CSI_MOUNT);
    }
    assert_eq!(node.unmounts(), []);
    let detail = node.finding(Cause::StackedMount).detail;
    assert!(
        detail.contains("would reach default/b, which cri-janitor/skip"),
        "{detail}"
    );
}

#[test]
fn a_copy_in_another_namespace_goes_only_after_the_hosts_own() {
    let leaked = || {
        let mut node = Node::new();
        let point = format!("/host/k/pods/a/{SECRET}").into();
        let copy = Mount {
            id: 90,
            parent: 89,
            point,
            fs_type: "tmpfs".into(),
            ..Mount::default()
        };
        node.inspection().namespaces.push(Namespace {
            mounts: vec![copy].into(),
            ..Namespace::default()
        });
        node.inspection().copies.insert("a".into(), vec![(0, 90)]);
        node
    };
    assert_guards(
        leaked,
        Repair::LeakedMounts,
        &[
            ("the host still has it", |node| {
                drop(node.mount(SECRET, "tmpfs"))
            }),
            ("the pod runs", |node| make_running(node.pod())),
        ],
    );
}

#[test]
fn a_kubelet_that_the_runtime_has_just_held_up_is_not_said_to_have_left_a_mount() {
    for (troubled, terminal, is_blamed) in [
        (2, false, false),
        (2, true, false),
        (20, false, true),
        (20, true, true),
    ] {
        let mut node = Node::new();
        node.mount(SECRET, "tmpfs");
        node.pod().presence = ApiPresence::Listed(ApiPod {
            deadline: Some(ago(100)),
            terminal,
            ..ApiPod::default()
        });
        node.0.runtime_unhealthy_at = Some(ago(troubled));
        let is_named = node
            .plan()
            .iter()
            .any(|finding| finding.cause == Cause::LeftoverMount);
        assert_eq!(
            is_named, is_blamed,
            "held up {troubled} s ago, terminal: {terminal}"
        );
    }
}

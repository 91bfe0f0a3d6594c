//! Mounts that answer with an error, image volumes, a CNI plugin's own files, and binds on the host.

use super::*;

const EIO: Health = Health::Failing(5);

#[test]
fn a_failing_mount_goes_only_if_nobody_uses_it_and_its_driver_is_not_at_work() {
    fn answer(node: &mut Node, answer: DriverAnswer) {
        let csi = CsiVolume {
            data: Some(VolData::default()),
            answer: Some((answer, now())),
            ..CsiVolume::default()
        };
        folder(node.pod()).volumes = vec![Volume {
            relative: CSI_VOLUME.into(),
            kind: VolumeKind::Csi(csi),
        }];
    }
    fn mount(node: &Node) -> Mount {
        node.0.mounts.all()[1].clone()
    }
    let build = || {
        let mut node = Node::new();
        let mount = node.mount(CSI_MOUNT, "fuse.s3");
        node.set_health(&mount, EIO);
        answer(
            &mut node,
            DriverAnswer::Failed("stat: input/output error".into()),
        );
        node
    };
    assert_eq!(build().unmounts(), [(2, UnmountMode::Plain)]);
    assert!(
        build()
            .finding(Cause::DeadMount)
            .detail
            .contains("Input/output error")
    );
    assert_guards(
        build,
        Repair::Unmount,
        &[
            ("it answers, and its daemon may be uploading", |node| {
                node.set_health(&mount(node), Health::Answers)
            }),
            ("it may recover under a holder", |node| {
                node.hold(&mount(node))
            }),
            ("its driver is at work", |node| {
                answer(node, DriverAnswer::Pending)
            }),
            ("a disk lies below it", |node| {
                drop(node.mount(&format!("{CSI_MOUNT}/in"), "ext4"))
            }),
        ],
    );
}

#[test]
fn an_image_volume_goes_once_nothing_of_its_sandbox_runs() {
    let build = || {
        let mut node = Node::new();
        node.pod().tasks[0].image_volumes = Some("/run/image-volumes/sandbox-a".into());
        let volume = node.mount("/run/image-volumes/sandbox-a/digest", "overlay");
        node.hold(&volume);
        node
    };
    assert_eq!(build().unmounts(), [(2, UnmountMode::Lazy)]);
    assert_guards(
        build,
        Repair::Rootfs,
        &[
            ("the runtime can unmount it", |node| {
                node.inspection().holders.clear()
            }),
            ("the sandbox runs", |node| make_running(node.pod())),
            ("a container runs", |node| {
                let sandbox = node.pod().tasks[0].clone();
                add_container(node.pod());
                node.pod().tasks[0] = sandbox;
                cgroup(node.pod()).populated = false;
            }),
        ],
    );
}

#[test]
fn an_unknown_plugins_empty_file_is_moved_only_if_it_fails_to_parse() {
    fn fail(node: &mut Node, kind: StopErrorKind) {
        node.pod().tasks[0].stop.error = Some(RuntimeError::new(kind, "DEL"));
    }
    let build = || {
        let mut node = Node::new();
        node.pod().tasks[0]
            .damaged_plugin_files
            .push("/var/lib/cni/other/sandbox-a".into());
        fail(&mut node, StopErrorKind::CniParse);
        node
    };
    assert_guards(
        build,
        Repair::CniCache,
        &[("its agent is away", |node| fail(node, StopErrorKind::Cni))],
    );
}

#[test]
fn binds_of_scratch_on_the_host_go_plainly_once_the_pod_is_finished() {
    let build = || {
        let mut node = Node::new();
        let first = node.mount("/data/inner", "tmpfs");
        node.pod().propagated = vec![first.id, node.bind(&first, "/data/inner").id];
        node
    };
    assert_eq!(
        build().unmounts(),
        [(3, UnmountMode::Plain), (2, UnmountMode::Plain)]
    );
    assert_guards(
        build,
        Repair::LeakedMounts,
        &[
            ("the pod runs", |node| make_running(node.pod())),
            ("the host has a mount on them", |node| {
                drop(node.mount("/data/inner/own", "ext4"))
            }),
            ("one bind may be there to keep the files", |node| {
                _ = node.pod().propagated.remove(0)
            }),
        ],
    );
}

#[test]
fn a_single_bind_of_a_tmpfs_goes_only_where_the_pods_spec_has_put_it() {
    let build = || {
        let mut node = Node::new();
        let only = node.mount("/data/inner", "tmpfs");
        node.pod().propagated = vec![only.id];
        node.pod().by_products = vec![only.point];
        node
    };
    assert_guards(
        build,
        Repair::LeakedMounts,
        &[("the spec names another place", |node| {
            node.pod().by_products = vec!["/data/other".into()]
        })],
    );
}

//! A driver keeps its mount for as long as it may be at work on it.

use super::*;

fn left_by_its_driver(fs_type: &str, answer: Option<DriverAnswer>) -> Node {
    let mut node = Node::new();
    let data = Some(VolData {
        driver_name: "files.example".into(),
        ..VolData::default()
    });
    let csi = CsiVolume {
        data,
        answer: answer.map(|answer| (answer, ago(1))),
        ..CsiVolume::default()
    };
    folder(node.pod()).volumes.push(Volume {
        relative: CSI_VOLUME.into(),
        kind: VolumeKind::Csi(csi),
    });
    let mount = node.mount(CSI_MOUNT, fs_type);
    node.set_health(&mount, Health::Answers);
    node
}

#[test]
fn a_mount_is_taken_only_on_its_drivers_answer() {
    use DriverAnswer::*;
    let cases = [
        (None, [false, false]),
        (Some(Pending), [false, false]),
        (Some(Busy("an operation is pending".into())), [false, false]),
        (Some(Failed("no".into())), [true, false]),
        (Some(Absent), [true, false]),
        (Some(Done), [true, true]),
    ];
    for (answer, expected) in cases {
        let goes = ["ext4", "fuse.s3"].map(|fs_type| {
            !left_by_its_driver(fs_type, answer.clone())
                .steps()
                .is_empty()
        });
        assert_eq!(goes, expected, "{answer:?}");
    }
}

#[test]
fn the_pod_says_which_driver_it_waits_for() {
    let node = left_by_its_driver("fuse.s3", Some(DriverAnswer::Pending));
    assert!(
        node.finding(Cause::CsiUnpublishPending)
            .detail
            .contains("files.example, which is still at work")
    );
    assert_eq!(node.plan().len(), 1);
}

#[test]
fn a_driver_is_asked_only_about_a_pod_that_cannot_come_back() {
    assert_guards(
        || left_by_its_driver("fuse.s3", None),
        Repair::Unmount,
        &[
            ("the patience lasts", |node| {
                node.pod().finished_since = Some(ago(29))
            }),
            ("its folder could not be read", |node| {
                node.pod().folder = failed()
            }),
            ("it is static", |node| {
                (node.pod().origin, node.pod().teardown_begun) = (Origin::default(), true)
            }),
        ],
    );
}

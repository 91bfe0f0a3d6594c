//! The moments of parking, on real folders. What needs a real mount or kubelet is in `tests/node`.

use std::fs;

use super::*;
use crate::cri::Status;
use crate::report::{Metrics, Reporter};
use crate::store::parked;
use planner::model::{EMPTY_DIR, NodePath, Stopped};

impl Answer for Result<(), Status> {
    fn status(&self) -> Result<(), &Status> {
        self.as_ref().copied()
    }
}

/// The pod `u`, with a file in its emptyDir.
struct Node {
    parking: Arc<Parking>,
    layout: Layout,
    volume: NodePath,
    marker: NodePath,
    _root: tempfile::TempDir,
}

fn pod() -> PodRef {
    PodRef::unnamed("u")
}

impl Node {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let settings = Arc::new(Settings::inside(root.path()));
        let layout = Layout::at(&*settings.kubelet_root);
        let [volume, marker] =
            ["volumes", "plugins"].map(|top| layout.pod("u").join(top).join(EMPTY_DIR).join("v"));
        fs::create_dir_all(&marker)
            .and(fs::create_dir_all(&volume))
            .and(fs::write(volume.join("file"), "kept"))
            .unwrap();

        let observer = Arc::new(Observer::new(
            settings.clone(),
            Default::default(),
            crate::observe::Caller::Proxy,
        ));
        let reporter = Arc::new(Reporter::new("n", observer.cluster().link()));
        let queue = Arc::<WorkQueue>::default();
        let recorder = Arc::new(Recorder::new(
            reporter.clone(),
            Metrics::default(),
            settings.action_log(),
            queue.clone(),
        ));
        let policy = watch::channel(Policy::default()).1;
        let parking = Arc::new(Parking::new(settings, policy, observer, recorder, queue));
        Self {
            parking,
            layout,
            volume,
            marker,
            _root: root,
        }
    }

    fn parked() -> Self {
        let node = Self::new();
        let stopped = Stopped::check(&Pod {
            id: pod(),
            ..Pod::default()
        })
        .unwrap();
        volume::park(
            &node.layout,
            &NodePath::from(EMPTY_DIR).join("v"),
            &ParkProof::Stopped(stopped),
        )
        .unwrap();
        assert!(
            node.volume.symlink_metadata().is_err(),
            "a host agent would not find the path missing"
        );
        node
    }

    fn is_in_place(&self) -> bool {
        let is_kept = fs::read_to_string(self.volume.join("file")).is_ok_and(|text| text == "kept");
        is_kept && parked::list(&self.layout).unwrap().is_empty()
    }
}

#[tokio::test]
async fn a_volume_is_back_before_its_sandbox_is_made() {
    let node = Node::parked();
    let call = async {
        assert!(node.is_in_place());
        Ok::<(), Status>(())
    };
    start::run_sandbox(&node.parking, pod(), call)
        .await
        .unwrap()
        .unwrap();
}

#[tokio::test]
async fn a_volume_that_version_0_1_0_moved_aside_replaces_its_symlink_or_file() {
    let leave: [fn(&Path, &Path) -> io::Result<()>; 2] = [
        |parked, place| std::os::unix::fs::symlink(parked, place),
        |_, place| fs::write(place, ""),
    ];
    for (kind, leave) in ["sealed", "parked"].into_iter().zip(leave) {
        let node = Node::new();
        let parked = node
            .layout
            .parked()
            .join(format!("u,1,{kind},{EMPTY_DIR},v"));
        fs::create_dir_all(node.layout.parked()).unwrap();
        fs::rename(&node.volume, &parked).unwrap();
        leave(&parked, &node.volume).unwrap();
        start::before_create_container(&node.parking, pod())
            .await
            .unwrap();
        assert!(
            node.is_in_place() && node.volume.symlink_metadata().unwrap().is_dir(),
            "{kind}"
        );
    }
}

#[tokio::test]
async fn a_volume_is_back_before_a_container_is_made() {
    let node = Node::parked();
    start::before_create_container(&node.parking, pod())
        .await
        .unwrap();
    assert!(node.is_in_place());
}

#[tokio::test]
async fn with_no_proxy_only_what_the_kubelet_still_expects_goes_back() {
    for is_torn_down in [false, true] {
        let node = Node::parked();
        if is_torn_down {
            fs::remove_dir(&node.marker).unwrap();
        }
        let restored = offline::put_back_expected(&node.parking.settings).unwrap();
        assert_eq!(
            (restored.is_empty(), node.is_in_place()),
            (is_torn_down, !is_torn_down)
        );
    }
}

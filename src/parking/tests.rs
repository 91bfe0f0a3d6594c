//! The moments of parking, on real folders. What needs a real mount or kubelet is in `tests/node`.

use std::fs;

use super::*;
use crate::cri::Status;
use crate::cri::api::{PodSandbox, PodSandboxMetadata, PodSandboxState};
use crate::hooks::{Answer, Listing};
use crate::model::{EMPTY_DIR, NodePath, PodRef};
use crate::report::{Metrics, Reporter};
use crate::store::parked;

impl Answer for Result<(), Status> {
    fn status(&self) -> Result<(), &Status> {
        self.as_ref().copied()
    }
}

/// The pod `u`, with a file in its emptyDir.
struct Node {
    parking: Arc<Parking>,
    stops: Stops,
    layout: Layout,
    volume: NodePath,
    marker: NodePath,
    _root: tempfile::TempDir,
}

fn pod() -> PodRef {
    PodRef::unnamed("u")
}

impl Node {
    fn new(may_repair: bool) -> Self {
        let root = tempfile::tempdir().unwrap();
        let settings = Arc::new(Settings::inside(root.path()));
        let layout = Layout::at(&*settings.kubelet_root);
        let [volume, marker] = ["volumes", "plugins"].map(|top| layout.pod("u").join(top).join(EMPTY_DIR).join("v"));
        fs::create_dir_all(&marker)
            .and(fs::create_dir_all(&volume))
            .and(fs::write(volume.join("file"), "kept"))
            .unwrap();

        let observer = Arc::new(Observer::new(settings.clone(), Default::default(), crate::observe::Caller::Proxy));
        let (reporter, timer) = (Arc::new(Reporter::new("n", observer.cluster().link())), Arc::<SweepTimer>::default());
        let recorder =
            Arc::new(Recorder::new(reporter.clone(), Metrics::default(), settings.action_log(), timer.clone()));
        let permissions = watch::channel(Permissions { policy: Policy::default(), may_repair }).1;
        let parking = Arc::new(Parking::new(settings, permissions, observer, recorder, timer));
        Self { parking, stops: Stops::default(), layout, volume, marker, _root: root }
    }

    async fn stop(&self, answer: Result<(), Status>) {
        let _ = self.stops.stop_sandbox(&self.parking, "s", async { answer }).await.unwrap();
    }

    /// The kubelet's last call before its delete.
    async fn list(&self, state: PodSandboxState) {
        let metadata = Some(PodSandboxMetadata { uid: "u".into(), ..Default::default() });
        let sandboxes = vec![PodSandbox { id: "s".into(), metadata, state: state.into(), ..Default::default() }];
        let listing = Listing { asked: SystemTime::now(), sandboxes };
        self.stops.after_pod_list(&self.parking, "u".into(), listing).await.unwrap();
    }

    async fn moved_aside() -> Self {
        let node = Self::new(true);
        node.stop(Ok(())).await;
        node.list(PodSandboxState::SandboxNotready).await;
        assert!(!node.is_in_place());
        node
    }

    fn is_in_place(&self) -> bool {
        assert_eq!(fs::read_to_string(self.volume.join("file")).unwrap(), "kept");
        !self.volume.is_symlink() && parked::list(&self.layout).unwrap().is_empty()
    }
}

#[tokio::test]
async fn nothing_is_sealed_unless_the_pod_has_stopped_and_repairs_are_possible() {
    let failed = || Err(Status::unknown("busy"));
    let (ready, not_ready) = (PodSandboxState::SandboxReady, PodSandboxState::SandboxNotready);
    for (may_repair, stop, state) in [(false, Ok(()), not_ready), (true, failed(), not_ready), (true, Ok(()), ready)] {
        let node = Node::new(may_repair);
        node.stop(stop).await;
        node.list(state).await;
        assert!(node.is_in_place(), "{may_repair} {state:?}");
    }
}

#[tokio::test]
async fn a_volume_is_back_before_its_sandbox_is_made_and_stays_meanwhile() {
    let node = Node::moved_aside().await;
    let call = async {
        assert!(node.is_in_place());
        node.list(PodSandboxState::SandboxNotready).await;
        assert!(node.is_in_place());
        Ok::<(), Status>(())
    };
    start::run_sandbox(&node.parking, pod(), call).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_volume_is_back_before_a_container_is_made() {
    let node = Node::moved_aside().await;
    start::before_create_container(&node.parking, pod()).await.unwrap();
    assert!(node.is_in_place());
}

#[tokio::test]
async fn with_no_proxy_only_what_the_kubelet_still_expects_goes_back() {
    for is_torn_down in [false, true] {
        let node = Node::moved_aside().await;
        if is_torn_down {
            fs::remove_dir(&node.marker).unwrap();
        }
        let restored = offline::put_back_expected(&node.parking.settings).unwrap();
        assert_eq!((restored.is_empty(), node.is_in_place()), (is_torn_down, !is_torn_down));
    }
}

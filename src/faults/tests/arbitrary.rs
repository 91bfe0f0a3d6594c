//! Nodes drawn by chance: pods in any state, with any tree of mounts in and around their folders.

use fastrand::Rng;

use super::*;

pub fn node(seed: u64) -> Node {
    let rng = &mut Rng::with_seed(seed);
    let mut node = Node::new();
    node.add(finished_pod("b"));
    node.0.policy.mode = pick(rng, &[Mode::Observe, Mode::Repair, Mode::Force, Mode::Force]);
    node.0.pods.iter_mut().for_each(|pod| vary(rng, pod));
    for _ in 0..rng.usize(..12) {
        add_mount(rng, &mut node);
    }
    // As a look does.
    for index in 0..node.0.pods.len() {
        let finished = crate::model::evidence::Finished::check(&node.0, &node.0.pods[index]);
        node.0.pods[index].finished_since = finished.map(|finished| finished.since());
    }
    node
}

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

/// Most changes are rare, or hardly a pod would be left that may be repaired.
fn vary(rng: &mut Rng, pod: &mut Pod) {
    let rarely = |rng: &mut Rng| rng.u8(..8) == 0;
    let terminal = Standing::Listed(ApiPod { terminal: true, ..ApiPod::default() });
    let in_grace = deleted(now() + Duration::from_secs(5));
    let live = [Standing::Unknown, Standing::Mirrored, Standing::Listed(ApiPod::default()), in_grace];
    let over = [deleted(ago(100)), deleted(ago(5)), terminal, absent()];
    let standings = if rng.u8(..3) == 0 { live } else { over };
    pod.standing = pick(rng, &standings);
    if pod.standing == Standing::Mirrored || (!matches!(pod.standing, Standing::Listed(_)) && rng.bool()) {
        pod.origin = Origin::Static { manifest_gone: rarely(rng) };
    }
    if rarely(rng) {
        make_running(pod);
    }
    (pod.opted_out, pod.starting, pod.teardown_begun) = (rarely(rng), rarely(rng), rarely(rng));
    cgroup(pod).populated |= rarely(rng);
    cgroup(pod).frozen = rarely(rng);

    let sandbox = &mut pod.tasks[0];
    if rarely(rng) {
        sandbox.state = pick(rng, &[TaskState::Created, TaskState::Running, TaskState::Unknown]);
    }
    if rarely(rng) {
        sandbox.init = pick(rng, &[Init::Invisible, Init::Present(7)]);
    }
    sandbox.stop.succeeded &= !rarely(rng);
    sandbox.netns.as_mut().unwrap().exists = rng.bool();
    sandbox.shim = Some(Shim { process: Process::default(), hung: rarely(rng) });

    let folder = pod.folder.as_mut().unwrap();
    folder.littered.extend(rarely(rng).then(|| CSI_MOUNT.into()));
    let scratch = Volume { relative: EMPTY_DIR.into(), kind: VolumeKind::Scratch { marker_gone: None } };
    folder.volumes.extend(rng.bool().then_some(scratch));
    let origin = "kubernetes.io~empty-dir/p".into();
    pod.parked.extend(rarely(rng).then(|| Parked { uid: pod.id.uid.clone(), time: 1, put_back: true, origin }));
}

fn add_mount(rng: &mut Rng, node: &mut Node) {
    let (pod, layout) = (pick(rng, &node.0.pods), node.0.layout.clone());
    let in_folder = [SECRET, EMPTY_DIR, CSI_MOUNT, "volume-subpaths/pv/c/0", "volumeDevices/kubernetes.io~csi/pv"];
    let mut places = in_folder.map(|place| layout.pod(&pod.id.uid).join(place)).to_vec();
    places.extend([GLOBAL_MOUNT.into(), "/mnt/data".into(), pod.tasks[0].rootfs.clone().unwrap()]);
    places.extend(pod.parked.iter().map(|parked| parked.path(&layout)));
    let existing = node.0.mounts.all()[1..].to_vec();
    if !existing.is_empty() && rng.bool() {
        places = existing.iter().map(|mount| mount.point.clone()).collect();
    }
    let point = pick(rng, &places).join(pick(rng, &["", "", "x", "y", "x/y"]));

    let number = existing.len() as u32 + 100;
    let mut source = Mount {
        device: Device(0, number),
        root: "/".into(),
        fs_type: pick(rng, &["tmpfs", "tmpfs", "ext4", "overlay", "fuse.s3", "nfs4"]).into(),
        shared: rng.bool().then_some(number),
        ..Mount::default()
    };
    match rng.u8(..8) {
        0 => (source.device, source.fs_type) = (ROOT_DISK, "ext4".into()),
        1..=3 if !existing.is_empty() => source = pick(rng, &existing),
        _ => {}
    }
    if rng.u8(..8) == 0 {
        source.master = source.shared.take();
    }
    let mount = node.bind(&source, &point.to_string());
    if rng.u8(..4) == 0 {
        node.hold(&mount);
    }
    if let Some(health) = pick(rng, &[None, Some(Health::Answers), Some(Health::Dead), Some(Health::Hung)]) {
        node.set_health(&mount, health);
    }
}

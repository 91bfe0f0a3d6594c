//! Nodes drawn by chance: pods in any state, with any tree of mounts in and around their folders, in this
//! namespace and in others.

use fastrand::Rng;

use super::*;

/// The node as it is, and as a snapshot in which some reads failed shows it.
pub fn node(seed: u64) -> (Node, Node) {
    let rng = &mut Rng::with_seed(seed);
    let mut node = Node::new();
    node.add(finished_pod("b"));
    node.0.policy.mode = pick(
        rng,
        &[Mode::Observe, Mode::Repair, Mode::Force, Mode::Force],
    );
    node.0.policy.parks_while_observing = rng.bool();
    node.0.pods.iter_mut().for_each(|pod| vary(rng, pod));
    for _ in 0..rng.usize(..12) {
        add_mount(rng, &mut node);
    }
    for _ in 0..rng.usize(..3) {
        add_namespace(rng, &mut node);
    }
    add_flags_and_orphans(rng, &mut node);
    add_processes(rng, &mut node);
    let leaving = node.0.pods.iter().filter(|pod| pod.is_terminating());
    node.0.terminating_users = leaving
        .map(|pod| {
            (
                pod.id.uid.clone(),
                super::oracle::expired_at(pod).filter(|_| !pod.opted_out),
            )
        })
        .collect();
    let mut seen = Node(node.0.clone());
    fail_reads(rng, &mut seen);
    // As a reconcile does.
    for Node(snapshot) in [&mut node, &mut seen] {
        for index in 0..snapshot.pods.len() {
            let finished = crate::model::Finished::check(snapshot, &snapshot.pods[index]);
            snapshot.pods[index].finished_since = finished.map(|finished| finished.since());
        }
    }
    (node, seen)
}

/// Some have left the pod's cgroup, and some are helpers that its shim waits for.
fn add_processes(rng: &mut Rng, node: &mut Node) {
    let process = |pid, command: &str| Process {
        pid,
        command: command.into(),
        ..Process::default()
    };
    let helper = Waiter {
        process: process(20, "runc"),
        ..Waiter::default()
    };
    node.trace().processes.insert(20, helper);
    for index in 0..node.0.pods.len() {
        let pod = &mut node.0.pods[index];
        let mut own = PodTrace::default();
        if pod.tasks[0].pid().is_some() {
            own.descendants.push(Descendant {
                process: process(7, "app"),
                task: Some(pod.tasks[0].id.clone()),
            });
            own.stateless
                .extend(rng.bool().then(|| pod.tasks[0].id.clone()));
        }
        let mut processes = Vec::from_iter(own.descendants.iter().map(|it| it.process.clone()));
        if cgroup(pod).populated {
            processes.push(process(8, pick(rng, &["app", "runc:[2:INIT]"])));
        }
        pod.cgroups.get_mut().unwrap().processes = processes;
        own.helpers.extend(rarely(rng).then_some(Helper {
            pid: 20,
            is_for_a_volume: false,
        }));
        let uid = pod.id.uid.clone();
        node.trace().pods.insert(uid, own);
    }
}

fn fail_reads(rng: &mut Rng, node: &mut Node) {
    fn fail<T>(rng: &mut Rng, fact: &mut Known<T>) {
        match rng.u8(..24) {
            0 => *fact = Known::NotRead,
            1 => *fact = failed(),
            _ => {}
        }
    }
    if rarely(rng) {
        // The search covered only the other pod, and so kept nothing of this one.
        let Inspection {
            pods,
            holders,
            copies,
            flagged,
            ..
        } = node.inspection();
        pods.remove("a");
        copies.remove("a");
        flagged.remove("a");
        let held: Vec<_> = std::mem::take(holders);
        let tables = node
            .0
            .inspection
            .get()
            .unwrap()
            .namespaces
            .iter()
            .map(|namespace| &namespace.mounts);
        let mounts: Vec<_> = tables
            .chain([&node.0.mounts])
            .flat_map(MountTable::all)
            .collect();
        let names_b = |mount: &Mount| {
            let mut parts = mount.point.iter().filter_map(|part| part.to_str());
            parts.any(|part| part == "b" || part.starts_with("b,") || part.ends_with("-b"))
        };
        // A network filesystem is searched through all of its mounts.
        let is_of_b = |holder: &Holder| {
            let held = mounts
                .iter()
                .find(|mount| mount.id == holder.mount)
                .unwrap();
            names_b(held)
                || (held.is_network()
                    && mounts
                        .iter()
                        .any(|it| it.device == held.device && names_b(it)))
        };
        let kept = held.into_iter().filter(is_of_b).collect();
        node.inspection().holders = kept;
    }
    fail(rng, &mut node.0.inspection);
    fail(rng, &mut node.0.orphans);
    fail(rng, &mut node.0.trace);
    if rarely(rng) {
        node.0.health.clear();
    }
    for pod in &mut node.0.pods {
        fail(rng, &mut pod.cgroups);
        fail(rng, &mut pod.tasks[0].init);
        fail(rng, &mut pod.folder);
        pod.teardown_begun &= pod.folder.get().is_some();
    }
}

/// Most changes are rare, or hardly a pod would be left that may be repaired.
fn rarely(rng: &mut Rng) -> bool {
    rng.u8(..8) == 0
}

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

fn vary(rng: &mut Rng, pod: &mut Pod) {
    let terminal = ApiPresence::Listed(ApiPod {
        terminal: true,
        ..ApiPod::default()
    });
    let in_grace = deleted(now() + Duration::from_secs(5));
    let live = [
        ApiPresence::Unknown,
        ApiPresence::Mirrored,
        ApiPresence::Listed(ApiPod::default()),
        in_grace,
    ];
    let over = [deleted(ago(100)), deleted(ago(5)), terminal, absent()];
    let standings = if rng.u8(..3) == 0 { live } else { over };
    pod.presence = pick(rng, &standings);
    if pod.presence == ApiPresence::Mirrored
        || (!matches!(pod.presence, ApiPresence::Listed(_)) && rng.bool())
    {
        pod.origin = Origin::Static {
            manifest_gone: rarely(rng),
        };
    }
    if rarely(rng) {
        make_running(pod);
    }
    pod.opted_out = rarely(rng);
    pod.starting = rarely(rng);
    pod.teardown_begun = rarely(rng);
    cgroup(pod).populated |= rarely(rng);
    cgroup(pod).frozen = rarely(rng);

    let sandbox = &mut pod.tasks[0];
    if rarely(rng) {
        sandbox.state = pick(
            rng,
            &[TaskState::Created, TaskState::Running, TaskState::Unknown],
        );
    }
    if rarely(rng) {
        sandbox.init = Known::Is(pick(
            rng,
            &[InitProcess::Invisible, InitProcess::Present(7)],
        ));
    }
    sandbox.stop.succeeded &= !rarely(rng);
    sandbox.stop.asked = (!sandbox.stop.succeeded && rng.bool()).then(|| ago(50));
    sandbox.has_cni_cache = rng.bool();
    sandbox
        .corrupt_cni_cache
        .extend((sandbox.has_cni_cache && rarely(rng)).then(|| "/cni/results/cache".into()));
    sandbox.shm = Some(format!("/run/sandboxes/{}/shm", sandbox.id).into());
    sandbox.netns.as_mut().unwrap().exists = rng.bool();
    sandbox.shim = Some(Shim {
        process: Process::default(),
        hung: rarely(rng),
    });

    let folder = folder(pod);
    folder
        .underlying_files
        .extend(rarely(rng).then(|| CSI_MOUNT.into()));
    let scratch = Volume {
        relative: EMPTY_DIR.into(),
        kind: VolumeKind::Scratch { marker_gone: None },
    };
    folder.volumes.extend(rng.bool().then_some(scratch));
    let answers = [
        DriverAnswer::Pending,
        DriverAnswer::Done,
        DriverAnswer::Busy("".into()),
        DriverAnswer::Failed("".into()),
        DriverAnswer::Absent,
    ];
    let csi = CsiVolume {
        data: (!rarely(rng)).then(VolData::default),
        saved: rng.bool().then(|| "{}".into()),
        has_mount_point: true,
        staged: rng.bool(),
        answer: rng
            .bool()
            .then(|| (pick(rng, &answers), ago(rng.u64(..60)))),
    };
    folder.volumes.extend(rng.bool().then_some(Volume {
        relative: CSI_VOLUME.into(),
        kind: VolumeKind::Csi(csi),
    }));
    let kind = pick(
        rng,
        &[ParkedAs::Parked, ParkedAs::Sealed, ParkedAs::Displaced],
    );
    let origin = "kubernetes.io~empty-dir/p".into();
    pod.parked.extend(rarely(rng).then(|| Parked {
        uid: pod.id.uid.clone(),
        time: 1,
        kind,
        origin,
    }));
}

fn add_mount(rng: &mut Rng, node: &mut Node) {
    let pod = pick(rng, &node.0.pods);
    let layout = node.0.layout.clone();
    let in_folder = [
        SECRET,
        EMPTY_DIR,
        CSI_MOUNT,
        "volume-subpaths/pv/c/0",
        "volumeDevices/kubernetes.io~csi/pv",
    ];
    let mut places = in_folder
        .map(|place| layout.pod(&pod.id.uid).join(place))
        .to_vec();
    places.extend([
        GLOBAL_MOUNT.into(),
        "/mnt/data".into(),
        pod.tasks[0].rootfs.clone().unwrap(),
        pod.tasks[0].shm.clone().unwrap(),
    ]);
    if rarely(rng) {
        let netns = &pod.tasks[0].netns.as_ref().unwrap().path;
        return (0..rng.usize(1..3)).for_each(|_| drop(node.mount(&netns.to_string(), "nsfs")));
    }
    places.extend(pod.parked.iter().map(|parked| parked.path(&layout)));
    let existing: Vec<_> = node.0.mounts.all()[1..]
        .iter()
        .filter(|mount| mount.fs_type != "nsfs")
        .cloned()
        .collect();
    if !existing.is_empty() && rng.bool() {
        places = existing.iter().map(|mount| mount.point.clone()).collect();
    }
    let point = pick(rng, &places).join(pick(rng, &["", "", "x", "y", "x/y"]));

    let number = node.0.mounts.all().len() as u32 + 100;
    let mut source = Mount {
        device: Device(0, number),
        root: "/".into(),
        fs_type: pick(
            rng,
            &["tmpfs", "tmpfs", "ext4", "overlay", "fuse.s3", "nfs4"],
        )
        .into(),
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
    if let Some(health) = pick(
        rng,
        &[
            None,
            Some(Health::Answers),
            Some(Health::Dead),
            Some(Health::Hung),
        ],
    ) {
        node.set_health(&mount, health);
    }
}

/// A container that has the host's root at `/host`, with or without propagation, and may have a mount of its own of
/// one of the host's filesystems. Some of its copies have outlived the host's mount.
fn add_namespace(rng: &mut Rng, node: &mut Node) {
    let index = node.inspection().namespaces.len();
    let offset = 1000 * (index as u32 + 1);
    let host = node.0.mounts.clone();
    let is_slave = rng.bool();
    let copy = |mount: &Mount| Mount {
        id: mount.id + offset,
        parent: mount.parent + offset,
        point: if mount.id == 1 {
            "/".into()
        } else {
            format!("/host{}", mount.point).into()
        },
        master: mount.shared.or(mount.master).filter(|_| is_slave),
        shared: None,
        ..mount.clone()
    };
    let mut mounts: Vec<_> = host.all().iter().map(copy).collect();
    let source = pick(rng, host.all());
    mounts.push(Mount {
        id: offset + 900,
        parent: offset + 1,
        point: "/data".into(),
        ..source
    });
    for mount in &mounts[1..] {
        if let Some(health) = node
            .0
            .mounts
            .get(mount.id - offset)
            .and_then(|original| node.0.health(original))
        {
            node.set_health(mount, health);
        }
        if rarely(rng) {
            node.hold(mount);
        }
        let is_its = |pod: &&Pod| {
            mount.point.has_component(&pod.id.uid)
                || pod.relative(&mount.point).is_some()
                || pod.tasks[0].owns(&mount.point)
        };
        if let Some(uid) = node
            .0
            .pods
            .iter()
            .find(is_its)
            .map(|pod| pod.id.uid.clone())
        {
            node.inspection()
                .copies
                .entry(uid)
                .or_default()
                .push((index, mount.id));
        }
    }
    node.inspection().namespaces.push(Namespace {
        mounts: mounts.into(),
        ..Namespace::default()
    });
    let dropped = pick(rng, host.all());
    if dropped.id != 1 && rng.bool() {
        let tree = host.unmount_order(&dropped);
        node.0.mounts = host
            .all()
            .iter()
            .filter(|mount| !tree.contains(mount))
            .cloned()
            .collect::<Vec<_>>()
            .into();
        node.inspection()
            .holders
            .retain(|holder| !tree.iter().any(|mount| mount.id == holder.mount));
    }
}

fn add_flags_and_orphans(rng: &mut Rng, node: &mut Node) {
    if rarely(rng) {
        let file = node.0.layout.pod("a").join(EMPTY_DIR).join("file");
        node.inspection().flagged.insert("a".into(), vec![file]);
    }
    let kinds = [
        OrphanKind::Netns {
            path: "/run/netns/cni-lost".into(),
        },
        OrphanKind::Lease {
            path: "/leases/10.0.0.2".into(),
            sandbox: "lost".into(),
        },
        OrphanKind::Shim {
            process: Process::default(),
            sandbox: "lost".into(),
        },
    ];
    let since = ago(pick(rng, &[5, 60, 600]));
    let in_use = rarely(rng).then(|| "PID 7 is in it".into());
    node.0.orphans = Known::Is(vec![Orphan {
        kind: pick(rng, &kinds),
        since,
        made_by_runtime: !rarely(rng),
        in_use,
    }]);
    node.0.list_overflow = rarely(rng).then(|| "larger than max".into());
    node.0.api_error = node
        .0
        .pods
        .iter()
        .all(|pod| pod.presence == ApiPresence::Unknown)
        .then(|| "down".into());
}

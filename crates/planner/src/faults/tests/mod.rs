//! The planner's tests: each guard of a safety rule by example, then all of them over arbitrary nodes.

mod agent;
mod arbitrary;
mod chains;
mod data;
mod drivers;
mod evidence;
mod force_deleted;
mod forcing;
mod leftovers;
mod messages;
mod nfs;
mod oracle;
mod static_pods;
mod stranded;
mod unmounting;
mod unmounts_oracle;
mod waits;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::model::*;

const ROOT_DISK: Device = Device(8, 1);
const SECRET: &str = "volumes/kubernetes.io~secret/s";
const EMPTY_DIR: &str = "volumes/kubernetes.io~empty-dir/e";
const CSI_VOLUME: &str = "volumes/kubernetes.io~csi/pv";
const CSI_MOUNT: &str = "volumes/kubernetes.io~csi/pv/mount";
const GLOBAL_MOUNT: &str = "/k/plugins/kubernetes.io/csi/driver/1/globalmount";

fn now() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_000_000)
}

fn ago(seconds: u64) -> SystemTime {
    now() - Duration::from_secs(seconds)
}

fn deleted(deadline: SystemTime) -> ApiPresence {
    ApiPresence::Listed(ApiPod {
        deadline: Some(deadline),
        ..ApiPod::default()
    })
}

fn absent() -> ApiPresence {
    ApiPresence::Absent {
        since: ago(100),
        grace: Duration::ZERO,
        left: ago(100),
    }
}

/// Deleted 100 s ago, with its sandbox stopped and its cgroup empty.
fn finished_pod(uid: &str) -> Pod {
    let sandbox = Task {
        id: format!("sandbox-{uid}"),
        sandbox: format!("sandbox-{uid}"),
        state: TaskState::Ended,
        init: Known::Is(InitProcess::Gone),
        dead_since: Some(ago(100)),
        rootfs: Some(format!("/run/tasks/sandbox-{uid}/rootfs").into()),
        netns: Some(Netns {
            path: format!("/run/netns/cni-{uid}").into(),
            exists: false,
        }),
        stop: StopRecord {
            succeeded: true,
            ..StopRecord::default()
        },
        ..Task::default()
    };
    let cgroup = Cgroup {
        path: format!("/cgroup/pod{uid}/{}", sandbox.id).into(),
        ..Cgroup::default()
    };
    Pod {
        id: PodRef {
            uid: uid.into(),
            namespace: "default".into(),
            name: uid.into(),
        },
        presence: deleted(ago(100)),
        origin: Origin::Api,
        tasks: vec![sandbox],
        folder: Known::Is(Some(Folder::default())),
        cgroups: Known::Is(Cgroups {
            all: vec![cgroup],
            processes: Vec::new(),
        }),
        finished_since: Some(ago(100)),
        ..Pod::default()
    }
}

fn cgroup(pod: &mut Pod) -> &mut Cgroup {
    &mut pod.cgroups.get_mut().unwrap().all[0]
}

fn folder(pod: &mut Pod) -> &mut Folder {
    pod.folder.get_mut().unwrap().as_mut().unwrap()
}

fn make_running(pod: &mut Pod) {
    let sandbox = &mut pod.tasks[0];
    sandbox.state = TaskState::Running;
    sandbox.init = Known::Is(InitProcess::Present(7));
    sandbox.stop = StopRecord::default();
    cgroup(pod).populated = true;
    pod.finished_since = None;
}

/// Adds the container `c`, with PID 9, to a pod that then runs.
fn add_container(pod: &mut Pod) -> &mut Task {
    make_running(pod);
    let cgroups = pod.cgroups.get_mut().unwrap();
    cgroups.all.push(Cgroup {
        path: "/cgroup/pod/container".into(),
        populated: true,
        frozen: false,
    });
    cgroups.processes.push(Process {
        pid: 9,
        state: 'S',
        ..Process::default()
    });
    let sandbox = pod.tasks[0].id.clone();
    let init = Known::Is(InitProcess::Present(9));
    pod.tasks.push(Task {
        id: "container".into(),
        sandbox,
        name: "c".into(),
        init,
        ..Task::default()
    });
    pod.tasks.last_mut().unwrap()
}

fn api(pod: &mut Pod) -> &mut ApiPod {
    let ApiPresence::Listed(api) = &mut pod.presence else {
        panic!("it is not listed")
    };
    api
}

fn process(pod: &mut Pod) -> &mut Process {
    &mut pod.cgroups.get_mut().unwrap().processes[0]
}

/// A node in `force` mode with the kubelet's root at `/k`, and the finished pod `a`.
struct Node(Snapshot);

impl Node {
    fn new() -> Self {
        let policy = Policy {
            mode: Mode::Force,
            ..Policy::default()
        };
        let mut snapshot = Snapshot::new(now(), policy, Layout::at("/k"));
        let root = Mount {
            id: 1,
            device: ROOT_DISK,
            root: "/".into(),
            point: "/".into(),
            ..Mount::default()
        };
        snapshot.mounts = vec![root].into();
        snapshot.inspection = Known::Is(Inspection::default());
        snapshot.trace = Known::Is(Trace::default());
        let mut node = Self(snapshot);
        node.add(finished_pod("a"));
        node
    }

    fn add(&mut self, pod: Pod) {
        self.inspection().pods.insert(pod.id.uid.clone());
        let traces = &mut self.trace().pods;
        traces.insert(pod.id.uid.clone(), PodTrace::default());
        self.0.pods.push(pod);
    }

    fn trace(&mut self) -> &mut Trace {
        self.0.trace.get_mut().unwrap()
    }

    fn inspection(&mut self) -> &mut Inspection {
        self.0.inspection.get_mut().unwrap()
    }

    fn pod(&mut self) -> &mut Pod {
        &mut self.0.pods[0]
    }

    /// Mounts a new filesystem. A relative path lies in the folder of pod `a`.
    fn mount(&mut self, path: &str, fs_type: &str) -> Mount {
        let device = Device(0, 100 + self.0.mounts.all().len() as u32);
        self.bind(
            &Mount {
                device,
                root: "/".into(),
                fs_type: fs_type.into(),
                ..Mount::default()
            },
            path,
        )
    }

    /// A further mount of the same folder, in the same peer group.
    fn bind(&mut self, source: &Mount, path: &str) -> Mount {
        let point = self.0.layout.pod("a").join(path);
        let id = self.0.mounts.all().len() as u32 + 1;
        let parent = self.0.mounts.resolve(&point).unwrap().id;
        let mount = Mount {
            id,
            parent,
            point,
            ..source.clone()
        };
        self.0.mounts = [self.0.mounts.all(), std::slice::from_ref(&mount)]
            .concat()
            .into();
        mount
    }

    fn hold(&mut self, mount: &Mount) {
        let holder = Holder {
            pid: 42,
            command: "backup".into(),
            mount: mount.id,
            ..Holder::default()
        };
        self.inspection().holders.push(holder);
    }

    fn set_health(&mut self, mount: &Mount, health: Health) {
        self.0.health.insert(mount.into(), health);
    }

    fn plan(&self) -> Vec<Finding> {
        super::plan(&self.0)
    }

    fn due(&self) -> Vec<Action> {
        let due = self
            .plan()
            .into_iter()
            .filter(|finding| finding.verdict == Verdict::Due);
        due.filter_map(|finding| finding.action().cloned())
            .collect()
    }

    fn repairs(&self) -> Vec<Repair> {
        self.due().iter().map(Action::repair).collect()
    }

    fn steps(&self) -> Vec<UnmountStep> {
        self.due()
            .iter()
            .filter_map(unmounting)
            .flat_map(|plan| plan.steps.clone())
            .collect()
    }

    fn unmounts(&self) -> Vec<(MountId, UnmountMode)> {
        self.steps()
            .iter()
            .map(|step| (step.target.id, step.mode))
            .collect()
    }

    fn causes(&self) -> Vec<Cause> {
        self.plan().iter().map(|finding| finding.cause).collect()
    }

    #[track_caller]
    fn finding(&self, cause: Cause) -> Finding {
        let findings = self.plan();
        findings
            .iter()
            .find(|finding| finding.cause == cause)
            .cloned()
            .unwrap_or_else(|| panic!("{findings:#?}"))
    }
}

fn unmounting(action: &Action) -> Option<&UnmountPlan> {
    match action {
        Action::UnmountVolume(_, plan)
        | Action::UnmountRootfs(_, plan)
        | Action::UnmountShm(_, plan)
        | Action::UnmountPropagated(_, plan)
        | Action::UnmountLeaked(_, plan) => Some(plan),
        _ => None,
    }
}

fn failed<T>() -> Known<T> {
    Known::Failed("too many open files".into())
}

type Change = fn(&mut Node);

/// The repair is due on the node as it is built, and each change alone holds it back.
#[track_caller]
fn assert_guards(build: impl Fn() -> Node, repair: Repair, guards: &[(&str, Change)]) {
    assert!(
        build().repairs().contains(&repair),
        "{repair:?} is not due to begin with: {:#?}",
        build().plan()
    );
    for (why, change) in guards {
        let mut node = build();
        change(&mut node);
        assert!(
            !node.repairs().contains(&repair),
            "{repair:?} is due although {why}"
        );
    }
}

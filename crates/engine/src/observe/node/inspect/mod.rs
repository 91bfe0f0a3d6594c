//! The reads of a reconcile that could block, and so run in a worker process: other processes' files, a pod's tree, and
//! remote filesystems.

mod blocked;
mod disk_users;
mod holders;
mod namespaces;

use std::collections::{HashMap, HashSet};
use std::io;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use serde::{Deserialize, Serialize};

use crate::kernel::{MountNamespace, flags, mountinfo, pod_files};
pub use disk_users::{DiskSearch, find_disk_users};
use planner::model::{Health, Inspection, Mount, MountId, NamespaceRef, NodePath};

/// For the search for flags, shared among the pods. The kubelet's own delete leaves little else behind in the end.
const WALK_TIME: Duration = Duration::from_secs(2);
const FLAGGED_SHOWN: usize = 8;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Request {
    pub subjects: Vec<Subject>,
    /// The pod of each process that is known to be in one.
    pub members: HashMap<i32, String>,
    pub all_uids: HashSet<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Subject {
    pub uid: String,
    /// A path that has one of these as a part is the pod's.
    pub names: Vec<String>,
    pub is_grace_expired: bool,
    pub mounts: Vec<MountId>,
    /// Where to look for flags: its folder and parked volumes, once it is finished.
    pub pod_dirs: Vec<(NodePath, NodePath)>,
}

/// Any read that fails, fails all of it: a holder or a peer that was missed would pass for none.
pub fn inspect(request: Request, reply: &mut dyn FnMut(Result<Inspection, String>)) {
    reply(search(&request).map_err(|error| error.to_string()));
}

fn search(request: &Request) -> io::Result<Inspection> {
    let own = mountinfo::own()?;
    let processes = namespaces::Processes::read(request)?;
    let mut inspection = namespaces::survey(request, &own, &processes)?;
    let on_host = request
        .subjects
        .iter()
        .flat_map(|subject| &subject.mounts)
        .filter_map(|id| own.get(*id));
    let copies = inspection
        .copies
        .values()
        .flatten()
        .filter_map(|(index, id)| inspection.namespaces[*index].mounts.get(*id));
    let mut mounts: Vec<_> = on_host.chain(copies).collect();
    // An abort reaches a network filesystem's users through every mount of it.
    let elsewhere = || {
        inspection
            .namespaces
            .iter()
            .flat_map(|namespace| namespace.mounts.all())
    };
    let network = mounts
        .iter()
        .copied()
        .chain(elsewhere())
        .filter(|mount| mount.is_network());
    let shared: HashSet<_> = network.map(|mount| mount.device).collect();
    mounts.extend(
        elsewhere()
            .chain(own.all())
            .filter(|mount| shared.contains(&mount.device)),
    );
    inspection.holders = holders::find(&mounts, &own, &processes)?;
    inspection.blocked = blocked::find(request, &processes);

    let deadline = Instant::now() + WALK_TIME;
    for (done, subject) in request.subjects.iter().enumerate() {
        let share = deadline.saturating_duration_since(Instant::now())
            / u32::try_from(request.subjects.len() - done).unwrap_or(1);
        let flagged = flagged(
            subject,
            Instant::now() + share.max(Duration::from_millis(20)),
        );
        inspection
            .flagged
            .extend((!flagged.is_empty()).then(|| (subject.uid.clone(), flagged)));
        inspection.pods.insert(subject.uid.clone());
    }
    Ok(inspection)
}

/// A flag that is missed costs no data: the kubelet's delete fails on it, and the next search finds it.
fn flagged(subject: &Subject, deadline: Instant) -> Vec<NodePath> {
    let mut all = Vec::new();
    for (pod_dir, relative) in &subject.pod_dirs {
        let most = all.len() + FLAGGED_SHOWN;
        let _ = pod_files::each(pod_dir, relative, |dir, name, file| {
            all.extend(flags::is_pinned(&file).then(|| dir.path().join(name)));
            Ok(all.len() < most && Instant::now() < deadline)
        });
    }
    all
}

/// Replies once for each mount, until one hangs.
pub fn probe(mounts: Vec<(Option<NamespaceRef>, Mount)>, reply: &mut dyn FnMut(Option<Health>)) {
    for (namespace, mount) in mounts {
        reply(MountNamespace::enter(namespace.as_ref(), |namespace| namespace.probe(&mount)).ok());
    }
}

/// After an error ext4 refuses writes, but still shows as writable in the mount table and to `access`. A file with no
/// name leaves nothing behind.
pub fn try_a_write(folder: NodePath, reply: &mut dyn FnMut(Option<String>)) {
    let opened = nix::fcntl::open(
        &*folder,
        OFlag::O_TMPFILE | OFlag::O_WRONLY | OFlag::O_CLOEXEC,
        Mode::empty(),
    );
    reply(
        opened
            .err()
            .filter(|errno| matches!(errno, Errno::EROFS | Errno::EIO))
            .map(|errno| errno.desc().into()),
    );
}

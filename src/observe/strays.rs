//! Netns files, address leases and shims whose sandbox the runtime does not list.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::cni::{self, Attachment};
use super::origin::is_uuid;
use super::shims;
use crate::kernel::{network, process};
use crate::model::{MountTable, NodePath, Pod, Stray, StrayKind};
use crate::store::notes::Note;

const NETNS: &str = "/run/netns";
const LEASES: &str = "/var/lib/cni/networks";

pub struct Search<'a> {
    /// Anything newer than this may belong to a sandbox that the runtime's list came too early for.
    pub listed_at: SystemTime,
    pub runtime_socket: &'a Path,
    pub pods: &'a [Pod],
    pub notes: &'a HashMap<String, Note>,
    pub mounts: &'a MountTable,
    /// The [`netns_times`] of the search before.
    pub earlier: HashMap<NodePath, SystemTime>,
}

pub fn netns_times(strays: &[Stray]) -> HashMap<NodePath, SystemTime> {
    let time = |stray: &Stray| {
        if let StrayKind::Netns { path } = &stray.kind { Some((path.clone(), stray.since)) } else { None }
    };
    strays.iter().filter_map(time).collect()
}

impl Search<'_> {
    pub fn run(&self) -> Vec<Stray> {
        let listed: HashSet<_> = self.pods.iter().flat_map(|pod| &pod.tasks).map(|task| task.id.as_str()).collect();
        let attachments: Vec<_> = cni::cache_files().iter().filter_map(|file| cni::attachment(file)).collect();
        let mut strays = self.netns_files(&listed, &attachments);
        let addresses: Vec<_> = strays.iter().flat_map(|stray| self.addresses(stray)).collect();
        strays.extend(leases(&listed, &attachments, &addresses));
        strays.extend(self.shims(&listed));
        strays.retain(|stray| stray.since < self.listed_at);
        strays
    }

    fn netns_files(&self, listed: &HashSet<&str>, attachments: &[Attachment]) -> Vec<Stray> {
        let noted = self.notes.iter().filter_map(|(id, note)| Some((id, note.netns.clone()?)));
        let cached = attachments
            .iter()
            .filter(|each| each.of_a_pod)
            .filter_map(|each| Some((&each.sandbox, each.netns.clone()?)));
        let (claimed, proven): (Vec<_>, Vec<_>) = noted.chain(cached).partition(|(id, _)| listed.contains(id.as_str()));
        let proven: HashSet<_> = proven.into_iter().map(|(_, path)| path).collect();
        let of_tasks =
            self.pods.iter().flat_map(|pod| &pod.tasks).filter_map(|task| Some(task.netns.as_ref()?.path.clone()));
        let others = attachments.iter().filter(|each| !each.of_a_pod).filter_map(|each| each.netns.clone());
        let claimed: HashSet<_> = claimed.into_iter().map(|(_, path)| path).chain(of_tasks).chain(others).collect();
        // containerd names them so, but anyone can: the name earns a report, and no more.
        let named_alike = children(NETNS.as_ref()).filter(|path| name(path).strip_prefix("cni-").is_some_and(is_uuid));
        let candidates: HashSet<_> = named_alike.map(NodePath::from).chain(proven.iter().cloned()).collect();
        let mut inhabited = None;
        let describe = |path: NodePath| {
            // Whatever else is mounted there could hang.
            let is_safe = self.mounts.at(&path).all(|mount| mount.fs_type == "nsfs");
            let file = is_safe.then(|| fs::symlink_metadata(&path).ok()).flatten()?;
            let users = inhabited.get_or_insert_with(|| by_pid(|pid| process::namespace(pid, "net")));
            let user = users.iter().find(|(_, inode)| self.mounts.at(&path).next().is_some() && *inode == file.ino());
            let runtimes_own = proven.contains(&path);
            let in_use = user.map(|(pid, _)| format!("PID {pid} is in it"));
            // A namespace's own times say nothing, but its folder changed when it was made, or later.
            let since =
                self.earlier.get(&path).copied().or_else(|| fs::metadata(path.parent()?).ok()?.modified().ok())?;
            (runtimes_own || in_use.is_none()).then_some(Stray {
                kind: StrayKind::Netns { path },
                since,
                runtimes_own,
                in_use,
            })
        };
        candidates.into_iter().filter(|path| !claimed.contains(path)).filter_map(describe).collect()
    }

    fn addresses(&self, stray: &Stray) -> Vec<IpAddr> {
        let StrayKind::Netns { path } = &stray.kind else { return Vec::new() };
        File::open(path).ok().and_then(network::addresses_in).unwrap_or_default()
    }

    fn shims(&self, listed: &HashSet<&str>) -> Vec<Stray> {
        let socket = self.runtime_socket.canonicalize().ok();
        let mut parents = None;
        let unlisted = (shims::find(|id| is_id(id) && !listed.contains(id)).into_iter())
            .filter(|shim| shim.namespace == "k8s.io" && shim.address.canonicalize().ok() == socket);
        let describe = |shim: shims::ShimProcess| {
            let parents = parents.get_or_insert_with(|| by_pid(|pid| Some(process::stat(pid)?.parent)));
            let child = parents.iter().find(|(_, parent)| *parent == shim.process.pid);
            // `ctr` can start one in this namespace too. Its bundle then lacks the annotations of CRI.
            let spec = fs::read_to_string(format!("/proc/{}/cwd/config.json", shim.process.pid));
            Stray {
                since: process::start_time(&shim.process),
                runtimes_own: spec.map_or(true, |spec| spec.contains("io.kubernetes.cri.sandbox-id")),
                in_use: child.map(|(pid, _)| format!("its child PID {pid} still runs")),
                kind: StrayKind::Shim { process: shim.process, sandbox: shim.id },
            }
        };
        unlisted.map(describe).collect()
    }
}

/// Other programs keep leases here too, so only the pods' own networks are searched.
fn leases(listed: &HashSet<&str>, attachments: &[Attachment], in_stray_netns: &[IpAddr]) -> Vec<Stray> {
    let default = default_network();
    let mut cgroups = None;
    let mut strays = Vec::new();
    for network in children(LEASES.as_ref()) {
        let read = |path: PathBuf| {
            let address: IpAddr = name(&path).parse().ok()?;
            let sandbox = fs::read_to_string(&path).ok()?.split_whitespace().next()?.to_owned();
            Some((path, address, sandbox))
        };
        let (live, unlisted): (Vec<_>, Vec<_>) =
            children(&network).filter_map(read).partition(|(_, _, sandbox)| listed.contains(sandbox.as_str()));
        let is_the_pods = !live.is_empty()
            || default.as_deref() == Some(name(&network))
            || attachments.iter().any(|each| each.of_a_pod && each.network == name(&network));
        for (path, address, sandbox) in unlisted {
            let is_anothers = attachments.iter().any(|each| each.sandbox == sandbox && !each.of_a_pod);
            let Ok(since) = fs::metadata(&path).and_then(|lease| lease.modified()) else { continue };
            if !is_the_pods || is_anothers || !is_id(&sandbox) {
                continue;
            }
            let cgroups = cgroups.get_or_insert_with(|| by_pid(|pid| Some(process::cgroups(pid))));
            let user = cgroups
                .iter()
                .find(|(_, cgroup)| cgroup.contains(&sandbox))
                .map(|(pid, _)| format!("PID {pid} belongs to it"));
            let in_use = user
                .or_else(|| in_stray_netns.contains(&address).then(|| "a leftover namespace has the address".into()));
            strays.push(Stray {
                kind: StrayKind::Lease { path: path.into(), sandbox },
                since,
                runtimes_own: true,
                in_use,
            });
        }
    }
    strays
}

/// Every runtime takes the first file.
fn default_network() -> Option<String> {
    let is_config = |path: &PathBuf| [".conf", ".conflist", ".json"].iter().any(|ending| name(path).ends_with(ending));
    let config = fs::read(children("/etc/cni/net.d".as_ref()).filter(is_config).min()?).ok()?;
    Some(serde_json::from_slice::<serde_json::Value>(&config).ok()?["name"].as_str()?.into())
}

fn by_pid<T>(read: impl Fn(i32) -> Option<T>) -> Vec<(i32, T)> {
    process::all_pids().into_iter().filter_map(|pid| Some((pid, read(pid)?))).collect()
}

fn is_id(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn children(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

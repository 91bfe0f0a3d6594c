//! Netns files, address leases and shims whose sandbox the runtime does not list.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::cni::{self, Attachment};
use super::shims;
use crate::kernel::{IoContext, if_present, list_folder, network, process, read_file};
use crate::observe::kubelet::origin::is_uuid;
use crate::store::Note;
use planner::model::{MountTable, NodePath, Orphan, OrphanKind, Pod, Runtime};

const NETNS: &str = "/run/netns";
const LEASES: &str = "/var/lib/cni/networks";

/// When each orphaned netns file was first seen.
pub type NetnsSeen = parking_lot::Mutex<HashMap<NodePath, SystemTime>>;

pub struct Search<'a> {
    /// Anything newer than this may belong to a sandbox that the runtime's list came too early for.
    pub listed_at: SystemTime,
    pub runtime: Runtime,
    pub runtime_socket: &'a Path,
    pub pods: &'a [Pod],
    pub notes: &'a HashMap<String, Note>,
    pub mounts: &'a MountTable,
    /// The [`netns_times`] of the search before.
    pub earlier: HashMap<NodePath, SystemTime>,
}

pub fn netns_times(orphans: &[Orphan]) -> HashMap<NodePath, SystemTime> {
    let time = |orphan: &Orphan| {
        if let OrphanKind::Netns { path } = &orphan.kind {
            Some((path.clone(), orphan.since))
        } else {
            None
        }
    };
    orphans.iter().filter_map(time).collect()
}

impl Search<'_> {
    pub fn run(&self) -> io::Result<Vec<Orphan>> {
        let listed: HashSet<_> = self
            .pods
            .iter()
            .flat_map(|pod| &pod.tasks)
            .map(|task| task.id.as_str())
            .collect();
        let attachments = cni::attachments(&cni::cache_files()?)?;
        let mut orphans = self.netns_files(&listed, &attachments)?;
        let addresses = orphans
            .iter()
            .map(|orphan| self.addresses(orphan))
            .collect::<io::Result<Vec<_>>>()?
            .concat();
        orphans.extend(leases(&listed, &attachments, &addresses, self.mounts)?);
        orphans.extend(match self.runtime.uses_conmon() {
            true => conmons(&listed)?,
            false => self.shims(&listed)?,
        });
        orphans.retain(|orphan| orphan.since < self.listed_at);
        Ok(orphans)
    }

    fn netns_files(
        &self,
        listed: &HashSet<&str>,
        attachments: &[Attachment],
    ) -> io::Result<Vec<Orphan>> {
        let noted = self
            .notes
            .iter()
            .filter_map(|(id, note)| Some((id, note.netns.clone()?)));
        let of_pods = attachments.iter().filter(|each| each.of_a_pod);
        let cached = of_pods.filter_map(|each| Some((&each.sandbox, each.netns.clone()?)));
        let (claimed, proven): (Vec<_>, Vec<_>) = noted
            .chain(cached)
            .partition(|(id, _)| listed.contains(id.as_str()));
        let proven: HashSet<_> = proven.into_iter().map(|(_, path)| path).collect();
        let of_tasks = self
            .pods
            .iter()
            .flat_map(|pod| &pod.tasks)
            .filter_map(|task| task.netns_path().cloned());
        let others = attachments
            .iter()
            .filter(|each| !each.of_a_pod)
            .filter_map(|each| each.netns.clone());
        let claimed: HashSet<_> = claimed
            .into_iter()
            .map(|(_, path)| path)
            .chain(of_tasks)
            .chain(others)
            .collect();
        // containerd names them so, but anyone can: the name earns a report, and no more.
        let is_named_alike = |path: &PathBuf| name(path).strip_prefix("cni-").is_some_and(is_uuid);
        let named_alike = list_folder(NETNS)?.into_iter().filter(is_named_alike);
        let mut candidates: HashSet<_> = named_alike
            .map(NodePath::from)
            .chain(proven.iter().cloned())
            .collect();
        // Whatever else is mounted there could hang.
        candidates.retain(|path| {
            !claimed.contains(path) && self.mounts.at(path).all(|mount| mount.fs_type == "nsfs")
        });
        let users = if candidates.is_empty() {
            Vec::new()
        } else {
            process::each(|pid| process::namespace(pid, "net"))?
        };
        let mut orphans = Vec::new();
        for path in candidates {
            let Some(file) = if_present(fs::symlink_metadata(&path)).doing("stat", &path)? else {
                continue;
            };
            let user = users
                .iter()
                .find(|(_, inode)| self.mounts.is_mount_point(&path) && *inode == file.ino());
            let made_by_runtime = proven.contains(&path);
            let in_use = user.map(|(pid, _)| format!("PID {pid} is in it"));
            let since = match self.earlier.get(&path) {
                Some(since) => *since,
                // A namespace's own times say nothing, but its folder changed when it was made, or later.
                None => fs::metadata(path.parent().unwrap_or(&path))?.modified()?,
            };
            if made_by_runtime || in_use.is_none() {
                orphans.push(Orphan {
                    kind: OrphanKind::Netns { path },
                    since,
                    made_by_runtime,
                    in_use,
                });
            }
        }
        Ok(orphans)
    }

    fn addresses(&self, orphan: &Orphan) -> io::Result<Vec<IpAddr>> {
        match &orphan.kind {
            OrphanKind::Netns { path } if self.mounts.is_mount_point(path) => {
                let found = if_present(File::open(path))?
                    .map(network::addresses_in)
                    .transpose();
                Ok(found
                    .doing("list the addresses in", path)?
                    .unwrap_or_default())
            }
            _ => Ok(Vec::new()),
        }
    }

    fn shims(&self, listed: &HashSet<&str>) -> io::Result<Vec<Orphan>> {
        let mut unlisted = shims::find(|id| is_id(id) && !listed.contains(id))?;
        unlisted.retain(|shim| shim.namespace == "k8s.io");
        if unlisted.is_empty() {
            return Ok(Vec::new());
        }
        let socket = self.runtime_socket.canonicalize()?;
        let parents = process::each(|pid| Ok(process::stat(pid)?.map(|stat| stat.parent)))?;
        let mut orphans = Vec::new();
        for shim in unlisted {
            if if_present(shim.address.canonicalize())?.as_ref() != Some(&socket) {
                continue;
            }
            let child = parents
                .iter()
                .find(|(_, parent)| *parent == shim.process.pid);
            // `ctr` can start one in this namespace too. Its bundle then lacks the annotations of CRI.
            let spec = process::read(shim.process.pid, "cwd/config.json", |path| {
                fs::read_to_string(path)
            })?;
            orphans.push(Orphan {
                since: process::start_time(&shim.process)?,
                made_by_runtime: spec
                    .is_none_or(|spec| spec.contains("io.kubernetes.cri.sandbox-id")),
                in_use: child.map(|(pid, _)| format!("its child PID {pid} still runs")),
                kind: OrphanKind::Shim {
                    process: shim.process,
                    sandbox: shim.id,
                },
            });
        }
        Ok(orphans)
    }
}

/// CRI-O stops and removes a container without its conmon, so one that hangs stays behind with an unreaped child.
fn conmons(listed: &HashSet<&str>) -> io::Result<Vec<Orphan>> {
    let unlisted = shims::conmons(|id| is_id(id) && !listed.contains(id))?;
    if unlisted.is_empty() {
        return Ok(Vec::new());
    }
    let all = process::each(process::stat)?;
    let mut orphans = Vec::new();
    for (conmon, id) in unlisted {
        let mut in_use = None;
        for (pid, child) in all.iter().filter(|(_, it)| it.parent == conmon.pid) {
            if process::live_thread(&child.process)?.state != 'Z' {
                in_use = Some(format!("its child PID {pid} still runs"));
            }
        }
        orphans.push(Orphan {
            since: process::start_time(&conmon)?,
            made_by_runtime: true,
            in_use,
            kind: OrphanKind::Shim {
                process: conmon,
                sandbox: id,
            },
        });
    }
    Ok(orphans)
}

/// Other programs keep leases here too, so only the pods' own networks are searched.
fn leases(
    listed: &HashSet<&str>,
    attachments: &[Attachment],
    in_orphaned_netns: &[IpAddr],
    mounts: &MountTable,
) -> io::Result<Vec<Orphan>> {
    let default = default_network()?;
    let mut unlisted = Vec::new();
    for network in list_folder(LEASES)? {
        let (live, others): (Vec<_>, Vec<_>) = leases_in(&network)?
            .into_iter()
            .partition(|(_, _, sandbox)| listed.contains(sandbox.as_str()));
        let is_the_pods = !live.is_empty()
            || default.as_deref() == Some(name(&network))
            || attachments
                .iter()
                .any(|each| each.of_a_pod && each.network == name(&network));
        let is_anothers = |sandbox: &str| {
            attachments
                .iter()
                .any(|each| each.sandbox == sandbox && !each.of_a_pod)
        };
        let is_lost = |sandbox: &str| {
            is_the_pods && (sandbox.is_empty() || is_id(sandbox)) && !is_anothers(sandbox)
        };
        unlisted.extend(
            others
                .into_iter()
                .filter(|(_, _, sandbox)| is_lost(sandbox)),
        );
    }
    let cgroups = if unlisted.is_empty() {
        Vec::new()
    } else {
        process::each(process::cgroups)?
    };
    // A lease that was never filled in names no owner, so only its address can tell whether it has one.
    let has_no_owner = unlisted.iter().any(|(_, _, sandbox)| sandbox.is_empty());
    let in_any_netns = if has_no_owner {
        all_addresses(mounts)?
    } else {
        Vec::new()
    };
    let mut orphans = Vec::new();
    for (path, address, sandbox) in unlisted {
        if sandbox.is_empty() && in_any_netns.contains(&address) {
            continue;
        }
        let Some(lease) = if_present(fs::metadata(&path))? else {
            continue;
        };
        let user = cgroups
            .iter()
            .find(|(_, cgroup)| !sandbox.is_empty() && cgroup.contains(&sandbox));
        let in_use = (user.map(|(pid, _)| format!("PID {pid} belongs to it"))).or_else(|| {
            in_orphaned_netns
                .contains(&address)
                .then(|| "a leftover namespace has the address".into())
        });
        let kind = OrphanKind::Lease {
            path: path.into(),
            sandbox,
        };
        orphans.push(Orphan {
            kind,
            since: lease.modified()?,
            made_by_runtime: true,
            in_use,
        });
    }
    Ok(orphans)
}

/// In every network namespace that a process is in, or that a mount keeps.
fn all_addresses(mounts: &MountTable) -> io::Result<Vec<IpAddr>> {
    let users: HashMap<_, _> = process::each(|pid| process::namespace(pid, "net"))?
        .into_iter()
        .map(|(pid, inode)| (inode, pid))
        .collect();
    let pinned = mounts
        .all()
        .iter()
        .filter(|mount| mount.fs_type == "nsfs" && mount.root.bytes().starts_with(b"net:"));
    let pinned = pinned.filter(|mount| {
        mounts.resolve(&mount.point) == Some(mount) && mount.pod_uids().next().is_none()
    });
    let mut addresses = Vec::new();
    for path in users
        .values()
        .map(|pid| NodePath::from(format!("/proc/{pid}/ns/net")))
        .chain(pinned.map(|mount| mount.point.clone()))
    {
        let found = if_present(File::open(&path))
            .and_then(|file| file.map(network::addresses_in).transpose());
        addresses.extend(
            found
                .doing("list the addresses in", &path)?
                .unwrap_or_default(),
        );
    }
    Ok(addresses)
}

/// Each with its address and its sandbox, which is empty if a crash came before that was written.
fn leases_in(network: &Path) -> io::Result<Vec<(PathBuf, IpAddr, String)>> {
    let files = match list_folder(network) {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => Vec::new(),
        listed => listed?,
    };
    let mut leases = Vec::new();
    for path in files {
        let Ok(address) = name(&path).parse() else {
            continue;
        };
        let Some(text) = read_file(&path)? else {
            continue;
        };
        leases.push((
            path,
            address,
            String::from_utf8_lossy(network::lease_owner(&text)).into_owned(),
        ));
    }
    Ok(leases)
}

/// Every runtime takes the first file.
fn default_network() -> io::Result<Option<String>> {
    let is_config = |path: &PathBuf| {
        [".conf", ".conflist", ".json"]
            .iter()
            .any(|ending| name(path).ends_with(ending))
    };
    let config = list_folder("/etc/cni/net.d")?
        .into_iter()
        .filter(is_config)
        .min()
        .map_or(Ok(None), read_file)?;
    let config =
        config.and_then(|config| serde_json::from_slice::<serde_json::Value>(&config).ok());
    Ok(config.and_then(|config| Some(config["name"].as_str()?.into())))
}

fn is_id(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn name(path: &Path) -> &str {
    path.file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
}

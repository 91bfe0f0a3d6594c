//! Looks at the node and makes a [`Snapshot`]. Nothing here changes a pod.

mod bundles;
mod cgroups;
mod cluster;
mod cni;
mod deep;
mod folder;
mod glance;
pub mod inspect;
mod kill_events;
mod manifests;
mod memory;
mod origin;
mod presence;
mod quick;
mod remote;
mod shims;
mod sources;
mod strays;
mod tasks;

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Semaphore;

use crate::config::Settings;
use crate::cri;
use crate::kernel::worker::Workers;
use crate::kernel::{IoContext, if_present, mountinfo, process};
use crate::model::layout::HANDED_BACK;
use crate::model::{Layout, Mount, MountTable, NodePath, Policy, Runtime, Snapshot};
use crate::store::notes::Notes;
pub use cluster::Cluster;
pub use deep::needs_inspection_from;
use memory::Memory;
use sources::Sources;

/// Reads of the node's own disk and of `/proc` should not block, but no look may wait for ever if they do.
const READ_TIME: Duration = Duration::from_secs(30);
const READERS: usize = 4;

#[derive(Clone, Debug, Default)]
pub struct Look {
    /// Only the pod of this sandbox or container.
    pub task: Option<String>,
    /// Only the pod with this UID, inspected even if it is healthy.
    pub pod: Option<String>,
    /// Without holders and probes.
    pub shallow: bool,
    /// Also leftovers that nothing points to: other namespaces' copies, and what belongs to no sandbox.
    pub thorough: bool,
    pub strays: bool,
    /// How long to wait for the API server's word on pods that it has not mentioned.
    pub api_wait: Duration,
}

impl Look {
    fn is_whole(&self) -> bool {
        self.task.is_none() && self.pod.is_none()
    }
}

#[derive(Clone)]
pub struct Observer(Arc<Shared>);

pub struct Shared {
    pub settings: Settings,
    pub client: cri::Client,
    pub cluster: Cluster,
    pub workers: Workers,
    pub notes: Notes,
    /// The pods with a RunPodSandbox in flight, once for each call.
    pub starting: Mutex<Vec<String>>,
    /// A command that soon ends must work out since when things are so, where the proxy has watched them.
    is_command: bool,
    runtime_is_slow: tokio::sync::watch::Sender<bool>,
    runtime: OnceLock<Runtime>,
    memory: Mutex<Memory>,
    readers: Arc<Semaphore>,
}

impl std::ops::Deref for Observer {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Observer {
    pub fn new(settings: &Settings, is_command: bool) -> Self {
        Self(Arc::new(Shared {
            settings: settings.clone(),
            client: if is_command { cri::Client::new } else { cri::Client::patient }(&settings.runtime_socket),
            cluster: Cluster::new(settings),
            workers: Workers::default(),
            notes: Notes::load(&settings.run_dir(), !is_command),
            starting: Mutex::default(),
            is_command,
            runtime_is_slow: Default::default(),
            runtime: OnceLock::new(),
            memory: Mutex::default(),
            readers: Arc::new(Semaphore::new(READERS)),
        }))
    }

    pub async fn look(&self, look: Look, policy: Policy) -> Result<Snapshot> {
        let now = SystemTime::now();
        let layout = self.blocking(|observer| resolve_layout(&observer.settings)).await?;
        let (sources, runtime) = self.sources(&look, &layout).await?;
        let (is_whole, largest_list) = (look.is_whole(), sources.largest_list());
        let since = if self.is_command { SystemTime::UNIX_EPOCH } else { now };
        if !look.api_wait.is_zero() {
            let pods = sources.uids.iter().filter(|uid| !uid.contains(HANDED_BACK)).cloned().collect();
            self.cluster.settle(&pods, since, look.api_wait).await;
        }
        let mut snapshot =
            Snapshot { api_error: self.cluster.error(), runtime, largest_list, ..Snapshot::new(now, policy, layout) };
        snapshot.runtime_unhealthy_at = self.memory().runtime_unhealthy_at;
        let (with_strays, thorough) = (look.strays, look.thorough || look.pod.is_some());
        let glance = move |observer: &Self| {
            snapshot.mounts = mountinfo::own()?;
            snapshot.aliases = aliases(&snapshot.layout, &snapshot.mounts);
            observer.glance(&mut snapshot, &sources, thorough);
            if with_strays {
                let (runtime_socket, pods, mounts) =
                    (&observer.settings.runtime_socket, &snapshot.pods, &snapshot.mounts);
                let earlier = std::mem::take(&mut observer.memory().stray_netns);
                let search =
                    strays::Search { listed_at: now, runtime_socket, pods, notes: &sources.notes, mounts, earlier };
                let strays = search.run();
                observer.memory().stray_netns = strays.as_deref().map_or(search.earlier, strays::netns_times);
                snapshot.strays = strays.into();
            }
            if is_whole {
                observer.forget_the_vanished(&snapshot, &sources);
            }
            Ok(snapshot)
        };
        let mut snapshot = self.blocking(glance).await?;
        if self.is_command {
            self.backdate(&mut snapshot).await;
            if !look.shallow {
                self.add_errors_from_events(&mut snapshot).await;
            }
        }
        if !look.shallow {
            self.deepen(&mut snapshot, look.thorough, look.pod.is_some()).await;
        }
        Ok(snapshot)
    }

    /// A pod finished when its last container did. If the runtime has none left, that was long ago.
    async fn backdate(&self, snapshot: &mut Snapshot) {
        for pod in snapshot.pods.iter_mut().filter(|pod| pod.finished_since == Some(snapshot.now)) {
            let mut since = SystemTime::UNIX_EPOCH;
            for container in pod.tasks.iter().filter(|task| !task.is_sandbox()) {
                let status = self.client.container_status(&container.id, false, Duration::from_secs(2)).await;
                let ended =
                    status.ok().and_then(|reply| u64::try_from(reply.status?.finished_at).ok()).filter(|at| *at > 0);
                since = since.max(ended.map_or(snapshot.now, |at| SystemTime::UNIX_EPOCH + Duration::from_nanos(at)));
            }
            pod.finished_since = Some(since.min(snapshot.now));
            self.memory().pods.entry(pod.id.uid.clone()).and_modify(|known| known.finished_since = pod.finished_since);
        }
    }

    fn forget_the_vanished(&self, snapshot: &Snapshot, sources: &Sources) {
        let listed: BTreeSet<_> = snapshot.pods.iter().flat_map(|pod| &pod.tasks).map(|task| &task.id).collect();
        let mut memory = self.memory();
        memory.pods.retain(|uid, _| sources.uids.contains(uid));
        memory.tasks.retain(|id, _| listed.contains(id));
        memory.silent_shims.retain(|id, _| listed.contains(id));
        memory.hung.retain(|_, found| found.elapsed() < Duration::from_secs(600) || self.workers.blocked() > 0);
        drop(memory);
        self.cluster.prune(&sources.uids);
        for (id, note) in sources.notes.iter().filter(|(id, _)| !listed.contains(id)) {
            if !note.netns.as_ref().is_some_and(|netns| exists(&snapshot.mounts, netns).unwrap_or(true)) {
                self.notes.forget(id);
            }
        }
    }

    /// Safety rule 10: elsewhere, the mounts and PIDs that the janitor sees are not the runtime's.
    pub async fn shares_the_runtimes_namespaces(&self) -> io::Result<bool> {
        let pid = self.client.runtime_pid().await?;
        // A runtime that is dying still takes connections when its namespaces are gone.
        let is_same = |kind| {
            let theirs = process::namespace(pid, kind)?.ok_or_else(|| io::Error::other("its process has ended"))?;
            io::Result::Ok(theirs == process::own_namespace(kind)?)
        };
        Ok(pid != 0 && is_same("mnt")? && is_same("pid")?)
    }

    async fn is_kubelet_running(&self, layout: &Layout) -> bool {
        // In k3s it is part of another program, and at its start it has no socket yet.
        let is_absent = |error: io::Error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused);
        !tokio::net::UnixStream::connect(layout.root.join("pod-resources/kubelet.sock")).await.is_err_and(is_absent)
            || self.blocking(|_| Ok(!shims::named("kubelet")?.is_empty())).await.unwrap_or(true)
    }

    async fn blocking<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let observer = self.clone();
        let read = async {
            let turn = self.readers.clone().acquire_owned().await?;
            anyhow::Ok(tokio::task::spawn_blocking(move || (read(&observer), turn).0).await??)
        };
        tokio::time::timeout(READ_TIME, read).await.context("the node's own disk or /proc does not answer")?
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock()
    }
}

pub fn resolve_layout(settings: &Settings) -> io::Result<Layout> {
    crate::store::home::layout(&settings.kubelet_root)
}

/// Asks the disk only about what is no mount point, since that could hang.
fn exists(mounts: &MountTable, path: &Path) -> io::Result<bool> {
    Ok(mounts.at(path).next().is_some()
        || if_present(path.symlink_metadata()).doing("look at", NodePath::from(path))?.is_some())
}

/// A copy inside a pod's volume is that pod's affair.
fn aliases(layout: &Layout, mounts: &MountTable) -> Vec<(NodePath, NodePath)> {
    let is_outside = |mount: &&Mount| {
        ![&layout.pods, &layout.store, &layout.staging()].iter().any(|dir| mount.point.starts_with(dir))
    };
    let mut found = Vec::new();
    for folder in [&layout.pods, &layout.store].into_iter().take(if layout.has_store_among_pods() { 1 } else { 2 }) {
        let Some(ground) = mounts.resolve(folder) else { continue };
        let Some(inner) = ground.inner_path(folder) else { continue };
        let same_disk = mounts.all().iter().filter(|mount| mount.device == ground.device).filter(is_outside);
        let shown = same_disk.filter_map(|mount| Some((mount, mount.outer_path(&inner)?)));
        let others = shown.filter(|(mount, path)| path != folder && mounts.resolve(path) == Some(mount));
        found.extend(others.map(|(_, path)| (folder.clone(), path)));
    }
    found
}

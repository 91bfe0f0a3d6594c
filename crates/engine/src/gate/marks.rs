//! Keeps a mark on every pod's `volumes` and `plugins`, and on the scratch plugins' folders. No container sees those.
//!
//! Every pod is marked, and not only those with a mount in a volume, since such a mount can be made at any moment.

use std::collections::HashSet;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::kernel::fanotify::{Listener, Mark};
use crate::kernel::{blocking, if_present, list_folder};
use planner::model::SCRATCH_PLUGINS;

/// The kubelet needs longer than this to set a volume up and come back to delete it. inotify would need no polling, but
/// any pod that runs as root can use up the node's instances.
const POLL: Duration = Duration::from_millis(200);
/// A new pod's folder is made before its `volumes`, and two changes can have the same time.
const POLLS_AFTER_A_CHANGE: u32 = 10;
/// For a `volumes` that was made anew in an old folder.
const POLLS_BETWEEN_FULL_SCANS: u32 = 50;
const SCAN_TIME: Duration = Duration::from_secs(10);

pub struct Marks {
    listener: Arc<Listener>,
    pods: PathBuf,
    marked: HashSet<PathBuf>,
    /// The device, inode and time of `pods`.
    stamp: Option<(u64, u64, i64, i64)>,
    polls_since_change: u32,
    polls: u32,
}

impl Marks {
    pub fn new(listener: Arc<Listener>, pods: PathBuf) -> Self {
        Self {
            listener,
            pods,
            marked: HashSet::new(),
            stamp: None,
            polls_since_change: 0,
            polls: 0,
        }
    }

    /// Returns the result of the next scan. The first is made at once.
    pub async fn next_scan(&mut self) -> io::Result<()> {
        loop {
            if self.polls > 0 {
                tokio::time::sleep(POLL).await;
            }
            if self.polls.is_multiple_of(POLLS_BETWEEN_FULL_SCANS) {
                self.marked.clear();
                self.polls_since_change = self.polls_since_change.min(POLLS_AFTER_A_CHANGE - 1);
            }
            self.polls += 1;
            if self.is_due() {
                return self
                    .scan()
                    .await
                    .inspect_err(|_| self.polls_since_change = 0);
            }
        }
    }

    fn is_due(&mut self) -> bool {
        let stamp = self
            .pods
            .metadata()
            .ok()
            .map(|pods| (pods.dev(), pods.ino(), pods.mtime(), pods.mtime_nsec()));
        if std::mem::replace(&mut self.stamp, stamp) != stamp {
            self.polls_since_change = 0;
        }
        self.polls_since_change += 1;
        self.polls_since_change <= POLLS_AFTER_A_CHANGE
    }

    async fn scan(&mut self) -> io::Result<()> {
        let listener = self.listener.clone();
        let pods = self.pods.clone();
        let before = std::mem::take(&mut self.marked);
        let scan = blocking(move || {
            let mut marked = HashSet::new();
            for pod in list_folder(pods)? {
                if before.contains(&pod) || mark_pod(&listener, &pod)? {
                    marked.insert(pod);
                }
            }
            Ok(marked)
        });
        let late = |_| io::Error::other("the pods' folder does not answer");
        self.marked = tokio::time::timeout(SCAN_TIME, scan)
            .await
            .map_err(late)??;
        Ok(())
    }
}

/// False if the pod's folder is not complete yet.
fn mark_pod(listener: &Listener, pod: &std::path::Path) -> io::Result<bool> {
    let (volumes, plugins) = (pod.join("volumes"), pod.join("plugins"));
    if !pod.is_dir() || if_present(volumes.symlink_metadata())?.is_none() {
        return Ok(false);
    }
    let is_complete = if_present(plugins.symlink_metadata())?.is_some();
    listener.mark(&plugins, Mark::OpensWithin)?;
    listener.mark(&volumes, Mark::OpensWithin)?;
    // That mark covers the plugins' folders, except one that is a mount of its own.
    SCRATCH_PLUGINS
        .iter()
        .try_for_each(|plugin| listener.mark(&volumes.join(plugin), Mark::Opens))?;
    Ok(is_complete)
}

//! Fails the requests that wait on a hung FUSE or network mount, so that a deleted pod's processes can exit. Writes
//! that were waiting are lost, so only `force` mode comes here.

use std::io::{self, ErrorKind};
use std::sync::mpsc;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use nix::mount::MntFlags;

use super::unmount::find;
use crate::kernel::{MountNamespace, mountinfo, process};
use planner::model::{AbortPlan, Layout, Mount, NamespaceRef, Process};

/// A mount that is merely slow gets this long to show it, just before the abort.
const LAST_CHANCE: Duration = Duration::from_secs(3);
const EXIT_TIME: Duration = Duration::from_secs(8);
const UNMOUNT_TIME: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(50);

pub fn run(layout: &Layout, plan: &AbortPlan) -> io::Result<bool> {
    let namespace = plan.namespace.as_ref();
    let mount = MountNamespace::enter(namespace, |namespace| {
        find(layout, &namespace.table()?, &plan.target).cloned()
    })?;
    // The abort wakes this probe.
    if within(LAST_CHANCE, namespace, &mount, MountNamespace::probe).is_some() {
        return Ok(false);
    }
    MountNamespace::enter(namespace, |namespace| {
        // The handle keeps it mounted. Without a mount, nothing could fail an exiting process's next request.
        let handle = namespace.pin(&mount)?;
        let deadline = Instant::now() + EXIT_TIME;
        loop {
            namespace.fail_requests(&handle)?;
            // A FUSE connection stays aborted.
            match first_alive(&plan.waiting)?.filter(|_| mount.is_network()) {
                None => return Ok(()),
                Some(_) if Instant::now() < deadline => sleep(PAUSE),
                Some(process) => {
                    return Err(io::Error::other(format!(
                        "{process} has not exited, so the mount stays"
                    )));
                }
            }
        }
    })?;
    if mount.is_network() {
        let table = mountinfo::own()?;
        let deadline = Instant::now() + UNMOUNT_TIME;
        let mut own = plan
            .mounts
            .iter()
            .filter_map(|target| find(layout, &table, target).ok());
        own.try_for_each(|own| force_off(own, deadline))?;
    }
    Ok(true)
}

fn first_alive(processes: &[Process]) -> io::Result<Option<&Process>> {
    for process in processes {
        if process::describe(process.pid)?
            .is_some_and(|now| now.started == process.started && now.state != 'Z')
        {
            return Ok(Some(process));
        }
    }
    Ok(None)
}

/// Each try wakes the calls that keep the mount busy.
fn force_off(mount: &Mount, deadline: Instant) -> io::Result<()> {
    loop {
        match within(UNMOUNT_TIME, None, mount, |namespace, mount| {
            namespace.unmount(mount, MntFlags::MNT_FORCE)
        }) {
            Some(Err(error))
                if error.kind() == ErrorKind::ResourceBusy && Instant::now() < deadline =>
            {
                sleep(PAUSE)
            }
            Some(Err(error)) if error.kind() != ErrorKind::NotFound => return Err(error),
            // A filesystem's last unmount goes on to take leave of its server, when the mount is gone already.
            None if mountinfo::own()?.get(mount.id) == Some(mount) => {
                return Err(ErrorKind::TimedOut.into());
            }
            _ => return Ok(()),
        }
    }
}

/// None if the call is still blocked. Its thread then ends with the worker.
fn within<T: Send + 'static>(
    limit: Duration,
    namespace: Option<&NamespaceRef>,
    mount: &Mount,
    call: fn(&MountNamespace, &Mount) -> io::Result<T>,
) -> Option<io::Result<T>> {
    let (sender, answer) = mpsc::channel();
    let namespace = namespace.cloned();
    let mount = mount.clone();
    thread::spawn(move || {
        sender.send(MountNamespace::enter(namespace.as_ref(), |namespace| {
            call(namespace, &mount)
        }))
    });
    answer.recv_timeout(limit).ok()
}

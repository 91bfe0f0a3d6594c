//! What one process waits for, from its threads' states, kernel stacks and system calls, and from its open files.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use super::family::{Family, has_lasted};
use super::open_files::{self, Info, OpenFiles};
use crate::kernel::sockets::{self, Peer, Peers};
use crate::kernel::syscall::Syscall;
use crate::kernel::{cgroup, mountinfo, process};
use planner::model::{NodePath, Process, Wait, WaitKind, Waiter, printable};

/// A thread that is still in the same uninterruptible sleep after this is not just doing I/O.
const SECOND_LOOK: Duration = Duration::from_millis(50);
const MOST_THREADS: usize = 512;
const MOST_WAITS: usize = 16;
/// Of the processes that could end one wait.
const MOST_TARGETS: usize = 8;

pub struct Waits<'a> {
    family: &'a Family,
    files: OpenFiles<'a>,
    /// The TCP table is slow to read, so a service's connections are looked at only for this.
    follows_output: bool,
    unix: OnceCell<Peers>,
    /// By network namespace.
    tcp: RefCell<HashMap<Option<u64>, Peers>>,
}

impl<'a> Waits<'a> {
    pub fn new(family: &'a Family, follows_output: bool) -> Self {
        Self {
            family,
            files: OpenFiles::new(family),
            follows_output,
            unix: OnceCell::new(),
            tcp: RefCell::default(),
        }
    }

    pub fn of(&self, waiter: &Waiter) -> Vec<Wait> {
        let process = &waiter.process;
        let mut waits = match self.halt(process) {
            Some(halt) => vec![halt],
            None => self.of_threads(process),
        };
        if waits.is_empty() || waiter.service.is_some() {
            waits.extend(self.of_sockets(waiter));
        }
        if waiter.service.is_none() && !waits.iter().any(|wait| wait.kind.is_a_block()) {
            waits.extend(self.of_children(process));
            waits.extend(self.of_locked_files(process));
        }
        waits.sort_by(|one, other| one.kind.cmp(&other.kind));
        waits.truncate(MOST_WAITS);
        for wait in &mut waits {
            wait.on.retain(|pid| *pid != process.pid);
            // systemd keeps a copy of the sockets that it has opened for others.
            wait.on.sort_by_key(|pid| *pid == 1);
            wait.on.truncate(MOST_TARGETS);
        }
        waits
    }

    fn halt(&self, process: &Process) -> Option<Wait> {
        // A tracer may have attached to a single thread.
        let tracer = || {
            let threads = process::threads(process.pid).unwrap_or_default();
            threads.iter().take(MOST_THREADS).find_map(|thread| {
                let status = read(thread.pid, "status");
                let pid = status.lines().find_map(|it| it.strip_prefix("TracerPid:"));
                pid?.trim().parse().ok().filter(|pid| *pid != 0)
            })
        };
        let for_process = |kind, pid: Option<i32>| wait(kind, None, Vec::from_iter(pid));
        Some(match process.state {
            // Its parent hears of it only after its tracer has.
            'Z' => for_process(
                WaitKind::Unreaped,
                tracer().or(self.family.parent(process.pid)),
            ),
            'T' => for_process(WaitKind::Stopped, None),
            't' => for_process(WaitKind::Traced, tracer()),
            _ => {
                let frozen = cgroup::frozen_in(&read(process.pid, "cgroup"))?;
                wait(WaitKind::Frozen, Some(&frozen), Vec::new())
            }
        })
    }

    fn of_threads(&self, process: &Process) -> Vec<Wait> {
        let threads = process::threads(process.pid).unwrap_or_default();
        let sleeping =
            (threads.iter().take(MOST_THREADS)).filter(|it| !matches!(it.state, 'R' | 'Z'));
        let mut waits: Vec<_> = sleeping
            .filter_map(|thread| {
                let switches = switches(thread);
                Some((thread, switches, self.of_thread(process, thread)?))
            })
            .collect();
        if waits.iter().any(|(.., wait)| may_be_brief(wait)) {
            std::thread::sleep(SECOND_LOOK);
            waits.retain(|(thread, before, wait)| {
                !may_be_brief(wait) || switches(thread) == *before
            });
        }
        waits.into_iter().map(|(.., wait)| wait).collect()
    }

    fn of_thread(&self, process: &Process, thread: &Process) -> Option<Wait> {
        let channel = read(thread.pid, "wchan");
        // Most threads of a Go program.
        if channel.contains("futex") || channel.contains("poll") {
            return None;
        }
        let stack = read(thread.pid, "stack") + &channel;
        let is_in = |functions: &[&str]| functions.iter().any(|it| stack.contains(it));
        let call = Syscall::of(thread.pid);
        let file = || call.as_ref()?.file();
        let info = || Some(Info::of(thread.pid, call.as_ref()?.descriptor()?));
        let on_file = |kind, on| Some(wait(kind, file().as_deref(), on));
        let on_pipe = |kind, way: fn(&Info) -> bool| {
            let pipe = file();
            let users = self.files.users(|it| Some(it) == pipe.as_deref(), way);
            Some(wait(kind, pipe.as_deref(), users))
        };
        if is_in(&["zap_pid_ns_processes"]) {
            Some(wait(
                WaitKind::PidNamespace,
                None,
                self.rest_of_namespace(process),
            ))
        } else if is_in(&["fanotify_handle_event", "fanotify_get_response"]) {
            on_file(WaitKind::Fanotify, self.fanotify_servers())
        } else if is_in(&["request_wait_answer", "fuse_simple_request", "fuse_get_req"]) {
            on_file(WaitKind::Fuse, self.fuse_servers(thread, file().as_deref()))
        } else if is_in(&["kernel_clone", "do_fork", "wait_for_vfork_done"]) {
            self.of_children(process)
        } else if thread.state == 'D' {
            on_file(WaitKind::Kernel(printable(&channel)), Vec::new())
        } else if call.as_ref().is_some_and(Syscall::waits_for_a_lock) {
            on_file(WaitKind::Lock, self.files.lockers(&file()?, &info()?))
        } else if is_in(&["pipe_write"]) {
            on_pipe(WaitKind::FullPipe, Info::reads)
        } else if is_in(&["pipe_read"]) {
            on_pipe(WaitKind::EmptyPipe, Info::writes)
        } else if is_in(&["fifo_open", "wait_for_partner"]) {
            on_file(WaitKind::FifoOpen, Vec::new())
        } else {
            None
        }
    }

    /// First those whose parent is outside it, since the exiting process reaps all the others.
    fn rest_of_namespace(&self, init: &Process) -> Vec<i32> {
        let namespace = |pid| process::namespace(pid, "pid").ok().flatten();
        let own = namespace(init.pid);
        let parent = |pid| self.family.parent(pid);
        let is_inside =
            |pid: &i32| (own.is_some() && namespace(*pid) == own) || parent(*pid) == Some(init.pid);
        let all = self.family.all().map(|process| process.pid);
        let mut rest: Vec<_> = all.filter(is_inside).collect();
        rest.sort_by_key(|pid| parent(*pid).and_then(namespace) == own);
        rest
    }

    fn fanotify_servers(&self) -> Vec<i32> {
        let is_a_group = |path: &Path| path == Path::new("anon_inode:[fanotify]");
        let mut servers = self.files.users(is_a_group, Info::gives_verdicts);
        // The gate's holds are bounded.
        servers.retain(|pid| read(*pid, "comm").trim() != "janitor-gate");
        self.suspects(servers)
    }

    fn fuse_servers(&self, thread: &Process, file: Option<&Path>) -> Vec<i32> {
        let connection = || {
            let table = mountinfo::of(thread.pid).ok()??;
            let mount = table.resolve(file?).filter(|mount| mount.is_fuse())?;
            Some(mount.device.1.to_string())
        };
        let connection = connection();
        // Only recent kernels say which connection a server has.
        let may_serve_it = |info: &Info| match (info.field("fuse_connection"), &connection) {
            (Some(its), Some(wanted)) => its == wanted,
            _ => true,
        };
        let servers = (self.files).users(|path| path == Path::new("/dev/fuse"), may_serve_it);
        self.suspects(servers)
    }

    /// The kernel does not say which of several servers was asked. If none is seen to hang, none is named.
    fn suspects(&self, mut servers: Vec<i32>) -> Vec<i32> {
        let hangs = |pid: &i32| {
            let process = self.family.all().find(|process| process.pid == *pid);
            process.is_some_and(|process| process.state == 'D' || self.halt(process).is_some())
        };
        if servers.len() > 1 {
            servers.retain(hangs);
        }
        servers
    }

    fn of_children(&self, process: &Process) -> Option<Wait> {
        // A script that polls has a new `sleep` each time.
        let alive = self
            .family
            .children(process.pid)
            .filter(|it| it.state != 'Z' && has_lasted(it));
        let children: Vec<_> = alive.map(|child| child.pid).collect();
        (!children.is_empty()).then(|| wait(WaitKind::Child, None, children))
    }

    fn of_locked_files(&self, process: &Process) -> Option<Wait> {
        // Its standard streams may be anyone's log.
        let files = open_files::of(process.pid).into_iter();
        let mut files = files.filter(|(fd, path)| *fd > 2 && path.is_absolute());
        files.by_ref().take(MOST_WAITS).find_map(|(fd, path)| {
            let info = Info::of(process.pid, fd);
            let lockers = (!info.holds_a_lock()).then(|| self.files.lockers(&path, &info))?;
            (!lockers.is_empty()).then(|| wait(WaitKind::LockedFile, Some(&path), lockers))
        })
    }

    fn of_sockets(&self, waiter: &Waiter) -> Vec<Wait> {
        let pid = waiter.process.pid;
        let is_a_service = waiter.service.is_some();
        let unix = (self.unix).get_or_init(|| sockets::unix_clients().unwrap_or_default());
        let mut waits = Vec::new();
        for (fd, link) in open_files::of(pid) {
            let Some(inode) = open_files::socket_inode(&link) else {
                continue;
            };
            let (peer, when_behind) = match unix.get(&inode) {
                Some(peer) => (Some(peer.clone()), WaitKind::UnreadRequest),
                None if is_a_service && !self.follows_output => continue,
                None => (self.tcp_peer(pid, inode), WaitKind::FullSocket),
            };
            // A service always has connections, and anyone's output may go to the journal.
            let is_notable = |peer: &Peer| peer.is_behind || (!is_a_service && fd > 2);
            let Some(peer) = peer.filter(is_notable).filter(|_| waits.len() < MOST_WAITS) else {
                continue;
            };
            let is_the_peer = |link: &Path| open_files::socket_inode(link) == peer.inode;
            waits.push(Wait {
                kind: if peer.is_behind {
                    when_behind
                } else {
                    WaitKind::Connection
                },
                on: (peer.inode).map_or(Vec::new(), |_| self.files.users(is_the_peer, |_| true)),
                object: Some(peer.address),
            });
        }
        waits
    }

    fn tcp_peer(&self, pid: i32, inode: u64) -> Option<Peer> {
        let mut tables = self.tcp.borrow_mut();
        let table = tables.entry(process::namespace(pid, "net").ok()?);
        let table = table.or_insert_with(|| sockets::tcp_connections(pid).unwrap_or_default());
        table.get(&inode).cloned()
    }
}

/// A pipe or a socket without a name is not worth naming.
fn wait(kind: WaitKind, file: Option<&Path>, on: Vec<i32>) -> Wait {
    Wait {
        kind,
        object: file.filter(|path| path.is_absolute()).map(NodePath::from),
        on,
    }
}

fn may_be_brief(wait: &Wait) -> bool {
    matches!(
        wait.kind,
        WaitKind::Kernel(_) | WaitKind::Fuse | WaitKind::Fanotify
    )
}

/// It grows each time that the thread goes to sleep.
fn switches(thread: &Process) -> String {
    read(thread.pid, "schedstat")
}

fn read(pid: i32, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()).into()
}

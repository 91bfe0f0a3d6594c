//! Fails chosen system calls of a process and of all its children, so the product needs no hook for tests.
//!
//! A seccomp filter hands each call to a thread of the test, which sees the path that it is about.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, mpsc};
use std::{io, thread};

use nix::errno::Errno;
use nix::libc::{self, c_long};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// Which arguments say what a call is about.
#[derive(Clone, Copy)]
enum About {
    Descriptor,
    DescriptorAndPath,
    Path(usize),
    Address,
    Nothing,
}

const CALLS: &[(c_long, &str, About)] = &[
    (libc::SYS_openat, "open", About::DescriptorAndPath),
    (libc::SYS_openat2, "open", About::DescriptorAndPath),
    (libc::SYS_statx, "stat", About::DescriptorAndPath),
    (libc::SYS_newfstatat, "stat", About::DescriptorAndPath),
    (libc::SYS_fstat, "stat", About::Descriptor),
    (libc::SYS_fstatfs, "statfs", About::Descriptor),
    (libc::SYS_readlinkat, "readlink", About::DescriptorAndPath),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_readlink, "readlink", About::Path(0)),
    (libc::SYS_read, "read", About::Descriptor),
    (libc::SYS_pread64, "read", About::Descriptor),
    (libc::SYS_getdents64, "list", About::Descriptor),
    (libc::SYS_write, "write", About::Descriptor),
    (libc::SYS_pwrite64, "write", About::Descriptor),
    (libc::SYS_writev, "write", About::Descriptor),
    (libc::SYS_sendto, "write", About::Descriptor),
    (libc::SYS_sendmsg, "write", About::Descriptor),
    (libc::SYS_fdatasync, "sync", About::Descriptor),
    (libc::SYS_ioctl, "ioctl", About::Descriptor),
    (libc::SYS_flock, "lock", About::Descriptor),
    (libc::SYS_mkdirat, "mkdir", About::DescriptorAndPath),
    (libc::SYS_symlinkat, "symlink", About::Path(0)),
    (libc::SYS_renameat2, "rename", About::DescriptorAndPath),
    (libc::SYS_unlinkat, "unlink", About::DescriptorAndPath),
    (libc::SYS_mount, "mount", About::Nothing),
    (libc::SYS_umount2, "umount", About::Nothing),
    (libc::SYS_setns, "setns", About::Nothing),
    (libc::SYS_unshare, "unshare", About::Nothing),
    (libc::SYS_chroot, "chroot", About::Nothing),
    (
        linux_raw_sys::general::__NR_listmount as c_long,
        "listmount",
        About::Nothing,
    ),
    (
        linux_raw_sys::general::__NR_statmount as c_long,
        "statmount",
        About::Nothing,
    ),
    (libc::SYS_execve, "exec", About::Path(0)),
    (libc::SYS_connect, "connect", About::Address),
    (libc::SYS_pidfd_open, "pidfd_open", About::Nothing),
    (
        libc::SYS_pidfd_send_signal,
        "pidfd_send_signal",
        About::Nothing,
    ),
    (libc::SYS_kill, "kill", About::Nothing),
];

pub struct Call {
    pub name: &'static str,
    /// A path, or the kernel's name for a socket or a pipe.
    pub about: String,
    /// The role of the worker that makes it, or `main`.
    pub caller: String,
    /// The file in which `/proc` describes its first argument, if that is a descriptor.
    pub fdinfo: String,
}

type Rule = Box<dyn FnMut(&Call) -> Option<Errno> + Send>;

pub struct Injector(Arc<Mutex<Rule>>);

impl Injector {
    /// Each process that `start` spawns is covered.
    pub fn cover<T: Send>(&self, start: impl FnOnce() -> T + Send) -> T {
        self.cover_only(|_| true, start)
    }

    /// Calls whose names are not `wanted` run at full speed.
    pub fn cover_only<T: Send>(
        &self,
        wanted: impl Fn(&str) -> bool + Send,
        start: impl FnOnce() -> T + Send,
    ) -> T {
        let rule = self.0.clone();
        let (sender, listener) = mpsc::channel();
        thread::spawn(move || supervise(&listener.recv().unwrap(), &rule));
        // A filter stays with its thread, which ends here.
        let covered = move || {
            sender.send(install_filter(wanted)).unwrap();
            start()
        };
        thread::scope(|scope| scope.spawn(covered).join()).unwrap()
    }

    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Box::new(|_| None))))
    }

    /// The caller waits while `rule` runs.
    pub fn set(&self, rule: impl FnMut(&Call) -> Option<Errno> + Send + 'static) {
        *self.0.lock().unwrap() = Box::new(rule);
    }
}

/// New calls get ever higher numbers, so this is what an older kernel has. It holds for each process that `start` spawns.
pub fn without_calls_from<T: Send>(first: u32, start: impl FnOnce() -> T + Send) -> T {
    failing(libc::BPF_JGE, first, Errno::ENOSYS, start)
}

/// The same for one call.
pub fn with_failing_call<T: Send>(
    number: c_long,
    errno: Errno,
    start: impl FnOnce() -> T + Send,
) -> T {
    failing(libc::BPF_JEQ, number as u32, errno, start)
}

fn failing<T: Send>(
    comparison: u32,
    number: u32,
    errno: Errno,
    start: impl FnOnce() -> T + Send,
) -> T {
    let covered = || {
        let failure = libc::SECCOMP_RET_ERRNO | errno as u32;
        filter(
            vec![
                step(libc::BPF_JMP | comparison, 1, number),
                step(libc::BPF_RET, 0, failure),
            ],
            0,
        );
        // SAFETY: a call with no valid argument changes nothing.
        let result = unsafe { libc::syscall(number.into(), -1, 0, 0, 0) };
        assert_eq!(Errno::result(result), Err(errno));
        start()
    };
    thread::scope(|scope| scope.spawn(covered).join()).unwrap()
}

fn install_filter(wanted: impl Fn(&str) -> bool) -> OwnedFd {
    let notify = |(number, ..): &(c_long, _, _)| {
        [
            step(libc::BPF_JMP | libc::BPF_JEQ, 1, *number as u32),
            step(libc::BPF_RET, 0, libc::SECCOMP_RET_USER_NOTIF),
        ]
    };
    let steps = CALLS
        .iter()
        .filter(|(_, name, _)| wanted(name))
        .flat_map(notify)
        .collect();
    // SAFETY: the descriptor is new, and nothing else owns it.
    unsafe { OwnedFd::from_raw_fd(filter(steps, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER)) }
}

fn step(code: u32, jf: u8, k: u32) -> libc::sock_filter {
    libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    }
}

/// The steps judge a call's number. What they leave undecided is allowed.
fn filter(mut steps: Vec<libc::sock_filter>, flags: libc::c_ulong) -> i32 {
    steps.insert(0, step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0));
    steps.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    let flags = flags | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the program lives through the call.
    let result = unsafe {
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            flags,
            &raw const program,
        )
    };
    assert!(result >= 0, "seccomp: {}", io::Error::last_os_error());
    result as i32
}

/// Ends when the last covered process has.
fn supervise(listener: &OwnedFd, rule: &Mutex<Rule>) {
    loop {
        let mut ready = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
        if poll(&mut ready, PollTimeout::NONE).is_ok()
            && ready[0].revents() == Some(PollFlags::POLLHUP)
        {
            return;
        }
        // SAFETY: it is plain numbers, and the kernel wants it zeroed.
        let mut request: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: the kernel writes one request to a place that lives through the call.
        if unsafe {
            libc::ioctl(
                listener.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_RECV,
                &raw mut request,
            )
        } != 0
        {
            continue;
        }
        let failure = describe(&request).and_then(|call| rule.lock().unwrap()(&call));
        let flags = if failure.is_some() {
            0
        } else {
            libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32
        };
        let error = failure.map_or(0, |errno| -(errno as i32));
        let reply = libc::seccomp_notif_resp {
            id: request.id,
            val: 0,
            error,
            flags,
        };
        // SAFETY: the kernel reads one reply from a place that lives through the call. It fails if the caller is gone.
        unsafe {
            libc::ioctl(
                listener.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_SEND,
                &raw const reply,
            )
        };
    }
}

/// None for a call that is not the janitor's.
fn describe(request: &libc::seccomp_notif) -> Option<Call> {
    let proc = format!("/proc/{}", request.pid);
    let arguments = request.data.args;
    let command = fs::read_to_string(format!("{proc}/cmdline")).ok()?;
    let caller = match command.split('\0').collect::<Vec<_>>()[..] {
        ["cri-janitor", ..] => "main",
        [_, "worker", role, ..] => role,
        _ => return None,
    };
    let (_, name, about) = *CALLS
        .iter()
        .find(|(number, ..)| *number == c_long::from(request.data.nr))?;
    let memory = |address: u64| {
        let mut bytes = [0; 400];
        File::open(format!("{proc}/mem"))
            .ok()?
            .read_at(&mut bytes, address)
            .ok()?;
        Some(bytes)
    };
    let text = |bytes: &[u8]| {
        String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap()).into_owned()
    };
    let descriptor =
        || fs::read_link(format!("{proc}/fd/{}", arguments[0] as i32)).unwrap_or_default();
    let about = match about {
        About::Descriptor => descriptor().display().to_string(),
        About::DescriptorAndPath => descriptor()
            .join(text(&memory(arguments[1])?))
            .display()
            .to_string(),
        About::Path(argument) => text(&memory(arguments[argument])?),
        About::Address => match memory(arguments[1])? {
            [1, 0, path @ ..] => text(&path),
            _ => "the network".into(),
        },
        About::Nothing => String::new(),
    };
    Some(Call {
        name,
        about,
        caller: caller.into(),
        fdinfo: format!("{proc}/fdinfo/{}", arguments[0] as i32),
    })
}

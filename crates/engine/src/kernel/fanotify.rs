//! Permission events: the kernel holds each open of a marked folder until the listener has answered. If the listener
//! ends, every open goes through.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::sys::fanotify::{
    EventFFlags, Fanotify, FanotifyEvent, FanotifyResponse, InitFlags, MarkFlags, MaskFlags,
    Response,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::IoContext;
use planner::model::NodePath;

const OPENS: MaskFlags = MaskFlags::FAN_OPEN_PERM.union(MaskFlags::FAN_ONDIR);
const FOLDER: MarkFlags = MarkFlags::FAN_MARK_DONT_FOLLOW.union(MarkFlags::FAN_MARK_ONLYDIR);

#[derive(Clone, Copy)]
pub enum Mark {
    Opens,
    /// Those of the folder, and of each entry in it.
    OpensWithin,
    /// A close is reported afterwards, and holds nobody.
    OpensAndCloses,
}

impl Mark {
    fn mask(self) -> MaskFlags {
        match self {
            Self::Opens => OPENS,
            Self::OpensWithin => OPENS | MaskFlags::FAN_EVENT_ON_CHILD,
            Self::OpensAndCloses => OPENS | MaskFlags::FAN_CLOSE_NOWRITE,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    Allow,
    /// The open fails with EPERM.
    Deny,
}

pub struct Listener(AsyncFd<Fanotify>);

impl Listener {
    pub fn new() -> io::Result<Self> {
        // With a limit on the queue, the kernel would let an open through unasked.
        let flags = InitFlags::FAN_CLASS_CONTENT
            | InitFlags::FAN_UNLIMITED_QUEUE
            | InitFlags::FAN_UNLIMITED_MARKS
            | InitFlags::FAN_NONBLOCK
            | InitFlags::FAN_CLOEXEC;
        let group = Fanotify::init(
            flags,
            EventFFlags::O_RDONLY | EventFFlags::O_NONBLOCK | EventFFlags::O_CLOEXEC,
        );
        let group = group.map_err(explained)?;
        // Some kernels refuse only the mark. This one names no file, so any other kernel finds nothing to mark.
        if let Err(errno @ Errno::EINVAL) =
            group.mark(MarkFlags::FAN_MARK_ADD, OPENS, AT_FDCWD, Some(""))
        {
            return Err(explained(errno));
        }
        // SAFETY: a `Fanotify` keeps its one descriptor open for as long as it lives.
        Ok(Self(unsafe {
            AsyncFd::register_with_interest(group, Interest::READABLE)
        }?))
    }

    /// The mark stays with the folder through a rename, and ends with it. A missing folder is no error.
    pub fn mark(&self, folder: &Path, mark: Mark) -> io::Result<()> {
        self.change(MarkFlags::FAN_MARK_ADD, folder, mark)
    }

    pub fn unmark(&self, folder: &Path, mark: Mark) -> io::Result<()> {
        self.change(MarkFlags::FAN_MARK_REMOVE, folder, mark)
    }

    fn change(&self, change: MarkFlags, folder: &Path, mark: Mark) -> io::Result<()> {
        match self
            .0
            .get_ref()
            .mark(change | FOLDER, mark.mask(), AT_FDCWD, Some(folder))
        {
            Err(Errno::ENOENT | Errno::ENOTDIR) => Ok(()),
            changed => changed.doing("mark", NodePath::from(folder)),
        }
    }

    /// After an error the kernel has denied the open that it could not report.
    pub async fn next(&self) -> io::Result<Vec<Event>> {
        let events = self
            .0
            .async_io(Interest::READABLE, |group| Ok(group.read_events()?))
            .await?;
        Ok(events.into_iter().map(Event).collect())
    }

    pub fn answer(&self, event: &Event, answer: Answer) -> io::Result<()> {
        let response = match answer {
            Answer::Allow => Response::FAN_ALLOW,
            Answer::Deny => Response::FAN_DENY,
        };
        match self
            .0
            .get_ref()
            .write_response(FanotifyResponse::new(event.fd()?, response))
        {
            // The opener was killed meanwhile.
            Err(Errno::ENOENT) => Ok(()),
            written => written.doing("answer", "a permission event"),
        }
    }
}

pub const UNSUPPORTED: &str = "this kernel has no fanotify permission events";

fn explained(errno: Errno) -> io::Error {
    io::Error::other(match errno {
        Errno::EINVAL | Errno::ENOSYS => UNSUPPORTED.into(),
        errno => format!("fanotify refuses a listener: {errno}"),
    })
}

pub struct Event(FanotifyEvent);

impl Event {
    /// Whether an open waits for its answer. Any other event tells of a close.
    pub fn is_held(&self) -> bool {
        self.0.mask().contains(MaskFlags::FAN_OPEN_PERM)
    }

    /// None for a process outside this PID namespace.
    pub fn pid(&self) -> Option<i32> {
        Some(self.0.pid()).filter(|pid| *pid != 0)
    }

    /// Where the folder is now, in the opener's mount namespace.
    pub fn path(&self) -> io::Result<PathBuf> {
        std::fs::read_link(format!("/proc/self/fd/{}", self.fd()?.as_raw_fd()))
    }

    fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        self.0
            .fd()
            .ok_or_else(|| io::Error::other("the event names no file"))
    }
}

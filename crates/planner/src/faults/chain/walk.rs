//! Goes from a process to the one that it waits for, and on from there.

use std::fmt;

use crate::model::{NodePath, Service, Trace, Wait, WaitKind, Waiter};

const LONGEST: usize = 8;
/// Of the processes that one wait could be for. With `LONGEST` it bounds the work.
const MOST_BRANCHES: usize = 4;

/// One process of a chain. Only the last can be without a wait.
#[derive(Clone, Copy)]
pub struct Link<'a> {
    pub waiter: &'a Waiter,
    pub wait: Option<&'a Wait>,
}

/// Which of a process's waits bear on the chain. An idle process has children, pipes and connections too.
#[derive(Clone, Copy, PartialEq)]
pub enum Following {
    /// It has one job and has not done it, so any wait may be the reason.
    AnyWait,
    /// It should be passing output on.
    Output,
    /// It may do many things, so only what blocks it counts.
    Blocks,
}

#[derive(Clone)]
pub struct Links<'a>(pub Vec<Link<'a>>);

impl<'a> Links<'a> {
    pub fn from(trace: &'a Trace, waiter: &'a Waiter, following: Following) -> Self {
        Self(Vec::new()).then(trace, waiter, following)
    }

    /// The same, for a first wait that the caller has chosen.
    pub fn through(trace: &'a Trace, waiter: &'a Waiter, wait: &'a Wait) -> Self {
        Self(Vec::new()).with(trace, waiter, Some(wait), Following::Blocks)
    }

    fn then(&self, trace: &'a Trace, waiter: &'a Waiter, following: Following) -> Self {
        let counts = |wait: &&Wait| match (following, waiter.service) {
            (Following::Output, _) if wait.kind == WaitKind::FullSocket => true,
            (_, Some(Service::Shim)) => wait.kind.is_a_block(),
            // Their threads also wait for other pods' files.
            (_, Some(_)) => wait.kind.is_a_halt(),
            (Following::AnyWait, None) => true,
            (Following::Output, None) => wait.kind <= WaitKind::FullPipe,
            (Following::Blocks, None) => wait.kind.is_a_block(),
        };
        // A child that reads from its parent says nothing about why that parent waits.
        let leads_on = |wait: &&Wait| {
            wait.kind.is_a_block()
                || wait.on.is_empty()
                || !wait.on.iter().all(|pid| self.has(*pid))
        };
        let wait = waiter.waits.iter().filter(counts).find(leads_on);
        self.with(trace, waiter, wait, following)
    }

    fn with(
        &self,
        trace: &'a Trace,
        waiter: &'a Waiter,
        wait: Option<&'a Wait>,
        following: Following,
    ) -> Self {
        let so_far = Self([&self.0[..], &[Link { waiter, wait }]].concat());
        let Some(wait) = wait.filter(|_| so_far.0.len() < LONGEST) else {
            return so_far;
        };
        let following = match wait.kind {
            WaitKind::FullPipe | WaitKind::FullSocket => Following::Output,
            WaitKind::Lock | WaitKind::LockedFile => Following::AnyWait,
            WaitKind::Child | WaitKind::EmptyPipe => following,
            _ => Following::Blocks,
        };
        let next = wait.on.iter().filter(|pid| !so_far.has(**pid));
        let branches: Vec<_> = next
            .filter_map(|pid| trace.processes.get(pid))
            .take(MOST_BRANCHES)
            .map(|next| so_far.then(trace, next, following))
            .collect();
        // Of equals, the first.
        let best = branches.into_iter().rev().max_by_key(Self::weight);
        best.unwrap_or(so_far)
    }

    /// A branch says more if something in it is blocked, and less if it stays among a pod's own processes.
    fn weight(&self) -> (usize, bool, usize) {
        let blocks = self.0.iter().filter(|link| link.is(WaitKind::is_a_block));
        (
            blocks.count(),
            self.end().waiter.pod.is_none(),
            self.0.len(),
        )
    }

    fn has(&self, pid: i32) -> bool {
        self.0.iter().any(|link| link.waiter.process.pid == pid)
    }

    pub fn end(&self) -> Link<'a> {
        self.0[self.0.len() - 1]
    }

    /// Each process with what it does, such as "waits for its child", which leads up to the next.
    pub fn clauses(&self) -> impl Iterator<Item = (&'a Waiter, String)> {
        let last = self.0.len() - 1;
        let clause = move |(index, link): (usize, &Link<'a>)| {
            let Some(wait) = link.wait else {
                return (link.waiter, idles(link.waiter));
            };
            let (does, towards) = words(wait);
            let towards = if index == last { "" } else { towards };
            (link.waiter, format!("{does}{towards}"))
        };
        self.0.iter().enumerate().map(clause)
    }
}

impl Link<'_> {
    pub fn is(self, kind: impl Fn(&WaitKind) -> bool) -> bool {
        self.wait.is_some_and(|wait| kind(&wait.kind))
    }
}

impl fmt::Display for Links<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (waiter, does)) in self.clauses().enumerate() {
            match index {
                0 => write!(f, "{waiter} {does}")?,
                _ => write!(f, " {waiter}, which {does}")?,
            }
        }
        Ok(())
    }
}

/// It leaves out whether the process runs or sleeps just now, since each change of the text is a new event.
fn idles(waiter: &Waiter) -> String {
    match waiter.service {
        Some(_) => "shows no wait that bears on this pod".into(),
        None => "waits for nothing else that the kernel shows".into(),
    }
}

/// What the process does, and the words that lead up to the one that it waits for.
fn words(wait: &Wait) -> (String, &'static str) {
    let with = |word: &str| {
        let phrase = |object: &NodePath| format!(" {word} {object}");
        wait.object.as_ref().map(phrase).unwrap_or_default()
    };
    match &wait.kind {
        WaitKind::Unreaped => ("has ended, and waits to be reaped".into(), " by"),
        WaitKind::Stopped => ("is stopped by a signal".into(), ""),
        WaitKind::Traced => ("is stopped by a tracer".into(), ","),
        WaitKind::Frozen => (format!("is frozen{}", with("in the cgroup")), ""),
        WaitKind::PidNamespace => (
            "cannot exit before the rest of its PID namespace".into(),
            ", which still has",
        ),
        WaitKind::Fanotify => (
            format!("waits for a fanotify verdict{}", with("on")),
            " from",
        ),
        WaitKind::Fuse => (format!("waits{} for a FUSE server", with("on")), ","),
        WaitKind::Kernel(channel) => (
            format!("is blocked at wait channel {channel}{}", with("on")),
            "",
        ),
        WaitKind::Lock => (format!("waits for a lock{}", with("on")), ", held by"),
        WaitKind::FullPipe => (
            format!("waits to write to a full pipe{}", with("at")),
            ", read by",
        ),
        WaitKind::FullSocket => (format!("can send no more{}", with("to")), ", a socket of"),
        WaitKind::UnreadRequest => (
            format!("has sent a request{} that is still unread", with("to")),
            " by",
        ),
        WaitKind::Child => ("waits for its child".into(), ""),
        WaitKind::EmptyPipe => (
            format!("waits to read from a pipe{}", with("at")),
            ", kept open by",
        ),
        WaitKind::FifoOpen => (
            format!(
                "waits for someone to open the other end of a FIFO{}",
                with("at")
            ),
            "",
        ),
        WaitKind::LockedFile => (
            format!("may be waiting for a lock{}", with("on")),
            ", held by",
        ),
        WaitKind::Connection => (
            format!("may be waiting for an answer{}", with("from")),
            ", served by",
        ),
    }
}

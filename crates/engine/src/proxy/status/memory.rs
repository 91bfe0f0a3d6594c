//! The last real status of each sandbox and container and how long it took, for as long as the runtime lists it.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::reason::Reason;
use super::timeouts::ResponseTimes;

/// Runtimes use 64 characters. A call about a longer ID than this is only relayed.
pub const MAX_ID: usize = 128;
/// Room for several thousand statuses of the usual size. Past it the oldest go.
pub const BUDGET: usize = 16 << 20;
const MAX_REPLY: usize = 1 << 20;
/// An entry's cost beside its reply: its ID, and its share of the table.
const OVERHEAD: usize = 384;
/// The kubelet lists every second, and reading a list delays it. An entry that stays longer is never believed alone.
pub const LIST_INTERVAL: Duration = Duration::from_secs(10);
/// How long a slow list speaks for a slow runtime. One that flaps has quick lists in between.
const SLOW_LIST_COUNTS: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Sandbox,
    Container,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Subject {
    pub kind: Kind,
    pub id: Arc<str>,
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {:?}",
            if self.kind == Kind::Sandbox {
                "sandbox"
            } else {
                "container"
            },
            self.id
        )
    }
}

#[derive(Default)]
pub struct Memory(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    /// By `Kind`.
    entries: [HashMap<Arc<str>, Entry>; 2],
    /// When the last whole list of each `Kind` ended.
    pruned: [Option<Instant>; 2],
    size: usize,
    clock: u64,
    /// How long the last answers took, the newest first.
    took: [Duration; 8],
    /// How long the slowest recent list took, and when it ended.
    slowest_list: Option<(Duration, Instant)>,
}

#[derive(Default)]
struct Entry {
    reply: Option<Bytes>,
    /// When the reply was asked for.
    asked: u64,
    /// When the subject was last known to exist.
    seen: u64,
    logged: Option<Reason>,
    took: [Duration; 2],
}

impl Entry {
    fn size(&self) -> usize {
        OVERHEAD + self.reply.as_ref().map_or(0, Bytes::len)
    }
}

impl Memory {
    /// A count that orders questions and lists.
    pub fn now(&self) -> u64 {
        self.tables().tick()
    }

    pub fn reply(&self, subject: &Subject) -> Option<Bytes> {
        self.tables().entries[subject.kind as usize]
            .get(&subject.id)?
            .reply
            .clone()
    }

    /// A reply that cannot be kept still ends the one before it. One that was overtaken is ignored.
    pub fn store(&self, subject: &Subject, asked: u64, reply: Option<Bytes>) {
        self.tables().update(subject, |entry| {
            if asked > entry.asked {
                entry.asked = asked;
                entry.reply = reply.filter(|reply| reply.len() <= MAX_REPLY);
            }
        });
    }

    pub fn forget(&self, subject: &Subject) {
        let mut tables = self.tables();
        let reply = tables.entries[subject.kind as usize]
            .get_mut(&subject.id)
            .and_then(|entry| entry.reply.take());
        tables.size -= reply.map_or(0, |reply| reply.len());
    }

    pub fn times(&self, subject: &Subject) -> ResponseTimes {
        let tables = self.tables();
        let own = tables.entries[subject.kind as usize]
            .get(&subject.id)
            .map(|entry| entry.took);
        ResponseTimes {
            runtime: tables
                .took
                .into_iter()
                .fold(tables.slowest_list(), Ord::max),
            subject: own.unwrap_or_default(),
        }
    }

    pub fn answered_in(&self, subject: &Subject, took: Duration) {
        let mut tables = self.tables();
        tables.took.rotate_right(1);
        tables.took[0] = took;
        tables.update(subject, |entry| entry.took = [took, entry.took[0]]);
    }

    pub fn listed_in(&self, took: Duration) {
        let mut tables = self.tables();
        if took >= tables.slowest_list() {
            tables.slowest_list = Some((took, Instant::now()));
        }
    }

    pub fn forget_times(&self, subject: &Subject) {
        if let Some(entry) = self.tables().entries[subject.kind as usize].get_mut(&subject.id) {
            entry.took = Default::default();
        }
    }

    /// Whether this differs from what was last logged of the subject. The kubelet may ask every second.
    pub fn is_news(&self, subject: &Subject, reason: Reason) -> bool {
        self.tables().update(subject, |entry| {
            entry.logged.replace(reason) != Some(reason)
        })
    }

    pub fn wants_a_list(&self, kind: Kind) -> bool {
        self.tables().pruned[kind as usize].is_none_or(|at| at.elapsed() >= LIST_INTERVAL)
    }

    /// The list that began at `began` has this ID.
    pub fn listed(&self, kind: Kind, id: &str, began: u64) {
        if let Some(entry) = self.tables().entries[kind as usize].get_mut(id) {
            entry.seen = entry.seen.max(began);
        }
    }

    /// That list was whole: drops what it lacked, unless that was seen since.
    pub fn list_ended(&self, kind: Kind, began: u64) {
        let mut tables = self.tables();
        tables.pruned[kind as usize] = Some(Instant::now());
        tables.retain(kind, |entry| entry.seen >= began);
    }

    #[cfg(test)]
    pub fn size(&self) -> usize {
        let tables = self.tables();
        assert_eq!(
            tables.size,
            tables
                .entries
                .iter()
                .flat_map(HashMap::values)
                .map(Entry::size)
                .sum::<usize>()
        );
        tables.size
    }

    fn tables(&self) -> MutexGuard<'_, Tables> {
        self.0.lock()
    }
}

impl Tables {
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn slowest_list(&self) -> Duration {
        self.slowest_list
            .filter(|(_, ended)| ended.elapsed() < SLOW_LIST_COUNTS)
            .map_or(Duration::ZERO, |it| it.0)
    }

    fn update<T>(&mut self, subject: &Subject, change: impl FnOnce(&mut Entry) -> T) -> T {
        let now = self.tick();
        let entry = self.entries[subject.kind as usize]
            .entry(subject.id.clone())
            .or_insert_with(|| {
                self.size += OVERHEAD;
                Entry::default()
            });
        self.size -= entry.size();
        entry.seen = now;
        let result = change(entry);
        self.size += entry.size();
        while self.size > BUDGET {
            self.drop_oldest();
        }
        result
    }

    /// An eighth at a time, so that a full memory does not cost a scan for each reply.
    fn drop_oldest(&mut self) {
        let mut ages: Vec<_> = self
            .entries
            .iter()
            .flat_map(HashMap::values)
            .map(|entry| entry.asked)
            .collect();
        let eighth = ages.len() / 8;
        let cut = *ages.select_nth_unstable(eighth).1;
        for kind in [Kind::Sandbox, Kind::Container] {
            self.retain(kind, |entry| entry.asked > cut);
        }
    }

    fn retain(&mut self, kind: Kind, keep: impl Fn(&Entry) -> bool) {
        let dropped = self.entries[kind as usize].extract_if(|_, entry| !keep(entry));
        self.size -= dropped.map(|(_, entry)| entry.size()).sum::<usize>();
    }
}

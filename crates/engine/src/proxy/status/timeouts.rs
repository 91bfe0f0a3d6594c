//! How long a status is waited for. No I/O.
//!
//! Waiting too little fails a call that would have succeeded. Waiting too long stalls every pod, because the kubelet
//! asks for one status after another and calls the node NotReady when a round takes 180 s.

use std::time::Duration;

/// The most that one slow answer earns. With the halving, a full node of hung IDs is passed within those 180 s.
pub const LONGEST: Duration = Duration::from_secs(45);
/// An answer may take this many times as long as the one that it is compared with.
const MARGIN: u32 = 3;
/// The shortest wait is the timeout divided by this.
const SHORTEST: u32 = 12;
/// A hang shortens others' plain waits for this many timeouts.
const RECENT: u32 = 10;
/// And their longer waits for as long as a round may take.
const ROUND: Duration = Duration::from_secs(180);

/// The basis of a timeout, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TimeoutBasis {
    Timeout,
    SlowRuntime,
    SlowSubject,
}

/// How long the runtime has lately taken.
#[derive(Clone, Copy, Default)]
pub struct ResponseTimes {
    /// The slowest of its last statuses and lists.
    pub runtime: Duration,
    /// Its last two answers about the subject, the newest first.
    pub subject: [Duration; 2],
}

#[derive(Clone, Copy)]
pub struct Timeouts {
    timeout: Duration,
    /// By `TimeoutBasis`: the calls that have lately outlasted a wait on that ground or a stronger one.
    hangs: [u32; 3],
}

impl Timeouts {
    /// `hangs` has the ground and the age of each call that nobody waits for any more.
    pub fn new(timeout: Duration, hangs: impl Iterator<Item = (TimeoutBasis, Duration)>) -> Self {
        let mut timeouts = Self {
            timeout,
            hangs: [0; 3],
        };
        for (basis, age) in hangs {
            timeouts.hangs[TimeoutBasis::Timeout as usize] += u32::from(age / RECENT < timeout);
            for weaker in [TimeoutBasis::SlowRuntime, TimeoutBasis::SlowSubject] {
                timeouts.hangs[weaker as usize] += u32::from(weaker <= basis && age < ROUND);
            }
        }
        timeouts
    }

    pub fn shortest(self) -> Duration {
        self.timeout / SHORTEST
    }

    /// `time_allowed` is the caller's own. A hang is noticed only if the wait ends before that.
    pub fn for_status(
        self,
        times: ResponseTimes,
        time_allowed: Duration,
    ) -> (Duration, TimeoutBasis) {
        let most = time_allowed - time_allowed / SHORTEST;
        let earned = |took: Duration| (took * MARGIN).min(LONGEST).min(most);
        let [last, before] = times.subject;
        // One very late answer may be a hang that ended. Two in a row are slowness.
        let own = earned(last).max((last.min(before) * MARGIN / 2).min(most));
        let plain = (
            self.halved(self.timeout, TimeoutBasis::Timeout)
                .max(self.shortest()),
            TimeoutBasis::Timeout,
        );
        let longer = [
            (earned(times.runtime), TimeoutBasis::SlowRuntime),
            (own, TimeoutBasis::SlowSubject),
        ];
        longer
            .map(|(wait, basis)| (self.halved(wait, basis), basis))
            .into_iter()
            .fold(plain, Ord::max)
    }

    pub fn for_list(self) -> Duration {
        self.halved(LONGEST, TimeoutBasis::SlowRuntime)
            .max(self.timeout)
    }

    /// The full wait for each of many hung pods would add up to a NotReady node.
    fn halved(self, wait: Duration, basis: TimeoutBasis) -> Duration {
        wait / 2_u32.saturating_pow(self.hangs[basis as usize])
    }
}

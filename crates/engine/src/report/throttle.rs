//! Keeps a fault that lasts from flooding the log and the API server.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use tokio::time::Instant;

/// Well within the hour that an event lives.
const REPEAT_AFTER: Duration = Duration::from_secs(5 * 60);
const REWORD_AFTER: Duration = Duration::from_secs(20);
/// As client-go's recorder: a burst for each object, then one in five minutes.
const BURST: u32 = 25;

#[derive(Default)]
pub struct Throttle {
    said: HashMap<u64, (Instant, u64)>,
    /// When each object's allowance is whole again.
    refilled: HashMap<u64, Instant>,
    pruned: Option<Instant>,
}

impl Throttle {
    pub fn is_news(&mut self, topic: &impl Hash, text: &str, now: Instant) -> bool {
        if self
            .pruned
            .is_none_or(|pruned| now - pruned >= REPEAT_AFTER)
        {
            self.said.retain(|_, (at, _)| now - *at < REPEAT_AFTER);
            self.refilled.retain(|_, at| *at > now);
            self.pruned = Some(now);
        }
        let topic = hash(topic);
        let text = hash(&text);
        let wait_after = |said: u64| {
            if said == text {
                REPEAT_AFTER
            } else {
                REWORD_AFTER
            }
        };
        let is_news = self
            .said
            .get(&topic)
            .is_none_or(|(at, said)| now - *at >= wait_after(*said));
        if is_news {
            self.said.insert(topic, (now, text));
        }
        is_news
    }

    pub fn admits(&mut self, object: &impl Hash, now: Instant) -> bool {
        let refilled = self.refilled.entry(hash(object)).or_insert(now);
        let next = (*refilled).max(now) + REPEAT_AFTER;
        let admitted = next <= now + REPEAT_AFTER * BURST;
        if admitted {
            *refilled = next;
        }
        admitted
    }
}

fn hash(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_fault_is_repeated_rarely_and_a_changed_one_sooner() {
        let mut throttle = Throttle::default();
        let start = Instant::now();
        let mut says =
            |seconds, text| throttle.is_news(&"topic", text, start + Duration::from_secs(seconds));
        assert_eq!(
            [
                says(0, "a"),
                says(1, "b"),
                says(60, "a"),
                says(61, "b"),
                says(360, "b"),
                says(361, "b")
            ],
            [true, false, false, true, false, true]
        );
    }

    #[test]
    fn an_object_gets_a_burst_and_then_a_trickle() {
        let mut throttle = Throttle::default();
        let start = Instant::now();
        assert_eq!(
            (0..100).filter(|_| throttle.admits(&"pod", start)).count(),
            25
        );
        assert!(throttle.admits(&"other", start));
        assert_eq!(
            (0..100)
                .filter(|_| throttle.admits(&"pod", start + REPEAT_AFTER))
                .count(),
            1
        );
    }
}

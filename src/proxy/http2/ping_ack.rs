//! Answers bandwidth probes slowly, so that the kubelet and the runtime send few.
//!
//! grpc-go pings when a message arrives, unless its last ping is still unanswered. That costs each side a write and a
//! wake-up for every call. All that it learns is how far to open its window for large messages.

use std::time::Duration;

use tokio::time::Instant;

use super::frame::{ACK, PING};
use super::outbox::Outbox;

/// Pings that keep alive or close a connection have other payloads.
pub const PROBE: [u8; 8] = [2, 4, 16, 16, 9, 14, 7, 7];
pub const WAIT: Duration = Duration::from_secs(1);
/// Half of the first window. Past it the peer's estimate matters.
pub const BULK: u64 = 32 << 10;

/// When the held answer is due, by the clock and by the bytes that were sent.
#[derive(Default)]
pub struct PingAcks(Option<(Instant, u64)>);

impl PingAcks {
    pub fn answer(&mut self, payload: [u8; 8], outbox: &mut Outbox) {
        match self.0 {
            None if payload == PROBE => self.0 = Some((Instant::now() + WAIT, outbox.total + BULK)),
            _ => outbox.frame(PING, ACK, 0, &payload),
        }
    }

    /// Sends the held answer if it is due. Otherwise it says when that will be.
    pub fn send_if_due(&mut self, outbox: &mut Outbox) -> Option<Instant> {
        if self.0.take_if(|(time, total)| outbox.total >= *total || Instant::now() >= *time).is_some() {
            outbox.frame(PING, ACK, 0, &PROBE);
        }
        self.0.map(|(time, _)| time)
    }
}

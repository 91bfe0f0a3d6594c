//! What the calls of one client share.

use std::sync::Arc;

use bytes::Bytes;
use h2::client::SendRequest;
use tokio::sync::{Mutex, Semaphore};

use super::limits::BUFFER_BUDGET;

/// How a call's response is read.
#[derive(Clone, Copy)]
pub enum Delivery {
    /// At the client's pace.
    Streamed,
    /// Whole and at once, by a layer.
    Buffered,
}

/// A client's connections to the runtime. Each is made on demand, and closes after the client and its last call.
///
/// Responses that the client does not read use up their connection's window. A layer that waits for a reply may hold a
/// pod's lock or a status probe that other clients wait for, so buffered replies have a connection of their own.
pub struct Link {
    streamed: Mutex<Option<SendRequest<Bytes>>>,
    buffered: Mutex<Option<SendRequest<Bytes>>>,
    /// One permit for each byte that the layers may still buffer.
    pub(super) budget: Arc<Semaphore>,
}

impl Default for Link {
    fn default() -> Self {
        Self {
            streamed: Mutex::default(),
            buffered: Mutex::default(),
            budget: Semaphore::new(BUFFER_BUDGET).into(),
        }
    }
}

impl Link {
    pub(super) fn connection(&self, delivery: Delivery) -> &Mutex<Option<SendRequest<Bytes>>> {
        match delivery {
            Delivery::Streamed => &self.streamed,
            Delivery::Buffered => &self.buffered,
        }
    }
}

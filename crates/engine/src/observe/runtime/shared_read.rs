//! Lets many reconciles share one costly read. However many ask, one read is under way at a time, so that a runtime which is
//! slow is not made slower. No I/O.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OnceCell;

pub struct SharedRead<T> {
    /// The result of the read that has not begun yet.
    next: Mutex<Arc<OnceCell<T>>>,
    reading: tokio::sync::Mutex<()>,
}

impl<T> Default for SharedRead<T> {
    fn default() -> Self {
        Self {
            next: Mutex::default(),
            reading: tokio::sync::Mutex::default(),
        }
    }
}

impl<T: Clone> SharedRead<T> {
    /// The result is of a read that began after this call, so it is as fresh as the caller's own would be.
    pub async fn get(&self, read: impl Future<Output = T>) -> T {
        let result = self.next.lock().clone();
        let when_free = || async {
            let _reading = self.reading.lock().await;
            *self.next.lock() = Arc::default();
            read.await
        };
        result.get_or_init(when_free).await.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::future::join_all;
    use tokio::time::{Instant, sleep, timeout};

    use super::*;

    /// Each asks at one second and gives up at another. It gets the second at which its read of ten began.
    async fn reads_begun(callers: &[(u64, u64)]) -> Vec<Option<u64>> {
        let shared = &SharedRead::default();
        let start = Instant::now();
        let read = || async move {
            let began = start.elapsed().as_secs();
            sleep(Duration::from_secs(10)).await;
            began
        };
        join_all(callers.iter().map(|&(asks, gives_up)| async move {
            sleep(Duration::from_secs(asks)).await;
            timeout(Duration::from_secs(gives_up - asks), shared.get(read()))
                .await
                .ok()
        }))
        .await
    }

    #[tokio::test(start_paused = true)]
    async fn those_who_ask_during_a_read_share_the_next() {
        let begun = reads_begun(&[0, 1, 5, 9, 11, 50].map(|asks| (asks, 99))).await;
        assert_eq!(begun, [0, 10, 10, 10, 20, 50].map(Some));
    }

    #[tokio::test(start_paused = true)]
    async fn a_caller_that_gives_up_takes_no_other_along() {
        assert_eq!(
            reads_begun(&[(0, 99), (1, 15), (2, 99)]).await,
            [Some(0), None, Some(15)]
        );
    }
}

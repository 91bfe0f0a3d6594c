//! Runs reads of the node's own disk and of `/proc` on a few threads, with a deadline.
//!
//! They should not block, but no reconcile may wait for ever if they do.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::Semaphore;

const READ_TIME: Duration = Duration::from_secs(30);
const THREADS: usize = 4;

#[derive(derive_new::new)]
pub struct Reader(#[new(value = "Arc::new(Semaphore::new(THREADS))")] Arc<Semaphore>);

impl Reader {
    pub async fn run<T: Send + 'static>(
        &self,
        read: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let read = async {
            let permit = self.0.clone().acquire_owned().await?;
            anyhow::Ok(tokio::task::spawn_blocking(move || (read(), permit).0).await??)
        };
        tokio::time::timeout(READ_TIME, read)
            .await
            .context("the node's own disk or /proc does not answer")?
    }
}

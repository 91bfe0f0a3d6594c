//! A proxy reconciles nothing until the node's agent, if it has one, stands by.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::store::agent;

/// An agent that is frozen or hung must not keep the proxy from repairing for good.
pub(super) async fn until_standing_by(run_dir: &std::path::Path) {
    let poll = async {
        while agent::is_acting(run_dir) {
            sleep(Duration::from_millis(50)).await;
        }
    };
    if timeout(Duration::from_secs(30), poll).await.is_err() {
        tracing::warn!("the agent on this node does not stand by, and is no longer waited for");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_proxy_waits_for_an_agent_but_not_for_ever() {
        let folder = tempfile::tempdir().unwrap();
        let began = tokio::time::Instant::now();
        until_standing_by(folder.path()).await;
        assert_eq!(began.elapsed(), Duration::ZERO);
        let _acting = agent::try_lock(folder.path(), agent::ACTING)
            .unwrap()
            .unwrap();
        until_standing_by(folder.path()).await;
        assert_eq!(began.elapsed().as_secs(), 30);
    }
}

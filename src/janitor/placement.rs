//! Safety rule 10: outside the runtime's mount and PID namespaces, what the janitor sees is not the node.

use std::time::{Duration, Instant};

use super::{Duty, Janitor};

/// The namespaces change only if the runtime restarts elsewhere.
const VERDICT_LASTS: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct Verdict {
    pub is_beside_the_runtime: bool,
    at: Instant,
}

impl Janitor {
    /// By the last verdict. Before the first, nothing is repaired.
    pub(super) fn may_repair(&self) -> bool {
        self.placement.lock().is_some_and(|verdict| verdict.is_beside_the_runtime)
    }

    pub(super) async fn in_runtime_namespaces(&self) -> bool {
        self.check_placement().await.is_ok()
    }

    /// While the runtime is down or dying the last verdict stands.
    pub(super) async fn check_placement(&self) -> anyhow::Result<()> {
        let last = *self.placement.lock();
        if self.duty != Duty::GuardOnly && last.is_none_or(|verdict| verdict.at.elapsed() >= VERDICT_LASTS) {
            match self.observer.shares_the_runtimes_namespaces().await {
                Ok(is_beside_the_runtime) => self.place(is_beside_the_runtime),
                Err(error) if last.is_none() => {
                    anyhow::bail!("the runtime at {}: {error}", self.observer.settings.runtime_socket.display())
                }
                Err(_) => {}
            }
        }
        anyhow::ensure!(self.may_repair(), "cri-janitor is outside the runtime's namespaces, and repairs nothing");
        Ok(())
    }

    fn place(&self, is_beside_the_runtime: bool) {
        let last = self.placement.lock().replace(Verdict { is_beside_the_runtime, at: Instant::now() });
        if !is_beside_the_runtime && last.is_none_or(|verdict| verdict.is_beside_the_runtime) {
            self.reporter.relay_only(
                "cri-janitor only relays and parks: it is not in the runtime's mount namespace, or not in its PID \
                 namespace. Run `cri-janitor doctor`.",
            );
        }
        self.metrics.set_relay_only(!is_beside_the_runtime);
        self.publish_policy();
    }
}

//! The moments of a pod's life cycle that the proxy offers. It knows nothing else of the janitor.

use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

use crate::cri::{Code, Method, Status};
use planner::model::PodRef;

/// The runtime's answer to a call.
pub trait Answer: Send {
    fn status(&self) -> Result<(), &Status>;

    /// For a stop or a removal. The kubelet takes NotFound for success.
    fn has_ended(&self) -> bool {
        self.status()
            .err()
            .is_none_or(|status| status.code() == Code::NotFound)
    }
}

/// Keeps volumes out of the kubelet's recursive delete. An error fails the call. `call` is sent when it is awaited.
pub trait VolumeHooks: Send + Sync + 'static {
    fn run_sandbox<A: Answer>(
        &self,
        pod: PodRef,
        call: impl Future<Output = A> + Send,
    ) -> impl Future<Output = Result<A>> + Send;
    fn before_create_container(&self, pod: PodRef) -> impl Future<Output = Result<()>> + Send;
    fn stop_sandbox<A: Answer>(
        &self,
        id: &str,
        call: impl Future<Output = A> + Send,
    ) -> impl Future<Output = Result<A>> + Send;
}

/// A call that ends a sandbox or a container.
#[derive(Clone, Copy, PartialEq)]
pub enum Teardown {
    StopSandbox,
    RemoveSandbox,
    StopContainer { grace: Duration },
    RemoveContainer,
}

/// Repairs around those calls. None can fail a call, and each returns in bounded time.
pub trait TeardownHooks: Send + Sync + 'static {
    fn before(&self, call: Teardown, id: &str) -> impl Future<Output = ()> + Send;
    /// The call has failed. True if something was repaired since it was `sent`, so that a retry may help.
    fn repair(&self, id: &str, error: &Status, sent: Instant) -> impl Future<Output = bool> + Send;
    fn retry_failed(&self, id: &str, error: &Status);
    fn after(
        &self,
        call: Teardown,
        id: &str,
        result: Result<(), Code>,
    ) -> impl Future<Output = ()> + Send;
    /// The runtime has a call about this container, sandbox or pod until the result is dropped.
    fn pending(&self, method: Method, subject: String) -> Box<dyn Send>;
    /// A status call has failed on the sandbox's netns file.
    fn repair_netns(&self, sandbox: &str) -> impl Future<Output = ()> + Send;
}

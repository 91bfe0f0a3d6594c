//! Counts calls, their errors, and the time that the layers below add to them.

use tokio::time::Instant;

use super::{Call, Next, Request, Watcher};
use crate::cri::{Code, Method};
use crate::report::Metrics;

pub fn layer(metrics: Metrics) -> impl tower::Layer<Next, Service = Next> {
    super::layer(move |request: Request, next: &Next| {
        let Call {
            method,
            received,
            deadline,
            ..
        } = request.call;
        metrics.call_began(method);
        let meter = Meter {
            metrics: metrics.clone(),
            method,
            deadline,
            code: None,
        };
        let response = next.run(request);
        Box::pin(async move {
            let mut response = response.await;
            meter.metrics.call_delayed(
                method,
                received.elapsed().saturating_sub(response.runtime_time),
            );
            response.watch(meter);
            response
        })
    })
}

/// Ends the call's count when it is dropped, which a cancelled call's is too.
struct Meter {
    metrics: Metrics,
    method: Method,
    deadline: Option<Instant>,
    code: Option<Code>,
}

impl Watcher for Meter {
    fn end(&mut self, code: Code) {
        self.code = Some(code);
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        // The caller's clock started a little before the proxy's.
        const SLACK: std::time::Duration = std::time::Duration::from_millis(50);
        let expired = || {
            self.deadline
                .is_some_and(|deadline| Instant::now() + SLACK >= deadline)
        };
        let code = match self.code {
            None | Some(Code::Cancelled) if expired() => Code::DeadlineExceeded,
            code => code.unwrap_or(Code::Cancelled),
        };
        self.metrics.call_ended(self.method, code);
    }
}

//! Wires the proxy's layers to a janitor, and does so again whenever a kubelet starts with other settings.

use std::convert::Infallible;
use std::io;

use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use engine::config::Settings;
use engine::janitor::{self, Janitor, KubeletStarts};
use engine::kubelet::follow::follow;
use engine::proxy::{self, Next};
use engine::report::Metrics;

#[derive(Clone, Copy)]
pub enum Duty {
    Repair,
    /// For when the janitor cannot be trusted.
    ParkOnly,
}

/// The janitor stops sweeping when this is dropped. It still serves the calls in flight.
pub struct Layers {
    settings: Settings,
    metrics: Metrics,
    duty: Duty,
    starts: KubeletStarts,
    current: watch::Sender<Next>,
    _sweeping: DropGuard,
}

impl Layers {
    pub fn start(settings: &Settings, metrics: &Metrics, duty: Duty) -> io::Result<Self> {
        let starts = follow();
        let (stack, sweeping) = wire(settings, metrics, duty, &starts)?;
        Ok(Self {
            settings: settings.clone(),
            metrics: metrics.clone(),
            duty,
            starts,
            current: watch::Sender::new(stack),
            _sweeping: sweeping,
        })
    }

    /// Hands each call to the layers that are current when it comes.
    pub fn stack(&self) -> Next {
        let current = self.current.subscribe();
        Next::new(move |request| current.borrow().run(request))
    }

    pub async fn follow_the_kubelet(mut self) -> Infallible {
        loop {
            self.settings = janitor::next_settings(&self.settings, self.starts.clone()).await;
            match wire(&self.settings, &self.metrics, self.duty, &self.starts) {
                Ok((stack, sweeping)) => {
                    self.current.send_replace(stack);
                    self._sweeping = sweeping;
                }
                Err(error) => {
                    tracing::error!(%error, "the old settings stay; run `systemctl reload cri-janitor`")
                }
            }
        }
    }
}

fn wire(
    settings: &Settings,
    metrics: &Metrics,
    duty: Duty,
    starts: &KubeletStarts,
) -> io::Result<(Next, DropGuard)> {
    let stop = CancellationToken::new();
    let stack = match duty {
        Duty::Repair => {
            let Janitor {
                policies,
                volumes,
                repairs,
            } = Janitor::start(settings, metrics, starts.clone(), stop.clone())?;
            proxy::stack(settings, metrics, policies, volumes, repairs)
        }
        Duty::ParkOnly => proxy::fallback(
            settings,
            metrics,
            janitor::parking_only(settings, metrics, stop.clone()),
        ),
    };
    Ok((stack, stop.drop_guard()))
}

//! The `serve` command.

use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::OptionFuture;
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::layers::{Duty, Layers};
use engine::config::{Config, Settings};
use engine::cri;
use engine::proxy::{self, Drain, Listener};
use engine::report::metrics::{self, Metrics};
use engine::service::handover::{self, Role};
use engine::service::{self, Record, logging};

/// A successor starts only once this process has gone, and after 30 s without a runtime the node is NotReady.
const DRAIN_LIMIT: Duration = Duration::from_secs(20);
/// Within the unit's TimeoutStopSec.
const SUPERVISED_DRAIN_LIMIT: Duration = Duration::from_secs(8);

pub fn run(args: &Config) -> Result<ExitCode> {
    let role = Role::of_this_process();
    // This comes before any thread, because `listenfd` edits the environment.
    let inherited = match role {
        Role::GoBetween => return handover::detach_successor().map(|()| ExitCode::SUCCESS),
        Role::Successor => Some(handover::inherited_listener()?),
        Role::First => listenfd::ListenFd::from_env()
            .take_unix_listener(0)?
            .map(OwnedFd::from),
    };
    logging::start();
    super::block_on(async {
        let server = Server::start(args, inherited, role);
        if role == Role::Successor {
            handover::answer_predecessor(server.as_ref().map(drop))?;
        }
        server?.run().await.map(|()| ExitCode::SUCCESS)
    })
}

struct Server {
    settings: Settings,
    listener: Listener,
    layers: Layers,
    metrics: Metrics,
    stops: Stops,
    /// Only under systemd.
    record: Option<Record>,
}

impl Server {
    fn start(args: &Config, inherited: Option<OwnedFd>, role: Role) -> Result<Self> {
        let mut record = service::is_supervised().then(|| match role {
            Role::Successor => Record::fresh(),
            _ => Record::after_start(),
        });
        let stops = Stops::listen(record.is_some())?;
        let mut settings = match (Settings::resolve(args), &mut record) {
            // A reload may fail, since the predecessor then goes on. A start may not.
            (Err(error), Some(record)) if role == Role::First => {
                record.relay_only = Some(format!("of an error in the {error:#}"));
                Settings::despite_errors(args)
            }
            (settings, _) => settings?,
        };
        let listener = match inherited {
            Some(socket) => Listener::adopt(socket, &settings.runtime_socket)?,
            None => Listener::bind(&settings.listen, &settings.runtime_socket)?,
        };
        if let Some(record) = &record {
            record.save();
        }

        // The janitor tries again, and reports a failure.
        let _ = settings.source.save();

        let metrics = Metrics::default();
        metrics
            .config_unusable
            .set(i64::from(settings.source.trouble().is_some()));
        let relay_only = record
            .as_ref()
            .and_then(|record| record.relay_only.as_ref());
        let status = match relay_only {
            None => "Relaying".to_owned(),
            Some(reason) => {
                let parks = if settings.policy.parks() {
                    ". Volumes are still parked"
                } else {
                    ""
                };
                let status = format!("Relaying only, with no repairs, because {reason}{parks}");
                tracing::error!(
                    "{status}. Remove the cause, then run `systemctl reload cri-janitor`"
                );
                metrics.relay_only.set(1);
                status
            }
        };
        let layers = Layers::start(
            &settings,
            &metrics,
            if relay_only.is_some() {
                Duty::ParkOnly
            } else {
                Duty::Repair
            },
        )?;
        let listen = settings.listen.display();
        let runtime = settings.runtime_socket.display();
        let mode = settings.policy.mode;
        tracing::info!(%listen, %runtime, %mode, version = env!("CARGO_PKG_VERSION"), "relaying");
        service::notify(&[NotifyState::Status(&status.replace('\n', " "))]);
        if role == Role::First {
            service::notify(&[NotifyState::Ready]);
        }
        Ok(Self {
            settings,
            listener,
            layers,
            metrics,
            stops,
            record,
        })
    }

    async fn run(self) -> Result<()> {
        let Self {
            settings,
            listener,
            layers,
            metrics,
            mut stops,
            record,
        } = self;
        let for_successor = listener.as_fd().try_clone_to_owned()?;
        let stack = layers.stack();
        // All of this is polled by the accept loop, and ends when the drain begins.
        let until_drain = async move {
            tokio::select! {
                drain = stops.await_drain(&for_successor, record.as_ref()) => drain,
                never = service::feed_watchdog() => match never {},
                never = metrics::serve(metrics, settings.metrics_address, cri::Client::new(&settings.listen)) => match never {},
                never = layers.follow_the_kubelet() => match never {},
            }
        };
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::select! {
            served = proxy::serve(listener, stack, until_drain) => Ok(served?),
            // The drain after a reload has no limit of its own.
            () = async { terminate.recv().await; tokio::time::sleep(DRAIN_LIMIT + Duration::from_secs(1)).await } => Ok(()),
        }
    }
}

/// The signals that end or replace this process.
struct Stops {
    terminate: Signal,
    interrupt: Signal,
    /// In a terminal SIGHUP keeps its usual meaning.
    reload: Option<Signal>,
}

impl Stops {
    fn listen(supervised: bool) -> Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            reload: supervised
                .then(|| signal(SignalKind::hangup()))
                .transpose()?,
        })
    }

    async fn await_drain(&mut self, listener: &OwnedFd, record: Option<&Record>) -> Drain {
        loop {
            let reload = OptionFuture::from(self.reload.as_mut().map(Signal::recv));
            tokio::select! {
                _ = self.terminate.recv() => break,
                _ = self.interrupt.recv() => break,
                Some(_) = reload => {}
            }
            match handover::hand_over(listener).await {
                Ok(successor) => {
                    tracing::info!(successor, "handed over; finishing the calls in flight");
                    return Drain::Fully;
                }
                Err(error) => {
                    tracing::error!(
                        "the reload failed, so this process goes on serving: {error:#}"
                    );
                    if let Some(record) = record {
                        record.save();
                    }
                }
            }
        }
        tracing::info!("draining");
        if record.is_none() {
            return Drain::Within(DRAIN_LIMIT);
        }
        Record::clear();
        service::notify(&[NotifyState::Stopping]);
        Drain::Within(SUPERVISED_DRAIN_LIMIT)
    }
}

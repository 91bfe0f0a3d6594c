//! The `agent` command.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::block_on;
use engine::config::{Config, Settings};
use engine::report::metrics::{self, Metrics};
use engine::service::{logging, pod};
use engine::{cri, janitor};

pub fn run(args: Config) -> Result<ExitCode> {
    if pod::is_away_from_the_host()? && !pod::is_supervised() {
        return block_on(pod::supervise());
    }
    let args = if pod::is_supervised() {
        pod::enter_host_with(args)?
    } else {
        args
    };
    logging::start();
    let mut settings = Settings::resolve(&args)?;
    // An agent that stands by never reloads. One that acts tries again, and reports a failure.
    let _ = settings.source.save();
    block_on(async {
        let metrics = Metrics::default();
        let stop = CancellationToken::new();
        let proxy = watch::Sender::new(None);
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let until_stopped = async {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            stop.cancel();
            std::future::pending::<Infallible>().await
        };
        tokio::select! {
            ended = janitor::agent::run(&settings, &metrics, &proxy, &stop) => ended.map(|()| ExitCode::SUCCESS),
            never = serve_metrics(&settings, &metrics, proxy.subscribe()) => match never {},
            never = until_stopped => match never {},
        }
    })
}

/// While a proxy runs, its metrics are served in place of the agent's. If it wants this very port, it gets it.
async fn serve_metrics(
    settings: &Settings,
    metrics: &Metrics,
    mut proxy: watch::Receiver<Option<SocketAddr>>,
) -> Infallible {
    let address = settings.metrics_address;
    let is_taken =
        |proxy: &Option<SocketAddr>| proxy.is_some_and(|its| its.port() == address.port());
    loop {
        let _ = proxy.wait_for(|proxy| !is_taken(proxy)).await;
        let serve = metrics::serve_or_forward(
            metrics.clone(),
            address,
            cri::Client::new(&settings.runtime_socket),
            proxy.clone(),
        );
        tokio::select! {
            never = serve => match never {},
            _ = proxy.wait_for(is_taken) => {}
        }
    }
}

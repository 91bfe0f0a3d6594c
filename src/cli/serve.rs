//! The `serve` command.

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use crate::config::{NodeArgs, Settings};
use crate::proxy::{self, Drain, Listener};

/// A successor starts only once this process has gone, and after 30 s without a runtime the node is NotReady.
const DRAIN_LIMIT: Duration = Duration::from_secs(20);

pub fn run(args: &NodeArgs) -> Result<ExitCode> {
    start_logging();
    let settings = Settings::resolve(args)?;
    let runtime = super::runtime()?;
    let served = runtime.block_on(serve(&settings));
    // A thread may be blocked on a hung mount, and must not hold up the exit.
    runtime.shutdown_background();
    served.map(|()| ExitCode::SUCCESS)
}

async fn serve(settings: &Settings) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let listener = Listener::bind(&settings.listen, &settings.runtime_socket)?;
    tracing::info!(
        listen = %settings.listen.display(),
        runtime = %settings.runtime_socket.display(),
        mode = %settings.policy.mode,
        version = env!("CARGO_PKG_VERSION"),
        "relaying"
    );
    let shutdown = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("draining");
        Drain::Within(DRAIN_LIMIT)
    };
    Ok(proxy::serve(listener, proxy::stack(settings), shutdown).await?)
}

fn start_logging() {
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy())
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .init();
}

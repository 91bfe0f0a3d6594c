//! The way to the API server, and how its answers are read.

mod errors;
pub mod lenient;
pub mod route;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

pub use errors::{brief, is_conflict, is_refusal, unless_gone};

/// An operator's own access to the cluster, found as kubectl finds it. Its plugin may ask for a password, so it runs
/// on the terminal and takes its time.
pub async fn operator_client(
    kubeconfig: Option<PathBuf>,
    context: Option<String>,
) -> Result<Client> {
    let options = KubeConfigOptions {
        context,
        ..KubeConfigOptions::default()
    };
    let usual = async { route::load(Kubeconfig::read()?, &options).await };
    let mut config = match kubeconfig {
        Some(file) => route::load(Kubeconfig::read_from(file)?, &options).await?,
        None if options.context.is_some() => usual.await?,
        None => (usual
            .await
            .or_else(|error| Config::incluster().map_err(|_| error)))
        .context("no cluster is known; pass --kubeconfig")?,
    };
    // No command may hang on a connection that died, so their watches are shorter than this.
    config.read_timeout = Some(Duration::from_secs(60));
    route::client(config)
}

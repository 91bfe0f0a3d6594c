//! `status --all-nodes`, which is `kubectl janitor status --all-namespaces`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use crate::cli::output::{Output, exit_code};
use cluster::api::{Api, REQUEST_TIMEOUT};
use cluster::client::operator_client;
use cluster::kubectl::Kubectl;
use cluster::status::{Report, Scope, Snapshot};

pub async fn run(
    kubeconfig: Option<PathBuf>,
    context: Option<String>,
    output: Output,
) -> Result<ExitCode> {
    let kubectl = Kubectl::new(kubeconfig.as_deref(), context.as_deref());
    let api = Api::new(operator_client(kubeconfig, context).await?, REQUEST_TIMEOUT);
    let snapshot = Snapshot::load(&api, &Scope::default()).await?;
    let report = Report::new(&snapshot, &kubectl, api.now());
    output.show(&report, Report::text)?;
    Ok(exit_code(!report.is_all_well()))
}

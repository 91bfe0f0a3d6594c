//! Runs a command of cri-janitor in a node's agent pod, through `kubectl exec`. That right is root on the node.

use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, bail, ensure};

use crate::output::Output;
use crate::{Session, arguments};
use cluster::api::Query;
use cluster::chain::{self, Kind, Target, check_name};
use cluster::object::Object;

const AGENT: &str = "app.kubernetes.io/name=cri-janitor,app.kubernetes.io/component=agent";

pub async fn log(session: &Session, log: &arguments::Log) -> Result<ExitCode> {
    let filters = [
        ("pod", &log.pod),
        ("since", &log.since),
        ("until", &log.until),
    ];
    let filters = filters
        .into_iter()
        .filter_map(|(flag, value)| Some(format!("--{flag}={}", value.as_ref()?)));
    let words = ["log".into(), format!("--tail={}", log.tail)]
        .into_iter()
        .chain(filters);
    in_agent(session, &log.node, &Vec::from_iter(words)).await
}

pub async fn explain(
    session: &Session,
    target: &Target,
    explain: &arguments::Explain,
) -> Result<ExitCode> {
    ensure!(
        target.kind == Kind::Pod,
        "--exec, --node and --bundle are only for a pod"
    );
    let names_a_namespace =
        session.global.namespace.is_some() || target.namespace != session.api.default_namespace();
    let (node, pod) = match &explain.node {
        Some(node) if names_a_namespace => (
            node.clone(),
            format!("{}/{}", target.namespace, target.name),
        ),
        Some(node) => (node.clone(), target.name.clone()),
        None => {
            let pod = chain::explain(&session.api, &session.kubectl, target)
                .await?
                .object;
            (pod.node.context("the pod has no node")?, pod.uid)
        }
    };
    check_name(pod.split('/').next().unwrap_or_default())?;
    let bundle = explain.bundle.then(|| "--bundle=-".into());
    in_agent(
        session,
        &node,
        &Vec::from_iter(["explain".into(), pod].into_iter().chain(bundle)),
    )
    .await
}

/// Only the release's namespace is searched, since anyone can give a pod the agent's labels.
pub async fn in_agent(
    Session { api, global, .. }: &Session,
    node: &str,
    words: &[String],
) -> Result<ExitCode> {
    check_name(node)?;
    let output = match global.output {
        Output::Text | Output::Wide => "--output=text",
        Output::Json => "--output=json",
        Output::Yaml => bail!("a command in the agent's pod prints text or json, and no yaml"),
    };
    let namespace = &global.agent_namespace;
    let query = Query::core("pods")
        .within(namespace.as_str())
        .labels(Some(AGENT.into()))
        .fields(format!("spec.nodeName={node},status.phase=Running"));
    let agents = api.list(&query).await?;
    let agent = agents.first().with_context(|| {
        format!("no agent runs on node {node:?} in namespace {namespace:?}; see --agent-namespace")
    })?;
    let mut kubectl = Command::new("kubectl");
    if let Some(file) = &global.kubeconfig {
        kubectl.arg("--kubeconfig").arg(file);
    }
    kubectl
        .args(
            global
                .context
                .iter()
                .map(|name| format!("--context={name}")),
        )
        .args([
            "exec",
            "--namespace",
            namespace,
            agent.name(),
            "--",
            "/usr/bin/cri-janitor",
        ])
        .args(words)
        .arg(output);
    // A credential plugin may ask for a password.
    let done = kubectl
        .stdin(Stdio::inherit())
        .stdout(Stdio::inherit())
        .output()
        .context("cannot run kubectl")?;
    // The exit code is part of the answer, and kubectl's remark on it is not.
    String::from_utf8_lossy(&done.stderr)
        .lines()
        .filter(|line| !line.starts_with("command terminated with"))
        .for_each(|line| eprintln!("{line}"));
    let code = done.status.code().and_then(|code| u8::try_from(code).ok());
    Ok(code.map_or(ExitCode::FAILURE, ExitCode::from))
}

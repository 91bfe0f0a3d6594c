//! `kubectl janitor`: runs a command of cri-janitor in the agent's pod on the right node. Every request goes through
//! kubectl, so it has the operator's own credentials and rights.

use std::io::{IsTerminal, Write, stdout};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use serde_json::{Value, json};

const AGENT: &str = "app.kubernetes.io/name=cri-janitor,app.kubernetes.io/component=agent";
const PROBLEMS_FOUND: u8 = 3;

/// Tells why pods are stuck in Terminating, for any node on which cri-janitor's agent runs
#[derive(Parser)]
#[command(name = "kubectl-janitor", bin_name = "kubectl janitor", version)]
#[command(
    after_help = "Exit codes: 0 all is well, 1 the command failed, 2 bad usage, 3 it found problems."
)]
struct Cli {
    /// The format of the report
    #[arg(short, long, global = true, default_value = "text", value_parser = ["text", "json"])]
    output: String,
    /// The namespace of the Helm release
    #[arg(
        long,
        global = true,
        value_name = "NAME",
        default_value = "cri-janitor"
    )]
    agent_namespace: String,
    /// As for kubectl
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<String>,
    /// As for kubectl
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    #[command(subcommand)]
    question: Question,
}

#[derive(Subcommand)]
enum Question {
    /// Show which nodes have stuck pods, or all that is stuck on one node
    Status { node: Option<String> },
    /// Show what blocks a pod, who holds it, and whether a force delete is safe
    Explain {
        /// NAME or NAMESPACE/NAME
        pod: String,
        /// The pod's namespace [default: kubectl's]
        #[arg(short, long)]
        namespace: Option<String>,
        /// The node to ask, for a pod that is gone from the API
        #[arg(long)]
        node: Option<String>,
        /// Print all that is known instead, as JSON for a bug report, with no secret in it
        #[arg(long)]
        bundle: bool,
    },
    /// Show what was done on a node
    Log {
        node: String,
        /// Only for this pod: NAME, NAMESPACE/NAME or UID
        #[arg(long)]
        pod: Option<String>,
        /// Only from this time on: an age such as 2h, or a time such as 2026-01-31T03:00Z
        #[arg(long, value_name = "TIME")]
        since: Option<String>,
        /// Only up to this time
        #[arg(long, value_name = "TIME")]
        until: Option<String>,
        /// How many of the latest actions to show
        #[arg(long, value_name = "COUNT", default_value_t = 50)]
        tail: usize,
    },
}

fn main() -> ExitCode {
    Cli::parse().answer().unwrap_or_else(|error| {
        eprintln!("kubectl janitor: {error:#}");
        ExitCode::FAILURE
    })
}

impl Cli {
    fn answer(&self) -> Result<ExitCode> {
        match &self.question {
            Question::Status { node: None } => self.show_nodes(),
            Question::Status { node: Some(node) } => self.ask(node, "status", &[]),
            Question::Log {
                node,
                pod,
                since,
                until,
                tail,
            } => {
                let filters = [("pod", pod), ("since", since), ("until", until)].into_iter();
                let filters = filters
                    .filter_map(|(flag, value)| Some(format!("--{flag}={}", value.as_ref()?)));
                self.ask(
                    node,
                    "log",
                    &Vec::from_iter(filters.chain([format!("--tail={tail}")])),
                )
            }
            Question::Explain {
                pod,
                namespace,
                node,
                bundle,
            } => {
                let (node, pod) = self.locate(pod, namespace.as_deref(), node.as_deref())?;
                let bundle = bundle.then(|| "--bundle=-".into());
                self.ask(
                    &node,
                    "explain",
                    &Vec::from_iter(bundle.into_iter().chain(["--".into(), pod])),
                )
            }
        }
    }

    /// The pod's node, and a name for it that the node understands.
    fn locate(
        &self,
        pod: &str,
        namespace: Option<&str>,
        node: Option<&str>,
    ) -> Result<(String, String)> {
        let pod = pod.strip_prefix("pod/").unwrap_or(pod);
        let (namespace, name) = pod
            .split_once('/')
            .map_or((namespace, pod), |(namespace, name)| {
                (Some(namespace), name)
            });
        if let Some(node) = node {
            return Ok((
                node.into(),
                namespace.map_or(name.into(), |namespace| format!("{namespace}/{name}")),
            ));
        }
        let found = self.get(&[
            &format!("pod/{name}"),
            &format!("--namespace={}", namespace.unwrap_or_default()),
        ]);
        let found = found.context("if the pod is gone from the API, name its node with --node")?;
        let node = found["spec"]["nodeName"]
            .as_str()
            .context("the pod has no node")?;
        Ok((
            node.into(),
            format!("{}/{name}", text(&found["metadata"]["namespace"])),
        ))
    }

    /// Only the release's namespace is searched, since anyone can give a pod the agent's labels.
    fn ask(&self, node: &str, command: &str, arguments: &[String]) -> Result<ExitCode> {
        let namespace = format!("--namespace={}", self.agent_namespace);
        let running = format!("--field-selector=spec.nodeName={node},status.phase=Running");
        let agents = self.get(&["pods", &namespace, &running, &format!("--selector={AGENT}")])?;
        let agent = agents["items"][0]["metadata"]["name"]
            .as_str()
            .with_context(|| {
                format!(
                    "no agent runs on node {node:?} in namespace {:?}; see --agent-namespace",
                    self.agent_namespace
                )
            })?;
        let mut exec = self.kubectl();
        exec.args([
            "exec",
            &namespace,
            agent,
            "--",
            "/usr/bin/cri-janitor",
            command,
            "--output",
            &self.output,
        ]);
        let done = exec
            .args(arguments)
            .stdout(Stdio::inherit())
            .output()
            .context("cannot run kubectl")?;
        // The exit code is part of the answer, and kubectl's remark on it is not.
        let complaints = String::from_utf8_lossy(&done.stderr);
        complaints
            .lines()
            .filter(|line| !line.starts_with("command terminated with"))
            .for_each(|line| eprintln!("{line}"));
        Ok(done
            .status
            .code()
            .and_then(|code| u8::try_from(code).ok())
            .map_or(ExitCode::FAILURE, ExitCode::from))
    }

    /// From the condition that the agent or the proxy keeps on each node.
    fn show_nodes(&self) -> Result<ExitCode> {
        let row = |node: &Value| {
            let conditions = || {
                node["status"]["conditions"]
                    .as_array()
                    .into_iter()
                    .flatten()
            };
            let of = |kind: &str| {
                conditions()
                    .find(|it| it["type"] == kind)
                    .cloned()
                    .unwrap_or_default()
            };
            let ready = of("Ready")["status"] == "True";
            let stuck = of("TeardownStuck");
            json!({"name": node["metadata"]["name"], "ready": ready, "condition": stuck["status"], "message": stuck["message"]})
        };
        let nodes: Vec<_> = self.get(&["nodes"])?["items"]
            .as_array()
            .into_iter()
            .flatten()
            .map(row)
            .collect();
        let describe = |node: &Value| match (node["ready"] == true, node["condition"].as_str()) {
            (false, _) => Some("not Ready, so nothing there can confirm a pod's end".into()),
            (_, None) => Some("cri-janitor does not report".into()),
            (_, Some("False")) => None,
            _ => Some(text(&node["message"])),
        };
        let mut lines: Vec<_> = nodes
            .iter()
            .filter_map(|it| Some(format!("{}: {}", text(&it["name"]), describe(it)?)))
            .collect();
        lines.push(format!(
            "{} of {} nodes have no stuck pod.",
            nodes.len() - lines.len(),
            nodes.len()
        ));
        let report = if self.output == "json" {
            format!("{:#}", json!({"format": 1, "nodes": nodes}))
        } else {
            lines.join("\n")
        };
        let _ = writeln!(stdout(), "{report}");
        let is_any_stuck = nodes.iter().any(|node| node["condition"] == "True");
        if is_any_stuck && stdout().is_terminal() {
            eprintln!("`kubectl janitor explain POD` tells more.");
        }
        Ok(if is_any_stuck {
            PROBLEMS_FOUND.into()
        } else {
            ExitCode::SUCCESS
        })
    }

    fn get(&self, arguments: &[&str]) -> Result<Value> {
        let done = self
            .kubectl()
            .args(["get", "--output=json"])
            .args(arguments)
            .output()
            .context("cannot run kubectl")?;
        ensure!(
            done.status.success(),
            "{}",
            String::from_utf8_lossy(&done.stderr).trim()
        );
        serde_json::from_slice(&done.stdout).context("kubectl's answer is not JSON")
    }

    fn kubectl(&self) -> Command {
        let mut kubectl = Command::new("kubectl");
        kubectl.args(
            self.kubeconfig
                .iter()
                .map(|file| format!("--kubeconfig={file}")),
        );
        // A credential plugin may ask for a password.
        kubectl
            .args(self.context.iter().map(|name| format!("--context={name}")))
            .stdin(Stdio::inherit());
        kubectl
    }
}

/// With nothing left in it that a terminal would obey.
fn text(value: &Value) -> String {
    value
        .as_str()
        .unwrap_or_default()
        .replace(char::is_control, " ")
}

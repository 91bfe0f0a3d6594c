//! Checks of a node's set-up. They change nothing.

mod api;
mod host;
mod path;

use std::io;

use serde::Serialize;

use engine::config::{Config, Settings};
use engine::kubelet::Kubelet;
use engine::service::Record;
use engine::store::{AgentStatus, ProxyStatus};

#[rustfmt::skip]
const NEED_ROOT: [&str; 12] = [
    "runtime", "proxy", "kubelet-endpoint", "kubelet-version", "kubelet-root", "mount-namespace", "mount-propagation",
    "may-detach-mounts", "cgroups", "guard", "api-server", "api-rights",
];

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Warn,
    Fail,
    /// An earlier failure keeps this check from being made.
    Skip,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    #[serde(flatten)]
    pub outcome: Outcome,
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub status: Verdict,
    pub detail: String,
    /// Present with every warning and failure.
    pub fix: Option<String>,
}

fn ok(detail: impl Into<String>) -> Outcome {
    Outcome {
        status: Verdict::Ok,
        detail: detail.into(),
        fix: None,
    }
}

fn skip(detail: &str) -> Outcome {
    Outcome {
        status: Verdict::Skip,
        detail: detail.into(),
        fix: None,
    }
}

fn warn(detail: impl Into<String>, fix: impl Into<String>) -> Outcome {
    Outcome {
        status: Verdict::Warn,
        detail: detail.into(),
        fix: Some(fix.into()),
    }
}

fn fail(detail: impl Into<String>, fix: impl Into<String>) -> Outcome {
    Outcome {
        status: Verdict::Fail,
        detail: detail.into(),
        fix: Some(fix.into()),
    }
}

impl Check {
    pub fn failed(&self) -> bool {
        self.outcome.status == Verdict::Fail
    }

    /// With the other failures the proxy still relays and does some good, or installing it is the fix.
    pub fn forbids_install(&self) -> bool {
        self.failed()
            && [
                "privileges",
                "config",
                "runtime",
                "mount-namespace",
                "kubelet-root",
            ]
            .contains(&self.name)
    }
}

pub async fn examine(args: &Config) -> Vec<Check> {
    let (settings, config) = match Settings::resolve(args) {
        Ok(settings) => {
            let outcome = match settings.source.trouble() {
                None => ok(mode(&settings)),
                // An installation would write over what it holds.
                Some(trouble) if settings.source.is_partial() => fail(trouble, "correct the file"),
                Some(trouble) => warn(
                    trouble,
                    "put the file back, or run `cri-janitor install` to write it again",
                ),
            };
            (settings, outcome)
        }
        Err(error)
            if error.downcast_ref().is_some_and(|error: &io::Error| {
                error.kind() == io::ErrorKind::PermissionDenied
            }) =>
        {
            (Settings::despite_errors(args), skip("needs root"))
        }
        Err(error) => {
            let fix =
                "correct the file, then run `systemctl reload cri-janitor` if it is installed";
            (
                Settings::despite_errors(args),
                fail(format!("{error:#}"), fix),
            )
        }
    };
    if !nix::unistd::geteuid().is_root() {
        // To anyone else the sockets and the kubelet's process look absent.
        return checks(config, NEED_ROOT.map(|_| skip("needs root")));
    }
    let kubelet = Kubelet::find().ok().flatten();
    let service = Record::current();
    let kubelet = kubelet.as_ref();
    let service = service.as_ref();
    let (runtime, proxy, (api_server, api_rights)) = tokio::join!(
        path::runtime(&settings),
        path::proxy(&settings, kubelet, service),
        api::examine(&settings)
    );
    let others = [
        runtime,
        proxy,
        path::kubelet_endpoint(&settings, kubelet),
        path::kubelet_version(kubelet).await,
        path::kubelet_root(&settings, kubelet),
        host::mount_namespace(&settings, service).await,
        host::mount_propagation(&settings, kubelet),
        host::may_detach_mounts(),
        host::cgroups(),
        host::guard(&settings),
        api_server,
        api_rights,
    ];
    checks(config, others)
}

fn checks(config: Outcome, others: [Outcome; NEED_ROOT.len()]) -> Vec<Check> {
    let all = [("privileges", host::privileges()), ("config", config)]
        .into_iter()
        .chain(NEED_ROOT.into_iter().zip(others));
    all.map(|(name, outcome)| Check { name, outcome }).collect()
}

/// A flag, or a file that the service has not read, can make the running one another than the file's.
fn mode(settings: &Settings) -> String {
    let proxy = ProxyStatus::current(&settings.run_dir()).map(|proxy| ("proxy", proxy.mode));
    let running =
        proxy.or_else(|| Some(("agent", AgentStatus::current(&settings.run_dir())?.mode)));
    match (running, settings.policy.mode) {
        (None, mode) => format!("mode {mode}"),
        (Some((who, running)), mode) if running == mode => {
            format!("mode {mode}, in which the {who} runs")
        }
        (Some((who, running)), mode) => {
            format!("the {who} runs in mode {running}, though these settings say {mode}")
        }
    }
}

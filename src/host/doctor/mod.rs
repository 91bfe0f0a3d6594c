//! Checks of a node's set-up. They change nothing.

mod api;
mod host;
mod path;

use serde::Serialize;

use crate::config::{Config, Settings};
use crate::kubelet::Kubelet;
use crate::service::Record;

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
    Outcome { status: Verdict::Ok, detail: detail.into(), fix: None }
}

fn skip(detail: &str) -> Outcome {
    Outcome { status: Verdict::Skip, detail: detail.into(), fix: None }
}

fn warn(detail: impl Into<String>, fix: impl Into<String>) -> Outcome {
    Outcome { status: Verdict::Warn, detail: detail.into(), fix: Some(fix.into()) }
}

fn fail(detail: impl Into<String>, fix: impl Into<String>) -> Outcome {
    Outcome { status: Verdict::Fail, detail: detail.into(), fix: Some(fix.into()) }
}

impl Check {
    pub fn failed(&self) -> bool {
        self.outcome.status == Verdict::Fail
    }

    /// With the other failures the proxy still relays and does some good, or installing it is the fix.
    pub fn forbids_install(&self) -> bool {
        self.failed() && ["privileges", "config", "runtime", "mount-namespace", "kubelet-root"].contains(&self.name)
    }
}

pub async fn examine(args: &Config) -> Vec<Check> {
    let (settings, config) = match Settings::resolve(args) {
        Ok(settings) => {
            let outcome = match settings.source.trouble() {
                None => ok(format!("mode {}", settings.policy.mode)),
                // An installation would write over what it holds.
                Some(trouble) if settings.source.is_partial() => fail(trouble, "correct the file"),
                Some(trouble) => warn(trouble, "put the file back, or run `cri-janitor install` to write it again"),
            };
            (settings, outcome)
        }
        Err(error) => {
            let fix = "correct the file, then run `systemctl reload cri-janitor` if it is installed";
            (Settings::salvaged(args), fail(format!("{error:#}"), fix))
        }
    };
    let (kubelet, service) = (Kubelet::find().ok().flatten(), Record::current());
    let (kubelet, service) = (kubelet.as_ref(), service.as_ref());
    let (runtime, proxy, (api_server, api_rights)) =
        tokio::join!(path::runtime(&settings), path::proxy(&settings, kubelet, service), api::examine(&settings));
    [
        ("privileges", host::privileges()),
        ("config", config),
        ("runtime", runtime),
        ("proxy", proxy),
        ("kubelet-endpoint", path::kubelet_endpoint(&settings, kubelet)),
        ("kubelet-version", path::kubelet_version(kubelet).await),
        ("kubelet-root", path::kubelet_root(&settings, kubelet)),
        ("mount-namespace", host::mount_namespace(&settings, service).await),
        ("mount-propagation", host::mount_propagation(&settings, kubelet)),
        ("may-detach-mounts", host::may_detach_mounts()),
        ("cgroups", host::cgroups()),
        ("api-server", api_server),
        ("api-rights", api_rights),
    ]
    .into_iter()
    .map(|(name, outcome)| Check { name, outcome })
    .collect()
}

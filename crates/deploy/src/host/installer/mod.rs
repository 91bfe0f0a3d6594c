//! The installer's pod: it brings the host to its node's desired state. Its own end changes nothing there.

mod node_watch;

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kube::api::{ObjectMeta, Patch};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::health;
use crate::host::install::{self, Effect, Options, Unfit, off_switch, undo};
use crate::rollout::manifests::CONFIG_VARIABLE;
use crate::rollout::marks::{Blame, DesiredState, Goal, Marks, Progress, REPORT, Report};
use engine::apiserver::is_conflict;
use engine::config::{Config, Settings};
use engine::service::pod::{enter_host, keep_in_reach};
use engine::store::files;

/// In the pod's own filesystem, for the probes. It is empty unless the node is installed.
const READY_FILE: &str = "/dev/shm/installed";
const CONFIG_FILE: &str = "/dev/shm/config.toml";
const CHECK_HOST_EVERY: Duration = Duration::from_secs(2);
/// It reads all of `/proc`.
const CHECK_DRIFT_EVERY: Duration = Duration::from_secs(20);
const PUBLISH_LIMIT: Duration = Duration::from_secs(30);

/// The readiness probe: the desired state is reached, and the proxy relays.
pub fn readiness() -> Result<impl Future<Output = Result<()>>> {
    ensure!(
        files::read(READY_FILE)?.is_some_and(|mark| !mark.is_empty()),
        "not installed; see this pod's log"
    );
    enter_host()?;
    Ok(async {
        health::probe(&Settings::despite_errors(&Config::default()).listen)
            .await
            .map(drop)
    })
}

pub struct Installer {
    name: String,
    node: String,
    options: Options,
    fingerprint: String,
    ready: File,
    /// The config file that the rollout brings, if it has one.
    config: Option<PathBuf>,
    /// Of the last desired state that this process has carried out.
    outcome: Option<Report>,
    /// What the last check for drift has found, if there was one since then.
    bypass: Option<Option<PathBuf>>,
    drift_checked: Option<Instant>,
}

impl Installer {
    /// Leaves the container's filesystem for the host's.
    pub fn enter(name: String, node: String, mut options: Options) -> Result<Self> {
        options.binary = keep_in_reach(&options.binary)
            .with_context(|| format!("cannot open {}", options.binary.display()))?;
        let fingerprint = planner::model::fingerprint(&std::fs::read(&options.binary)?);
        let ready = File::create(READY_FILE).context(READY_FILE)?;
        let keep = |text| {
            std::fs::write(CONFIG_FILE, text).and_then(|()| keep_in_reach(CONFIG_FILE.as_ref()))
        };
        let config = std::env::var(CONFIG_VARIABLE)
            .ok()
            .map(keep)
            .transpose()
            .context(CONFIG_FILE)?;
        enter_host()?;
        Ok(Self {
            name,
            node,
            options,
            fingerprint,
            ready,
            config,
            outcome: None,
            bypass: None,
            drift_checked: None,
        })
    }

    /// Never returns, unless the watch has ended.
    pub async fn run(mut self) -> Result<()> {
        let mut node = node_watch::spawn(self.node.clone(), self.name.clone())?;
        loop {
            let metadata = node.borrow_and_update().clone();
            if let Err(error) = self.reconcile(&metadata).await {
                eprintln!("Trying again soon: {error:#}");
                sleep(Duration::from_millis(fastrand::u64(2_000..6_000))).await;
            } else if let Ok(changed) = timeout(CHECK_HOST_EVERY, node.changed()).await {
                changed.context("the watch of the node has ended")?;
            }
        }
    }

    /// Brings the host to the node's desired state, and the node's report to the truth.
    async fn reconcile(&mut self, node: &ObjectMeta) -> Result<()> {
        let mut marks = Marks::of(node);
        let Some(desired) = marks.desired.clone().filter(|it| it.installer == self.name) else {
            self.outcome = None;
            return Ok(());
        };
        let is_own =
            |it: &Report| it.desired.installer == self.name && it.binary == self.fingerprint;
        marks.report = marks.report.filter(is_own);
        let report = |progress| Report {
            format: 1,
            desired: desired.clone(),
            attempt: marks.change.attempt,
            binary: self.fingerprint.clone(),
            progress,
            blame: Blame::default(),
            message: String::new(),
        };
        let working = report(Progress::Working);
        let waiting = report(Progress::Waiting);
        let truth = match self.known_outcome(&marks) {
            Some(outcome) => {
                let outcome = self.with_drift(Report { desired, ..outcome });
                self.outcome.insert(outcome).clone()
            }
            None if marks.change.held => waiting,
            None => {
                // This fails if the node has changed, so a desired state that was withdrawn is never begun.
                if self.publish(node, &working).await? {
                    self.outcome = None;
                    undo::forget_revert()?;
                    self.outcome = Some(self.carry_out(working).await?);
                }
                return Ok(());
            }
        };
        let is_installed = truth.progress == Progress::Done && truth.desired.mode().is_some();
        self.ready.set_len(is_installed.into())?;
        if marks.report.as_ref() != Some(&truth) {
            self.publish(node, &truth).await?;
        }
        Ok(())
    }

    /// How the desired state has turned out, or None if it is still to be carried out.
    fn known_outcome(&self, marks: &Marks) -> Option<Report> {
        // With the report taken off the node, an operator asks for another attempt.
        let reported = marks.report.as_ref()?;
        let was_installing = reported.desired.mode().is_some()
            && reported.attempt == marks.change.attempt
            && reported.progress != Progress::Waiting;
        let is_same_trial = reported.desired.trial && marks.is_on_trial() && marks.mode().is_some();
        // Another attempt would break the node again.
        if was_installing && (is_same_trial || marks.answer().is_some()) {
            if reported.failed() {
                return Some(reported.clone());
            }
            if let Some(reason) = undo::reverted() {
                let message = format!("the host reverted the installation: {reason}");
                return Some(failure(reported.clone(), &anyhow!(message)));
            }
        }
        let own = Marks {
            report: self.outcome.clone(),
            ..marks.clone()
        };
        // A new pod checks a finished installation again, since a boot may have undone it.
        let stands = |it: &&Report| it.failed() || it.progress == Progress::Drifted;
        let outcome = own.answer().or(marks.answer().filter(stands))?;
        let is_lowered =
            |max| outcome.desired.mode() <= Some(max) || off_switch::lower_to(max).is_ok();
        (outcome.failed() || marks.max_mode().is_none_or(is_lowered)).then(|| outcome.clone())
    }

    /// The installer only reports drift. The rollout decides when the kubelet may restart for it.
    fn with_drift(&mut self, report: Report) -> Report {
        let is_installed = matches!(report.progress, Progress::Done | Progress::Drifted);
        if !is_installed || report.desired.mode().is_none() {
            return report;
        }
        if self
            .drift_checked
            .is_none_or(|at| at.elapsed() > CHECK_DRIFT_EVERY)
        {
            self.drift_checked = Some(Instant::now());
            // While the kubelet is down or its files cannot be read, the last finding stands.
            if let Ok(bypass) = health::bypass(&Settings::despite_errors(&Config::default())) {
                self.bypass = Some(bypass);
            }
        }
        let (progress, message) = match &self.bypass {
            None => return report,
            Some(None) => (Progress::Done, String::new()),
            Some(Some(socket)) => (
                Progress::Drifted,
                format!(
                    "something has pointed the kubelet back at {}",
                    socket.display()
                ),
            ),
        };
        Report {
            progress,
            message,
            ..report
        }
    }

    async fn carry_out(&mut self, report: Report) -> Result<Report> {
        self.bypass = None;
        let Err(error) = self.apply(&report.desired).await else {
            return Ok(Report {
                progress: Progress::Done,
                ..report
            });
        };
        eprintln!("{error:#}");
        let reverted = undo::revert(&format!("{error:#}")).await;
        // The report has the reason now.
        undo::forget_revert()?;
        Ok(match reverted {
            Ok(()) => failure(report, &error),
            Err(also) => Report {
                progress: Progress::Stranded,
                ..failure(report, &anyhow!("{error:#}; and {also:#}"))
            },
        })
    }

    async fn apply(&self, desired: &DesiredState) -> Result<()> {
        println!(
            "Desired state: {}{}",
            String::from(desired.goal.clone()),
            if desired.trial { ", on trial" } else { "" }
        );
        let args = Config {
            node_name: Some(self.node.clone()),
            mode: desired.mode(),
            ..Config::default()
        };
        let settings = Settings::despite_errors(&args);
        match &desired.goal {
            Goal::Install(_) => {
                let args = Config {
                    config: self.config.clone(),
                    ..args
                };
                let options = Options {
                    trial: desired.trial,
                    ..self.options.clone()
                };
                return install::install(&args, &options).await;
            }
            Goal::Revert => undo::revert("the rollout was rolled back").await?,
            Goal::Uninstall => install::uninstall(&args, Effect::Apply).await?,
            Goal::Invalid(text) => {
                bail!("{text:?} is not observe, repair, force, revert or uninstall")
            }
        }
        // The node must keep its place in the batch if its kubelet does not come back.
        health::await_kubelet(&settings, self.options.timeout).await;
        Ok(())
    }

    /// Returns false if the node has changed since it was seen.
    async fn publish(&self, node: &ObjectMeta, report: &Report) -> Result<bool> {
        let annotations = json!({REPORT: serde_json::to_string(report)?});
        let patch = json!({"metadata": {"resourceVersion": node.resource_version, "annotations": annotations}});
        let nodes = node_watch::nodes().await?;
        let patch = Patch::Merge(patch);
        let patched = timeout(
            PUBLISH_LIMIT,
            nodes.patch(&self.node, &Default::default(), &patch),
        )
        .await;
        match patched.context("the API server does not answer")? {
            Err(error) if is_conflict(&error) => Ok(false),
            patched => patched.map(|_| true).context("cannot annotate the node"),
        }
    }
}

fn failure(report: Report, error: &anyhow::Error) -> Report {
    let message = format!("{error:#}");
    let blame = if error.is::<Unfit>() {
        Blame::Node
    } else if health::is_unclear(&message) {
        Blame::Unclear
    } else {
        Blame::Version
    };
    Report {
        progress: Progress::Failed,
        blame,
        message: message.chars().take(1000).collect(),
        ..report
    }
}

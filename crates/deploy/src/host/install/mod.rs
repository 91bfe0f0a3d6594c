//! `install`: puts the proxy between this node's kubelet and its runtime, with a way back at every step.

mod config;
mod copies;
mod endpoint;
mod leaving;
pub mod off_switch;
mod plan;
pub mod undo;
mod uninstall;
mod unit;

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use backon::{ConstantBuilder, Retryable};
use tokio::time::{Instant, sleep};

use super::doctor::{self, Check, Verdict};
use super::health;
use super::systemctl::{self, SERVICE, SOCKET};
use engine::config::{Config, Settings};
use engine::service::Record;
use engine::store::files;
use plan::Plan;
pub use plan::complete_args;
use undo::{Lock, Mark};
pub use uninstall::{restore_parked, uninstall};

const UNIT_FOLDER: &str = "/etc/systemd/system";
const REHEARSAL_SOCKET: &str = "/run/cri-janitor/rehearsal.sock";
const REHEARSAL_LIMIT: Duration = Duration::from_secs(15);

#[derive(Clone, Debug)]
pub struct Options {
    pub binary: PathBuf,
    pub bin_dir: Option<PathBuf>,
    /// How long the node may be unhealthy before the host reverts.
    pub timeout: Duration,
    pub service_only: bool,
    pub effect: Effect,
    /// Leave the timer armed, until an installation that is no trial.
    pub trial: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    Apply,
    DryRun,
}

/// The node cannot take an installation as it is, and nothing was changed.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Unfit(anyhow::Error);

/// Tells the operator of each step. A closed terminal must not stop the work.
fn say(step: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stdout(), "{step}");
}

fn ensure_host() -> Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), "this needs root");
    ensure!(
        sd_notify::booted()?,
        "this needs systemd, which is not running here"
    );
    Ok(())
}

pub async fn install(args: &Config, options: &Options) -> Result<()> {
    ensure_host().map_err(Unfit)?;
    let lock = (options.effect == Effect::Apply).then(Lock::take);
    let lock = lock.transpose().map_err(Unfit)?;
    if lock.is_some() && (undo::is_reverting() || undo::is_armed() && !Mark::Applied.is_set()) {
        say("Reverting an installation that was cut short");
        undo::revert("the installation was cut short").await?;
    }
    let args = plan::complete_args(args)?;
    consult_doctor(&doctor::examine(&args).await).map_err(Unfit)?;
    let plan = plan::make(&args, options).map_err(Unfit)?;
    let changes =
        !(plan.changes.is_empty() && plan.kubelet_edits.is_empty() && is_serving(&plan).await);
    let Some(lock) = lock else {
        describe(&plan, changes);
        return Ok(());
    };
    if changes {
        rehearse(&plan)
            .await
            .context("the new binary does not relay, so nothing was changed")?;
        say("The new binary relays");
    } else if !undo::is_armed() {
        say(format!(
            "Already installed, in {} mode",
            plan.settings.policy.mode
        ));
        return Ok(());
    }

    let attempt = async {
        if changes {
            apply(&plan, options).await?;
        }
        Mark::Trial.set(options.trial)?;
        say("Waiting for the node to be healthy");
        health::await_healthy(
            &plan.settings,
            scope(options.service_only),
            options.timeout,
            undo::ensure_armed,
        )
        .await?;
        if options.trial {
            undo::ensure_armed()
        } else {
            undo::disarm(&lock)
        }
    };
    if let Err(error) = attempt.await {
        say(format!("Reverting, because {error:#}"));
        undo::revert(&format!("{error:#}")).await?;
        bail!(
            "the installation was reverted: {}",
            undo::reverted().unwrap_or_else(|| format!("{error:#}"))
        );
    }
    say(format!("Installed, in {} mode", plan.settings.policy.mode));
    Ok(())
}

fn scope(service_only: bool) -> health::Scope {
    if service_only {
        health::Scope::Service
    } else {
        health::Scope::ServiceAndKubelet
    }
}

fn consult_doctor(checks: &[Check]) -> Result<()> {
    let line = |check: &Check| {
        format!(
            "{}: {}. Fix: {}",
            check.name,
            check.outcome.detail,
            check.outcome.fix.as_deref().unwrap_or_default()
        )
    };
    let (fatal, others): (Vec<_>, Vec<_>) =
        checks.iter().partition(|check| check.forbids_install());
    let fatal: Vec<_> = fatal.into_iter().map(line).collect();
    ensure!(
        fatal.is_empty(),
        "doctor found the node unfit, so nothing was changed:\n{}",
        fatal.join("\n")
    );
    for check in others
        .iter()
        .filter(|check| check.outcome.status == Verdict::Fail)
    {
        say(line(check));
    }
    Ok(())
}

/// Whether the service is enabled and makes repairs, with the binary that is on the disk.
async fn is_serving(plan: &Plan) -> bool {
    let program = |service: Record| std::fs::read_link(format!("/proc/{}/exe", service.pid)).ok();
    Record::current()
        .filter(|service| service.relay_only.is_none())
        .and_then(program)
        .is_some_and(|path| path.exists())
        && systemctl::is_enabled(SERVICE).unwrap_or(false)
        && health::probe(&plan.settings.listen).await.is_ok()
}

fn describe(plan: &Plan, changes: bool) {
    let mode = plan.settings.policy.mode;
    if !changes {
        return say(format!("Already installed, in {mode} mode"));
    }
    say("Would try the binary on a socket of its own, and arm the revert timer");
    for change in &plan.changes {
        say(format!(
            "Would {} {}",
            if change.content.is_some() {
                "write"
            } else {
                "remove"
            },
            change.path.display()
        ));
    }
    say(format!("Would start {SERVICE} in {mode} mode"));
    for edit in &plan.kubelet_edits {
        say(format!(
            "Would name {} in {}",
            plan.settings.listen.display(),
            edit.path.display()
        ));
    }
    if !plan.kubelet_edits.is_empty() {
        say(format!("Would restart {}", plan.kubelet_unit));
    }
}

/// Runs the new binary from the folder where it will live, on a socket that nobody else uses.
async fn rehearse(plan: &Plan) -> Result<()> {
    let copy = plan.binary.with_file_name(".cri-janitor.rehearsal");
    let in_place = plan.changes.iter().all(|change| change.path != plan.binary);
    if !in_place {
        files::write(&copy, &plan.program, 0o700)?;
    }
    let outcome = relay_once(if in_place { &plan.binary } else { &copy }, &plan.settings).await;
    files::remove(REHEARSAL_SOCKET)?;
    if in_place {
        outcome
    } else {
        outcome.and(files::remove(copy))
    }
}

async fn relay_once(binary: &Path, settings: &Settings) -> Result<()> {
    // With no kubeconfig and no kubelet root it sees no pod, so it changes nothing and reports nothing.
    let mut proxy = tokio::process::Command::new(binary)
        .args([
            "serve",
            "--listen",
            REHEARSAL_SOCKET,
            "--mode",
            "observe",
            "--metrics-address",
            ":0",
        ])
        .args([
            "--config",
            "/dev/null",
            "--kubeconfig",
            "/dev/null",
            "--kubelet-root",
            "/nonexistent",
        ])
        .arg("--runtime-endpoint")
        .arg(&settings.runtime_socket)
        .env_remove("NOTIFY_SOCKET")
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .context("it cannot be run")?;
    let outcome = tokio::select! {
        status = proxy.wait() => Err(anyhow!("it ended with {}", status?)),
        relayed = await_relay(Path::new(REHEARSAL_SOCKET), REHEARSAL_LIMIT) => relayed,
    };
    let _ = proxy.kill().await;
    outcome
}

async fn await_relay(socket: &Path, limit: Duration) -> Result<()> {
    let deadline = Instant::now() + limit;
    let often = ConstantBuilder::new()
        .with_delay(Duration::from_millis(100))
        .without_max_times();
    (|| health::probe(socket))
        .retry(often)
        .when(|_| Instant::now() < deadline)
        .await
        .map(drop)
}

fn write_own_files(plan: &Plan, options: &Options) -> Result<()> {
    let _files = off_switch::FILES.lock();
    undo::forget_revert()?;
    undo::arm(plan, options.timeout)?;
    Mark::ServiceOnly.set(options.service_only)?;
    say(format!(
        "Armed the timer that reverts after {} of ill health",
        humantime::Duration::from(options.timeout)
    ));
    for change in &plan.changes {
        match &change.content {
            Some(content) => files::write(&change.path, content, change.mode)?,
            None => files::remove(&change.path)?,
        }
    }
    Ok(())
}

async fn apply(plan: &Plan, options: &Options) -> Result<()> {
    let listen = &plan.settings.listen;
    let relays = systemctl::is_active(SERVICE)? && health::probe(listen).await.is_ok();
    write_own_files(plan, options)?;
    // The file is whole, so the new process must not hold it against an earlier one.
    engine::config::forget_saved_copy(&Config::default())
        .context("cannot remove the copy of the old config file")?;
    systemctl::run(&["enable", "--no-reload", SERVICE])?;
    systemctl::run(&["daemon-reload"])?;
    // A reload fails no call, but needs a running proxy that still works.
    systemctl::run(&[if relays { "reload" } else { "restart" }, SERVICE])?;
    systemctl::run(&["start", SOCKET])?;
    await_relay(listen, options.timeout.min(REHEARSAL_LIMIT)).await?;
    say(format!("{SERVICE} relays at {}", listen.display()));

    if !plan.kubelet_edits.is_empty() {
        Mark::Kubelet.set(true)?;
        for edit in &plan.kubelet_edits {
            edit.make()?;
            say(format!("Named the proxy in {}", edit.path.display()));
        }
        unit::restart(&plan.kubelet_unit)?;
        say("Restarted the kubelet");
    }
    Mark::Trial.set(options.trial)?;
    Mark::Applied.set(true)
}

/// The timer's check. It confirms a healthy installation whose installer is gone; an error makes the host revert.
pub async fn await_healthy(limit: Duration) -> Result<()> {
    let deadline = Instant::now() + limit;
    while undo::is_armed() && !Mark::Applied.is_set() {
        ensure!(Instant::now() < deadline, "the installation was cut short");
        sleep(Duration::from_millis(250)).await;
    }
    let settings = Settings::despite_errors(&Config::default());
    let health = health::await_healthy(
        &settings,
        scope(Mark::ServiceOnly.is_set()),
        limit,
        undo::ensure_armed,
    )
    .await;
    if !undo::is_armed() {
        return Ok(());
    }
    health?;
    // Taken without need, the lock would now and then fail a rollout's next change.
    let may_confirm = || Mark::Applied.is_set() && !Mark::Trial.is_set();
    match may_confirm().then(Lock::take) {
        Some(Ok(lock)) if may_confirm() => undo::disarm(&lock),
        _ => Ok(()),
    }
}

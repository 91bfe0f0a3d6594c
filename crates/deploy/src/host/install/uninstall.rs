//! `uninstall`: takes the proxy out of the kubelet's path. It needs neither the proxy nor the API server.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use super::endpoint;
use super::undo::{self, Lock};
use super::{Effect, ensure_host, leaving, say};
use crate::host::systemctl::{self, KUBELET, SERVICE, SOCKET};
use engine::config::{Config, DEFAULT_CONFIG, Settings, forget_saved_copy};
use engine::parking::offline;
use engine::report::condition;
use engine::service::Record;
use engine::store::install::{Edit, INSTALL_RECORD, InstallRecord};
use engine::store::{dirs, files, gate, parked};

/// The kubelet has no runtime meanwhile, and after 30 s its node would be NotReady.
const RESTORE_LIMIT: Duration = Duration::from_secs(15);

pub async fn uninstall(args: &Config, effect: Effect) -> Result<()> {
    ensure_host()?;
    let lock = (effect == Effect::Apply).then(Lock::take).transpose()?;
    if lock.is_some() && undo::is_reverting() {
        undo::revert("").await?;
    }
    let settings = Settings::despite_errors(args);
    let record = InstallRecord::load().unwrap_or_else(|error| {
        say(format!("Going on without it: {error:#}"));
        None
    });
    let (listen, runtime_socket) = (record.as_ref())
        .map_or((&settings.listen, &settings.runtime_socket), |record| {
            (&record.listen, &record.runtime_socket)
        });
    let made = record
        .as_ref()
        .map(|record| record.kubelet_edits.as_slice())
        .unwrap_or_default();
    let edits = endpoint::to_runtime(made, listen, runtime_socket)?;
    let running = systemctl::is_active(SOCKET)?
        || systemctl::is_active(SERVICE)?
        || systemctl::is_enabled(SOCKET)?;
    let may_be_connected = leaving::check(&edits, made, listen)? && running;
    // An earlier run may have been cut short between the edits and the restart.
    let restart = !edits.is_empty() || !made.is_empty() || may_be_connected;
    let recorded_unit = record
        .as_ref()
        .and_then(|record| record.kubelet_unit.clone());
    let unit = if restart {
        Some(
            leaving::running_unit()?
                .or(recorded_unit)
                .unwrap_or(KUBELET.into()),
        )
    } else {
        None
    };
    let own_files = record.as_ref().map(own_files).unwrap_or_default();
    let Some(lock) = lock else {
        describe(&edits, running, unit.as_deref(), &own_files);
        return Ok(());
    };

    // From here on, stopping halfway would leave the kubelet without a runtime.
    let _ignored = [
        SignalKind::interrupt(),
        SignalKind::hangup(),
        SignalKind::terminate(),
    ]
    .map(signal);
    if undo::is_armed() {
        undo::disarm(&lock)?;
    }
    for edit in &edits {
        edit.make()?;
        say(format!("Named the runtime in {}", edit.path.display()));
    }
    // The proxy goes first, or it would park again; the kubelet last, or it would make empty volumes in their place.
    let stopped = if running { stop_service() } else { Ok(()) };
    let restored = restore(&settings).await;
    if let Some(unit) = &unit
        && let Err(error) = restart_kubelet(unit, listen).await
    {
        if running {
            systemctl::run(&["enable", "--now", SOCKET, SERVICE])
                .with_context(|| format!("{error:#}"))?;
            bail!(
                "{error:#}, so the proxy was started again. Correct that, restart the kubelet, and run this again"
            );
        }
        return Err(error);
    }
    stopped?;
    restored
        .context("the proxy is out of the path, but volumes are still parked; run this again")?;

    gate::dismiss(&settings.run_dir()).context("cannot end the gate")?;
    if let Err(error) = offline::retire(&settings) {
        say(format!("Its folder beside the pods stays: {error:#}"));
    }
    // The service's copy, and that of a proxy that ran with these flags.
    forget_saved_copy(&Config::default())
        .and_then(|()| forget_saved_copy(args))
        .context("cannot remove the saved config")?;
    for path in &own_files {
        files::remove(path)?;
        say(format!("Removed {}", path.display()));
    }
    for folder in own_files.iter().filter_map(|path| path.parent()) {
        if folder.to_string_lossy().contains("/cri-janitor") {
            // It stays if someone keeps a file of their own there.
            let _ = std::fs::remove_dir(folder);
        }
    }
    systemctl::run(&["daemon-reload"])?;
    if !(running || restart || record.is_some()) {
        say("Not installed");
        return Ok(());
    }
    if !matches!(
        timeout(
            Duration::from_secs(5),
            condition::remove(&settings.kubeconfig, &settings.node_name)
        )
        .await,
        Ok(Ok(()))
    ) {
        say("The API server did not answer, so the node keeps its last TeardownStuck condition");
    }
    say("Uninstalled");
    Ok(())
}

/// The record goes last, so that a second run finds the rest.
fn own_files(record: &InstallRecord) -> Vec<PathBuf> {
    let untouched = files::read_text(DEFAULT_CONFIG)
        .is_ok_and(|text| text.is_some() && text == record.own_config);
    let config = untouched.then(|| DEFAULT_CONFIG.into());
    record
        .created
        .iter()
        .cloned()
        .chain(config)
        .chain([INSTALL_RECORD.into()])
        .collect()
}

fn describe(edits: &[Edit], running: bool, unit: Option<&str>, own_files: &[PathBuf]) {
    for edit in edits.iter() {
        say(format!("Would name the runtime in {}", edit.path.display()));
    }
    if running {
        say(format!("Would stop and disable {SOCKET} and {SERVICE}"));
    }
    say("Would put back any parked volumes");
    if let Some(unit) = unit {
        say(format!("Would restart {unit}"));
    }
    for path in own_files.iter() {
        say(format!("Would remove {}", path.display()));
    }
}

/// A wrapper can add a flag that no file shows, so only the new kubelet itself tells where it points.
async fn restart_kubelet(unit: &str, listen: &Path) -> Result<()> {
    super::unit::restart(unit)?;
    match leaving::confirm(listen).await? {
        true => say("Restarted the kubelet"),
        false => say(format!(
            "Restarted the kubelet, which does not come up: see `journalctl -u {unit}`"
        )),
    }
    Ok(())
}

fn stop_service() -> Result<()> {
    systemctl::run(&["disable", "--now", SOCKET, SERVICE])?;
    Record::clear();
    say(format!("Stopped {SERVICE}"));
    Ok(())
}

/// For the revert script, which has stopped the proxy.
pub async fn restore_parked() -> Result<()> {
    ensure!(
        Record::current().is_none(),
        "{SERVICE} is running, and would park them again"
    );
    let settings = Settings::despite_errors(&Config::default());
    restore(&settings).await?;
    gate::dismiss(&settings.run_dir()).context("cannot end the gate")
}

async fn restore(settings: &Settings) -> Result<()> {
    let own = settings.clone();
    let restore = tokio::task::spawn_blocking(move || offline::put_back_expected(&own));
    let restored = timeout(RESTORE_LIMIT, restore)
        .await
        .context("it took too long")???;
    for path in restored {
        say(format!("Put back {:?}", path.display()));
    }
    let left = dirs::layout(&settings.kubelet_root).and_then(|layout| parked::list(&layout));
    if left.is_ok_and(|left| !left.is_empty()) {
        say("The volumes of pods that are over stay parked: see `cri-janitor quarantine list`");
    }
    Ok(())
}

//! The way back from an installation: copies of what it changes, and a timer on the host that restores them.
//!
//! `revert.sh` does the restoring, always as its own systemd unit, so it outlives the installer and needs nothing
//! of the version being installed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::copies;
use super::plan::Plan;
use crate::host::systemctl::{self, SOCKET};
use engine::kernel::{if_present, list_folder};
use engine::store::files;

pub(super) const UNDO: &str = "/var/lib/cri-janitor/install/undo";
const REVERTING: &str = "/var/lib/cri-janitor/install/reverting";
const DISCARDED: &str = "/var/lib/cri-janitor/install/discarded";
const REVERTED: &str = "/var/lib/cri-janitor/install/reverted";
const SCRIPT: &str = "/var/lib/cri-janitor/install/revert.sh";
const LOCK: &str = "/run/cri-janitor/install.lock";
const TIMER: &str = "cri-janitor-revert.timer";
const REVERT_SERVICE: &str = "cri-janitor-revert.service";

/// An empty file among the copies, which `revert.sh` or the health check looks for.
#[derive(Clone, Copy, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Mark {
    /// The kubelet's files were changed.
    Kubelet,
    /// The kubelet is not expected to use the proxy.
    ServiceOnly,
    /// The installer made every change that it meant to.
    Applied,
    /// The timer stays armed though the node is healthy.
    Trial,
}

impl Mark {
    fn path(self) -> PathBuf {
        Path::new(UNDO).join(self.as_ref())
    }

    pub fn is_set(self) -> bool {
        self.path().exists()
    }

    pub fn set(self, on: bool) -> Result<()> {
        ensure_armed()?;
        if on {
            files::write(self.path(), b"", 0o600)
        } else {
            files::remove(self.path())
        }
    }
}

/// Held while this node's installation is changed.
pub struct Lock(#[expect(dead_code, reason = "closing it unlocks")] File);

impl Lock {
    pub fn take() -> Result<Self> {
        fs::create_dir_all("/run/cri-janitor").context("cannot create /run/cri-janitor")?;
        let file = files::lock(LOCK.as_ref(), std::time::Duration::ZERO).context(LOCK)?;
        let file = file.context("another install or uninstall is running on this node")?;
        Ok(Self(file))
    }
}

pub fn is_armed() -> bool {
    Path::new(UNDO).exists()
}

pub fn is_reverting() -> bool {
    Path::new(REVERTING).exists()
}

pub fn ensure_armed() -> Result<()> {
    ensure!(is_armed(), "the host's timer gave up on the installation");
    Ok(())
}

/// Why the last installation was reverted, if it was.
pub fn reverted() -> Option<String> {
    Some(fs::read_to_string(REVERTED).ok()?.trim().to_owned())
}

pub fn forget_revert() -> Result<()> {
    files::remove(REVERTED)
}

/// Saves the files and starts the timer.
pub(super) fn arm(plan: &Plan, limit: Duration) -> Result<()> {
    let binary = &plan.binary;
    // The folder appears with its marks or not at all, since a missing mark would stop a running service.
    if !Path::new(UNDO).try_exists().context(UNDO)? {
        discard()?;
        fs::create_dir_all(DISCARDED).context(DISCARDED)?;
        let before = [
            ("was-running", systemctl::is_active(SOCKET)?),
            ("was-enabled", systemctl::is_enabled(SOCKET)?),
        ];
        for (mark, _) in before.iter().filter(|(_, holds)| *holds) {
            files::write(Path::new(DISCARDED).join(mark), b"", 0o600)?;
        }
        files::write(Path::new(DISCARDED).join("format"), b"2\n", 0o600)?;
        write_units(binary, limit)?;
        fs::rename(DISCARDED, UNDO).context(UNDO)?;
    } else {
        copies::complete(Path::new(UNDO))?;
        Mark::Applied.set(false)?;
        write_units(binary, limit)?;
    }
    copies::record(Path::new(UNDO), plan)?;
    systemctl::run(&["enable", "--no-reload", "--now", TIMER]).map(drop)
}

fn write_units(binary: &Path, limit: Duration) -> Result<()> {
    let binary = binary.display();
    let seconds = limit.as_secs().max(1);
    let service = format!(
        "[Unit]\nDescription=Check the node, and revert cri-janitor if it is unhealthy\nStartLimitIntervalSec=0\n\n\
         [Service]\nType=oneshot\nExecStart=/bin/sh {SCRIPT} {binary} {seconds}\nSyslogIdentifier=cri-janitor-revert\n"
    );
    let timer = "[Unit]\nDescription=Watch over an unconfirmed installation of cri-janitor\n\n\
         [Timer]\nOnActiveSec=10s\nOnUnitInactiveSec=10s\nAccuracySec=1s\n\n[Install]\nWantedBy=timers.target\n";
    files::write(SCRIPT, include_bytes!("revert.sh"), 0o700)?;
    files::write(unit_path(REVERT_SERVICE), service.as_bytes(), 0o644)?;
    files::write(unit_path(TIMER), timer.as_bytes(), 0o644)?;
    systemctl::run(&["daemon-reload"]).map(drop)
}

fn unit_path(unit: &str) -> PathBuf {
    Path::new(super::UNIT_FOLDER).join(unit)
}

/// Keeps the installation. Fails if the timer has already begun to revert it.
pub fn disarm(_: &Lock) -> Result<()> {
    discard()?;
    fs::rename(UNDO, DISCARDED)
        .ok()
        .context("the host's timer gave up on the installation")?;
    systemctl::run(&["disable", "--no-reload", "--now", TIMER])?;
    [unit_path(TIMER), unit_path(REVERT_SERVICE), SCRIPT.into()]
        .iter()
        .try_for_each(files::remove)?;
    systemctl::run(&["daemon-reload"])?;
    discard()
}

fn discard() -> Result<()> {
    list_folder(DISCARDED)?.iter().try_for_each(files::remove)?;
    if_present(fs::remove_dir(DISCARDED))
        .map(drop)
        .context(DISCARDED)
}

/// Reverts an unconfirmed installation now, if there is one, and waits until that is done.
pub async fn revert(reason: &str) -> Result<()> {
    // An earlier version's script would write over later changes. Failing that, it is still better than no revert.
    if is_armed() && copies::complete(Path::new(UNDO)).is_ok() {
        let _ = files::write(SCRIPT, include_bytes!("revert.sh"), 0o700);
    }
    if fs::rename(UNDO, REVERTING).is_ok() {
        // The reason is only for people, so a full disk must not stop the revert here.
        let _ = fs::write(Path::new(REVERTING).join("reason"), reason);
    }
    // The first start may only join a check that was about to end.
    let mut started = Ok(String::new());
    for _ in 0..2 {
        if is_reverting() {
            // A proxy that stops waits for this process's connections, which close only while its runtime turns.
            started =
                tokio::task::spawn_blocking(|| systemctl::run(&["start", REVERT_SERVICE])).await?;
        }
    }
    if let Ok(why) = fs::read_to_string(Path::new(REVERTING).join("blocked")) {
        bail!(
            "the revert did not finish, and will be tried again. {}",
            why.trim()
        );
    }
    started?;
    if is_reverting() {
        bail!("the revert did not finish; see `journalctl -u {REVERT_SERVICE}`");
    }
    Ok(())
}

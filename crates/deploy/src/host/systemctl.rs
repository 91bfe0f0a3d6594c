//! Runs `systemctl` on the host, for the proxy's units and the kubelet's.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub const SERVICE: &str = "cri-janitor.service";
pub const SOCKET: &str = "cri-janitor.socket";
pub const KUBELET: &str = "kubelet.service";

/// Runs `systemctl`, and returns what it prints.
pub fn run(args: &[&str]) -> Result<String> {
    let output = Command::new("systemctl")
        .args(args)
        .stdin(Stdio::null())
        .output()
        .context("cannot run systemctl")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "systemctl {} failed: {}",
        args.join(" "),
        complaint.trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// A failure is a "no" only if systemd can be asked at all.
fn ask(query: &str, unit: &str) -> Result<bool> {
    if run(&[query, unit]).is_ok() {
        return Ok(true);
    }
    run(&["show", "--property=Version"])?;
    Ok(run(&[query, unit]).is_ok())
}

pub fn is_active(unit: &str) -> Result<bool> {
    ask("is-active", unit)
}

pub fn is_enabled(unit: &str) -> Result<bool> {
    ask("is-enabled", unit)
}

pub fn is_known(unit: &str) -> Result<bool> {
    ask("cat", unit)
}

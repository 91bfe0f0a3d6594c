//! Life in a privileged pod with `hostPID`. The pod mounts nothing of the host, so it can pin no other pod's mount.
//! Instead the process moves into the host's namespaces.

use std::fs::File;
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::unistd::Pid;
use tokio::signal::unix::{SignalKind, signal};

use crate::config::{Config, PodConfig, Settings};
use crate::kernel::{if_present, process};
use crate::kubelet::Kubelet;

/// The agent's pod has its node's name in this variable. The commands that are run in it then work on the host.
const NODE: &str = "CRI_JANITOR_POD_ON_NODE";
const SUPERVISED: &str = "CRI_JANITOR_SUPERVISED";
const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub fn is_the_agents() -> bool {
    std::env::var_os(NODE).is_some()
}

pub fn is_supervised() -> bool {
    std::env::var_os(SUPERVISED).is_some()
}

/// A host can keep its kubelet and runtime in a namespace other than PID 1's.
pub fn is_away_from_the_host() -> Result<bool> {
    let own = Some(process::own_namespace("mnt")?);
    let kubelet = Kubelet::find()
        .ok()
        .flatten()
        .map_or(1, |kubelet| kubelet.pid.cast_signed());
    let namespace = |pid| {
        process::namespace(pid, "mnt").context("this needs root, or a privileged pod with hostPID")
    };
    Ok(is_the_agents() || namespace(1)? != own && namespace(kubelet)? != own)
}

/// Runs this command again as a child, which may leave for the host, and passes SIGTERM on. The container's first
/// process must stay: the runtime starts each probe and each `kubectl exec` in its mount namespace.
pub async fn supervise() -> Result<ExitCode> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut child = tokio::process::Command::new(std::env::current_exe()?);
    let mut child = child
        .args(std::env::args_os().skip(1))
        .env(SUPERVISED, "1")
        .spawn()?;
    let pid = Pid::from_raw(child.id().context("the child has ended")?.cast_signed());
    tokio::select! {
        status = child.wait() => return Ok(if status?.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
        _ = terminate.recv() => kill(pid, Signal::SIGTERM)?,
    }
    child.wait().await?;
    Ok(ExitCode::SUCCESS)
}

/// Must come before any thread starts: the kernel lets only a lone thread change its mount namespace.
pub fn enter_host() -> Result<()> {
    // With hostPID, the kernel does not end a container's other processes along with its first.
    if is_supervised() {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    }
    for (kind, flag) in [
        ("cgroup", CloneFlags::CLONE_NEWCGROUP),
        ("mnt", CloneFlags::CLONE_NEWNS),
    ] {
        let entered =
            File::open(format!("/proc/1/ns/{kind}")).and_then(|host| Ok(setns(host, flag)?));
        entered.context("cannot enter the host; the pod must be privileged, with hostPID")?;
    }
    Ok(())
}

/// The same, taking along what is only in the pod.
pub fn enter_host_with(args: Config) -> Result<Config> {
    let path = std::path::absolute(args.config_path())?;
    let (folder, name) = path
        .parent()
        .zip(path.file_name())
        .context("--config names no file")?;
    // The kubelet updates a ConfigMap's files by replacing them, so it is their folder that stays.
    let config_file = if_present(keep_in_reach(folder))?.map(|folder| folder.join(name));
    let pod = PodConfig {
        config_file,
        node_name: std::env::var(NODE).ok(),
    };
    let token_file =
        if_present(keep_in_reach(ACCOUNT.as_ref()))?.map(|account| account.join("token"));
    let args = Config {
        pod: Some(pod),
        token_file,
        ..args
    };
    enter_host()?;
    enter_kubelets_namespace(&args)?;
    Ok(args)
}

/// CRI-O's `kubens` keeps the kubelet and the runtime in a mount namespace of their own. Only there do the pods' mounts
/// show. If the two differ, the janitor stays where it is, and says that it cannot repair.
fn enter_kubelets_namespace(args: &Config) -> Result<()> {
    let shared = || {
        let kubelet = Kubelet::find().ok()??.pid.cast_signed();
        let socket = UnixStream::connect(Settings::despite_errors(args).runtime_socket).ok()?;
        let runtime = getsockopt(&socket, PeerCredentials).ok()?.pid();
        let theirs = process::namespace(kubelet, "mnt").ok()??;
        (process::namespace(runtime, "mnt").ok()?? == theirs).then_some(kubelet)
    };
    let Some(kubelet) = shared() else {
        return Ok(());
    };
    let namespace = File::open(format!("/proc/{kubelet}/ns/mnt"));
    let entered = namespace.and_then(|it| Ok(setns(it, CloneFlags::CLONE_NEWNS)?));
    entered.context("cannot enter the kubelet's mount namespace")
}

/// A path that leads to this file or folder of the pod from the host too, for as long as the process lives.
pub fn keep_in_reach(path: &Path) -> std::io::Result<PathBuf> {
    Ok(format!("/proc/self/fd/{}", File::open(path)?.into_raw_fd()).into())
}

//! Checks of the kernel's side: namespaces, mounts and cgroups.

use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::statfs::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, statfs};
use nix::sys::statvfs::FsFlags;

use super::{Outcome, fail, ok, skip, warn};
use engine::config::Settings;
use engine::cri;
use engine::kernel::fanotify::Listener;
use engine::kernel::{mount_behind, mountinfo};
use engine::kubelet::Kubelet;
use engine::service::Record;
use engine::store::{AgentStatus, ProxyStatus, gate};

pub fn privileges() -> Outcome {
    if nix::unistd::geteuid().is_root() {
        ok("running as root")
    } else {
        fail("not running as root", "use sudo")
    }
}

fn namespace_of(process: impl std::fmt::Display) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{process}/ns/mnt")).ok()
}

pub async fn mount_namespace(settings: &Settings, service: Option<&Record>) -> Outcome {
    let Ok(runtime) = cri::Client::new(&settings.runtime_socket)
        .runtime_pid()
        .await
    else {
        return skip("needs the runtime");
    };
    let elsewhere = "run it on the host itself, or through `nsenter --target 1 --mount --pid`";
    let Some(theirs) = namespace_of(runtime) else {
        return fail("the runtime's process cannot be seen from here", elsewhere);
    };
    if service
        .and_then(|service| namespace_of(service.pid))
        .is_some_and(|ours| ours != theirs)
    {
        fail(
            "the service is outside the runtime's mount namespace, so it only relays",
            "take PrivateTmp, Protect* and the like out of `systemctl cat cri-janitor`, and restart it",
        )
    } else if namespace_of("self") != Some(theirs) {
        fail(
            "this command runs outside the runtime's mount namespace",
            elsewhere,
        )
    } else {
        ok("the same as the runtime's")
    }
}

pub fn mount_propagation(settings: &Settings, kubelet: Option<&Kubelet>) -> Outcome {
    let root = settings.kubelet_root.display();
    let mounts = match mountinfo::own() {
        Ok(mounts) => mounts,
        Err(error) => {
            return warn(
                error.to_string(),
                "look for a pod whose mounts keep doubling",
            );
        }
    };
    let mount_of = |folder: &Path| mounts.get(mount_behind(folder).ok()?);
    let Some(mount) = mount_of(&settings.kubelet_root) else {
        return skip("needs the kubelet's root folder");
    };
    if mount.shared.is_none() {
        return fail(
            format!(
                "{root} is on a mount that is not shared, so unmounts do not reach CSI drivers"
            ),
            format!(
                "run `mount --make-rshared \"$(findmnt -no TARGET -T {root})\"`, at each boot too"
            ),
        );
    }
    if mount_of(&settings.kubelet_root.join("pods")).is_some_and(|pods| pods != mount) {
        return warn(
            format!("{root}/pods is a mount of its own, so a volume cannot be parked by a rename"),
            format!("mount that disk at {root} instead"),
        );
    }
    match kubelet.and_then(|kubelet| namespace_of(kubelet.pid)) {
        Some(theirs) if Some(&theirs) != namespace_of("self").as_ref() => warn(
            "the kubelet has a mount namespace of its own",
            format!("make sure that {root} is bound into it with rbind and rshared"),
        ),
        _ => ok(format!("{root} is on a shared mount")),
    }
}

pub fn guard(settings: &Settings) -> Outcome {
    const RISK: &str = "the kubelet deletes through a mount that is left in an emptyDir";
    if gate::armed_since(&settings.run_dir()).is_some() {
        return ok("the gate holds the kubelet's deletes");
    }
    let has_a_proxy = ProxyStatus::current(&settings.run_dir()).is_some();
    let agent = AgentStatus::current(&settings.run_dir());
    let trouble = agent
        .and_then(|agent| agent.guard_error)
        .or_else(|| Some(Listener::new().err()?.to_string()));
    match trouble {
        Some(why) if has_a_proxy => warn(
            format!("{why}, so volumes are parked only at a stop"),
            "use a newer node image",
        ),
        Some(why) => fail(
            format!("{why}, so {RISK}"),
            "add the proxy, which parks volumes at a stop: `cri-janitor install`",
        ),
        None => warn(
            format!("no gate runs, so {RISK}"),
            "run the agent or the proxy in repair mode, with repairs.park on",
        ),
    }
}

pub fn may_detach_mounts() -> Outcome {
    match fs::read_to_string("/proc/sys/fs/may_detach_mounts")
        .as_deref()
        .map(str::trim)
    {
        Ok("0") => fail(
            "fs.may_detach_mounts is 0, so a mount that leaked into another namespace keeps its pod from going",
            "run `sysctl -w fs.may_detach_mounts=1`, and put that setting in /etc/sysctl.d",
        ),
        Ok(_) => ok("fs.may_detach_mounts is on"),
        Err(_) => ok("this kernel needs no such setting"),
    }
}

pub fn cgroups() -> Outcome {
    let hierarchies = [
        ("/sys/fs/cgroup", CGROUP2_SUPER_MAGIC, "v2"),
        ("/sys/fs/cgroup/freezer", CGROUP_SUPER_MAGIC, "v1"),
    ];
    for (path, magic, version) in hierarchies {
        let Some(mount) = statfs(path)
            .ok()
            .filter(|mount| mount.filesystem_type() == magic)
        else {
            continue;
        };
        if mount.flags().contains(FsFlags::ST_RDONLY) {
            let detail = format!("{path} is read-only, so a frozen pod cannot be thawed");
            return fail(detail, format!("run `mount -o remount,rw {path}`"));
        }
        return ok(format!("cgroup {version} at {path}"));
    }
    fail(
        "neither cgroup v2 nor the v1 freezer is mounted, so no container can be proved dead",
        "mount the cgroup hierarchy at /sys/fs/cgroup",
    )
}

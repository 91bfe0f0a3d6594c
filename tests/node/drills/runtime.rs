//! Faults in what the runtime made for a pod: rootfs, shm, cgroup, network namespace.

use serde_json::json;

use super::volumes::{held, stack};
use super::{Drill, drills};
use crate::support::pod::Pod;
use crate::support::spec::Spec;
use crate::support::{node, running};

pub const ALL: &[Drill] = drills! {
    Copes: busy_shm, stacked_shm, busy_netns, unmounted_netns, empty_cni_cache, frozen_unified_cgroup;
    Repaired: busy_rootfs, busy_sandbox_rootfs, frozen_cgroup, stacked_netns;
};

pub fn busy_rootfs(name: &str) -> Pod {
    held(Spec::secret(name).start(), |pod| {
        pod.running().rootfs.join("bin/busybox")
    })
}

fn busy_sandbox_rootfs(name: &str) -> Pod {
    // Without this CRI-O would start no process for the sandbox.
    let spec = Spec::secret(name).set("/spec", json!({"shareProcessNamespace": node::has_crio()}));
    held(spec.start(), |pod| {
        running::rootfs_of(&pod.running().sandbox)
    })
}

pub fn busy_shm(name: &str) -> Pod {
    held(Spec::secret(name).start(), |pod| pod.running().shm.clone())
}

pub fn stacked_shm(name: &str) -> Pod {
    let pod = Spec::secret(name).start();
    stack(&pod, "$SHM");
    pod
}

pub fn frozen_cgroup(name: &str) -> Pod {
    let pod = Spec::secret(name).start();
    freeze(&pod);
    pod
}

/// With cgroup v1 where the node has it, and with v2 otherwise.
pub fn freeze(pod: &Pod) {
    pod.sh(
        "cd /sys/fs/cgroup
            if [ -d freezer ]; then echo FROZEN >freezer$CGROUP/freezer.state; else echo 1 >.$CGROUP/cgroup.freeze; fi",
    );
}

pub fn is_frozen(pod: &Pod) -> bool {
    pod.succeeds("cd /sys/fs/cgroup; grep FROZEN freezer$CGROUP/freezer.state || grep 1 .$CGROUP/cgroup.freeze")
}

/// SIGKILL ends a task that v2 has frozen, so the runtime may cope.
pub fn frozen_unified_cgroup(name: &str) -> Pod {
    let pod = Spec::secret(name).start();
    pod.sh("echo 1 >$(findmnt -fnt cgroup2 -o TARGET)$CGROUP/cgroup.freeze");
    pod
}

pub fn busy_netns(name: &str) -> Pod {
    held(Spec::secret(name).start(), |pod| {
        pod.running().netns.clone()
    })
}

pub fn stacked_netns(name: &str) -> Pod {
    let pod = Spec::secret(name).start();
    stack(&pod, "$NETNS");
    pod
}

fn unmounted_netns(name: &str) -> Pod {
    let pod = Spec::secret(name).start();
    pod.sh("umount -l $NETNS");
    pod
}

/// What an unclean reboot leaves. containerd 2 recovers by itself; 1.6 and 1.7 do not.
fn empty_cni_cache(name: &str) -> Pod {
    let pod = Spec::secret(name).start();
    pod.sh("cache=/var/lib/cni/results/pods-$SANDBOX-eth0; test -s $cache; : >$cache");
    pod
}

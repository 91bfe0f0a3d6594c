//! A disk that outlives its pod on the node, so that no other node can attach it. Safety rule 4 allows no repair.

use super::advice::{self, Advice};
use super::{Fault, first_few};
use crate::model::{
    Cause, DiskUsers, Finding, Holder, Known, OtherMount, Snapshot, Stranded, StrandedVolume,
    UNMOUNT_RETRY, printable,
};

pub fn find(snapshot: &Snapshot) -> Vec<Finding> {
    let all = snapshot.stranded.iter();
    all.filter_map(|volume| judge(snapshot, volume)).collect()
}

fn judge(snapshot: &Snapshot, volume: &StrandedVolume) -> Option<Finding> {
    let StrandedVolume { path, claim, .. } = volume;
    let which = match (claim, &volume.name) {
        (Some(claim), _) => printable(format!(
            "The disk of claim {}/{}",
            claim.namespace, claim.name
        )),
        (None, Some(name)) => format!("The disk of volume {}", printable(name)),
        (None, None) => "A disk".into(),
    };
    let state = match volume.state {
        Stranded::Staged => format!("is still staged at {path}"),
        Stranded::Unstaged => "was unstaged, but its filesystem is still in use".into(),
        Stranded::Mapped => format!("is still mapped at {path}"),
    };
    let what = format!("{which} {state}, though no pod on this node has it");
    let fault = |detail: String| {
        let mut fault = Fault::new(None, Cause::StrandedVolume, Some(path), detail);
        fault.0.claim.clone_from(claim);
        fault
    };
    let users = match &volume.users {
        Known::Is(users) => users,
        Known::NotRead => return None,
        Known::Failed(error) => {
            let fault = fault(format!("{what}. The search for its holder failed: {error}"));
            return Some(fault.manual("Look for its other mounts and open files"));
        }
    };
    let holders: Vec<_> = users.holders.iter().collect();
    let mounts = match first_few(users.mounts.iter().map(place)) {
        none if none.is_empty() => none,
        places => format!(". It is mounted at {places}"),
    };
    let advice = next_step(snapshot, volume, users, &holders)?;
    Some(
        fault(format!("{what}{mounts}"))
            .held_by(&holders)
            .by_hand(advice),
    )
}

fn place(mount: &OtherMount) -> String {
    let pod = mount.pod.as_ref().map(|pod| format!(" of pod {pod}"));
    let namespace = (mount.process.as_ref()).map(|process| {
        format!(
            " in the mount namespace of {process}{}",
            pod.unwrap_or_default()
        )
    });
    format!("{}{}", mount.point, namespace.unwrap_or_default())
}

/// None while the kubelet and the driver may still be at work on it.
fn next_step(
    snapshot: &Snapshot,
    volume: &StrandedVolume,
    users: &DiskUsers,
    holders: &[&Holder],
) -> Option<Advice> {
    const WHY: &str = "It cannot be detached safely, so another node may be unable to attach it";
    let unmount = |OtherMount { point, process, .. }: &OtherMount| match process {
        Some(process) => advice::on_path(&format!("umount --namespace {}", process.pid), point),
        None => advice::on_path("umount", point),
    };
    let has_a_process = holders.iter().any(|holder| holder.pid != 0);
    if volume.state == Stranded::Mapped && !has_a_process {
        let detach = (holders.iter()).map(|it| advice::on_path("losetup --detach", &it.path));
        let commands = detach.chain([advice::on_path("umount", &volume.path)]);
        let commands = commands.collect::<Option<Vec<_>>>();
        let advice = format!("{WHY}. The kubelet has forgotten it, so unmap it");
        return Some((advice, commands.map(|all| all.join("; "))));
    }
    if !holders.is_empty() {
        return Some(advice::let_go(WHY, holders));
    }
    if let Some(mount) = users.mounts.last() {
        let advice = format!("{WHY}. Once nothing needs that mount, unmount it");
        return Some((advice, unmount(mount)));
    }
    // A pod that is starting has its disk staged before anything shows that it is that pod's.
    let may_be_wanted =
        (snapshot.pods.iter()).any(|pod| !pod.has_ready_sandbox() && !pod.is_terminating());
    let is_overdue = volume.name.is_some() && volume.since + UNMOUNT_RETRY <= snapshot.now;
    let advice = match volume.state {
        Stranded::Staged => {
            "Nothing is seen to hold it. Read the log of its driver, whose pod is among these"
        }
        _ => {
            "No process is seen to hold it. Look for a mount namespace that no process is in, perhaps of these pods"
        }
    };
    (is_overdue && !may_be_wanted).then(|| (advice.into(), advice::on_this_node(snapshot, "get")))
}

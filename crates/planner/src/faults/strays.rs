//! Netns files, address leases and shims that belong to no sandbox.

use super::{Fault, advice};
use crate::model::{Abandoned, Action, Cause, Finding, NetnsProof, Snapshot, Stray, StrayKind};

pub fn find(snapshot: &Snapshot) -> Vec<Finding> {
    let settled = snapshot
        .strays
        .get()
        .into_iter()
        .flatten()
        .filter(|stray| Abandoned::is_settled(snapshot, stray));
    settled.map(|stray| judge(snapshot, stray)).collect()
}

fn judge(snapshot: &Snapshot, stray: &Stray) -> Finding {
    let (cause, path, what, (by_hand, command)) = match &stray.kind {
        StrayKind::Netns { path } => (
            Cause::LeftoverNetns,
            path.clone(),
            format!("The netns file {path}"),
            (
                "remove it",
                advice::on_path("umount", path)
                    .zip(advice::on_path("rm", path))
                    .map(|(umount, rm)| format!("{umount}; {rm}")),
            ),
        ),
        StrayKind::Lease { path, .. } => (
            Cause::LeftoverLease,
            path.clone(),
            format!("The address lease {path}"),
            ("delete the file", advice::on_path("rm", path)),
        ),
        StrayKind::Shim { process, .. } => (
            Cause::LeftoverShim,
            format!("/proc/{}", process.pid).into(),
            format!("The shim {process}"),
            ("kill its children, then it", None),
        ),
    };
    let fault = Fault::new(
        None,
        cause,
        Some(&path),
        format!("{what} belongs to no sandbox"),
    );
    let Some(abandoned) = Abandoned::check(snapshot, stray) else {
        let why = stray
            .in_use
            .as_deref()
            .unwrap_or("nothing proves that the runtime made it");
        return fault.by_hand((
            format!("It stays, since {why}. If it is not needed, {by_hand}"),
            command,
        ));
    };
    let action = match stray.kind.clone() {
        StrayKind::Netns { path } => Action::RemoveNetns(NetnsProof::Abandoned(abandoned), path),
        StrayKind::Lease { path, sandbox } => Action::ReleaseLease(abandoned, path, sandbox),
        StrayKind::Shim { process, .. } => Action::KillStrayShim(abandoned, process),
    };
    fault.act(action, snapshot.now)
}

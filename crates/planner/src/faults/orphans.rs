//! Netns files, address leases and shims that belong to no sandbox.

use super::{Fault, advice};
use crate::model::{Abandoned, Action, Cause, Finding, NetnsProof, Orphan, OrphanKind, Snapshot};

pub fn find(snapshot: &Snapshot) -> Vec<Finding> {
    let settled = snapshot
        .orphans
        .get()
        .into_iter()
        .flatten()
        .filter(|orphan| Abandoned::is_settled(snapshot, orphan));
    settled.map(|orphan| judge(snapshot, orphan)).collect()
}

fn judge(snapshot: &Snapshot, orphan: &Orphan) -> Finding {
    let (cause, path, what, (by_hand, command)) = match &orphan.kind {
        OrphanKind::Netns { path } => (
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
        OrphanKind::Lease { path, .. } => (
            Cause::LeftoverLease,
            path.clone(),
            format!("The address lease {path}"),
            ("delete the file", advice::on_path("rm", path)),
        ),
        OrphanKind::Shim { process, .. } => (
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
    let Some(abandoned) = Abandoned::check(snapshot, orphan) else {
        let why = orphan
            .in_use
            .as_deref()
            .unwrap_or("nothing proves that the runtime made it");
        return fault.by_hand((
            format!("It stays, since {why}. If it is not needed, {by_hand}"),
            command,
        ));
    };
    let action = match orphan.kind.clone() {
        OrphanKind::Netns { path } => Action::RemoveNetns(NetnsProof::Abandoned(abandoned), path),
        OrphanKind::Lease { path, sandbox } => Action::ReleaseLease(abandoned, path, sandbox),
        OrphanKind::Shim { process, .. } => Action::KillOrphanedShim(abandoned, process),
    };
    fault.act(action, snapshot.now)
}

//! Mounts that are left in a finished pod's folder: busy, stacked, nested, dead, or forgotten.

use std::path::Path;
use std::time::{Duration, SystemTime};

use super::tree::Tree;
use super::{Fault, csi, driver};
use crate::model::{
    Action, ApiPresence, Cause, Finding, Finished, HOUSEKEEPING, Health, Inspected, Mount,
    NodePath, PathKind, Pod, STUCK_AFTER, Snapshot, UNMOUNT_TRIES, UnmountPlan, UnmountStep,
    Volume, VolumeKind,
};

/// After this the kubelet is taken to have forgotten the pod, as an old one can across its restart.
const LONGEST_LINE: Duration = Duration::from_secs(5 * 60);

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let (Some(finished), Some(seen)) = (
        Finished::check(snapshot, pod),
        Inspected::check(snapshot, pod),
    ) else {
        return Vec::new();
    };
    let mut findings = Vec::new();
    for base in bases(snapshot, pod) {
        let tree = Tree::new(seen, None, base);
        let plan = tree.plan(&|path| of_a_finished_pod(snapshot, pod, path));
        let is_drivers = |step: &UnmountStep| {
            let place = pod
                .relative(&step.target.point)
                .map(|relative| PathKind::of(&relative));
            let mount = snapshot.mounts.get(step.target.id);
            let covers = mount
                .and_then(|mount| snapshot.mounts.parent(mount))
                .map(|parent| &parent.point);
            // A driver could only hang on it, or force it off and so fail the other pods' writes.
            let is_hung = mount.is_some_and(|mount| snapshot.health(mount) == Some(Health::Hung));
            place == Some(PathKind::DriverVolume) && covers != Some(&step.target.point) && !is_hung
        };
        // The driver's own mount waits longer than what lies on it, and so does all that it hangs from.
        let mut early = plan.unmounts.steps;
        let late = early.split_off(early.iter().position(is_drivers).unwrap_or(early.len()));
        for (steps, drivers) in [(early, false), (late, true)] {
            if steps.is_empty()
                || (drivers && !is_worth_taking_from_the_driver(snapshot, pod, base))
            {
                continue;
            }
            let (fault, from) = diagnose(seen, &tree, &steps, &finished);
            if is_still_in_line(snapshot, pod, &finished, fault.0.cause) {
                continue;
            }
            let first = snapshot.mounts.get(steps[0].target.id).filter(|_| drivers);
            if let Some(claim) =
                first.and_then(|mount| driver::claim(snapshot, pod, &finished, mount))
            {
                findings.push(claim);
                continue;
            }
            let not_before = if drivers {
                finished.since() + snapshot.policy.patience.max(UNMOUNT_TRIES)
            } else {
                from
            };
            let unmounting = UnmountPlan {
                namespace: None,
                steps,
            };
            findings.push(fault.act(
                Action::UnmountVolume(finished.clone(), unmounting),
                not_before,
            ));
        }
        findings.extend(plan.obstacles);
    }
    findings
}

/// Whether the kubelet has yet to come to the pod's volumes, as behind a slow runtime. It begins with all at once, so
/// a scratch volume that keeps its marker with no subPath in the way shows that it has begun with none. Just after a
/// wait for the runtime it may be halfway through them.
fn is_still_in_line(snapshot: &Snapshot, pod: &Pod, finished: &Finished, cause: Cause) -> bool {
    let subpaths = snapshot.layout.pod(&pod.id.uid).join("volume-subpaths");
    let is_untouched = |volume: &Volume| {
        matches!(volume.kind, VolumeKind::Scratch { marker_gone: None })
            && !snapshot
                .mounts
                .has_any_within(&subpaths.join(volume.relative.file_name().unwrap_or_default()))
    };
    let is_unreported = matches!(&pod.presence, ApiPresence::Listed(api) if !api.terminal);
    let is_recent = finished.since() + LONGEST_LINE > snapshot.now;
    let has_not_begun = !pod.teardown_begun && pod.volumes().iter().any(is_untouched);
    let was_held_up = snapshot
        .runtime_unhealthy_at
        .is_some_and(|at| at + STUCK_AFTER > snapshot.now);
    let is_in_line = match cause {
        // The kubelet reports the pod's end a moment before it unmounts.
        Cause::LeftoverMount if was_held_up => matches!(pod.presence, ApiPresence::Listed(_)),
        Cause::LeftoverMount | Cause::CsiMountLeft => {
            is_unreported && (has_not_begun || was_held_up)
        }
        _ => false,
    };
    let awaits_dra =
        pod.awaits_dra() && matches!(cause, Cause::LeftoverMount | Cause::CsiMountLeft);
    snapshot.kubelet_running && ((is_recent && is_in_line) || awaits_dra)
}

/// Two pods that finish together must not each strand the other's copies.
pub fn of_a_finished_pod(snapshot: &Snapshot, pod: &Pod, path: &Path) -> bool {
    let is_finished = |other: &Pod| {
        other.finished_since.is_some() && !other.opted_out && other.relative(path).is_some()
    };
    pod.relative(path).is_some()
        || (path.starts_with(&snapshot.layout.pods) && snapshot.pods.iter().any(is_finished))
}

/// A copy under another name of the kubelet's root goes with its original, unless propagation does not reach it.
fn bases<'a>(snapshot: &'a Snapshot, pod: &Pod) -> Vec<&'a Mount> {
    let mut bases = snapshot.volume_trees(pod);
    let copies = snapshot.aliased_trees(pod).into_iter();
    bases.extend(
        copies
            .filter(|(_, original)| !snapshot.mounts.is_mount_point(original))
            .map(|(copy, _)| copy),
    );
    bases.retain(|base| {
        !base
            .point
            .starts_with(snapshot.layout.pod(&pod.id.uid).join("volumeDevices"))
    });
    bases
}

/// The kubelet calls the driver only after the subPaths are gone, and nothing helps while there is no driver.
fn is_worth_taking_from_the_driver(snapshot: &Snapshot, pod: &Pod, base: &Mount) -> bool {
    let Some(volume) = pod
        .volumes()
        .iter()
        .find(|volume| is_at(pod, base, &volume.relative))
    else {
        return true;
    };
    let name = volume.relative.file_name().unwrap_or_default();
    let subpaths = snapshot
        .layout
        .pod(&pod.id.uid)
        .join("volume-subpaths")
        .join(name);
    !snapshot.mounts.has_any_within(&subpaths)
        && (pod.is_gone() || csi::absent_driver(snapshot, volume).is_none())
}

fn is_at(pod: &Pod, mount: &Mount, volume: &NodePath) -> bool {
    pod.relative(&mount.point)
        .is_some_and(|relative| relative.starts_with(volume))
}

/// Why the kubelet will not get these mounts down, and from when on that is clear.
fn diagnose(
    seen: Inspected,
    tree: &Tree,
    steps: &[UnmountStep],
    finished: &Finished,
) -> (Fault, SystemTime) {
    let Inspected { snapshot, pod, .. } = seen;
    let base = tree.base;
    let mounts: Vec<_> = steps
        .iter()
        .filter_map(|step| snapshot.mounts.get(step.target.id))
        .collect();
    let holders: Vec<_> = mounts
        .iter()
        .flat_map(|mount| seen.holders(mount))
        .collect();
    let place = pod
        .relative(&base.point)
        .map_or(PathKind::Other, |relative| PathKind::of(&relative));
    let above: Vec<_> = mounts.iter().filter(|mount| mount.id != base.id).collect();
    let after_tries = finished.since() + UNMOUNT_TRIES;
    let patience = snapshot.kubelet_could_act_from(finished.since())
        + snapshot.policy.patience.max(UNMOUNT_TRIES);
    // However late the kubelet is, it reports the pod's end a moment before it unmounts.
    let patience = pod
        .reported_ended()
        .map_or(patience, |reported| patience.max(reported + HOUSEKEEPING));
    let the = |mount: &Mount, what: &str| format!("The {mount} {what}");

    let dead = mounts
        .iter()
        .find(|mount| snapshot.health(mount) == Some(Health::Dead));
    let hung = mounts
        .iter()
        .find(|mount| snapshot.health(mount) == Some(Health::Hung));
    let failing = mounts
        .iter()
        .find_map(|mount| Some((mount, driver::failure(snapshot, mount)?)));
    let busy = mounts.iter().find(|mount| !seen.holders(mount).is_empty());
    let nested = above
        .iter()
        .rfind(|mount| mount.point != base.point)
        .map(|mount| **mount);
    let in_scratch =
        place == PathKind::InScratch || (place == PathKind::Scratch && !base.is_memory_volume());
    let (cause, detail, from) = if let Some(hung) = hung {
        // The kubelet's try would begin with a stat that no unmount ends.
        (
            Cause::HungMount,
            the(
                hung,
                "does not answer, and its filesystem stays mounted elsewhere",
            ),
            finished.since(),
        )
    } else if let Some(dead) = dead {
        (
            Cause::DeadMount,
            the(dead, "is dead: its daemon or its export is gone"),
            after_tries,
        )
    } else if let Some((mount, failure)) = failing {
        (
            Cause::DeadMount,
            the(mount, &format!("is corrupt: it {failure}")),
            after_tries,
        )
    } else if let Some(busy) = busy {
        (Cause::BusyMount, the(busy, "is busy"), after_tries)
    } else if let Some(nested) = nested {
        // The kubelet's try could only fail, and lengthen its back-off.
        (
            Cause::NestedMount,
            the(
                nested,
                "lies inside a volume and keeps it from being unmounted",
            ),
            finished.since(),
        )
    } else if !above.is_empty() {
        (
            Cause::StackedMount,
            format!("{} mounts are stacked at {}", above.len() + 1, base.point),
            after_tries,
        )
    } else if in_scratch || matches!(place, PathKind::InPersistent | PathKind::InSubPath) {
        (
            Cause::NestedMount,
            the(base, "was left in a volume"),
            after_tries,
        )
    } else if seen.is_hidden_from_kubelet(base) {
        (
            Cause::HiddenMount,
            the(base, "is not visible in the kubelet's mount namespace"),
            after_tries,
        )
    } else if !base.point.starts_with(snapshot.layout.pod(&pod.id.uid)) {
        (
            Cause::LeftoverMount,
            the(base, "is out of the kubelet's reach"),
            after_tries,
        )
    } else if let Some(tried) = kubelet_tried(pod, base).filter(|_| place == PathKind::Scratch) {
        let from = after_tries.max(tried + UNMOUNT_TRIES * 3 / 4);
        (
            Cause::BusyMount,
            the(base, "is busy, though no process shows as its holder"),
            from,
        )
    } else if place == PathKind::DriverVolume {
        (
            Cause::CsiMountLeft,
            the(base, "has not been unmounted by its driver"),
            patience,
        )
    } else {
        (
            Cause::LeftoverMount,
            the(base, "has not been unmounted by the kubelet"),
            patience,
        )
    };
    (
        Fault::at(pod, cause, &base.point, detail).held_by(&holders),
        from,
    )
}

fn kubelet_tried(pod: &Pod, base: &Mount) -> Option<SystemTime> {
    pod.volumes()
        .iter()
        .filter(|volume| is_at(pod, base, &volume.relative))
        .find_map(|volume| match volume.kind {
            VolumeKind::Scratch { marker_gone } => marker_gone,
            _ => None,
        })
}

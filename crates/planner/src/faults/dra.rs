//! A DRA driver that has not unprepared a pod's devices. The kubelet waits for that before it comes to the volumes.

use super::{Fault, advice, diagnosis, first_few};
use crate::model::{ApiPresence, Cause, Finding, Finished, HOUSEKEEPING, Pod, Snapshot, printable};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let is_late = Finished::check(snapshot, pod)
        .is_some_and(|finished| finished.since() + HOUSEKEEPING <= snapshot.now);
    let ApiPresence::Listed(api) = &pod.presence else {
        return Vec::new();
    };
    if !is_late || !pod.awaits_dra() || !snapshot.kubelet_running {
        return Vec::new();
    }
    let absent = pod
        .claims
        .iter()
        .find(|claim| claim.driver_runs == Some(false));
    let (what, mend) = match absent.or(pod.claims.first()) {
        Some(claim) => {
            let driver = printable(&claim.driver);
            let name = printable(&claim.name);
            let what = format!("the DRA driver {driver} to unprepare the ResourceClaim {name}");
            match absent {
                Some(_) => (
                    format!("{what}, and that driver does not run on this node"),
                    "Start the driver's pod on this node",
                ),
                None => (what, "Mend the driver, whose log tells why it fails"),
            }
        }
        None => {
            let names = first_few(api.claims.iter().map(printable));
            (
                format!("DRA to release the pod's resource claim {names}"),
                "Mend what the kubelet's error names",
            )
        }
    };
    let detail = format!(
        "The kubelet waits for {what}{}",
        advice::kubelets_last_error(pod)
    );
    let fault = Fault::new(Some(pod), Cause::DeviceClaim, None, detail);
    vec![match diagnosis::harm(snapshot, pod) {
        Some(_) => fault.manual(mend),
        None => fault.by_hand((
            format!(
                "{mend}. If that cannot be done, leave the device as it is and remove the pod, of which nothing runs"
            ),
            advice::kubectl("delete", &pod.id).map(|delete| format!("{delete} --force")),
        )),
    }]
}

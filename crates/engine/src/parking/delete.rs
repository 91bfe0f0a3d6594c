//! Parks a volume while the gate holds the kubelet's delete of it. The kubelet is through with that volume, so it is
//! never put back, and neither the pod's lock nor its sandboxes matter.

use std::io;
use std::path::Path;

use super::{park_time, volume};
use crate::kernel::Dir;
use crate::kubelet;
use crate::report::Attempt;
use crate::store::{ActionLog, Entry, markers};
use planner::faults::exposed;
use planner::model::{Deleting, Exposure, Layout, NodePath, Outcome, ParkProof, Pod, Policy};

/// `deleted` is the one of the exposure's volumes that the kubelet is at.
pub fn at_delete(
    layout: &Layout,
    run_dir: &Path,
    log: &ActionLog,
    exposure: &Exposure,
    deleted: &NodePath,
) -> io::Result<Attempt> {
    let pod = Pod {
        id: kubelet::name_pod(exposure.uid),
        ..Pod::default()
    };
    let marker_gone = markers::gone_since_of(&Dir::trusted(layout.pod(exposure.uid))?, deleted)?;
    let proof = Deleting::check(&pod, marker_gone)
        .ok_or_else(|| io::Error::other("it has been set up anew"))?;
    let proof = ParkProof::Deleting(proof);
    let time = park_time(layout, run_dir, exposure)?;
    let finding = exposed::parking(
        &pod,
        layout,
        &Policy::default(),
        exposure,
        proof.clone(),
        time,
    );
    // The data comes first, so a full disk does not keep it from being moved.
    let _ = log.append([Entry::intent(&finding)]);
    let outcome = Outcome::from(volume::park(layout, &exposure.folder, &proof));
    let _ = log.append([Entry::result(&finding, &outcome)]);
    Ok(Attempt { finding, outcome })
}

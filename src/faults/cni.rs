//! A CNI DEL that fails: on a corrupt cache file, which can be mended, or in a plugin, which cannot.

use super::Fault;
use crate::model::evidence::Stopping;
use crate::model::{Action, Cause, Finding, Pod, Snapshot, Trouble};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let mut findings = Vec::new();
    for sandbox in pod.sandboxes() {
        let Some(stopping) = Stopping::check(snapshot, pod, sandbox) else { continue };
        for path in &sandbox.corrupt_cni_cache {
            let fault = Fault::at(pod, Cause::CorruptCniCache, path, format!("The CNI cache file {path} is corrupt"));
            findings.push(fault.act(Action::MoveCniCache(stopping.clone(), path.clone()), snapshot.now));
        }
        if let Some(error) = sandbox.failed_on(Trouble::Cni) {
            let netns = sandbox.netns.as_ref().map(|netns| &netns.path);
            let fault =
                Fault::new(Some(pod), Cause::CniDelFails, netns, format!("CNI DEL fails for {sandbox}: {error}"));
            findings.push(fault.manual(
                "Mend the CNI plugin or its agent on this node. The namespace and the address are kept until DEL succeeds",
            ));
        }
    }
    findings
}

//! A shim that does not answer, so that no container of its pod can be stopped.

use super::{Fault, some_of};
use crate::model::evidence::Doomed;
use crate::model::{Action, Cause, Finding, Init, Known, Pod, Snapshot};

pub fn find(snapshot: &Snapshot, pod: &Pod) -> Vec<Finding> {
    let hung: Vec<_> = pod.tasks.iter().filter_map(|task| task.shim.as_ref()).filter(|shim| shim.hung).collect();
    let (false, Some(cgroups)) = (hung.is_empty(), pod.cgroups.get()) else { return Vec::new() };
    let shims = hung.iter().map(|shim| &shim.process);
    let named = shims.clone().map(|shim| format!("{shim} in state {}, wait channel {}", shim.state, shim.wait_channel));
    let fault = Fault::new(Some(pod), Cause::HungShim, None, format!("The shim does not answer: {}", some_of(named)));
    // Only the runtime knows what runs in a VM, so empty cgroups would prove nothing.
    let in_a_vm = pod.tasks.iter().any(|task| task.shim.is_some() && task.init == Known::Is(Init::Invisible));
    let is_unread = pod.tasks.iter().any(|task| task.init.get().is_none());
    vec![match Doomed::check(snapshot, pod) {
        _ if in_a_vm => fault.manual("The pod's processes are not visible on the host. End its VM, then the shim"),
        _ if is_unread => fault.manual("It stays until all of the pod's processes can be accounted for"),
        None => fault.manual("Do not kill only the shim: a second copy of each container could start. Delete the pod"),
        Some(doomed) => {
            let not_before = doomed.since() + snapshot.policy.patience;
            let cgroups = cgroups.all.iter().map(|cgroup| cgroup.path.clone()).collect();
            fault.act(Action::Kill(doomed, cgroups, shims.cloned().collect()), not_before)
        }
    }]
}

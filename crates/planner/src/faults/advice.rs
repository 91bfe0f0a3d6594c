//! The commands that findings suggest. Operators paste them, so one whose words a shell could read is left out.

use std::path::Path;

use crate::model::{Holder, Known, Pod, PodRef, Snapshot, is_plain_word};

/// A sentence, and the command that it leads up to.
pub type Advice = (String, Option<String>);

pub const FOR_A_BLOCKED_TASK: &str =
    "No signal ends it. Bring back the disk or server that it waits for, or reboot the node";

pub fn on_path(command: &str, path: &Path) -> Option<String> {
    path.to_str()
        .filter(|path| is_plain_word(path))
        .map(|path| format!("{command} {path}"))
}

/// `kubectl VERB pod NAME -n NAMESPACE`
pub fn kubectl(verb: &str, pod: &PodRef) -> Option<String> {
    let is_plain = [&pod.name, &pod.namespace]
        .iter()
        .all(|word| !word.is_empty() && is_plain_word(word));
    is_plain.then(|| format!("kubectl {verb} pod {} -n {}", pod.name, pod.namespace))
}

/// For `kubectl VERB pods`.
pub fn on_this_node(snapshot: &Snapshot, verb: &str) -> Option<String> {
    let node = &snapshot.node_name;
    is_plain_word(node)
        .then(|| format!("kubectl {verb} pods -A --field-selector spec.nodeName={node}"))
}

/// `why` ends in the words "restart the kubelet". One that does not run must be started instead.
pub fn restart_kubelet(snapshot: &Snapshot, why: &str) -> Advice {
    let (advice, verb) = match snapshot.kubelet_running {
        true => (format!("{why}, which leaves running pods alone"), "restart"),
        false => ("The kubelet is not running. Start it".into(), "start"),
    };
    (advice, systemctl(snapshot, verb))
}

/// For the kubelet's unit.
pub fn systemctl(snapshot: &Snapshot, verb: &str) -> Option<String> {
    let unit = snapshot.kubelet_unit.as_ref();
    unit.filter(|unit| is_plain_word(unit))
        .map(|unit| format!("systemctl {verb} {unit}"))
}

/// Ends the holders. A loop device goes by itself once nothing has it open, so it is named only if nothing else is.
pub fn let_go(why: &str, holders: &[&Holder]) -> Advice {
    let (devices, processes): (Vec<&Holder>, Vec<_>) =
        holders.iter().partition(|holder| holder.pid == 0);
    let end = |holder: &Holder| match (holder.pid, &holder.pod) {
        (0, _) => on_path("losetup --detach", &holder.path),
        (_, Some(pod)) => kubectl("delete", pod),
        (1, None) => None,
        (pid, None) => Some(format!("kill {pid}")),
    };
    let (what, holders) = match processes.is_empty() {
        true => ("Once nothing uses that loop device, detach it", devices),
        false => (
            "Stop that process, unless it will let go by itself",
            processes,
        ),
    };
    let commands = holders
        .into_iter()
        .map(end)
        .collect::<Option<std::collections::BTreeSet<_>>>();
    (
        format!("{why}. {what}"),
        commands
            .filter(|all| (1..=3).contains(&all.len()))
            .map(|all| Vec::from_iter(all).join("; ")),
    )
}

/// A further sentence for a finding's detail. Empty if the kubelet's errors were not looked for.
pub fn kubelets_last_error(pod: &Pod) -> String {
    // After two minutes the kubelet adds that it has waited in vain, which says less than why.
    let is_specific = |error: &&String| {
        !error.contains("deadline exceeded") && !error.contains("timed out waiting")
    };
    match &pod.kubelet_errors {
        Known::Is(errors) => match errors.iter().rfind(is_specific).or(errors.last()) {
            Some(error) => format!(". The kubelet's last error about it: {error}"),
            None => ". The kubelet has logged no error about it".into(),
        },
        Known::Failed(error) => format!(". The kubelet's log cannot be read: {error}"),
        Known::NotRead => String::new(),
    }
}

//! The kubelet's writes of a pod that the API server has refused. It logs them as information, by the pod's name.

use super::log::{self, Entry};

const MESSAGES: [&str; 2] = [
    "Failed to delete status for pod",
    "Failed to update status for pod",
];
/// The kubelet tries again every ten seconds, so an older refusal is over, or about an earlier pod of that name.
const LASTS_SECONDS: u64 = 45;

pub struct Refusal {
    /// NAMESPACE/NAME
    pub pod: String,
    pub error: String,
}

/// Oldest first.
pub fn recent(log: &str) -> Vec<Refusal> {
    let is_one = |entry: &Entry| MESSAGES.iter().any(|it| entry.line.contains(it));
    let entries = log::last_seconds(log, LASTS_SECONDS).into_iter();
    entries.filter(is_one).filter_map(refusal).collect()
}

fn refusal(Entry { line, .. }: Entry) -> Option<Refusal> {
    let pod = match serde_json::from_str::<serde_json::Value>(line) {
        Ok(fields) => {
            let pod = &fields["pod"];
            format!("{}/{}", pod["namespace"].as_str()?, pod["name"].as_str()?)
        }
        Err(_) => line.split_once(" pod=\"")?.1.split('"').next()?.into(),
    };
    let error = log::error_in(line)?;
    // It quotes the whole patch first, with the containers' termination messages.
    let after_patch = format!(" for pod \"{}\": ", pod.replace('/', "\"/\""));
    let error = match error.starts_with("failed to patch status") {
        true => error.rsplit_once(&after_patch)?.1,
        false => &error,
    };
    Some(Refusal {
        error: log::without_secrets(error)?,
        pod,
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_recent_refusal_counts_and_never_the_patch_that_it_quotes() {
        let log = r#"I0102 02:00:00.1 7 s.go:1] "Failed to delete status for pod" pod="ns/old" err="over"
I0102 03:00:04.1 7 s.go:1] "Failed to delete status for pod" pod="ns/a" err="webhook \"w\" is down"
I0102 03:00:09.1 7 s.go:1] "Failed to update status for pod" pod="ns/b" err="failed to patch status \"{SECRET}\" for pod \"ns\"/\"b\": denied"
I0102 03:00:10.1 7 s.go:1] "Another message" pod="ns/c" err="no refusal""#;
        let found = super::recent(log).into_iter();
        assert_eq!(
            Vec::from_iter(found.map(|it| format!("{} {}", it.pod, it.error))),
            ["ns/a webhook \"w\" is down", "ns/b denied"]
        );
    }

    #[test]
    fn so_does_one_in_json() {
        let log = r#"{"ts":1700000000000.5,"msg":"Failed to delete status for pod","v":0,"pod":{"name":"a","namespace":"ns"},"err":"no"}"#;
        assert_eq!(super::recent(log)[0].pod, "ns/a");
    }
}

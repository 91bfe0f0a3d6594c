//! Why the kubelet's last runs ended, from its log.

use super::log::{self, Entry};
use planner::model::KubeletExits;

/// systemd starts it again every ten seconds, and a start can take as long again.
const RECENT_SECONDS: u64 = 120;
/// A process that Go or the flag parser ends has no entry of its own.
const BARE: [&str; 3] = ["panic: ", "fatal error: ", "Error: "];

pub fn of(log: &str, is_running: bool) -> KubeletExits {
    let entries = log::last_seconds(log, RECENT_SECONDS);
    let mut runs: Vec<_> = entries.chunk_by(|one, next| one.pid == next.pid).collect();
    // In a container each run has the same PID, and the one that goes on has not failed yet.
    let has_failed = |run: &&[Entry]| run.iter().rev().take(1).any(is_fatal);
    let current = runs.pop_if(|run| is_running && !has_failed(&&**run));
    let failures = |run: &[Entry]| match run.iter().filter(|entry| is_fatal(entry)).count() {
        0 => usize::from(last_words(run).is_some()),
        count => count,
    };
    let earlier_in_current = current.map_or(0, |run| run.iter().filter(|it| is_fatal(it)).count());
    KubeletExits {
        recent: runs.iter().map(|run| failures(run)).sum::<usize>() + earlier_in_current,
        last_error: runs.last().copied().or(current).and_then(last_words),
    }
}

fn is_fatal(entry: &Entry) -> bool {
    let line = entry.line;
    (entry.is_structured && line.starts_with('F'))
        || line.contains("\"command failed\"")
        || line.contains(" level=fatal ")
        || BARE.iter().any(|start| line.starts_with(start))
}

/// Some parts of the kubelet log an ordinary error and exit. One that names a pod is a coincidence.
fn last_words(run: &[Entry]) -> Option<String> {
    let is_a_failure = |entry: &&Entry| {
        entry.line.starts_with('E')
            && entry.line.contains("] \"Failed to ")
            && !entry.line.contains(" pod")
    };
    let last = run.iter().rfind(|entry| entry.is_structured);
    let entry = (run.iter().rfind(|it| is_fatal(it))).or(last.filter(is_a_failure))?;
    let message = match entry.line.split_once("] ") {
        Some((_, message)) if entry.is_structured => message,
        _ => entry.line,
    };
    log::without_secrets(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOOP: &str = r#"E0102 02:00:00.1 5 run.go:72] "command failed" err="long ago"
I0102 03:00:00.1 7 a.go:1] "Starting"
E0102 03:00:01.1 7 run.go:72] "command failed" err="swap is on"
I0102 03:00:11.1 8 a.go:1] "Starting"
E0102 03:00:12.1 8 kubelet.go:1] "Failed to start ContainerManager" err="no cgroup"
"#;

    #[test]
    fn each_recent_failure_counts_and_the_last_says_why() {
        let error = r#""Failed to start ContainerManager" err="no cgroup""#;
        let expected = KubeletExits {
            recent: 2,
            last_error: Some(error.into()),
        };
        assert_eq!(of(LOOP, false), expected);
        let started_again = format!("{LOOP}I0102 03:00:22.1 9 a.go:1] \"Starting\"");
        assert_eq!(of(&started_again, true), expected);
    }

    #[test]
    fn a_panic_is_a_failure_and_a_kill_has_no_error() {
        let started = "I0102 03:00:00.1 7 a.go:1] \"Starting\"\n";
        let panicked = of(&format!("{started}panic: nil map\n\ngoroutine 1"), false);
        assert_eq!(panicked.last_error.unwrap(), "panic: nil map");
        let killed =
            format!("{started}E0102 03:00:01.1 7 a.go:1] \"Failed to sync\" pod=\"other/pod\"");
        assert_eq!(of(&killed, false), KubeletExits::default());
    }
}

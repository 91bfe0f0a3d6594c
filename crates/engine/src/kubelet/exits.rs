//! Why the kubelet's last runs ended, from its log.

use super::log::{self, Entry};
use planner::model::KubeletExits;

/// systemd starts it again every ten seconds, and a start can take as long again.
const RECENT_SECONDS: u64 = 120;
/// A process that Go or the flag parser ends has no entry of its own.
const BARE: [&str; 3] = ["panic: ", "fatal error: ", "Error: "];

pub fn of(log: &str, is_running: bool) -> KubeletExits {
    let entries = log::last_seconds(log, RECENT_SECONDS);
    let runs: Vec<_> = entries.chunk_by(|one, next| one.pid == next.pid).collect();
    let (current, ended) = match runs.split_last() {
        Some((current, ended)) if is_running => (*current, ended),
        _ => (&[][..], &runs[..]),
    };
    let failures = |run: &&[Entry]| fatal(run).count().max(last_words(run).iter().count());
    // In a container every run has the same PID.
    let within_current = fatal(current).count();
    let last = (within_current > 0)
        .then_some(current)
        .or(ended.last().copied());
    KubeletExits {
        recent: ended.iter().map(failures).sum::<usize>() + within_current,
        last_error: last.and_then(last_words),
    }
}

/// A bare line with more entries after it only continues an ordinary error, and may quote any pod's driver.
fn fatal<'a>(run: &'a [Entry<'a>]) -> impl DoubleEndedIterator<Item = &'a Entry<'a>> {
    let last_structured = run.iter().rposition(|entry| entry.is_structured);
    let is_fatal = move |(
        index,
        Entry {
            line,
            is_structured,
            ..
        },
    ): &(usize, &Entry)| match is_structured {
        true => line.starts_with('F') || line.contains("\"command failed\""),
        false if line.starts_with("time=") => line.contains(" level=fatal "),
        false => Some(*index) > last_structured && BARE.iter().any(|it| line.starts_with(it)),
    };
    run.iter()
        .enumerate()
        .filter(is_fatal)
        .map(|(_, entry)| entry)
}

/// Some parts of the kubelet log an ordinary error and exit. One that names a pod is a coincidence.
fn last_words(run: &[Entry]) -> Option<String> {
    let is_a_failure = |entry: &&Entry| {
        entry.line.starts_with('E')
            && entry.line.contains("] \"Failed to ")
            && !entry.line.contains(" pod")
    };
    let last = run.iter().rfind(|entry| entry.is_structured);
    let entry = fatal(run).next_back().or(last.filter(is_a_failure))?;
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
        let quoted = format!("{started}Error: what a driver has printed\n{started}");
        assert_eq!(of(&quoted, false), KubeletExits::default());
    }
}

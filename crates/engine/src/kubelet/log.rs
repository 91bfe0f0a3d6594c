//! Reads the kubelet's latest errors from its log file or from the journal.
//!
//! They go into events and reports, so only the error itself is kept, and none of a pod's spec or commands.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::process::Stdio;

use super::Kubelet;
use crate::kernel::{IoContext, blocking};

const FILE_TAIL: u64 = 1 << 20;
const JOURNAL_LINES: &str = "--lines=4000";
const RKE2_LOG: &str = "/var/lib/rancher/rke2/agent/logs/kubelet.log";
/// Where a kubelet that systemd does not run usually logs.
const USUAL_LOG: &str = "/var/log/kubelet.log";
/// These say why a pod did not start, and may quote its spec or what a driver made of its secrets.
const OF_A_START: [&str; 5] = [
    "StartContainer",
    "CreatePodSandbox",
    "MountVolume.",
    "MapVolume.",
    "Unhandled Error",
];
/// cAdvisor names the cgroup of each pod that has just ended.
const OF_STATISTICS: &str = "RecentStats";
/// From any of these on, the kubelet quotes a pod's spec or commands.
const QUOTES_THE_POD: [&str; 7] = [
    "&Container{",
    "&Pod{",
    "SandboxConfig{",
    "command '",
    "hook (",
    "Get \"",
    "Mounting arguments",
];

pub struct Error {
    /// The whole entry, in which to look for a pod's UID.
    pub entry: String,
    pub text: String,
}

/// One line of the log. A line that is not structured has the time and the PID of the last one that was.
pub struct Entry<'a> {
    pub line: &'a str,
    pub is_structured: bool,
    pub pid: &'a str,
    /// In seconds, from a start that is only the same within one log.
    time: u64,
}

/// The end of what the kubelet that runs has logged.
pub async fn of_running(kubelet: &Kubelet) -> io::Result<String> {
    match tail_of_any(files_of(Some(kubelet))).await? {
        Some(tail) => Ok(tail),
        None => journal(format!("_PID={}", kubelet.pid)).await,
    }
}

/// The end of what every kubelet has logged since the boot.
pub async fn of_all_runs(running: Option<&Kubelet>, unit: Option<&str>) -> io::Result<String> {
    match (tail_of_any(files_of(running)).await?, unit) {
        (Some(tail), _) => Ok(tail),
        (None, Some(unit)) => journal(format!("--unit={unit}")).await,
        (None, None) => Ok(tail_of_any(vec![USUAL_LOG.into()])
            .await?
            .unwrap_or_default()),
    }
}

fn files_of(kubelet: Option<&Kubelet>) -> Vec<PathBuf> {
    let named = kubelet.and_then(|it| Some(it.own_view(it.flag("--log-file")?.as_ref())));
    let output = kubelet.map(|kubelet| kubelet.view.join("fd/2"));
    (named.into_iter().chain(output).chain([RKE2_LOG.into()])).collect()
}

async fn tail_of_any(files: Vec<PathBuf>) -> io::Result<Option<String>> {
    let tail = blocking(move || tail(files)).await?;
    Ok(tail.map(|bytes| String::from_utf8_lossy(&bytes).into()))
}

fn tail(files: Vec<PathBuf>) -> io::Result<Option<Vec<u8>>> {
    let Some(path) = files.iter().find(|path| path.is_file()) else {
        return Ok(None);
    };
    let mut file = File::open(path).doing("open", path.display())?;
    let mut tail = Vec::new();
    file.seek(SeekFrom::Start(
        file.metadata()?.len().saturating_sub(FILE_TAIL),
    ))?;
    file.take(FILE_TAIL * 2)
        .read_to_end(&mut tail)
        .map(|_| Some(tail))
}

async fn journal(filter: String) -> io::Result<String> {
    let mut journalctl = tokio::process::Command::new("journalctl");
    journalctl.args(["--quiet", "--boot", "--output=cat", JOURNAL_LINES, &filter]);
    let done = journalctl.stdin(Stdio::null()).kill_on_drop(true).output();
    let lines = done.await.doing("run", "journalctl")?.stdout;
    if lines.is_empty() {
        Err(io::Error::other("the journal has no line of the kubelet's"))
    } else {
        Ok(String::from_utf8_lossy(&lines).into())
    }
}

fn is_klog(line: &str) -> bool {
    matches!(
        line.as_bytes(),
        [b'I' | b'W' | b'E' | b'F', b'0' | b'1', _, _, _, b' ', ..]
    )
}

/// They count back from the log's last entry, since klog gives neither the year nor the time zone.
pub fn last_seconds(log: &str, seconds: u64) -> Vec<Entry<'_>> {
    let mut last = (0, "");
    let entry = |line| {
        let header = header(line);
        last = header.unwrap_or(last);
        Entry {
            line,
            is_structured: header.is_some(),
            pid: last.1,
            time: last.0,
        }
    };
    let mut entries: Vec<_> = log.lines().map(entry).collect();
    entries.retain(|entry| entry.time.abs_diff(last.0) <= seconds);
    entries
}

/// The time and the PID, which an entry in JSON lacks.
fn header(line: &str) -> Option<(u64, &str)> {
    if let Some(rest) = line.strip_prefix("{\"ts\":") {
        let milliseconds: u64 = rest.split(['.', ',']).next()?.parse().ok()?;
        return Some((milliseconds / 1000, ""));
    }
    let field = |at: usize| line.get(at..at + 2)?.parse::<u64>().ok();
    let pid = line.split_whitespace().nth(2).filter(|_| is_klog(line))?;
    let day = field(1)? * 31 + field(3)?;
    let minute = (day * 24 + field(6)?) * 60 + field(9)?;
    Some((minute * 60 + field(12)?, pid))
}

/// Oldest first.
pub fn errors(log: &str) -> Vec<Error> {
    let mut entries = Vec::<String>::new();
    let mut goes_on = false;
    for line in log.lines() {
        if is_klog(line) || line.starts_with(['{']) || line.starts_with("time=") {
            goes_on = line.starts_with('E') || (line.starts_with('{') && !line.contains("\"v\":"));
            entries.extend(goes_on.then(|| line.into()));
        } else if let Some(last) = entries.last_mut().filter(|_| goes_on) {
            *last += &format!(" {}", line.trim());
        }
    }
    entries
        .into_iter()
        .filter_map(|entry| {
            Some(Error {
                text: without_secrets(&error_in(&entry)?)?,
                entry,
            })
        })
        .collect()
}

pub fn error_in(entry: &str) -> Option<String> {
    if entry.starts_with('{') {
        let fields: serde_json::Value = serde_json::from_str(entry).ok()?;
        return Some(fields["err"].as_str().or(fields["msg"].as_str())?.into());
    }
    let (_, message) = entry.split_once("] ")?;
    Some(match message.split_once(" err=") {
        Some((_, quoted)) if quoted.starts_with('"') => serde_json::Deserializer::from_str(quoted)
            .into_iter()
            .next()?
            .ok()?,
        Some((_, lines)) => lines
            .trim_start_matches(['<', ' '])
            .split(" >")
            .next()?
            .into(),
        // The fields of a structured entry could be anything.
        None if message.starts_with('"') => return None,
        None => message.into(),
    })
}

/// None for an error that is not about a pod's end.
pub fn without_secrets(error: &str) -> Option<String> {
    // What comes before tells of the next retry, and changes with each.
    let error = error
        .split_once("). Error: ")
        .map_or(error, |(_, cause)| cause)
        .replace("\\\"", "\"")
        .replace("\\n", " ");
    let end = QUOTES_THE_POD
        .iter()
        .filter_map(|quote| error.find(quote))
        .min()
        .unwrap_or(error.len());
    let kept = error[..end]
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    let is_beside_the_point = OF_A_START
        .iter()
        .chain([&OF_STATISTICS])
        .any(|word| error.contains(word));
    (!kept.is_empty() && !is_beside_the_point).then_some(kept)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(log: &str) -> Vec<String> {
        errors(log).into_iter().map(|error| error.text).collect()
    }

    #[test]
    fn each_form_of_entry_gives_its_error() {
        let log = r#"rest of a line
E1231 05:04:54.1 7 pod_workers.go:1] "Error syncing pod, skipping" err="failed to \"KillPodSandbox\"" podUID="u"
I1231 05:04:54.1 7 kubelet.go:1] "No error" err="not this"
 nor this
E1231 05:04:54.1 7 stats.go:1] "Partial failure" err="partial failures: [\"/podu\": RecentStats: no data]"
E1231 05:04:54.1 7 nested.go:1] Operation failed. No retries until then (4s). Error: UnmountVolume.TearDown failed
Output: busy
E1231 05:04:54.1 7 a.go:1] "Failed" err=<
	two
	lines
 > pod="p"
{"ts":1,"msg":"Failed","err":"as JSON"}
{"ts":1,"msg":"Fine","v":2}"#;
        let expected = [
            "failed to \"KillPodSandbox\"",
            "UnmountVolume.TearDown failed Output: busy",
            "two lines",
            "as JSON",
        ];
        assert_eq!(texts(log), expected);
    }

    #[test]
    fn nothing_of_a_pods_spec_is_kept() {
        let log = r#"E1231 05:04:54.1 7 a.go:1] container &Container{Env:[SECRET]} start failed
E1231 05:04:54.1 7 a.go:1] "PreStop hook failed" err="command 'login SECRET' exited with 1: SECRET" podUID="u"
E1231 05:04:54.1 7 a.go:1] "HTTP hook failed" err="Get \"http://a/?token=SECRET\": EOF" podUID="u"
E1231 05:04:54.1 7 a.go:1] "Probe failed" output="SECRET" podUID="u"
E1231 05:04:54.1 7 a.go:1] (1s). Error: MountVolume.SetUp failed: bad password SECRET"#;
        assert_eq!(texts(log), ["container"]);
    }
}

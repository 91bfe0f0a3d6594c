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

/// Oldest first.
pub async fn errors(kubelet: &Kubelet) -> io::Result<Vec<Error>> {
    let named = kubelet
        .flag("--log-file")
        .map(|file| kubelet.own_view(file.as_ref()));
    let files: Vec<_> = named
        .into_iter()
        .chain([kubelet.view.join("fd/2"), RKE2_LOG.into()])
        .collect();
    let log = match blocking(move || tail(files)).await? {
        Some(tail) => tail,
        None => journal(kubelet.pid).await.doing("run", "journalctl")?,
    };
    blocking(move || Ok(parse(&String::from_utf8_lossy(&log)))).await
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

async fn journal(pid: u32) -> io::Result<Vec<u8>> {
    let mut journalctl = tokio::process::Command::new("journalctl");
    journalctl.args([
        "--quiet",
        "--boot",
        "--output=cat",
        JOURNAL_LINES,
        &format!("_PID={pid}"),
    ]);
    let done = journalctl
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output()
        .await?;
    if done.stdout.is_empty() {
        Err(io::Error::other("it has no line of the kubelet's"))
    } else {
        Ok(done.stdout)
    }
}

fn parse(log: &str) -> Vec<Error> {
    let is_klog = |line: &str| {
        matches!(
            line.as_bytes(),
            [b'I' | b'W' | b'E' | b'F', b'0' | b'1', _, _, _, b' ', ..]
        )
    };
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

fn error_in(entry: &str) -> Option<String> {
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
        parse(log).into_iter().map(|error| error.text).collect()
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

//! The kubelet that runs on this node, and where it gets its runtime endpoint from.

pub mod endpoint;
pub mod leaving;

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::systemctl;
use crate::store::files;

pub const ENDPOINT_FLAG: &str = "--container-runtime-endpoint";
pub const ENDPOINT_KEY: &str = "containerRuntimeEndpoint";
const DEFAULT_ENDPOINT: &str = "unix:///run/containerd/containerd.sock";

#[derive(Debug)]
pub struct Kubelet {
    pub pid: u32,
    args: Vec<String>,
}

/// What decides the kubelet's endpoint. A flag beats a drop-in, which beats the config file.
#[derive(Debug, PartialEq)]
pub enum Source {
    Flag,
    File(PathBuf),
    Default,
}

impl std::fmt::Display for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Flag => f.write_str("its command line"),
            Self::File(file) => file.display().fmt(f),
            Self::Default => f.write_str("its default"),
        }
    }
}

impl Kubelet {
    /// For checks that fail without one.
    pub fn find() -> Option<Self> {
        Self::try_find().ok().flatten()
    }

    /// Any process can call itself kubelet. Only root's counts, and none of a pod or a nested cluster.
    pub fn try_find() -> Result<Option<Self>> {
        let mut found = Vec::new();
        for entry in entries(Path::new("/proc"))? {
            let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
            match Self::at(pid) {
                Err(error) if error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(nix::libc::ESRCH) => {
                }
                kubelet => found.extend(kubelet.with_context(|| format!("cannot read /proc/{pid}"))?),
            }
        }
        Ok(found.into_iter().max_by_key(Self::age))
    }

    fn at(pid: u32) -> io::Result<Option<Self>> {
        if fs::read(format!("/proc/{pid}/comm"))? != b"kubelet\n" || !is_roots_on_the_host(pid)? {
            return Ok(None);
        }
        let command = fs::read(format!("/proc/{pid}/cmdline"))?;
        Ok(Some(Self { pid, args: String::from_utf8_lossy(&command).split('\0').map(Into::into).collect() }))
    }

    fn is_the_units(&self) -> Result<bool> {
        Ok(systemctl::run(&["show", "--property=MainPID", systemctl::KUBELET])? == format!("MainPID={}", self.pid))
    }

    /// Whether a config file was changed, added or removed since it started.
    fn is_older_than_its_files(&self) -> Result<bool> {
        // Both clocks are coarse.
        const SLACK: Duration = Duration::from_millis(20);
        let Some(age) = self.age() else { return Ok(true) };
        let started = SystemTime::now() - age + SLACK;
        let mut paths = self.config_files()?.into_iter().chain(self.flag("--config-dir").map(Into::into));
        let changed = |path: PathBuf| fs::metadata(self.own_view(&path)).and_then(|file| file.modified());
        Ok(paths.any(|path| changed(path).map_or(true, |changed| changed > started)))
    }

    pub fn age(&self) -> Option<Duration> {
        age(self.pid)
    }

    /// Every value that the command line gives the flag. The last one counts.
    pub fn flag_values(&self, name: &str) -> Vec<&str> {
        let value = |index: usize| {
            let arg = &self.args[index];
            let (flag, value) = arg.split_once('=').map_or((arg.as_str(), None), |(flag, value)| (flag, Some(value)));
            // The kubelet reads an underscore in a flag's name as a dash.
            value.or_else(|| self.args.get(index + 1).map(String::as_str)).filter(|_| flag.replace('_', "-") == name)
        };
        (0..self.args.len()).filter_map(value).collect()
    }

    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flag_values(name).pop()
    }

    /// The socket that its flags and files name, and which of them does.
    pub fn endpoint(&self) -> Result<(PathBuf, Source)> {
        if let Some(endpoint) = self.flag(ENDPOINT_FLAG) {
            return Ok((socket_of(endpoint), Source::Flag));
        }
        for file in self.config_files()?.into_iter().rev() {
            let text = files::read_text(self.own_view(&file))?.unwrap_or_default();
            if let Some(endpoint) = endpoint_in(&text).with_context(|| format!("cannot parse {}", file.display()))? {
                return Ok((socket_of(&endpoint), Source::File(file)));
            }
        }
        Ok((socket_of(DEFAULT_ENDPOINT), Source::Default))
    }

    /// In the order in which they are merged.
    fn config_files(&self) -> Result<Vec<PathBuf>> {
        let drop_ins = self.flag("--config-dir").map(|folder| drop_ins(Path::new(folder), |path| self.own_view(path)));
        Ok(self
            .flag("--config")
            .map(PathBuf::from)
            .into_iter()
            .chain(drop_ins.transpose()?.unwrap_or_default())
            .collect())
    }

    /// The path as the kubelet sees it, since it may run in a container.
    fn own_view(&self, path: &Path) -> PathBuf {
        match path.strip_prefix("/") {
            Ok(relative) => Path::new(&format!("/proc/{}/root", self.pid)).join(relative),
            Err(_) => Path::new(&format!("/proc/{}/cwd", self.pid)).join(path),
        }
    }
}

/// A folder that does not exist has none.
fn entries(folder: &Path) -> Result<Vec<fs::DirEntry>> {
    match fs::read_dir(folder).and_then(Iterator::collect) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot read {}", folder.display())),
    }
}

/// The files of a `--config-dir`, in order. `view` gives the path by which a folder is reached.
fn drop_ins(top: &Path, view: impl Fn(&Path) -> PathBuf) -> Result<Vec<PathBuf>> {
    let (mut files, mut folders) = (Vec::new(), vec![top.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in entries(&view(&folder))? {
            if entry.file_type()?.is_dir() { &mut folders } else { &mut files }.push(folder.join(entry.file_name()));
        }
    }
    files.retain(|file| file.extension().is_some_and(|extension| extension == "conf"));
    files.sort();
    Ok(files)
}

fn is_roots_on_the_host(pid: u32) -> io::Result<bool> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default().split_whitespace();
    let cgroups = fs::read(format!("/proc/{pid}/cgroup"))?;
    let network = |process: &str| fs::read_link(format!("/proc/{process}/ns/net"));
    Ok(field("Uid:").eq(["0"; 4])
        && !String::from_utf8_lossy(&cgroups).contains("kubepods")
        && network(&pid.to_string())? == network("self")?)
}

fn age(pid: u32) -> Option<Duration> {
    const MILLIS_PER_TICK: u64 = 10;
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let started: u64 = stat.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()?;
    let now = nix::time::clock_gettime(nix::time::ClockId::CLOCK_BOOTTIME).ok()?;
    Some(Duration::from(now).saturating_sub(Duration::from_millis(started * MILLIS_PER_TICK)))
}

/// The endpoint in a KubeletConfiguration, which is YAML or JSON.
fn endpoint_in(config: &str) -> Result<Option<String>> {
    let config: serde_json::Value = serde_saphyr::from_str(config)?;
    Ok(config[ENDPOINT_KEY].as_str().filter(|endpoint| !endpoint.is_empty()).map(Into::into))
}

fn socket_of(endpoint: &str) -> PathBuf {
    endpoint.trim_start_matches("unix://").into()
}

pub fn endpoint_of(socket: &Path) -> String {
    format!("unix://{}", socket.display())
}

/// Whether two paths name one socket, which need not exist. /var/run is a link to /run.
pub fn same_socket(one: &Path, other: &Path) -> bool {
    let resolved = |path: &Path| {
        let short = path.strip_prefix("/var/run").map_or_else(|_| path.into(), |rest| Path::new("/run").join(rest));
        short.canonicalize().unwrap_or(short)
    };
    resolved(one) == resolved(other)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kubelet(command: &str) -> Kubelet {
        Kubelet { pid: std::process::id(), args: command.split(' ').map(Into::into).collect() }
    }

    #[test]
    fn a_flag_beats_a_drop_in_which_beats_the_config_file() {
        let folder = tempfile::tempdir().unwrap();
        let (config, drop_in) = (folder.path().join("config.yaml"), folder.path().join("sub/10.conf"));
        fs::create_dir(folder.path().join("sub")).unwrap();
        fs::write(&config, "containerRuntimeEndpoint: unix:///config").unwrap();
        fs::write(&drop_in, r#"{"containerRuntimeEndpoint": "unix:///drop-in"}"#).unwrap();
        fs::write(folder.path().join("z.conf"), "maxPods: 5").unwrap();

        let mut command = "kubelet".to_owned();
        assert_eq!(kubelet(&command).endpoint().unwrap().1, Source::Default);
        command += &format!(" --config {}", config.display());
        assert_eq!(kubelet(&command).endpoint().unwrap(), ("/config".into(), Source::File(config)));
        command += &format!(" --config-dir={}", folder.path().display());
        assert_eq!(kubelet(&command).endpoint().unwrap(), ("/drop-in".into(), Source::File(drop_in)));
        command += " --container-runtime-endpoint=/first --container_runtime_endpoint unix:///last";
        assert_eq!(kubelet(&command).endpoint().unwrap(), ("/last".into(), Source::Flag));
    }

    #[test]
    fn var_run_is_run() {
        assert!(same_socket(Path::new("/var/run/none/a.sock"), Path::new("/run/none/a.sock")));
        assert!(!same_socket(Path::new("/run/none/a.sock"), Path::new("/run/none/b.sock")));
    }
}

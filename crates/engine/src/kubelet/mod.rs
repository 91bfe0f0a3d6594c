//! The kubelet that runs on this node, and what its flags and config files say. It only reads.

pub mod dra;
pub mod exits;
pub mod follow;
pub mod k3s;
pub mod log;
pub mod manifests;
mod microk8s;
pub mod plugins;
pub mod refusals;

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use anyhow::{Context, Result};

use crate::kernel::{cgroup, list_folder, process};
use crate::store::files;
use planner::model::PodRef;

pub const ENDPOINT_FLAG: &str = "--container-runtime-endpoint";
pub const ENDPOINT_KEY: &str = "containerRuntimeEndpoint";
pub const UNITS: [&str; 5] = [
    "kubelet.service",
    "k3s.service",
    "k3s-agent.service",
    "rke2-server.service",
    "rke2-agent.service",
];
const DEFAULT_ROOT: &str = "/var/lib/kubelet";
const DEFAULT_ENDPOINT: &str = "unix:///run/containerd/containerd.sock";

#[derive(Debug)]
pub struct Kubelet {
    pub pid: u32,
    pub args: Vec<String>,
    /// Its folder in `/proc`, which shows the files as it sees them.
    view: PathBuf,
    /// Under k3s, what `args` were worked out from. They tell how it would start now, not how it did.
    pub k3s_files: Vec<PathBuf>,
}

/// What decides the kubelet's endpoint. A flag beats a drop-in, which beats the config file.
#[derive(Debug, PartialEq, derive_more::Display)]
pub enum EndpointSource {
    #[display("its command line")]
    Flag,
    #[display("{}", _0.display())]
    File(PathBuf),
    #[display("its default")]
    Default,
}

impl Kubelet {
    pub fn find() -> io::Result<Option<Self>> {
        Ok(Self::all()?.into_iter().max_by_key(Self::age))
    }

    /// Any process can call itself kubelet. Only root's counts, and none of a pod or a nested cluster.
    fn all() -> io::Result<Vec<Self>> {
        let mut found = Vec::new();
        for (pid, command) in process::each(process::command)? {
            let is_k3s = k3s::PROCESSES.contains(&command.as_str());
            if !(is_k3s || ["kubelet", microk8s::PROCESS].contains(&command.as_str()))
                || process::read(pid, "", is_roots_on_the_host)? != Some(true)
            {
                continue;
            }
            let kubelet = if is_k3s {
                Some(k3s::kubelet("/".as_ref())?)
            } else if command == microk8s::PROCESS {
                microk8s::kubelet(pid)?
            } else {
                process::arguments(pid)?.map(Self::with_args)
            };
            found.extend(kubelet.map(|it| Self {
                pid: pid.cast_unsigned(),
                view: format!("/proc/{pid}").into(),
                ..it
            }));
        }
        // `doctor` and installers run it to ask for its version.
        found.retain(|kubelet| !kubelet.args.iter().any(|arg| arg == "--version"));
        Ok(found)
    }

    /// One that does not run, but would start with these flags.
    pub fn with_args(args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            pid: 0,
            args: args.into_iter().map(Into::into).collect(),
            view: "/proc/self".into(),
            k3s_files: Vec::new(),
        }
    }

    /// The same, from the text of a unit or an environment file.
    pub fn with_flags_in(text: &str) -> Self {
        let lines = text
            .lines()
            .filter(|line| !line.trim_start().starts_with('#'));
        let words = lines.flat_map(|line| line.split([' ', '\t', '=', '"', '\'', '\\']));
        Self::with_args(words.filter(|word| !word.is_empty()))
    }

    /// Whether a config file was changed, added or removed since it started.
    pub fn is_older_than_its_files(&self) -> Result<bool> {
        // Both clocks are coarse.
        const SLACK: Duration = Duration::from_millis(20);
        let Some(age) = self.age() else {
            return Ok(true);
        };
        let started = SystemTime::now() - age + SLACK;
        let mut paths = self
            .config_files()?
            .into_iter()
            .chain(self.flag("--config-dir").map(Into::into));
        let changed =
            |path: PathBuf| fs::metadata(self.own_view(&path)).and_then(|file| file.modified());
        let is_newer =
            |path: &PathBuf| changed(path.clone()).is_ok_and(|changed| changed > started);
        Ok(
            paths.any(|path| changed(path).map_or(true, |changed| changed > started))
                || self.k3s_files.iter().any(is_newer),
        )
    }

    pub fn age(&self) -> Option<Duration> {
        process::start_time(&process::stat(self.pid.cast_signed()).ok()??.process)
            .ok()?
            .elapsed()
            .ok()
    }

    /// Every value that the command line gives the flag. The last one counts.
    pub fn flag_values(&self, name: &str) -> Vec<&str> {
        let value = |index: usize| {
            let arg = &self.args[index];
            let (flag, value) = arg
                .split_once('=')
                .map_or((arg.as_str(), None), |(flag, value)| (flag, Some(value)));
            // The kubelet reads an underscore in a flag's name as a dash.
            value
                .or_else(|| self.args.get(index + 1).map(String::as_str))
                .filter(|_| flag.replace('_', "-") == name)
        };
        (0..self.args.len()).filter_map(value).collect()
    }

    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flag_values(name)
            .pop()
            .filter(|value| !value.is_empty() && !value.starts_with("--"))
    }

    pub fn root_dir(&self) -> &Path {
        Path::new(self.flag("--root-dir").unwrap_or(DEFAULT_ROOT))
    }

    /// The socket that its flags and files name, and which of them does.
    pub fn endpoint(&self) -> Result<(PathBuf, EndpointSource)> {
        if let Some(endpoint) = self.flag(ENDPOINT_FLAG) {
            return Ok((socket_of(endpoint), EndpointSource::Flag));
        }
        for file in self.config_files()?.into_iter().rev() {
            let text = files::read_text(self.own_view(&file))?.unwrap_or_default();
            if let Some(endpoint) =
                endpoint_in(&text).with_context(|| format!("cannot parse {}", file.display()))?
            {
                return Ok((socket_of(&endpoint), EndpointSource::File(file)));
            }
        }
        Ok((socket_of(DEFAULT_ENDPOINT), EndpointSource::Default))
    }

    /// In the order in which they are merged.
    pub fn config_files(&self) -> io::Result<Vec<PathBuf>> {
        let mut files = Vec::from_iter(self.flag("--config").map(PathBuf::from));
        if let Some(folder) = self.flag("--config-dir").map(Path::new) {
            let view = self.own_view(folder);
            files.extend(
                drop_ins(&view)?
                    .iter()
                    .flat_map(|file| file.strip_prefix(&view))
                    .map(|file| folder.join(file)),
            );
        }
        Ok(files)
    }

    /// The path as the kubelet sees it, since it may run in a container.
    fn own_view(&self, path: &Path) -> PathBuf {
        path.strip_prefix("/").map_or_else(
            |_| self.view.join("cwd").join(path),
            |rest| self.view.join("root").join(rest),
        )
    }
}

/// Which of the usual units runs the kubelet, or is installed for it if none runs.
pub fn usual_unit(running: Option<&Kubelet>) -> io::Result<Option<&'static str>> {
    let Some(kubelet) = running else {
        let is_installed = |unit: &&str| {
            ["/etc", "/usr/lib", "/lib", "/usr/local/lib"]
                .iter()
                .any(|top| Path::new(top).join("systemd/system").join(unit).exists())
        };
        return Ok(UNITS
            .into_iter()
            .find(is_installed)
            .filter(|_| Path::new("/run/systemd/system").exists()));
    };
    let cgroups = process::cgroups(kubelet.pid.cast_signed())?.unwrap_or_default();
    Ok(UNITS
        .into_iter()
        .find(|unit| cgroups.split(['/', '\n']).any(|name| name == *unit)))
}

/// Whether a process of this name may be the kubelet, or have one built in.
pub fn may_run_in(command: &str) -> bool {
    ["kubelet", "kubelite", "hyperkube", "k3s"]
        .iter()
        .any(|name| command.starts_with(name))
}

/// With the names that its log folder has, which are there without the API server or the runtime.
pub fn name_pod(uid: &str) -> PodRef {
    let named = |folder: &PathBuf| {
        let (namespace, name) = folder
            .file_name()?
            .to_str()?
            .strip_suffix(uid)?
            .strip_suffix('_')?
            .split_once('_')?;
        Some(PodRef {
            uid: uid.into(),
            namespace: namespace.into(),
            name: name.into(),
        })
    };
    list_folder("/var/log/pods")
        .unwrap_or_default()
        .iter()
        .find_map(named)
        .unwrap_or_else(|| PodRef::unnamed(uid))
}

pub fn host_name() -> String {
    nix::unistd::gethostname()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

fn is_roots_on_the_host(process: &Path) -> io::Result<bool> {
    let read = |file| {
        fs::read(process.join(file)).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    };
    let is_roots = read("status")?
        .lines()
        .any(|line| line.split_whitespace().eq(["Uid:", "0", "0", "0", "0"]));
    let is_a_pods = cgroup::names_a_pod(&read("cgroup")?);
    Ok(is_roots
        && !is_a_pods
        && fs::read_link(process.join("ns/net"))? == fs::read_link("/proc/self/ns/net")?)
}

/// The `.conf` files in a folder and below it, in the order in which the kubelet merges them.
pub fn drop_ins(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in list_folder(folder)? {
        files.extend(if path.symlink_metadata()?.is_dir() {
            drop_ins(&path)?
        } else {
            vec![path]
        });
    }
    files.retain(|file| {
        file.extension()
            .is_some_and(|extension| extension == "conf")
    });
    files.sort();
    Ok(files)
}

/// The endpoint in a KubeletConfiguration, which is YAML or JSON.
pub fn endpoint_in(config: &str) -> Result<Option<String>> {
    let config: serde_json::Value = serde_saphyr::from_str(config)?;
    Ok(config[ENDPOINT_KEY]
        .as_str()
        .filter(|endpoint| !endpoint.is_empty())
        .map(Into::into))
}

pub fn socket_of(endpoint: &str) -> PathBuf {
    endpoint.trim_start_matches("unix://").into()
}

pub fn endpoint_of(socket: &Path) -> String {
    format!("unix://{}", socket.display())
}

/// Whether two paths name one socket, which need not exist. /var/run is a link to /run.
pub fn same_socket(one: &Path, other: &Path) -> bool {
    let resolved = |path: &Path| {
        let short = path
            .strip_prefix("/var/run")
            .map_or_else(|_| path.into(), |rest| Path::new("/run").join(rest));
        short.canonicalize().unwrap_or(short)
    };
    resolved(one) == resolved(other)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kubelet(command: &str) -> Kubelet {
        Kubelet::with_args(command.split(' '))
    }

    #[test]
    fn a_flag_beats_a_drop_in_which_beats_the_config_file() {
        let folder = tempfile::tempdir().unwrap();
        let config = folder.path().join("config.yaml");
        let drop_in = folder.path().join("sub/10.conf");
        fs::create_dir(folder.path().join("sub")).unwrap();
        fs::write(&config, "containerRuntimeEndpoint: unix:///config").unwrap();
        fs::write(
            &drop_in,
            r#"{"containerRuntimeEndpoint": "unix:///drop-in"}"#,
        )
        .unwrap();
        fs::write(folder.path().join("z.conf"), "maxPods: 5").unwrap();

        let mut command = "kubelet".to_owned();
        assert_eq!(
            kubelet(&command).endpoint().unwrap().1,
            EndpointSource::Default
        );
        command += &format!(" --config {}", config.display());
        assert_eq!(
            kubelet(&command).endpoint().unwrap(),
            ("/config".into(), EndpointSource::File(config))
        );
        command += &format!(" --config-dir={}", folder.path().display());
        assert_eq!(
            kubelet(&command).endpoint().unwrap(),
            ("/drop-in".into(), EndpointSource::File(drop_in))
        );
        command += " --container-runtime-endpoint=/first --container_runtime_endpoint unix:///last";
        assert_eq!(
            kubelet(&command).endpoint().unwrap(),
            ("/last".into(), EndpointSource::Flag)
        );
    }

    #[test]
    fn var_run_is_run() {
        assert!(same_socket(
            Path::new("/var/run/none/a.sock"),
            Path::new("/run/none/a.sock")
        ));
        assert!(!same_socket(
            Path::new("/run/none/a.sock"),
            Path::new("/run/none/b.sock")
        ));
    }
}

//! The settings of a run. Flags override the config file, which overrides what is found on the node. All that it writes
//! is a copy of the last good config file.

mod discover;
mod file;
mod installed;
#[cfg(test)]
mod lost_files;
mod reading;
mod saved;
mod source;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use crate::model::{Mode, Policy};
use crate::store::ActionLog;
pub use installed::{INSTALL_RECORD, SERVICE_RECORD};
pub use source::Source;

pub const DEFAULT_CONFIG: &str = "/etc/cri-janitor/config.toml";
const DEFAULT_STATE_DIR: &str = "/var/lib/cri-janitor";

/// The flags that every command on a node takes.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct NodeArgs {
    /// The socket that the kubelet connects to [default: unix:///run/cri-janitor/cri.sock; in front of CRI-O,
    /// unix:///run/cri-janitor/run/crio/crio.sock]
    #[arg(long, value_name = "ENDPOINT", value_parser = socket_path)]
    pub listen: Option<PathBuf>,
    /// The runtime's socket [default: that of containerd, CRI-O, cri-dockerd or dockershim, whichever is there]
    #[arg(long, value_name = "ENDPOINT", value_parser = socket_path)]
    pub runtime_endpoint: Option<PathBuf>,
    /// The kubelet's kubeconfig [default: /etc/kubernetes/kubelet.conf]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// This node's name in the cluster [default: kubeadm's --hostname-override, or the host name]
    #[arg(long, value_name = "NAME")]
    pub node_name: Option<String>,
    /// The kubelet's --root-dir [default: /var/lib/kubelet]
    #[arg(long, value_name = "DIR")]
    pub kubelet_root: Option<PathBuf>,
    /// Where the action log and saved metadata are kept [default: /var/lib/cri-janitor]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// How much may be changed [default: repair]
    #[arg(long)]
    pub mode: Option<Mode>,
    /// How long a CSI driver or a hung process gets before the janitor steps in [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub patience: Option<Duration>,
    /// How long a status call may take before the proxy answers for the runtime [default: 3s]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub status_timeout: Option<Duration>,
    /// Where metrics and health are served; a bare :PORT is on loopback [default: 127.0.0.1:9464]
    #[arg(long, value_name = "HOST:PORT", value_parser = socket_address)]
    pub metrics_address: Option<SocketAddr>,
    /// A TOML file of settings, which flags override [default: /etc/cri-janitor/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub listen: PathBuf,
    pub runtime_socket: PathBuf,
    pub kubeconfig: PathBuf,
    pub node_name: String,
    pub kubelet_root: PathBuf,
    pub state_dir: PathBuf,
    pub status_timeout: Duration,
    pub metrics_address: SocketAddr,
    pub policy: Policy,
    /// The config file as it was at the start.
    pub source: Source,
}

impl Settings {
    pub fn resolve(args: &NodeArgs) -> Result<Self> {
        Source::open(args).map(Self::merge)
    }

    /// For when `resolve` fails: the last good settings, under those lines of the file that can still be read.
    pub fn salvaged(args: &NodeArgs) -> Self {
        Self::merge(Source::salvage(args))
    }

    /// The settings from flags and discovery alone.
    pub fn without_file(args: &NodeArgs) -> Self {
        Self::merge(Source::without_file(args))
    }

    /// With every path in `folder`.
    #[cfg(test)]
    pub fn inside(folder: &Path) -> Self {
        let inside = |name| Some(folder.join(name));
        Self::without_file(&NodeArgs {
            listen: inside("cri.sock"),
            runtime_endpoint: inside("runtime.sock"),
            kubeconfig: inside("kubeconfig"),
            kubelet_root: inside("kubelet"),
            state_dir: inside("state"),
            ..NodeArgs::default()
        })
    }

    #[cfg(test)]
    fn of_file(args: &NodeArgs, file: file::ConfigFile) -> Self {
        let mut source = Source::without_file(args);
        source.in_force = file;
        Self::merge(source)
    }

    pub fn action_log(&self) -> ActionLog {
        ActionLog::new(&self.state_dir, &self.listen)
    }

    /// Where locks and notes are kept. They describe this boot, so the usual place is not on disk.
    pub fn run_dir(&self) -> PathBuf {
        let is_usual = self.state_dir == Path::new(DEFAULT_STATE_DIR);
        if is_usual { "/run/cri-janitor".into() } else { self.state_dir.join("run") }
    }

    fn merge(source: Source) -> Self {
        let (flags, file) = (source.args.clone(), source.in_force.clone());
        let runtime_socket = flags.runtime_endpoint.or(file.runtime_endpoint).unwrap_or_else(discover::runtime_socket);
        Self {
            listen: flags.listen.or(file.listen).unwrap_or_else(|| default_listen(&runtime_socket)),
            runtime_socket,
            kubeconfig: flags.kubeconfig.or(file.kubeconfig).unwrap_or_else(|| "/etc/kubernetes/kubelet.conf".into()),
            node_name: flags.node_name.or(file.node_name).unwrap_or_else(discover::node_name),
            kubelet_root: flags.kubelet_root.or(file.kubelet_root).unwrap_or_else(discover::kubelet_root),
            state_dir: flags.state_dir.or(file.state_dir).unwrap_or_else(|| DEFAULT_STATE_DIR.into()),
            status_timeout: flags.status_timeout.or(file.status_timeout).unwrap_or(Duration::from_secs(3)),
            metrics_address: (flags.metrics_address.or(file.metrics_address))
                .unwrap_or_else(|| ([127, 0, 0, 1], 9464).into()),
            policy: source.policy(),
            source,
        }
    }
}

/// After this a start with no config file is a first start.
pub fn forget_saved_copy(args: &NodeArgs) -> std::io::Result<()> {
    saved::Saved::of(args).forget()
}

/// The kubelet picks its source of statistics by whether the endpoint ends in `run/crio/crio.sock`.
fn default_listen(runtime_socket: &Path) -> PathBuf {
    let name = if runtime_socket.ends_with("crio.sock") { "run/crio/crio.sock" } else { "cri.sock" };
    Path::new("/run/cri-janitor").join(name)
}

fn socket_path(endpoint: &str) -> Result<PathBuf, String> {
    let path = endpoint.strip_prefix("unix://").unwrap_or(endpoint);
    let socket = path.starts_with('/').then(|| path.into());
    socket.ok_or_else(|| format!("{endpoint:?} is no Unix socket endpoint: write unix:///absolute/path"))
}

fn socket_address(address: &str) -> Result<SocketAddr, String> {
    let numeric = match address.rsplit_once(':') {
        Some(("" | "localhost", port)) => format!("127.0.0.1:{port}"),
        _ => address.to_owned(),
    };
    numeric.parse().map_err(|_| format!("{address:?} is no address: write IP:PORT, or :PORT for loopback"))
}

#[cfg(test)]
mod tests {
    use super::file::ConfigFile;
    use super::*;
    use crate::model::Repair;

    #[test]
    fn flags_override_the_file() {
        let file = ConfigFile::parse(b"mode = 'force'\npatience = '1m'\n[repairs]\nthaw = false\nshm = true").unwrap();
        let policy = Settings::of_file(&NodeArgs { mode: Some(Mode::Observe), ..NodeArgs::default() }, file).policy;
        assert_eq!((policy.mode, policy.patience), (Mode::Observe, Duration::from_secs(60)));
        assert_eq!(policy.disabled, [Repair::Thaw].into());
    }

    #[test]
    fn the_socket_in_front_of_crio_keeps_its_name() {
        assert!(default_listen(Path::new("/var/run/crio/crio.sock")).ends_with("run/crio/crio.sock"));
        assert_eq!(default_listen(Path::new("/run/cri-dockerd.sock")), Path::new("/run/cri-janitor/cri.sock"));
    }

    #[test]
    fn endpoints_and_addresses_are_checked() {
        assert_eq!(socket_path("unix:///run/a.sock"), Ok("/run/a.sock".into()));
        assert!(socket_path("tcp://localhost:1").unwrap_err().contains("unix:///absolute/path"));
        assert_eq!(socket_address(":80"), Ok(([127, 0, 0, 1], 80).into()));
        assert!(socket_address("80").is_err());
    }
}

//! The settings of a run. Flags override the config file, which overrides what is found on the node.

mod discover;
mod file;
mod installed;
mod saved;
#[cfg(test)]
mod tests;
mod values;

use std::cell::LazyCell;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use crate::store::ActionLog;
pub use discover::Discovery;
pub use file::ConfigFile;
pub use installed::SERVICE_RECORD;
use planner::model::Policy;
pub use values::{Config, PodConfig, socket_address};

pub const DEFAULT_CONFIG: &str = "/etc/cri-janitor/config.toml";
pub const DEFAULT_METRICS_ADDRESS: SocketAddr =
    SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9464);
const DEFAULT_STATE_DIR: &str = "/var/lib/cri-janitor";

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
    /// The token of the agent's pod, which may read events.
    pub token_file: Option<PathBuf>,
    pub policy: Policy,
    /// The config file as it was at the start.
    pub source: ConfigFile,
}

impl Settings {
    /// It only reads, and does not wait.
    pub fn resolve(args: &Config) -> Result<Self> {
        ConfigFile::load(args).check().map(Self::merge)
    }

    /// For work that a broken config file must not stop. Where `resolve` fails, this has the last good settings.
    pub fn despite_errors(args: &Config) -> Self {
        Self::merge(ConfigFile::load(args))
    }

    /// The settings from flags and discovery alone.
    pub fn without_file(args: &Config) -> Self {
        Self::merge(ConfigFile::unread(args))
    }

    /// With every path in `folder`.
    #[cfg(test)]
    pub fn inside(folder: &Path) -> Self {
        let inside = |name| Some(folder.join(name));
        Self::without_file(&Config {
            listen: inside("cri.sock"),
            runtime_endpoint: inside("runtime.sock"),
            kubeconfig: inside("kubeconfig"),
            kubelet_root: inside("kubelet"),
            state_dir: inside("state"),
            ..Config::default()
        })
    }

    pub fn action_log(&self) -> ActionLog {
        ActionLog::new(&self.state_dir, &self.listen)
    }

    /// Where locks and notes are kept. They describe this boot, so the usual place is not on disk.
    pub fn run_dir(&self) -> PathBuf {
        run_dir(&self.state_dir)
    }

    fn merge(source: ConfigFile) -> Self {
        let set = source.args.over(&source.in_force);
        let node_name = set.node_name.or(set.pod.and_then(|pod| pod.node_name));
        let found = LazyCell::new(Discovery::now);
        let runtime_socket = set
            .runtime_endpoint
            .unwrap_or_else(|| found.runtime_socket(set.listen.as_deref()));
        Self {
            listen: set
                .listen
                .unwrap_or_else(|| default_listen(&runtime_socket)),
            runtime_socket,
            kubeconfig: set.kubeconfig.unwrap_or_else(|| found.kubeconfig()),
            node_name: node_name.map_or_else(|| found.node_name(), |name| name.to_lowercase()),
            kubelet_root: set.kubelet_root.unwrap_or_else(|| found.kubelet_root()),
            state_dir: set.state_dir.unwrap_or_else(|| DEFAULT_STATE_DIR.into()),
            status_timeout: set.status_timeout.unwrap_or(Duration::from_secs(3)),
            metrics_address: set.metrics_address.unwrap_or(DEFAULT_METRICS_ADDRESS),
            token_file: set.token_file,
            policy: source.policy(),
            source,
        }
    }
}

/// After this a start with no config file is a first start.
pub fn forget_saved_copy(args: &Config) -> std::io::Result<()> {
    saved::SavedConfig::of(args).forget()
}

fn run_dir(state_dir: &Path) -> PathBuf {
    if state_dir == Path::new(DEFAULT_STATE_DIR) {
        "/run/cri-janitor".into()
    } else {
        state_dir.join("run")
    }
}

/// The kubelet picks its source of statistics by whether the endpoint ends in `run/crio/crio.sock`.
fn default_listen(runtime_socket: &Path) -> PathBuf {
    let name = if runtime_socket.ends_with("crio.sock") {
        "run/crio/crio.sock"
    } else {
        "cri.sock"
    };
    Path::new("/run/cri-janitor").join(name)
}

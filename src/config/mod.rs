//! The settings of a run. Flags override the config file, which overrides what is found on the node. All that it writes
//! is a copy of the last good config file.

mod discover;
mod installed;
#[cfg(test)]
mod lost_files;
mod reading;
mod saved;
mod source;
mod values;

use std::cell::LazyCell;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use crate::model::Policy;
use crate::store::ActionLog;
pub use discover::Discovery;
pub use installed::{INSTALL_RECORD, SERVICE_RECORD};
pub use source::Source;
pub use values::Config;

pub const DEFAULT_CONFIG: &str = "/etc/cri-janitor/config.toml";
pub const DEFAULT_METRICS_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9464);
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
    pub source: Source,
}

impl Settings {
    pub fn resolve(args: &Config) -> Result<Self> {
        Source::open(args).map(Self::merge)
    }

    /// For when `resolve` fails: the last good settings, under those lines of the file that can still be read.
    pub fn salvaged(args: &Config) -> Self {
        Self::merge(Source::salvage(args))
    }

    /// The settings from flags and discovery alone.
    pub fn without_file(args: &Config) -> Self {
        Self::merge(Source::without_file(args))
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
        let is_usual = self.state_dir == Path::new(DEFAULT_STATE_DIR);
        if is_usual { "/run/cri-janitor".into() } else { self.state_dir.join("run") }
    }

    fn merge(source: Source) -> Self {
        let set = source.args.over(&source.in_force);
        let found = LazyCell::new(Discovery::now);
        let runtime_socket = set.runtime_endpoint.unwrap_or_else(|| found.runtime_socket(set.listen.as_deref()));
        Self {
            listen: set.listen.unwrap_or_else(|| default_listen(&runtime_socket)),
            runtime_socket,
            kubeconfig: set.kubeconfig.unwrap_or_else(|| found.kubeconfig()),
            node_name: set.node_name.unwrap_or_else(|| found.node_name()),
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
    saved::Saved::of(args).forget()
}

/// The kubelet picks its source of statistics by whether the endpoint ends in `run/crio/crio.sock`.
fn default_listen(runtime_socket: &Path) -> PathBuf {
    let name = if runtime_socket.ends_with("crio.sock") { "run/crio/crio.sock" } else { "cri.sock" };
    Path::new("/run/cri-janitor").join(name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Mode, Repair};

    #[test]
    fn flags_override_the_file() {
        let file = Config::parse(b"mode = 'force'\npatience = '1m'\n[repairs]\nthaw = false\nshm = true").unwrap();
        let policy = Config { mode: Some(Mode::Observe), ..Config::default() }.over(&file).policy();
        assert_eq!((policy.mode, policy.patience), (Mode::Observe, Duration::from_secs(60)));
        assert_eq!(policy.disabled, [Repair::Thaw].into());
    }

    #[test]
    fn the_socket_in_front_of_crio_keeps_its_name() {
        assert!(default_listen(Path::new("/var/run/crio/crio.sock")).ends_with("run/crio/crio.sock"));
        assert_eq!(default_listen(Path::new("/run/cri-dockerd.sock")), Path::new("/run/cri-janitor/cri.sock"));
    }
}

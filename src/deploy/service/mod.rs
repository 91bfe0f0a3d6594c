//! Life as a systemd service: readiness, the watchdog, the fallback to relaying only, and reloads.

pub mod handover;
pub mod logging;
mod record;

use std::path::{Path, PathBuf};

use sd_notify::NotifyState;

use crate::config::{DEFAULT_CONFIG, NodeArgs, Settings};
pub use record::Record;

/// Whether systemd started this process. Only then is a failed start worse than a degraded one.
pub fn is_supervised() -> bool {
    std::env::var_os("NOTIFY_SOCKET").is_some()
}

/// Outside systemd this does nothing.
pub fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}

/// Feeds the watchdog for as long as it is polled. Poll it beside the relay, so that both stall together.
pub async fn feed_watchdog() -> std::convert::Infallible {
    let Some(limit) = sd_notify::watchdog_enabled() else { return std::future::pending().await };
    loop {
        notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(limit / 4).await;
    }
}

/// The settings, for work that a broken config file must not stop.
pub fn best_settings(args: &NodeArgs) -> Settings {
    Settings::resolve(args).unwrap_or_else(|_| salvaged_settings(args))
}

/// The settings when the config file is broken. Its sockets are taken from the lines that can still be read, since
/// a typo elsewhere must not send the kubelet's calls to the wrong runtime.
pub fn salvaged_settings(args: &NodeArgs) -> Settings {
    let file = std::fs::read(args.config.as_deref().unwrap_or(Path::new(DEFAULT_CONFIG))).unwrap_or_default();
    Settings::without_file(&salvage(args, &String::from_utf8_lossy(&file)))
}

fn salvage(args: &NodeArgs, config: &str) -> NodeArgs {
    let value = |key: &str| {
        let mut lines = config.trim_start_matches('\u{feff}').lines();
        lines.find_map(|line| Some(line.parse::<toml::Table>().ok()?.get(key)?.as_str()?.to_owned()))
    };
    let path = |key| Some(PathBuf::from(value(key)?.trim_start_matches("unix://"))).filter(|path| path.is_absolute());
    let mut args = args.clone();
    args.listen = args.listen.or_else(|| path("listen"));
    args.runtime_endpoint = args.runtime_endpoint.or_else(|| path("runtime-endpoint"));
    args.kubelet_root = args.kubelet_root.or_else(|| path("kubelet-root"));
    args.state_dir = args.state_dir.or_else(|| path("state-dir"));
    args.metrics_address = args.metrics_address.or_else(|| value("metrics-address")?.parse().ok());
    args
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_runtime_endpoint_survives_a_typo_on_another_line() {
        let config = "\u{feff}runtime-endpoint = 'unix:///run/k3s.sock'\r\nmode = observe\r\nlisten = 'tcp://x'\r\n";
        let args = salvage(&NodeArgs::default(), config);
        assert_eq!(args.runtime_endpoint, Some("/run/k3s.sock".into()));
        assert_eq!(args.listen, None);
    }
}

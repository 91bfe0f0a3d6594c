//! Life as a systemd service: readiness, the watchdog, the fallback to relaying only, and reloads. `pod` has life as a pod.

pub mod handover;
pub mod logging;
pub mod pod;
mod record;

use sd_notify::NotifyState;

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
    let Some(limit) = sd_notify::watchdog_enabled() else {
        return std::future::pending().await;
    };
    loop {
        notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(limit / 4).await;
    }
}

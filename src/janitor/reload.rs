//! Applies changes of the config file while the proxy runs.

use std::time::{Duration, Instant};

use super::Janitor;
use crate::config::Source;

/// Well within the hour that an event lives.
const REPEAT_AFTER: Duration = Duration::from_secs(5 * 60);

#[derive(Default)]
pub struct Reloader {
    source: Option<Source>,
    told: Option<(String, Instant)>,
    cannot_save: bool,
}

impl Reloader {
    /// A config file that is lost, broken or half written raises nothing.
    pub fn reload_policy(&mut self, janitor: &Janitor) {
        let source = self.source.get_or_insert_with(|| janitor.observer.settings.source.clone());
        source.refresh();
        let saved = source.save();
        if let (false, Err(error)) = (std::mem::replace(&mut self.cannot_save, saved.is_err()), saved) {
            tracing::warn!(%error, "cannot save a copy of the config file, so a start without that file only observes");
        }

        let policy = source.policy();
        if std::mem::replace(&mut *janitor.configured.lock(), policy.clone()) != policy {
            tracing::info!(mode = %policy.mode, patience = ?policy.patience, switched_off = ?policy.disabled, "the config has changed");
            janitor.publish_policy();
        }

        janitor.metrics.set_config_unusable(source.trouble().is_some());
        match (source.trouble(), &self.told) {
            (None, None) => {}
            (None, Some(_)) => {
                tracing::info!("the config file is in use again");
                self.told = None;
            }
            (Some(trouble), Some((told, at))) if trouble == told && at.elapsed() < REPEAT_AFTER => {}
            (Some(trouble), _) => {
                janitor.reporter.config_unusable(trouble);
                self.told = Some((trouble.into(), Instant::now()));
            }
        }
    }
}

//! Applies changes of the config file while the proxy runs.

use std::time::{Duration, Instant};

use super::policy::LivePolicy;
use crate::config::Source;
use crate::report::{Metrics, Reporter};

/// Well within the hour that an event lives.
const REPEAT_AFTER: Duration = Duration::from_secs(5 * 60);

#[derive(derive_new::new)]
pub struct Reloader {
    source: Source,
    #[new(default)]
    told: Option<(String, Instant)>,
    #[new(default)]
    cannot_save: bool,
}

impl Reloader {
    /// A config file that is lost, broken or half written raises nothing.
    pub fn reload(&mut self, policy: &LivePolicy, reporter: &Reporter, metrics: &Metrics) {
        let source = &mut self.source;
        source.refresh();
        let saved = source.save();
        if let (false, Err(error)) = (self.cannot_save, &saved) {
            tracing::warn!(%error, "cannot save a copy of the config file, so a start without that file only observes");
        }
        self.cannot_save = saved.is_err();
        policy.configure(source.policy());
        metrics.config_unusable.set(i64::from(source.trouble().is_some()));
        match (source.trouble(), &self.told) {
            (None, None) => {}
            (None, Some(_)) => {
                tracing::info!("the config file is in use again");
                self.told = None;
            }
            (Some(trouble), Some((told, at))) if trouble == told && at.elapsed() < REPEAT_AFTER => {}
            (Some(trouble), _) => {
                reporter.config_unusable(trouble);
                self.told = Some((trouble.into(), Instant::now()));
            }
        }
    }
}

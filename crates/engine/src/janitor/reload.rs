//! Applies changes of the config file while the proxy or the agent runs.

use std::time::{Duration, Instant};

use super::policy::LivePolicy;
use crate::config::ConfigFile;
use crate::report::{Metrics, Reporter};

/// Well within the hour that an event lives.
const REPEAT_AFTER: Duration = Duration::from_secs(5 * 60);

#[derive(derive_new::new)]
pub struct Reloader {
    file: ConfigFile,
    #[new(default)]
    told: Option<(String, Instant)>,
    #[new(default)]
    cannot_save: bool,
}

impl Reloader {
    /// If a change awaits its second read, this returns how soon to call again.
    pub fn reload(
        &mut self,
        policy: &LivePolicy,
        reporter: &Reporter,
        metrics: &Metrics,
    ) -> Option<Duration> {
        let again = self.file.refresh(Instant::now());
        let saved = self.file.save();
        if let (false, Err(error)) = (self.cannot_save, &saved) {
            tracing::warn!(%error, "cannot save a copy of the config file, so a start without that file only observes");
        }
        self.cannot_save = saved.is_err();
        policy.configure(self.file.policy());
        let trouble = self.file.trouble();
        metrics.config_unusable.set(i64::from(trouble.is_some()));
        match (trouble, &self.told) {
            (None, None) => {}
            (None, Some(_)) => {
                tracing::info!("the config file is in use again");
                self.told = None;
            }
            (Some(trouble), Some((told, at)))
                if trouble == *told && at.elapsed() < REPEAT_AFTER => {}
            (Some(trouble), _) => {
                reporter.config_unusable(&trouble);
                self.told = Some((trouble, Instant::now()));
            }
        }
        again
    }
}

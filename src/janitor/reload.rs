//! Applies changes of the config file while the proxy runs.

use super::Janitor;

#[derive(Default)]
pub struct Reloader {
    config_error: Option<String>,
}

impl Reloader {
    /// A config file that has become unreadable changes nothing.
    pub fn reload_policy(&mut self, janitor: &Janitor) {
        match janitor.observer.settings.current_policy().map_err(|error| format!("{error:#}")) {
            Ok(policy) => {
                self.config_error = None;
                if std::mem::replace(&mut *janitor.configured.lock(), policy.clone()) != policy {
                    tracing::info!(mode = %policy.mode, patience = ?policy.patience, switched_off = ?policy.disabled, "the config has changed");
                    janitor.publish_policy();
                }
            }
            Err(error) if self.config_error.as_ref() == Some(&error) => {}
            Err(error) => {
                tracing::error!(error, "the config is not applied; the earlier one still holds");
                self.config_error = Some(error);
            }
        }
    }
}

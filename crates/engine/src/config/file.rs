//! Loads the config file, for the agent, the proxy and the commands. A change counts once two reads agree. While the
//! file is unusable the last good settings hold, and without those the mode is `observe`.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::saved::{Saved, SavedConfig};
use super::values::Config;
use super::{DEFAULT_CONFIG, installed};
use planner::model::{Mode, Policy, Repair};

/// The least time between the two reads of a running process.
pub(super) const CONFIRM_AFTER: Duration = Duration::from_secs(1);

/// What one read has found.
type FileContent = Result<Vec<u8>, ErrorKind>;

#[derive(Clone, Debug, thiserror::Error)]
enum Problem {
    #[error("is missing")]
    Missing,
    #[error("cannot be read ({0})")]
    Unreadable(ErrorKind),
    #[error("holds no settings")]
    Empty,
    #[error("has an error ({0})")]
    Invalid(String),
    #[error("no longer names a mode (to leave observe mode, write `mode = \"repair\"`)")]
    NoMode,
    #[error("changed while it was read")]
    Changing,
}

#[derive(Clone, Debug, Default)]
pub struct ConfigFile {
    pub(super) args: Config,
    pub(super) in_force: Config,
    /// The text of the last good file.
    last_good: Option<String>,
    is_saved: bool,
    /// In the agent's pod, the mode that the ConfigMap has now.
    max_mode: Option<Mode>,
    /// There has been a file, so a missing one is lost, and does not ask for the defaults.
    is_expected: bool,
    problem: Option<Problem>,
    /// What the last two reads that agreed have found.
    confirmed: Option<FileContent>,
    /// A change that was read once, and when.
    unconfirmed: Option<(FileContent, Instant)>,
}

impl ConfigFile {
    pub(super) fn unread(args: &Config) -> Self {
        Self {
            args: args.clone(),
            ..Self::default()
        }
    }

    /// For a start. It writes nothing, and does not wait.
    pub(super) fn load(args: &Config) -> Self {
        let mut file = Self::unread(args);
        if file.is_switched_off() {
            return file;
        }
        file.recall();
        let content = file.read();
        if content == file.read() {
            file.apply(content);
        } else {
            file.refuse(Problem::Changing);
        }
        file
    }

    /// Fails on a file with an error, and on one that was never read and cannot be.
    pub(super) fn check(self) -> Result<Self> {
        let error = match &self.problem {
            Some(Problem::Invalid(error)) => anyhow::Error::msg(error.clone()),
            Some(Problem::Unreadable(kind)) if !self.is_expected => io::Error::from(*kind).into(),
            Some(Problem::Missing) if !self.is_expected => {
                io::Error::from(ErrorKind::NotFound).into()
            }
            _ => return Ok(self),
        };
        Err(error).with_context(|| format!("config file {}", self.path().display()))
    }

    /// Reads the file again. If a change awaits its second read, this returns how soon that can be made.
    pub fn refresh(&mut self, now: Instant) -> Option<Duration> {
        if self.is_switched_off() {
            return None;
        }
        // A ConfigMap changes on all nodes at once, so a change must wait for the rolling update that comes with it.
        // A lower mode does not wait, since dead nodes can hold that update up.
        if self.args.pod.is_some() && self.problem.is_none() {
            let config = self.parse(&self.read()).ok();
            self.max_mode = config.and_then(|(config, _)| config.mode).or(self.max_mode);
            return None;
        }
        let content = self.read();
        let first_read = self
            .unconfirmed
            .take()
            .filter(|(first, _)| *first == content)
            .map(|(_, at)| at);
        if self.confirmed.as_ref() == Some(&content) {
            return None;
        }
        let first_read = first_read.unwrap_or(now);
        let wait = CONFIRM_AFTER.saturating_sub(now.duration_since(first_read));
        if wait.is_zero() {
            self.apply(content);
            return None;
        }
        self.unconfirmed = Some((content, first_read));
        Some(wait)
    }

    /// Keeps the last good file for later starts. Only the proxy and the agent do.
    pub fn save(&mut self) -> io::Result<()> {
        if let Some(text) = self.last_good.as_ref().filter(|_| !self.is_saved) {
            SavedConfig::of(&self.args).store(text)?;
            self.is_saved = true;
        }
        Ok(())
    }

    pub fn policy(&self) -> Policy {
        let is_installed_proxy = self.args.pod.is_none() && installed::is_deployed();
        let parks_while_observing =
            self.args.mode.is_none() && (self.is_falling_back() || is_installed_proxy);
        let policy = self.args.over(&self.in_force).policy();
        let max_mode = self.max_mode.filter(|_| self.args.mode.is_none());
        Policy {
            parks_while_observing,
            mode: policy.mode.min(max_mode.unwrap_or(policy.mode)),
            ..policy
        }
    }

    /// Why the settings are not those of the file.
    pub fn trouble(&self) -> Option<String> {
        let meanwhile = match self.last_good {
            Some(_) => "The last good settings still hold",
            None => "No copy of it is saved, so the mode is observe unless a flag names another",
        };
        Some(format!(
            "The config file {} {}. {meanwhile}",
            self.path().display(),
            self.problem.as_ref()?
        ))
    }

    /// Whether the file holds settings that were not taken.
    pub fn is_partial(&self) -> bool {
        matches!(self.problem, Some(Problem::NoMode | Problem::Changing))
    }

    /// The text of the last good file, which may be gone.
    pub fn text(&self) -> Option<&str> {
        self.last_good.as_deref()
    }

    /// The flags, with what the install record knows of a lost file's paths.
    pub fn flags_and_recalled_places(&self) -> Config {
        if self.is_falling_back() {
            self.args.over(&self.in_force.places())
        } else {
            self.args.clone()
        }
    }

    fn path(&self) -> &Path {
        self.args.config_path()
    }

    fn is_switched_off(&self) -> bool {
        self.path() == Path::new("/dev/null")
    }

    fn is_falling_back(&self) -> bool {
        self.problem.is_some() && self.last_good.is_none()
    }

    fn read(&self) -> FileContent {
        let path = match &self.args.pod {
            Some(pod) => pod.config_file.as_deref().ok_or(ErrorKind::NotFound)?,
            None => self.path(),
        };
        std::fs::read(path).map_err(|error| error.kind())
    }

    /// Starts from what earlier processes have left.
    fn recall(&mut self) {
        let saved = SavedConfig::of(&self.args).load();
        // The chart always writes a config file.
        self.is_expected = self.args.pod.is_some() || !matches!(saved, Saved::Never);
        // A later version may have saved keys that this one refuses.
        if let Saved::Text(text) = saved
            && let Ok(config) = Config::parse(text.as_bytes())
        {
            self.in_force = config;
            self.last_good = Some(text);
        } else if self.args.pod.is_none()
            && self.path() == Path::new(DEFAULT_CONFIG)
            && let Some(recorded) = installed::recorded()
        {
            self.in_force = recorded;
            self.is_expected = true;
        }
    }

    fn apply(&mut self, content: FileContent) {
        match self.parse(&content) {
            Ok((config, text)) => {
                self.is_saved &= self.text() == Some(&text);
                self.in_force = config;
                self.last_good = Some(text);
                self.is_expected = true;
                self.problem = None;
            }
            Err(Problem::Missing)
                if !self.is_expected && self.problem.is_none() && self.args.config.is_none() => {}
            Err(problem) => self.refuse(problem),
        }
        self.confirmed = Some(content);
    }

    fn parse(&self, content: &FileContent) -> Result<(Config, String), Problem> {
        let bytes = content.as_ref().map_err(|kind| match kind {
            ErrorKind::NotFound => Problem::Missing,
            other => Problem::Unreadable(*other),
        })?;
        let config =
            Config::parse(bytes).map_err(|error| Problem::Invalid(format!("{error:#}")))?;
        if config == Config::default() {
            return Err(Problem::Empty);
        }
        // The default mode is stronger, so a lost line must not select it.
        if config.mode.is_none() && self.in_force.mode == Some(Mode::Observe) {
            return Err(Problem::NoMode);
        }
        Ok((config, String::from_utf8_lossy(bytes).into_owned()))
    }

    fn refuse(&mut self, problem: Problem) {
        self.problem = Some(problem);
        if self.is_falling_back() {
            // It parks and does nothing else: a repair can wait for the operator, and a deleted file is gone.
            self.in_force.mode = Some(Mode::Observe);
            self.in_force.repairs.remove(&Repair::Park);
        }
    }
}

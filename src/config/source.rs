//! Follows the config file while the proxy runs. When the file is lost or broken, the last good settings stay in force.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::reading::{self, ConfigProblem, LoadedConfig, SETTLES_IN};
use super::saved::{Copy, Saved};
use super::values::Config;
use super::{DEFAULT_CONFIG, installed};
use crate::model::{Mode, Policy, Repair};

#[derive(Clone, Debug, Default)]
pub struct Source {
    pub(super) args: Config,
    pub(super) in_force: Config,
    last_good: Option<LoadedConfig>,
    /// The operator chose something, and it is not known what.
    guessed: bool,
    /// While guessing: the last that is known of the mode is `observe`.
    observed: bool,
    is_saved: bool,
    trouble: Option<String>,
    is_partial: bool,
}

impl Source {
    pub(super) fn without_file(args: &Config) -> Self {
        Self { args: args.clone(), ..Self::default() }
    }

    /// For a start. It fails on a file with an error, and on a lost one that nothing can stand in for.
    pub(super) fn open(args: &Config) -> Result<Self> {
        let mut source = Self::without_file(args);
        if source.is_switched_off() {
            return Ok(source);
        }
        source.recall();
        let may_be_damaged = match source.read() {
            Ok(good) => good.file.mode.is_none() && source.is_the_default(),
            Err(problem) => matches!(problem, ConfigProblem::Empty) || source.is_the_default(),
        };
        if may_be_damaged {
            source.recall_installation();
        }
        let mut read = source.read();
        if matches!(read, Err(ConfigProblem::Fresh(_))) {
            std::thread::sleep(SETTLES_IN);
            read = source.read();
        }
        let error = match read {
            Err(ConfigProblem::Invalid(error)) => error,
            Err(ConfigProblem::Unreadable(error)) if !source.had_a_file() => error.into(),
            Err(ConfigProblem::Missing(error)) if !source.had_a_file() && args.config.is_some() => error.into(),
            read => {
                source.take(read);
                return Ok(source);
            }
        };
        Err(error).with_context(|| format!("config file {}", source.path().display()))
    }

    /// For when `open` fails. A typo on one line must not send the kubelet's calls to the wrong runtime.
    pub(super) fn salvage(args: &Config) -> Self {
        let mut source = Self::without_file(args);
        source.recall();
        source.recall_installation();
        source.take(source.read());
        source.in_force.salvage(&String::from_utf8_lossy(&std::fs::read(source.path()).unwrap_or_default()));
        source
    }

    /// Reads the file again.
    pub fn refresh(&mut self) {
        if !self.is_switched_off() {
            self.take(self.read());
        }
    }

    /// Keeps a copy of the last good file for later starts. Only the proxy does.
    pub fn save(&mut self) -> std::io::Result<()> {
        if let Some(good) = self.last_good.as_ref().filter(|_| !self.is_saved) {
            Saved::of(&self.args).store(&good.text)?;
            self.is_saved = true;
        }
        Ok(())
    }

    pub fn policy(&self) -> Policy {
        let parks_while_observing = self.args.mode.is_none() && (self.guessed || installed::is_deployed());
        Policy { parks_while_observing, ..self.args.over(&self.in_force).policy() }
    }

    /// Why the settings are not those of the file.
    pub fn trouble(&self) -> Option<&str> {
        self.trouble.as_deref()
    }

    /// Whether the file holds settings that were not taken.
    pub fn is_partial(&self) -> bool {
        self.is_partial
    }

    /// The text of the last good file, which may be gone.
    pub fn text(&self) -> Option<&str> {
        self.last_good.as_ref().map(|good| good.text.as_str())
    }

    /// The flags, with what is still known of a lost file's paths if its text is not.
    pub fn flags_and_recalled_places(&self) -> Config {
        if self.guessed { self.args.over(&self.in_force.places()) } else { self.args.clone() }
    }

    fn path(&self) -> PathBuf {
        self.args.config.clone().unwrap_or_else(|| DEFAULT_CONFIG.into())
    }

    fn is_the_default(&self) -> bool {
        self.path() == Path::new(DEFAULT_CONFIG)
    }

    fn is_switched_off(&self) -> bool {
        self.path() == Path::new("/dev/null")
    }

    fn had_a_file(&self) -> bool {
        self.guessed || self.last_good.is_some()
    }

    fn read(&self) -> Result<LoadedConfig, ConfigProblem> {
        // A file that comes back may be half written too.
        let is_wary = self.guessed && (self.observed || self.trouble.is_some());
        let guess = is_wary.then(|| LoadedConfig { text: String::new(), file: self.in_force.clone() });
        reading::read(&self.path(), self.last_good.as_ref().or(guess.as_ref()))
    }

    fn recall(&mut self) {
        let parse = |text: &str| Config::parse(text.as_bytes());
        match Saved::of(&self.args).load() {
            Copy::Absent => {}
            Copy::Doubtful(text) => self.guess(parse(&text).unwrap_or_default()),
            Copy::Current(text) => match parse(&text) {
                Ok(file) => self.take(Ok(LoadedConfig { text, file })),
                // A later version may have saved keys that this one lacks.
                Err(_) => {
                    let mut file = Config::default();
                    file.salvage(&text);
                    self.guess(file);
                }
            },
        }
    }

    fn recall_installation(&mut self) {
        let knows_nothing = self.last_good.is_none() && self.in_force.runtime_endpoint.is_none();
        if let Some(file) = knows_nothing.then(installed::recorded).flatten() {
            let mode = self.observed.then_some(Mode::Observe);
            self.guess(Config { mode, ..self.in_force.clone() }.over(&file));
        }
    }

    /// It parks and does nothing else: a repair can wait for the operator, and a deleted file is gone.
    fn guess(&mut self, mut file: Config) {
        file.repairs.remove(&Repair::Park);
        self.observed = file.mode == Some(Mode::Observe);
        (self.in_force, self.guessed) = (Config { mode: Some(Mode::Observe), ..file }, true);
    }

    fn take(&mut self, read: Result<LoadedConfig, ConfigProblem>) {
        self.is_partial = matches!(read, Err(ConfigProblem::Partial(..) | ConfigProblem::Fresh(_)));
        let problem = match read {
            Ok(good) => {
                self.is_saved &= self.text() == Some(&good.text);
                (self.in_force, self.guessed, self.trouble) = (good.file.clone(), false, None);
                return self.last_good = Some(good);
            }
            Err(ConfigProblem::Missing(_) | ConfigProblem::Empty) if !self.had_a_file() => return self.trouble = None,
            Err(ConfigProblem::Fresh(file)) => return self.in_force.lower_to(&file),
            Err(problem) => problem,
        };
        if let ConfigProblem::Partial(_, file) = &problem {
            self.in_force.lower_to(file);
        }
        let meanwhile = match self.guessed {
            true => "No current copy of it was saved, so the mode is observe unless a flag names another",
            false => "The last good settings still hold",
        };
        self.trouble = Some(format!("The config file {} {problem}. {meanwhile}", self.path().display()));
    }
}

//! Commands and processes.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

/// The command's trimmed output, or what it said when it failed.
pub fn output(command: &mut Command) -> Result<String, String> {
    let done = command
        .stdin(Stdio::null())
        .output()
        .map_err(|error| format!("{command:?}: {error}"))?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    if done.status.success() {
        return Ok(text(&done.stdout));
    }
    let arguments: Vec<_> = command.get_args().collect();
    Err(format!(
        "{:?} {arguments:?}: {}: {}",
        command.get_program(),
        done.status,
        text(&done.stderr)
    ))
}

pub fn bash(script: &str) -> Command {
    let mut command = Command::new("bash");
    command.args(["-euc", script]);
    command
}

#[track_caller]
pub fn sh(script: &str) -> String {
    must(output(&mut bash(script)))
}

/// `unwrap` without the escapes, which make a command's message unreadable.
#[track_caller]
pub fn must<T>(result: Result<T, String>) -> T {
    match result {
        Ok(value) => value,
        Err(message) => panic!("{message}"),
    }
}

pub fn log_file(name: &str) -> File {
    File::options()
        .create(true)
        .append(true)
        .open(format!("/var/log/{name}.log"))
        .unwrap()
}

/// A process of the node. It ends with the node at the latest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process(pub i32);

impl Process {
    pub fn spawn(command: &mut Command, log: &str) -> Self {
        let mut child = command
            .stdout(log_file(log))
            .stderr(log_file(log))
            .spawn()
            .unwrap();
        let pid = child.id().cast_signed();
        std::thread::spawn(move || child.wait());
        Self(pid)
    }

    #[track_caller]
    pub fn from_file(path: impl AsRef<std::path::Path>) -> Self {
        Self(fs::read_to_string(path).unwrap().trim().parse().unwrap())
    }

    fn status(self, field: &str) -> Option<String> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0)).ok()?;
        status
            .lines()
            .find_map(|line| Some(line.strip_prefix(field)?.trim().to_owned()))
    }

    pub fn is_alive(self) -> bool {
        self.status("State:")
            .is_some_and(|state| !state.starts_with('Z'))
    }

    pub fn parent(self) -> Self {
        Self(
            self.status("PPid:")
                .expect("a running process")
                .parse()
                .unwrap(),
        )
    }

    #[track_caller]
    pub fn signal(self, signal: Signal) {
        signal::kill(Pid::from_raw(self.0), signal).unwrap();
    }

    #[track_caller]
    pub fn kill(self) {
        self.signal(Signal::SIGKILL);
    }

    /// Makes it hang.
    #[track_caller]
    pub fn suspend(self) {
        self.signal(Signal::SIGSTOP);
    }
}

impl std::fmt::Display for Process {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

//! Holds the proxy and its workers at their system calls with strace, so the product needs no hook for tests.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use crate::support::shell::{Process, log_file};
use crate::support::wait::until;

/// A system call that succeeded.
pub struct Call {
    pub thread: Process,
    /// As strace prints it, with each descriptor's path.
    pub text: String,
}

pub struct Tracer {
    strace: Child,
    calls: Receiver<Call>,
}

impl Tracer {
    /// `delay` is strace's `delay_enter=TIME` or `delay_exit=TIME`.
    pub fn attach(process: Process, calls: &str, delay: &str) -> Self {
        let mut strace = Command::new("strace")
            .args([
                "-f",
                "-y",
                "-z",
                "-qq",
                "-s0",
                "-o/dev/stdout",
                "-esignal=none",
            ])
            .args([
                format!("-etrace={calls}"),
                format!("-einject={calls}:{delay}"),
                format!("-p{process}"),
            ])
            .stdout(Stdio::piped())
            .stderr(log_file("strace"))
            .spawn()
            .expect("strace is installed");
        let lines = BufReader::new(strace.stdout.take().unwrap()).lines();
        let (sender, calls) = mpsc::channel();
        let parse = |line: String| {
            let (thread, text) = line.split_once(' ')?;
            Some(Call {
                thread: Process(thread.parse().ok()?),
                text: text.trim().into(),
            })
        };
        std::thread::spawn(move || {
            lines
                .map_while(Result::ok)
                .filter_map(parse)
                .try_for_each(|call| sender.send(call))
        });
        until("strace has every thread", || {
            let mut threads = fs::read_dir(format!("/proc/{process}/task"))
                .unwrap()
                .flatten();
            let status = |thread: fs::DirEntry| {
                fs::read_to_string(thread.path().join("status")).unwrap_or_default()
            };
            threads.all(|thread| !status(thread).contains("TracerPid:\t0\n"))
        });
        Self { strace, calls }
    }

    pub fn next(&self, wait: Duration) -> Option<Call> {
        self.calls.recv_timeout(wait).ok()
    }

    /// Returns the calls that were not read yet.
    pub fn detach(mut self) -> Vec<Call> {
        // strace 6.1 can hang in its own detaching after a thread that it delays was killed. The kernel's cannot.
        self.strace.kill().unwrap();
        self.strace.wait().unwrap();
        self.calls.iter().collect()
    }
}

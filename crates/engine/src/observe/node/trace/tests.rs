//! Real processes, each put into one kind of wait.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use super::*;
use crate::kernel::process;
use planner::model::{Wait, WaitKind};

/// A script in a process group of its own, which ends with the test.
struct Script(Child, tempfile::TempDir);

impl Script {
    fn run(script: &str) -> Self {
        use std::os::unix::process::CommandExt;
        let folder = tempfile::tempdir().unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).current_dir(&folder);
        let child = shell.stdin(Stdio::null()).process_group(0).spawn();
        Self(child.unwrap(), folder)
    }

    fn pid(&self) -> i32 {
        self.0.id().cast_signed()
    }

    /// Until it, or a child of it, has such a wait on these programs.
    #[track_caller]
    fn await_wait(&self, kind: WaitKind, on: &[&str]) -> Wait {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let family = Family::read().unwrap();
            let children = family.children(self.pid()).map(|child| child.pid);
            let waiters =
                (children.chain([self.pid()])).filter_map(|it| family.describe(it).unwrap());
            let waits: Vec<_> = waiters
                .flat_map(|waiter| Waits::new(&family, false).of(&waiter))
                .collect();
            let is_it = |wait: &&Wait| {
                let names = wait
                    .on
                    .iter()
                    .filter_map(|pid| process::command(*pid).unwrap());
                wait.kind == kind && names.eq(on.iter().copied())
            };
            if let Some(wait) = waits.iter().find(is_it) {
                return wait.clone();
            }
            assert!(Instant::now() < deadline, "no {kind:?} in {waits:?}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        let group = nix::unistd::Pid::from_raw(self.pid());
        nix::sys::signal::killpg(group, nix::sys::signal::Signal::SIGKILL).unwrap();
        self.0.wait().unwrap();
    }
}

/// The `flock` that took it has ended, so `/proc/locks` names nobody.
const TAKES_THE_LOCK: &str = "(exec 9>lock; flock 9; touch taken; exec sleep 600) &
                              until [ -e taken ]; do sleep 0.02; done";

#[test]
fn a_lock_leads_to_whoever_has_inherited_it() {
    let script = Script::run(&format!("{TAKES_THE_LOCK}; exec flock lock true"));
    let wait = script.await_wait(WaitKind::Lock, &["sleep"]);
    assert_eq!(wait.object, Some(script.1.path().join("lock").into()));
}

#[test]
fn so_does_one_that_may_be_polled_for() {
    Script::run(&format!("{TAKES_THE_LOCK}; exec 8<lock; exec sleep 600"))
        .await_wait(WaitKind::LockedFile, &["sleep"]);
}

#[test]
fn a_pipe_leads_to_its_other_end() {
    Script::run("yes | sleep 600").await_wait(WaitKind::FullPipe, &["sleep"]);
    Script::run("sleep 600 | cat").await_wait(WaitKind::EmptyPipe, &["sleep"]);
}

#[test]
fn a_fifo_that_nobody_opens_is_named() {
    let script = Script::run("mkfifo fifo; exec cat $PWD/fifo");
    let wait = script.await_wait(WaitKind::FifoOpen, &[]);
    assert_eq!(wait.object, Some(script.1.path().join("fifo").into()));
}

#[test]
fn a_zombie_leads_to_its_parent_and_a_parent_to_its_child() {
    Script::run("sleep 0.2 & exec sleep 600").await_wait(WaitKind::Unreaped, &["sleep"]);
    Script::run("sleep 600; true").await_wait(WaitKind::Child, &["sleep"]);
    Script::run("kill -STOP $$").await_wait(WaitKind::Stopped, &[]);
}

#[test]
fn a_stranger_that_a_pid_file_names_is_no_descendant() {
    let stranger = Script::run("exec sleep 600");
    let task = TaskFacts {
        id: "task".into(),
        init: Some(stranger.pid()),
        ..TaskFacts::default()
    };
    let subject = Subject {
        uid: "the-pod".into(),
        tasks: vec![task],
        ..Subject::default()
    };
    let own = Family::read().unwrap().of_pod(&subject).unwrap();
    assert!(own.descendants.is_empty(), "{own:?}");
}

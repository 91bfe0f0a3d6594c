//! Thaws or kills the processes of a deleted pod whose grace period is over. It writes only to that pod's cgroups, and
//! signals only their members, its containers' processes and its shim.

use std::collections::HashSet;
use std::io;
use std::time::{Duration, Instant};

use crate::kernel::{IoContext, cgroup, if_present, process};
use planner::model::{KillPlan, NodePath, Process};

const DYING_TIME: Duration = Duration::from_secs(5);

pub fn thaw(cgroups: &[NodePath]) -> io::Result<bool> {
    let mut changed = false;
    for path in cgroups {
        changed |= cgroup::is_frozen(path)?
            && if_present(cgroup::thaw(path).doing("thaw", path))?.is_some();
    }
    Ok(changed)
}

/// Safety rule 9: containerd reports a killed shim's containers as exited, so none may be left running.
pub fn kill(plan: &KillPlan) -> io::Result<bool> {
    let KillPlan {
        cgroups,
        descendants,
        shims,
    } = plan;
    let mut changed = thaw(cgroups)?;
    let deadline = Instant::now() + DYING_TIME;
    let is_shim = |process: &Process| shims.iter().any(|shim| shim.pid == process.pid);
    // Such a process has ended, and waits only for the hung shim to reap it or its children.
    let has_ended = |process: &Process| process.state == 'Z' || process.waits_for_its_namespace();
    let members = || {
        let mut pids = Vec::new();
        for path in cgroups {
            pids.extend(cgroup::members(path)?);
        }
        for known in descendants {
            let now = process::stat(known.pid)?;
            pids.extend(
                now.filter(|now| now.process.started == known.started)
                    .map(|_| known.pid),
            );
        }
        io::Result::Ok(pids)
    };
    loop {
        let described = members()?
            .into_iter()
            .map(process::describe)
            .collect::<io::Result<Vec<_>>>()?;
        let alive: Vec<_> = described
            .into_iter()
            .flatten()
            .filter(|process| !is_shim(process) && !has_ended(process))
            .collect();
        let Some(survivor) = alive.first() else { break };
        if Instant::now() > deadline {
            let channel = &survivor.wait_channel;
            return Err(io::Error::other(format!(
                "{survivor} outlives SIGKILL at {channel}, so the shim stays"
            )));
        }
        // A PID may have passed to a stranger between being listed and being described.
        let still_listed: HashSet<_> = members()?.into_iter().collect();
        for process in alive
            .iter()
            .filter(|process| still_listed.contains(&process.pid))
        {
            changed |= process::kill_exactly(process)?;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    for shim in shims {
        changed |= process::kill_exactly(shim)?;
    }
    Ok(changed)
}

/// One that has run the container's program since the plan is the pod's own, and is spared.
pub fn kill_unstarted(processes: &[Process]) -> io::Result<bool> {
    let mut changed = false;
    for planned in processes {
        if process::stat(planned.pid)?.is_some_and(|now| now.process.is_a_runc_init()) {
            changed |= process::kill_exactly(planned)?;
        }
    }
    Ok(changed)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::Write;

    use super::*;

    #[test]
    fn a_stranger_that_took_a_listed_pid_is_not_killed() {
        let mut stranger = std::process::Command::new("sleep")
            .arg("60")
            .spawn()
            .unwrap();
        let folder = tempfile::tempdir().unwrap();
        let list = folder.path().join("cgroup.procs");
        let pid = stranger.id();
        // Only the first reading has the PID, as when its owner ends right after it.
        nix::unistd::mkfifo(&list, nix::sys::stat::Mode::S_IRWXU).unwrap();
        std::thread::spawn(move || {
            let mut pipe = File::options().write(true).open(&list).unwrap();
            fs::remove_file(list).unwrap();
            writeln!(pipe, "{pid}").unwrap();
        });
        let killed = kill(&KillPlan {
            cgroups: vec![folder.path().into()],
            ..KillPlan::default()
        })
        .unwrap();
        let survived = stranger.try_wait().unwrap().is_none();
        stranger.kill().and_then(|()| stranger.wait()).unwrap();
        assert!(!killed && survived);
    }

    #[test]
    fn a_runc_init_that_has_started_its_program_is_spared() {
        let mut sleep = std::process::Command::new("sleep");
        let mut child = sleep.arg("60").spawn().unwrap();
        let planned = Process {
            command: "runc:[2:INIT]".into(),
            ..process::describe(child.id().cast_signed())
                .unwrap()
                .unwrap()
        };
        let killed = kill_unstarted(&[planned]).unwrap();
        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(!killed);
    }

    #[test]
    fn a_descendant_is_killed_outside_the_cgroups_but_not_one_that_took_its_pid() {
        let mut sleep = std::process::Command::new("sleep");
        let mut child = sleep.arg("60").spawn().unwrap();
        let process = process::describe(child.id().cast_signed())
            .unwrap()
            .unwrap();
        let kill_one = |started| {
            let descendants = vec![Process {
                started,
                ..process.clone()
            }];
            kill(&KillPlan {
                descendants,
                ..KillPlan::default()
            })
            .unwrap()
        };
        let killed = [process.started - 1, process.started].map(kill_one);
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!(killed, [false, true]);
    }
}

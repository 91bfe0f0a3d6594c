//! Thaws or kills the processes of a deleted pod whose grace period is over. It writes only to that pod's cgroups, and
//! signals only their members and the pod's shim.

use std::collections::HashSet;
use std::io;
use std::time::{Duration, Instant};

use crate::kernel::{IoContext, cgroup, if_present, process};
use planner::model::{NodePath, Process};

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
pub fn kill(cgroups: &[NodePath], shims: &[Process]) -> io::Result<bool> {
    let mut changed = thaw(cgroups)?;
    let deadline = Instant::now() + DYING_TIME;
    let is_shim = |process: &Process| shims.iter().any(|shim| shim.pid == process.pid);
    // Such a process has ended, and waits only for the hung shim to reap it or its children.
    let has_ended =
        |process: &Process| process.state == 'Z' || process.wait_channel == "zap_pid_ns_processes";
    let members = || {
        io::Result::Ok(
            cgroups
                .iter()
                .map(|path| cgroup::members(path))
                .collect::<io::Result<Vec<_>>>()?
                .concat(),
        )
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
        let killed = kill(&[folder.path().into()], &[]).unwrap();
        let survived = stranger.try_wait().unwrap().is_none();
        stranger.kill().and_then(|()| stranger.wait()).unwrap();
        assert!(!killed && survived);
    }
}

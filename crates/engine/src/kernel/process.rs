//! Processes, as `/proc` shows them. `None` always means that the process has ended, and never that a read failed.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::time::{ClockId, clock_gettime};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};

use super::{IoContext, is_any_of};
use planner::model::{MountId, Process, printable};

const PF_EXITING: u64 = 0x4;
const PF_KTHREAD: u64 = 0x0020_0000;
const SIGKILL_BIT: u64 = 1 << 8;
/// `USER_HZ`, which is fixed for user space.
const TICKS_PER_SECOND: u64 = 100;

/// Reads `/proc/PID/FILE`. None if that is gone, or its process is.
pub fn read<T>(
    pid: i32,
    file: &str,
    read: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<Option<T>> {
    let path = format!("/proc/{pid}/{file}");
    let is_exiting = || io::Result::Ok(stat(pid)?.is_none_or(|stat| stat.is_exiting));
    match read(path.as_ref()) {
        Err(error) if is_any_of(&error, &[Errno::ENOENT, Errno::ESRCH]) => Ok(None),
        // Some files give these once their process has let go of what they show.
        Err(error)
            if is_any_of(&error, &[Errno::EACCES, Errno::EINVAL])
                && file != "stat"
                && is_exiting()? =>
        {
            Ok(None)
        }
        result => result.map(Some).doing("read", path),
    }
}

/// The numbers that are names in a folder of `/proc`.
pub fn numbers_in(folder: &Path) -> io::Result<Vec<i32>> {
    let number = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    fs::read_dir(folder)?
        .filter_map(|entry| entry.map(number).transpose())
        .collect()
}

/// What `read` finds of each process.
pub fn each<T>(mut read: impl FnMut(i32) -> io::Result<Option<T>>) -> io::Result<Vec<(i32, T)>> {
    let pids = numbers_in("/proc".as_ref()).doing("list", "/proc")?;
    pids.into_iter()
        .filter_map(|pid| read(pid).map(|found| Some((pid, found?))).transpose())
        .collect()
}

pub struct Stat {
    pub process: Process,
    pub parent: i32,
    pub is_kernel_thread: bool,
    is_exiting: bool,
}

pub fn stat(pid: i32) -> io::Result<Option<Stat>> {
    one_line(pid, "stat", |line| parse_stat(pid, line))
}

/// The name that a process has given itself, which is cut to 15 bytes.
pub fn command(pid: i32) -> io::Result<Option<String>> {
    one_line(pid, "comm", |name| Some(printable(name.trim_ascii_end())))
}

pub fn named(name: &str) -> io::Result<Vec<i32>> {
    Ok(each(command)?
        .into_iter()
        .filter(|(_, command)| command == name)
        .map(|(pid, _)| pid)
        .collect())
}

/// The kernel gives these files whole in one read. `fs::read` takes five calls for it, for every container in a sweep.
fn one_line<T>(
    pid: i32,
    file: &str,
    parse: impl FnOnce(&[u8]) -> Option<T>,
) -> io::Result<Option<T>> {
    read(pid, file, |path| {
        let mut buffer = [0; 2048];
        let length = File::open(path)?.read(&mut buffer)?;
        parse(&buffer[..length]).ok_or_else(|| io::ErrorKind::InvalidData.into())
    })
}

/// Like [`stat`], with where the process sleeps. If only a thread is left of it, that thread is described.
pub fn describe(pid: i32) -> io::Result<Option<Process>> {
    let Some(Stat { process, .. }) = stat(pid)? else {
        return Ok(None);
    };
    let Process {
        pid: sleeper,
        state,
        dying,
        ..
    } = live_thread(&process)?;
    let wait_channel =
        printable(read(sleeper, "wchan", |path| fs::read(path))?.unwrap_or_default());
    Ok(Some(Process {
        state,
        dying,
        wait_channel,
        ..process
    }))
}

/// A process whose first thread has ended shows its files and namespaces only through another.
pub fn live_thread(process: &Process) -> io::Result<Process> {
    let others = if process.state == 'Z' {
        threads(process.pid)?
    } else {
        Vec::new()
    };
    Ok(others
        .into_iter()
        .find(|thread| thread.state != 'Z')
        .unwrap_or_else(|| process.clone()))
}

pub fn threads(pid: i32) -> io::Result<Vec<Process>> {
    let ids = read(pid, "task", numbers_in)?.unwrap_or_default();
    ids.into_iter()
        .filter_map(|id| stat(id).transpose())
        .map(|stat| Ok(stat?.process))
        .collect()
}

/// The command is in parentheses, and the process chooses it.
fn parse_stat(pid: i32, stat: &[u8]) -> Option<Stat> {
    let open = stat.iter().position(|byte| *byte == b'(')?;
    let close = stat.iter().rposition(|byte| *byte == b')')?;
    let fields: Vec<_> = str::from_utf8(stat.get(close + 1..)?)
        .ok()?
        .split_whitespace()
        .collect();
    let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
    let is_exiting = number(9)? & PF_EXITING != 0;
    let process = Process {
        pid,
        started: number(22)?,
        command: printable(stat.get(open + 1..close)?),
        state: fields.first()?.chars().next()?,
        wait_channel: String::new(),
        dying: is_exiting || number(31)? & SIGKILL_BIT != 0,
    };
    let is_kernel_thread = number(9)? & PF_KTHREAD != 0;
    Some(Stat {
        process,
        parent: number(4)?.try_into().ok()?,
        is_kernel_thread,
        is_exiting,
    })
}

pub fn start_time(process: &Process) -> io::Result<SystemTime> {
    let uptime = Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME)?);
    Ok(SystemTime::now()
        - uptime.saturating_sub(Duration::from_millis(
            process.started * 1000 / TICKS_PER_SECOND,
        )))
}

/// Can block on a process that hangs in a page fault.
pub fn arguments(pid: i32) -> io::Result<Option<Vec<String>>> {
    read(pid, "cmdline", |path| {
        Ok(fs::read(path)?
            .split(|byte| *byte == 0)
            .map(printable)
            .collect())
    })
}

pub fn namespace(pid: i32, kind: &str) -> io::Result<Option<u64>> {
    read(pid, &format!("ns/{kind}"), |path| {
        Ok(fs::metadata(path)?.ino())
    })
}

pub fn own_namespace(kind: &str) -> io::Result<u64> {
    let path = format!("/proc/self/ns/{kind}");
    Ok(fs::metadata(&path).doing("read", path)?.ino())
}

/// The text of `/proc/PID/cgroup`.
pub fn cgroups(pid: i32) -> io::Result<Option<String>> {
    read(pid, "cgroup", |path| {
        Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned())
    })
}

pub fn mount_id_in(fdinfo: &str) -> Option<MountId> {
    fdinfo
        .lines()
        .find_map(|line| line.strip_prefix("mnt_id:"))?
        .trim()
        .parse()
        .ok()
}

/// Kills that very process, and says whether it was still there.
pub fn kill_exactly(process: &Process) -> io::Result<bool> {
    use rustix::io::Errno;
    let Some(pid) = Pid::from_raw(process.pid).filter(|_| process.pid > 1) else {
        return Ok(false);
    };
    // Opened before the check, so that the signal cannot reach whoever takes the PID after it.
    let handle = match pidfd_open(pid, PidfdFlags::empty()) {
        Err(Errno::SRCH) => return Ok(false),
        // Before Linux 5.3.
        Err(Errno::NOSYS) => None,
        opened => Some(opened.doing("open", process)?),
    };
    if stat(process.pid)?.is_none_or(|now| now.process.started != process.started) {
        return Ok(false);
    }
    match handle.map_or_else(
        || kill_process(pid, Signal::KILL),
        |handle| pidfd_send_signal(handle, Signal::KILL),
    ) {
        Err(Errno::SRCH) => Ok(false),
        killed => killed.map(|()| true).doing("kill", process),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_cannot_pose_as_other_fields() {
        let line = format!(
            "7 (a) Z 9 (\n) D 3 0 0 0 0 4 {}555 {}",
            "0 ".repeat(12),
            "0 ".repeat(20)
        );
        let stat = parse_stat(7, line.as_bytes()).unwrap();
        let process = &stat.process;
        assert_eq!(
            (process.state, stat.parent, process.started, process.dying),
            ('D', 3, 555, true)
        );
        assert_eq!(process.command, r"a) Z 9 (\x0a");
    }

    #[test]
    fn a_reused_pid_is_not_killed() {
        let mut child = std::process::Command::new("sleep")
            .arg("60")
            .spawn()
            .unwrap();
        let process = stat(child.id().cast_signed()).unwrap().unwrap().process;
        assert!(
            !kill_exactly(&Process {
                started: process.started + 1,
                ..process.clone()
            })
            .unwrap()
        );
        assert!(child.try_wait().unwrap().is_none());
        assert!(kill_exactly(&process).unwrap());
        assert!(!child.wait().unwrap().success());
    }
}

//! Processes, as `/proc` shows them.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use nix::sys::signal::{Signal, kill};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;

use super::Doing;
use crate::model::{MountId, Process, printable};

const PF_EXITING: u64 = 0x4;
const PF_KTHREAD: u64 = 0x0020_0000;
const SIGKILL_BIT: u64 = 1 << 8;
/// `USER_HZ`, which is fixed for user space.
const TICKS_PER_SECOND: u64 = 100;

pub fn all_pids() -> Vec<i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub struct Stat {
    pub process: Process,
    pub parent: i32,
    pub is_kernel_thread: bool,
}

pub fn stat(pid: i32) -> Option<Stat> {
    parse_stat(pid, one_line(pid, "stat", &mut [0; 2048])?)
}

/// The name that the process has given itself, cut to 15 bytes.
pub fn is_named(pid: i32, command: &str) -> bool {
    one_line(pid, "comm", &mut [0; 128]).is_some_and(|name| name.trim_ascii_end() == command.as_bytes())
}

/// The kernel gives these files whole in one read. `fs::read` takes five calls for it, for every container in a sweep.
fn one_line<'a>(pid: i32, file: &str, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let length = File::open(format!("/proc/{pid}/{file}")).ok()?.read(buffer).ok()?;
    Some(&buffer[..length])
}

/// Like [`stat`], with where the process sleeps. If only a thread is left of it, that thread is described.
pub fn describe(pid: i32) -> Option<Process> {
    let process = stat(pid)?.process;
    let thread = if process.state == 'Z' { threads(pid).find(|thread| thread.state != 'Z') } else { None };
    let Process { pid: sleeper, state, dying, .. } = *thread.as_ref().unwrap_or(&process);
    let wait_channel = printable(fs::read(format!("/proc/{sleeper}/wchan")).unwrap_or_default());
    Some(Process { state, dying, wait_channel, ..process })
}

pub fn threads(pid: i32) -> impl Iterator<Item = Process> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some(stat(entry.file_name().to_str()?.parse().ok()?)?.process))
}

/// The command is in parentheses, and the process chooses it.
fn parse_stat(pid: i32, stat: &[u8]) -> Option<Stat> {
    let (open, close) = (stat.iter().position(|byte| *byte == b'(')?, stat.iter().rposition(|byte| *byte == b')')?);
    let fields: Vec<_> = str::from_utf8(stat.get(close + 1..)?).ok()?.split_whitespace().collect();
    let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
    let process = Process {
        pid,
        started: number(22)?,
        command: printable(stat.get(open + 1..close)?),
        state: fields.first()?.chars().next()?,
        wait_channel: String::new(),
        dying: number(9)? & PF_EXITING != 0 || number(31)? & SIGKILL_BIT != 0,
    };
    Some(Stat { process, parent: number(4)?.try_into().ok()?, is_kernel_thread: number(9)? & PF_KTHREAD != 0 })
}

pub fn start_time(process: &Process) -> SystemTime {
    let uptime = clock_gettime(ClockId::CLOCK_BOOTTIME).map(Duration::from).unwrap_or_default();
    SystemTime::now() - uptime.saturating_sub(Duration::from_millis(process.started * 1000 / TICKS_PER_SECOND))
}

/// Can block on a process that hangs in a page fault.
pub fn arguments(pid: i32) -> Vec<String> {
    let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    line.split(|byte| *byte == 0).map(printable).collect()
}

pub fn namespace(pid: impl std::fmt::Display, kind: &str) -> Option<u64> {
    Some(fs::metadata(format!("/proc/{pid}/ns/{kind}")).ok()?.ino())
}

/// The text of `/proc/PID/cgroup`.
pub fn cgroups(pid: i32) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/cgroup")).unwrap_or_default()).into_owned()
}

pub fn mount_id_in(fdinfo: &str) -> Option<MountId> {
    fdinfo.lines().find_map(|line| line.strip_prefix("mnt_id:"))?.trim().parse().ok()
}

/// Kills that very process, and says whether it was still there.
pub fn kill_exactly(process: &Process) -> io::Result<bool> {
    if process.pid <= 1 || stat(process.pid).is_none_or(|now| now.process.started != process.started) {
        return Ok(false);
    }
    match kill(Pid::from_raw(process.pid), Signal::SIGKILL) {
        Err(nix::errno::Errno::ESRCH) => Ok(false),
        killed => killed.map(|()| true).doing("kill", process),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_cannot_pose_as_other_fields() {
        let line = format!("7 (a) Z 9 (\n) D 3 0 0 0 0 4 {}555 {}", "0 ".repeat(12), "0 ".repeat(20));
        let stat = parse_stat(7, line.as_bytes()).unwrap();
        let process = &stat.process;
        assert_eq!((process.state, stat.parent, process.started, process.dying), ('D', 3, 555, true));
        assert_eq!(process.command, r"a) Z 9 (\x0a");
    }

    #[test]
    fn a_reused_pid_is_not_killed() {
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let process = stat(child.id().cast_signed()).unwrap().process;
        assert!(!kill_exactly(&Process { started: process.started + 1, ..process.clone() }).unwrap());
        assert!(child.try_wait().unwrap().is_none());
        assert!(kill_exactly(&process).unwrap());
        assert!(!child.wait().unwrap().success());
    }
}

//! Reads what a running agent or proxy has used, together with its gate and its workers.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result};
use engine::kernel::process;
use nix::time::ClockId;
use nix::unistd::{Pid, SysconfVar, sysconf};

pub struct Janitor {
    pub role: String,
    pid: i32,
}

impl Janitor {
    pub fn new(role: &str, pid: &str) -> Result<Self> {
        Ok(Self {
            role: role.into(),
            pid: pid.parse()?,
        })
    }

    pub fn cpu_seconds(&self) -> Result<f64> {
        Ok(cpu_seconds(self.pid)? + cpu_seconds(gate()?)?)
    }

    /// The gate runs the same binary, whose pages count once.
    pub fn resident_mib(&self) -> Result<f64> {
        let status = |pid| fs::read_to_string(format!("/proc/{pid}/status"));
        let own = value(&status(self.pid)?, "VmRSS:");
        Ok((own + value(&status(gate()?)?, "RssAnon:")) / 1024.0)
    }

    pub fn metric(&self, series: &str) -> Result<f64> {
        let mut stream = TcpStream::connect("127.0.0.1:9464")?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        let text = std::io::read_to_string(stream)?;
        Ok(value(&text, &format!("cri_janitor_{series}")))
    }
}

fn gate() -> Result<i32> {
    process::named("janitor-gate")?
        .pop()
        .context("no gate runs")
}

/// With that of its children that have ended.
fn cpu_seconds(pid: i32) -> Result<f64> {
    let own = Duration::from(ClockId::pid_cpu_clock_id(Pid::from_raw(pid))?.now()?);
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let cutime_and_cstime = stat.split(' ').skip(15).take(2);
    let ticks: f64 = cutime_and_cstime
        .map(str::parse::<f64>)
        .sum::<Result<_, _>>()?;
    let ticks_per_second = sysconf(SysconfVar::CLK_TCK)?.context("no clock ticks")?;
    Ok(own.as_secs_f64() + ticks / ticks_per_second as f64)
}

/// The number after `name` in the line that begins with it, or 0.
fn value(text: &str, name: &str) -> f64 {
    let number = |line: &str| {
        line.strip_prefix(name)?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    };
    text.lines().find_map(number).unwrap_or(0.0)
}

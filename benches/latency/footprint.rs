//! What the proxy costs a node with a real kubelet: at rest, for a healthy pod's stop, and to free pods.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpStream;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use nix::time::ClockId;
use nix::unistd::{Pid, SysconfVar, sysconf};
use serde_json::json;
use tokio::time::sleep;

use super::pods::Pods;

pub const PODS: usize = 110;
const STOPPED: Range<usize> = 0..10;
const NESTED: Range<usize> = 10..20;
const MANY_MOUNTS: usize = 20_000;
const MINUTE: Duration = Duration::from_secs(60);
/// On the pods' own disk, which makes each of these mounts as costly to tell from a pod's as can be.
const FILLER: &str = "/var/lib/filler";

pub async fn measure(pid: &str) -> Result<()> {
    let mut pods = Pods::connect().await?;
    pods.start(STOPPED).await?;
    let nested = pods.start_with(NESTED, json!({}), Some(json!({}))).await?;
    pods.start(NESTED.end..PODS).await?;
    at_rest(pid, &format!("{PODS} pods"), MINUTE).await?;

    let mut fillers = Vec::new();
    for mounts in [0, 3_000] {
        fill(&mut fillers, mounts)?;
        stops(&mut pods, pid).await?;
        pods.start(STOPPED).await?;
    }
    fill(&mut fillers, MANY_MOUNTS)?;
    sleep(MINUTE).await;
    stops(&mut pods, pid).await?;
    free(&mut pods, pid, &nested).await
}

/// A whole cycle of the proxy's longest rest, so that its sweep counts.
pub async fn idle(case: &str, pid: &str) -> Result<()> {
    let mut pods = Pods::connect().await?;
    let skip = json!({"cri-janitor/skip": "true"});
    let volumes = pods
        .start_with(0..1, skip, Some(json!({"medium": "Memory"})))
        .await?;
    let _holder = File::open(&volumes[0])?;
    pods.start(1..PODS).await?;
    match case {
        "mounts" => fill(&mut Vec::new(), MANY_MOUNTS)?,
        "stuck" => pods.delete(0).await?,
        _ => {}
    }
    at_rest(pid, &format!("{PODS} pods ({case})"), 5 * MINUTE).await?;
    let stuck = value(&metrics()?, "cri_janitor_stuck_pods{cause=\"busy-mount\"}");
    ensure!(
        stuck == f64::from(case == "stuck"),
        "{stuck} pods are stuck"
    );
    Ok(())
}

pub async fn dense(pid: &str) -> Result<()> {
    Pods::connect().await?.start(0..500).await?;
    at_rest(pid, "500 pods", MINUTE).await
}

/// The sum of some fields of `/proc/PID/stat`, counted from 1.
fn stat(pid: &str, fields: Range<usize>) -> Result<f64> {
    let line = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    Ok(line
        .split(' ')
        .skip(fields.start - 1)
        .take(fields.len())
        .map(str::parse::<f64>)
        .sum::<Result<_, _>>()?)
}

/// With that of the workers that have ended.
fn cpu_seconds(pid: &str) -> Result<f64> {
    let own = Duration::from(ClockId::pid_cpu_clock_id(Pid::from_raw(pid.parse()?))?.now()?);
    Ok(own.as_secs_f64()
        + stat(pid, 16..18)? / sysconf(SysconfVar::CLK_TCK)?.context("no clock ticks")? as f64)
}

/// The number after `name` in the line that begins with it, or 0.
fn value(text: &str, name: &str) -> f64 {
    text.lines()
        .find_map(|line| {
            line.strip_prefix(name)?
                .split_whitespace()
                .next()?
                .parse()
                .ok()
        })
        .unwrap_or(0.0)
}

fn metrics() -> Result<String> {
    let mut stream = TcpStream::connect("127.0.0.1:9464")?;
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    Ok(std::io::read_to_string(stream)?)
}

fn mounts() -> Result<usize> {
    Ok(fs::read_to_string("/proc/self/mountinfo")?.lines().count())
}

/// The node first settles for as long as it is then measured.
async fn at_rest(pid: &str, what: &str, time: Duration) -> Result<()> {
    sleep(time).await;
    let counts = || {
        let text = metrics()?;
        let calls = text.lines().filter_map(|line| {
            line.strip_prefix("cri_janitor_calls_total")?
                .rsplit(' ')
                .next()
        });
        anyhow::Ok([
            value(&text, "cri_janitor_sweeps_total"),
            calls.map(str::parse::<f64>).sum::<Result<_, _>>()?,
        ])
    };
    let [swept, called] = counts()?;
    let before = cpu_seconds(pid)?;
    let began = Instant::now();
    sleep(time).await;
    let share = 100.0 * (cpu_seconds(pid)? - before) / began.elapsed().as_secs_f64();
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let [resident, own, peak] =
        ["VmRSS:", "RssAnon:", "VmHWM:"].map(|name| value(&status, name) / 1024.0);
    let [sweeps, calls] = counts()?;
    println!(
        "Idle for {time:?} with {what}, among {} mounts: {share:.2}% of a core, {} calls, {} sweeps, \
         {resident:.1} MiB resident ({own:.1} not file-backed; peak {peak:.1})",
        mounts()?,
        calls - called,
        sweeps - swept
    );
    Ok(())
}

async fn stops(pods: &mut Pods, pid: &str) -> Result<()> {
    // Any child adds its page faults to its parent's count when it ends.
    const CHILD_FAULTS: Range<usize> = 11..12;
    let totals = || {
        let series =
            |part| format!("cri_janitor_added_latency_seconds_{part}{{method=\"StopPodSandbox\"}}");
        metrics().map(|text| ["count", "sum"].map(|part| value(&text, &series(part))))
    };
    let among = mounts()?;
    let faults = stat(pid, CHILD_FAULTS)?;
    let mut added = Vec::new();
    for number in STOPPED {
        let [calls, seconds] = totals()?;
        pods.delete(number).await?;
        pods.await_gone(number).await?;
        let [calls_now, seconds_now] = totals()?;
        added.push(1000.0 * (seconds_now - seconds) / (calls_now - calls));
    }
    added.sort_by(f64::total_cmp);
    println!(
        "A healthy pod's stop among {among} mounts: {:.1} ms added ({:.1} to {:.1}), {} process started",
        added[added.len() / 2],
        added[0],
        added[added.len() - 1],
        if stat(pid, CHILD_FAULTS)? == faults {
            "no"
        } else {
            "a"
        }
    );
    Ok(())
}

/// From the deletion of all at once until their mounts are gone, and a little longer.
async fn free(pods: &mut Pods, pid: &str, volumes: &[PathBuf]) -> Result<()> {
    let disk = Path::new("/var/lib/disks/nested");
    fs::create_dir_all(disk)?;
    fs::write(disk.join("file"), "kept")?;
    volumes
        .iter()
        .try_for_each(|volume| bind(disk, &volume.join("nested")))?;
    let among = mounts()?;
    let before = cpu_seconds(pid)?;
    let began = Instant::now();
    for number in NESTED {
        pods.delete(number).await?;
    }
    for number in NESTED {
        pods.await_gone(number).await?;
    }
    while fs::read_to_string("/proc/self/mountinfo")?.contains("disks/nested") {
        ensure!(
            began.elapsed() < Duration::from_secs(300),
            "the nested mounts stay"
        );
        sleep(Duration::from_millis(500)).await;
    }
    sleep(Duration::from_secs(3)).await;
    ensure!(disk.join("file").exists(), "a file is lost");
    println!(
        "Freeing ten pods with nested mounts, among {among}: {:.2} s of CPU time",
        cpu_seconds(pid)? - before
    );
    Ok(())
}

/// Brings the node to that many mounts, with paths as long and as deep as a volume's.
fn fill(fillers: &mut Vec<PathBuf>, total: usize) -> Result<()> {
    for _ in mounts()?..total {
        let point = PathBuf::from(format!(
            "{FILLER}/{:036}/volumes/kubernetes.io~filler/kube-api-access",
            fillers.len()
        ));
        bind(Path::new("/run/filler"), &point)?;
        fillers.push(point);
    }
    Ok(())
}

fn bind(source: &Path, point: &Path) -> Result<()> {
    [source, point].iter().try_for_each(fs::create_dir_all)?;
    mount(
        Some(source),
        point,
        None::<&str>,
        MsFlags::MS_BIND,
        None::<&str>,
    )?;
    Ok(())
}

//! What the agent or the proxy costs a node with a real kubelet: while it is idle, for a healthy pod's end, and to free
//! pods.

use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use engine::kernel::process;
use nix::mount::{MsFlags, mount, umount};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use tokio::time::sleep;

use super::janitor::Janitor;
use super::pods::Pods;

pub const PODS: usize = 110;
const STOPPED: Range<usize> = 0..10;
const NESTED: Range<usize> = 10..20;
const MANY_MOUNTS: usize = 20_000;
const MINUTE: Duration = Duration::from_secs(60);
/// It holds one thorough resync.
const IDLE_TIME: Duration = Duration::from_secs(5 * 60);
/// On the pods' own disk, which makes each of these mounts as costly to tell from a pod's as can be.
const FILLER: &str = "/var/lib/filler";

pub async fn measure(janitor: Janitor) -> Result<()> {
    let mut pods = Pods::connect().await?;
    let nested = pods.start_with(NESTED, json!({}), Some(json!({}))).await?;
    pods.start(NESTED.end..PODS).await?;
    let mut fillers = Vec::new();
    for mounts in [0, MANY_MOUNTS] {
        let volumes = pods.start_with(STOPPED, json!({}), Some(json!({}))).await?;
        fill(&mut fillers, mounts)?;
        stops(&mut pods, &janitor, &volumes).await?;
    }
    free(&mut pods, &janitor, &nested).await
}

pub async fn idle(janitor: Janitor) -> Result<()> {
    let mut pods = Pods::connect().await?;
    let skip = json!({"cri-janitor/skip": "true"});
    let in_memory = Some(json!({"medium": "Memory"}));
    let volumes = pods.start_with(0..1, skip, in_memory).await?;
    let holder = File::open(&volumes[0])?;
    pods.start(1..PODS).await?;
    sleep(MINUTE / 2).await;
    report_idle(&janitor, &format!("{PODS} pods")).await?;

    pods.delete(0).await?;
    // Until its backoff has reached its limit.
    sleep(MINUTE * 4).await;
    report_idle(&janitor, "a stuck pod").await?;
    let stuck = janitor.metric("stuck_pods{cause=\"busy-mount\"}")?;
    ensure!(stuck == 1.0, "{stuck} pods are stuck");
    drop(holder);

    fill(&mut Vec::new(), MANY_MOUNTS)?;
    pods.await_gone(0).await?;
    sleep(MINUTE / 2).await;
    tokio::select! {
        reported = report_idle(&janitor, "a mount change each second") => reported,
        failed = change_mounts() => failed,
    }
}

pub async fn dense(janitor: Janitor) -> Result<()> {
    Pods::connect().await?.start(0..500).await?;
    sleep(MINUTE).await;
    report_idle(&janitor, "500 pods").await
}

async fn change_mounts() -> Result<()> {
    let point = Path::new("/run/unrelated");
    loop {
        bind(Path::new("/run/filler"), point)?;
        sleep(Duration::from_secs(1)).await;
        umount(point)?;
        sleep(Duration::from_secs(1)).await;
    }
}

fn mounts() -> Result<usize> {
    Ok(fs::read_to_string("/proc/self/mountinfo")?.lines().count())
}

async fn report_idle(janitor: &Janitor, what: &str) -> Result<()> {
    let before = janitor.cpu_seconds()?;
    let began = Instant::now();
    sleep(IDLE_TIME).await;
    let share = 100.0 * (janitor.cpu_seconds()? - before) / began.elapsed().as_secs_f64();
    println!(
        "{}: idle with {what}, among {} mounts: {share:.2}% of a core, {:.1} MiB",
        janitor.role,
        mounts()?,
        janitor.resident_mib()?,
    );
    Ok(())
}

/// Deletes healthy pods, one at a time.
async fn stops(pods: &mut Pods, janitor: &Janitor, volumes: &[PathBuf]) -> Result<()> {
    const TRACE: &str = "/run/opens";
    let added_to_stops = |part| {
        janitor.metric(&format!(
            "added_latency_seconds_{part}{{method=\"StopPodSandbox\"}}"
        ))
    };
    let among = mounts()?;
    let kubelet = *process::named("kubelet")?.first().context("no kubelet")?;
    let mut strace = Command::new("strace")
        .args([
            "-fqyT",
            "--trace=openat",
            "--status=successful",
            "-o",
            TRACE,
        ])
        .arg(format!("--attach={kubelet}"))
        .spawn()?;
    let mut added = Vec::new();
    for number in STOPPED {
        let calls = added_to_stops("count")?;
        let seconds = added_to_stops("sum")?;
        pods.delete(number).await?;
        pods.await_gone(number).await?;
        let calls = added_to_stops("count")? - calls;
        if calls > 0.0 {
            added.push((added_to_stops("sum")? - seconds) / calls);
        }
    }
    kill(Pid::from_raw(strace.id().cast_signed()), Signal::SIGINT)?;
    strace.wait()?;
    let trace = fs::read_to_string(TRACE)?;
    let held = volumes.iter().map(|volume| time_in_opens(&trace, volume));
    println!(
        "{}: a healthy pod's end among {among} mounts: the kubelet's opens in its folder take {}, and {} is \
         added to its stop",
        janitor.role,
        median(held.collect::<Result<_>>()?),
        median(added),
    );
    Ok(())
}

/// The seconds that the traced opens took, in the folder of the pod that has this volume. The gate holds its markers too.
fn time_in_opens(trace: &str, volume: &Path) -> Result<f64> {
    let pod = volume
        .ancestors()
        .nth(3)
        .and_then(Path::to_str)
        .context("no volume")?;
    let seconds = |line: &str| {
        line.rsplit_once(" <")?
            .1
            .strip_suffix('>')?
            .parse::<f64>()
            .ok()
    };
    let opens = trace.lines().filter(|line| line.contains(pod));
    let total: f64 = opens.filter_map(seconds).sum();
    ensure!(total > 0.0, "no open in {pod} was traced");
    Ok(total)
}

fn median(mut seconds: Vec<f64>) -> String {
    seconds.sort_by(f64::total_cmp);
    let [lowest, .., highest] = seconds[..] else {
        return "nothing".into();
    };
    let [median, lowest, highest] =
        [seconds[seconds.len() / 2], lowest, highest].map(|it| it * 1e3);
    format!("{median:.1} ms ({lowest:.1} to {highest:.1})")
}

/// From the deletion of all at once until their mounts are gone, and a little longer.
async fn free(pods: &mut Pods, janitor: &Janitor, volumes: &[PathBuf]) -> Result<()> {
    let disk = Path::new("/var/lib/disks/nested");
    fs::create_dir_all(disk)?;
    fs::write(disk.join("file"), "kept")?;
    volumes
        .iter()
        .try_for_each(|volume| bind(disk, &volume.join("nested")))?;
    let among = mounts()?;
    let before = janitor.cpu_seconds()?;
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
        "{}: freeing ten pods with nested mounts, among {among}: {:.2} s of CPU time, over {:.0} s",
        janitor.role,
        janitor.cpu_seconds()? - before,
        began.elapsed().as_secs_f64(),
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

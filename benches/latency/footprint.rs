//! What the proxy costs a node with 110 pods and a real kubelet: at rest, and for each healthy pod's stop.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::ListParams;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::unistd::{SysconfVar, sysconf};
use serde_json::json;
use tokio::time::sleep;

const PODS: usize = 110;
const STOPPED: Range<usize> = 100..PODS;
const FILLER: &str = "/run/filler";

pub async fn measure(pid: &str) -> Result<()> {
    let pods = Api::default_namespaced(kube::Client::try_default().await?);
    eprintln!("Starting {PODS} pods");
    start(&pods, 0..PODS).await?;
    at_rest(pid).await?;
    stops(&pods, pid).await?;
    start(&pods, STOPPED).await?;
    add_mounts()?;
    stops(&pods, pid).await?;
    Ok(umount2(FILLER, MntFlags::MNT_DETACH)?)
}

async fn start(pods: &Api<Pod>, numbers: Range<usize>) -> Result<()> {
    for number in numbers {
        let spec = json!({"nodeName": "node", "containers": [{"name": "main", "image": "localhost/busybox:1"}]});
        let pod = serde_json::from_value(json!({"metadata": {"name": format!("pod-{number}")}, "spec": spec}))?;
        pods.create(&Default::default(), &pod).await?;
    }
    await_count(pods, PODS, "status.phase=Running").await
}

async fn await_count(pods: &Api<Pod>, count: usize, fields: &str) -> Result<()> {
    let began = Instant::now();
    while pods.list_metadata(&ListParams::default().fields(fields)).await?.items.len() != count {
        ensure!(began.elapsed() < Duration::from_secs(600), "there are not {count} pods with {fields}");
        sleep(Duration::from_millis(500)).await;
    }
    Ok(())
}

/// The sum of some fields of `/proc/PID/stat`, counted from 1.
fn stat(pid: &str, fields: Range<usize>) -> Result<f64> {
    let line = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    Ok(line.split(' ').skip(fields.start - 1).take(fields.len()).map(str::parse::<f64>).sum::<Result<_, _>>()?)
}

/// The number after `name` in the line that begins with it, or 0.
fn value(text: &str, name: &str) -> f64 {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok()).unwrap_or(0.0)
}

async fn at_rest(pid: &str) -> Result<()> {
    const CPU: Range<usize> = 14..18;
    sleep(Duration::from_secs(10)).await;
    let (before, began) = (stat(pid, CPU)?, Instant::now());
    sleep(Duration::from_secs(60)).await;
    let seconds = (stat(pid, CPU)? - before) / sysconf(SysconfVar::CLK_TCK)?.context("no clock ticks")? as f64;
    let (share, status) = (seconds / began.elapsed().as_secs_f64(), fs::read_to_string(format!("/proc/{pid}/status"))?);
    let [resident, own, peak] = ["VmRSS:", "RssAnon:", "VmHWM:"].map(|name| value(&status, name) / 1024.0);
    println!(
        "At {PODS} pods with an idle kubelet: {:.2}% of a core, {resident:.1} MiB resident \
         ({own:.1} not file-backed; peak {peak:.1})",
        share * 100.0
    );
    Ok(())
}

/// How many stops the proxy has seen, how many it delayed by at most 5 ms, and the seconds that it added in all.
fn stop_totals() -> Result<[f64; 3]> {
    let mut stream = TcpStream::connect("127.0.0.1:9464")?;
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    let metrics = std::io::read_to_string(stream)?;
    let series = |part| format!("cri_janitor_added_latency_seconds_{part}method=\"StopPodSandbox\"}}");
    Ok(["count{", "bucket{le=\"0.005\",", "sum{"].map(|part| value(&metrics, &series(part))))
}

async fn stops(pods: &Api<Pod>, pid: &str) -> Result<()> {
    // Any child adds its page faults to its parent's count when it ends.
    const CHILD_FAULTS: Range<usize> = 11..12;
    let (before, faults) = (stop_totals()?, stat(pid, CHILD_FAULTS)?);
    for name in STOPPED.map(|number| format!("pod-{number}")) {
        pods.delete(&name, &Default::default()).await?;
        await_count(pods, 0, &format!("metadata.name={name}")).await?;
    }
    let after = stop_totals()?;
    let [calls, quick, seconds] = std::array::from_fn(|index| after[index] - before[index]);
    let mounts = fs::read_to_string("/proc/self/mountinfo")?.lines().count();
    println!(
        "{calls} StopPodSandbox calls among {mounts} mounts: {:.2} ms added on average, {} over 5 ms, {} process started",
        1000.0 * seconds / calls,
        calls - quick,
        if stat(pid, CHILD_FAULTS)? == faults { "no" } else { "a" }
    );
    Ok(())
}

/// Brings the node to about 3,000 mounts, with paths as long as a volume's.
fn add_mounts() -> Result<()> {
    let fillers = (0..2400).map(|number| format!("{FILLER}/{number:095}"));
    for path in std::iter::once(FILLER.into()).chain(fillers) {
        fs::create_dir(&path)?;
        mount(Some("tmpfs"), path.as_str(), Some("tmpfs"), MsFlags::empty(), None::<&str>)?;
    }
    Ok(())
}

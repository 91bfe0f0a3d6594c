//! Measures how the janitor's work grows with the node, and what happens past its limits. It runs inside a test node
//! that has an API server and no kubelet; `benches/run` sets that up.

mod limits;
mod node;
mod runtime;

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use node::Node;

/// One run of a command, with its workers.
struct Run {
    time: Duration,
    cpu: Duration,
    peak_mib: f64,
    stdout: String,
    stderr: String,
}

fn run(command: &[&str]) -> Result<Run> {
    let cpu = || {
        getrusage(UsageWho::RUSAGE_CHILDREN)
            .map(|it| (it.user_time() + it.system_time()).num_microseconds())
    };
    let before = cpu()?;
    let started = Instant::now();
    let output = Command::new("time")
        .args(["-q", "-f", "\n%M"])
        .args(command)
        .output()
        .context("start time")?;
    let time = started.elapsed();
    let cpu = Duration::from_micros((cpu()? - before).unsigned_abs());
    let stderr = String::from_utf8(output.stderr)?;
    let (stderr, kib) = stderr
        .trim_end()
        .rsplit_once('\n')
        .context("time printed nothing")?;
    let peak_mib = kib.parse::<f64>()? / 1024.0;
    let stdout = String::from_utf8(output.stdout)?;
    Ok(Run {
        time,
        cpu,
        peak_mib,
        stdout,
        stderr: stderr.trim().into(),
    })
}

/// The read and the plan that the proxy's own sweeps make, at their most thorough. The best of five.
fn survey(janitor: &str) -> Result<Run> {
    let runs = (0..5).map(|_| run(&[janitor, "sweep", "--runtime-endpoint", runtime::SOCKET]));
    let best = runs
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .min_by_key(|run| run.time)
        .context("no runs")?;
    ensure!(
        best.stdout.contains("Nothing was found"),
        "not a healthy node: {:.2000} {}",
        best.stdout,
        best.stderr
    );
    Ok(best)
}

fn clear_orphans(janitor: &str, node: &mut Node, count: usize) -> Result<Run> {
    let folders = node.plant_orphans(count)?;
    let run = run(&[
        janitor,
        "sweep",
        "--apply",
        "--runtime-endpoint",
        runtime::SOCKET,
    ])?;
    ensure!(
        !folders.iter().any(|folder| folder.exists()),
        "folders are left: {:.2000} {}",
        run.stdout,
        run.stderr
    );
    Ok(run)
}

fn print_growth(name: &str, usual: &Run, tenfold: &Run) {
    let cell = |of: fn(&Run) -> f64| {
        format!(
            "{:.1} → {:.1} ({:.1}×)",
            of(usual),
            of(tenfold),
            of(tenfold) / of(usual)
        )
    };
    let time = cell(|run| run.time.as_secs_f64() * 1e3);
    let cpu = cell(|run| run.cpu.as_secs_f64() * 1e3);
    println!("| {name} | {time} | {cpu} | {} |", cell(|run| run.peak_mib));
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [janitor] = &arguments[..] else {
        bail!("run this through benches/run")
    };
    let threads = tokio::runtime::Runtime::new()?;
    let mut node = Node::new()?;
    let _inside = threads.enter();
    let script = runtime::start()?;

    println!("\n| Growth | Time, ms | CPU, ms | Peak memory, MiB |\n|---|--:|--:|--:|");
    node.run_pods(110, &script)?;
    let few_pods = survey(janitor)?;
    let among_mounts = |count| node.with_mounts(count, "", || survey(janitor));
    print_growth(
        "`sweep`, 3,000 → 30,000 mounts",
        &among_mounts(3_000)?,
        &among_mounts(30_000)?,
    );
    let orphans = [
        clear_orphans(janitor, &mut node, 2_000)?,
        clear_orphans(janitor, &mut node, 20_000)?,
    ];
    print_growth(
        "`sweep --apply`, 2,000 → 20,000 orphaned folders",
        &orphans[0],
        &orphans[1],
    );
    node.run_pods(1_100, &script)?;
    print_growth("`sweep`, 110 → 1,100 pods", &few_pods, &survey(janitor)?);

    threads.block_on(limits::exceed_each(janitor, &node, &script))
}

//! Times the same calls to one runtime through several proxies, interleaved. `benches/run` sets them up.

mod footprint;
mod plot;
mod target;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use cri_janitor::proxy::grpc;
use futures_util::future::try_join_all;
use k8s_cri::v1::*;
use prost::Message;
use target::{Target, Usage};

struct Case {
    name: &'static str,
    method: &'static str,
    /// Used in turn.
    requests: Vec<Bytes>,
    /// How many calls a lone caller makes before the next target's turn.
    batch: usize,
}

impl Case {
    fn new<M: Message>(name: &'static str, method: &'static str, batch: usize, requests: Vec<M>) -> Self {
        let requests = requests.iter().map(|request| grpc::frame(&request.encode_to_vec())).collect();
        Self { name, method, requests, batch }
    }

    async fn calls(&self, target: &Target, first: usize, count: usize) -> Result<Vec<Duration>> {
        let mut times = vec![];
        for request in self.requests.iter().cycle().skip(first % self.requests.len()).take(count) {
            let started = Instant::now();
            target.call(self.method, request.clone(), |_| {}).await?;
            times.push(started.elapsed());
        }
        Ok(times)
    }
}

#[derive(Clone, Default)]
struct Samples {
    times: Vec<Duration>,
    usage: Usage,
}

impl Samples {
    fn micros(&self, percentile: usize) -> f64 {
        self.times[(self.times.len() - 1) * percentile / 100].as_secs_f64() * 1e6
    }
}

/// A case with a number of callers, and the samples of each target. The first target is the runtime itself.
struct Row {
    name: String,
    samples: Vec<Samples>,
}

impl Row {
    fn added(&self, target: usize) -> f64 {
        self.samples[target].micros(50) - self.samples[0].micros(50)
    }
}

/// Short turns in a shuffled order spread the machine's noise over all targets alike.
async fn measure(case: &Case, callers: usize, targets: &[Target], time: Duration) -> Result<Row> {
    let mut size = 0;
    targets[0].call(case.method, case.requests[0].clone(), |chunk| size += chunk.len()).await?;
    let name = format!("{}, {size} B, {callers} at once", case.name);
    eprintln!("Measuring {name}");
    let batch = if callers == 1 { case.batch } else { case.batch.div_ceil(4) };
    let (mut samples, mut order) = (vec![Samples::default(); targets.len()], Vec::from_iter(0..targets.len()));
    let (started, mut random) = (Instant::now(), fastrand::Rng::with_seed(1));
    for round in (0..).take_while(|round| *round < 4 || started.elapsed() < time) {
        random.shuffle(&mut order);
        for &index in &order {
            let (target, before) = (&targets[index], targets[index].usage());
            let turn = (0..callers).map(|caller| case.calls(target, (round + caller) * batch, batch));
            let times = match try_join_all(turn).await {
                // HAProxy 2.6 now and then ends a large reply without its status.
                Err(error) if target.name == "HAProxy" && round > 0 => {
                    println!("A turn of HAProxy is left out of {name}: {error:#}");
                    continue;
                }
                times => times.with_context(|| format!("{name} through {}", target.name))?,
            };
            // The first round warms connections and buffers.
            if round > 0 {
                samples[index].times.extend(times.concat());
                samples[index].usage.add(before, target.usage());
            }
        }
    }
    samples.iter_mut().for_each(|samples| samples.times.sort());
    Ok(Row { name, samples })
}

/// A container whose list entry is 10 MiB long. It is never started.
async fn create_large_container(direct: &Target, beside: &Container) -> Result<String> {
    let metadata = Some(ContainerMetadata { name: "large".into(), attempt: 0 });
    let annotations = [("filler".into(), "x".repeat(10 << 20))].into();
    let config = Some(ContainerConfig { metadata, image: beside.image.clone(), annotations, ..Default::default() });
    let sandbox_config = Some(PodSandboxConfig { metadata: Some(Default::default()), ..Default::default() });
    let request = CreateContainerRequest { pod_sandbox_id: beside.pod_sandbox_id.clone(), config, sandbox_config };
    Ok(direct.typed::<CreateContainerResponse>("CreateContainer", request).await?.container_id)
}

fn print_table(title: &str, targets: &[Target], rows: &[Row], skip: usize, cell: impl Fn(&Row, usize) -> String) {
    let names: Vec<_> = targets[skip..].iter().map(|target| target.name.as_str()).collect();
    println!("\n| {title} | {} |\n|---|{}", names.join(" | "), "--:|".repeat(names.len()));
    for row in rows {
        let cells: Vec<_> = (skip..targets.len()).map(|target| cell(row, target)).collect();
        println!("| {} | {} |", row.name, cells.join(" | "));
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if let [part, pid] = &arguments[..]
        && part == "footprint"
    {
        return footprint::measure(pid).await;
    }
    let [seconds, plot_path, targets @ ..] = &arguments[..] else { bail!("run this through benches/run") };
    let time = Duration::from_secs(seconds.parse()?);
    let targets = try_join_all(targets.iter().map(|target| Target::connect(target))).await?;
    let direct = targets.first().context("no targets")?;

    let containers = direct.typed::<ListContainersResponse>("ListContainers", ()).await?.containers;
    let status = |it: &Container| ContainerStatusRequest { container_id: it.id.clone(), verbose: false };
    let cases = [
        Case::new("Version", "Version", 20, vec![VersionRequest::default()]),
        Case::new("ContainerStatus", "ContainerStatus", 20, containers.iter().map(status).collect()),
        Case::new("ListContainers", "ListContainers", 10, vec![ListContainersRequest::default()]),
    ];
    let mut rows = vec![];
    for case in &cases {
        for callers in [1, 32] {
            rows.push(measure(case, callers, &targets, time).await?);
        }
    }
    println!(
        "\n| System calls for each call |{}",
        targets[1..].iter().map(|it| format!(" {} |", it.name)).collect::<String>()
    );
    println!("|---|{}", "--:|".repeat(targets.len() - 1));
    for case in &cases {
        const CALLS: usize = 500;
        print!("| {} |", case.name);
        for target in &targets[1..] {
            print!(" {:.1} |", target.system_calls(case.calls(target, 0, CALLS)).await? as f64 / CALLS as f64);
        }
        println!();
    }

    let id = create_large_container(direct, containers.first().context("the runtime has no containers")?).await?;
    let filter = Some(ContainerFilter { id: id.clone(), ..Default::default() });
    let large = Case::new("Large reply", "ListContainers", 1, vec![ListContainersRequest { filter }]);
    for callers in [1, 32] {
        // A turn takes far longer, and a median needs its samples.
        rows.push(measure(&large, callers, &targets, time * 2).await?);
    }
    direct.typed::<()>("RemoveContainer", RemoveContainerRequest { container_id: id }).await?;

    print_table("Median, µs", &targets, &rows, 0, |row, target| match target {
        0 => format!("{:.0}", row.samples[0].micros(50)),
        _ => format!("{:+.0}", row.added(target)),
    });
    print_table("99th percentile, µs", &targets, &rows, 0, |row, target| {
        format!("{:.0}", row.samples[target].micros(99))
    });
    print_table("CPU µs / wake-ups for each call", &targets, &rows, 1, |row, target| {
        let Samples { times, usage } = &row.samples[target];
        let calls = times.len() as f64;
        format!("{:.0} / {:.1}", usage.cpu_nanos as f64 / 1e3 / calls, usage.wake_ups as f64 / calls)
    });
    println!("\nCalls through each target: {:?}", Vec::from_iter(rows.iter().map(|row| row.samples[0].times.len())));
    std::fs::write(plot_path, plot::added_latency(&targets, &rows)).with_context(|| format!("write {plot_path}"))
}

//! Times the same calls to one runtime through several proxies, interleaved. `benches/run` sets them up.

mod footprint;
mod janitor;
mod plot;
mod pods;
mod target;

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use engine::proxy::grpc;
use futures_util::future::try_join_all;
use janitor::Janitor;
use k8s_cri::v1::*;
use prost::Message;
use target::{Target, Usage};

struct Case {
    name: &'static str,
    method: &'static str,
    /// Used round-robin.
    requests: Vec<Bytes>,
    /// How many calls a lone caller makes before the next target is measured.
    batch: usize,
}

impl Case {
    fn new<M: Message>(
        name: &'static str,
        method: &'static str,
        batch: usize,
        requests: Vec<M>,
    ) -> Self {
        let requests = requests
            .iter()
            .map(|request| grpc::frame(&request.encode_to_vec()))
            .collect();
        Self {
            name,
            method,
            requests,
            batch,
        }
    }

    async fn calls(&self, target: &Target, first: usize, count: usize) -> Result<Vec<Duration>> {
        let mut times = vec![];
        for request in self
            .requests
            .iter()
            .cycle()
            .skip(first % self.requests.len())
            .take(count)
        {
            let started = Instant::now();
            target.call(self.method, request.clone(), |_| {}).await?;
            times.push(started.elapsed());
        }
        Ok(times)
    }
}

/// A figure is also worked out for each of this many parts of a run, which shows its spread.
const PARTS: usize = 5;

#[derive(Clone, Default)]
struct Samples {
    /// In the order of their batches.
    times: Vec<Duration>,
    usage: Usage,
}

/// A case with a number of callers, and the samples of each target. The first target is the runtime itself, the second
/// the plain copy, and the last cri-janitor.
struct Row {
    name: String,
    samples: Vec<Samples>,
}

impl Row {
    /// Of the whole run, or of one part.
    fn micros(&self, target: usize, percentile: usize, part: Option<usize>) -> f64 {
        let all = &self.samples[target].times;
        let mut times = part
            .map_or(&all[..], |part| {
                &all[all.len() * part / PARTS..all.len() * (part + 1) / PARTS]
            })
            .to_vec();
        let place = (times.len() - 1) * percentile / 100;
        times.select_nth_unstable(place).1.as_secs_f64() * 1e6
    }

    fn added(&self, target: usize, percentile: usize, part: Option<usize>) -> f64 {
        self.micros(target, percentile, part) - self.micros(0, percentile, part)
    }

    /// What cri-janitor adds and what the best of `others` adds, as `compare` puts them together, with the spread.
    fn against(
        &self,
        others: Range<usize>,
        percentile: usize,
        compare: fn(f64, f64) -> f64,
    ) -> [f64; 3] {
        let of = |part| {
            let best = others
                .clone()
                .map(|other| self.added(other, percentile, part))
                .fold(f64::MAX, f64::min);
            compare(self.added(self.samples.len() - 1, percentile, part), best)
        };
        let parts = || (0..PARTS).map(|part| of(Some(part)));
        [
            of(None),
            parts().fold(f64::MAX, f64::min),
            parts().fold(f64::MIN, f64::max),
        ]
    }
}

/// Short batches in a shuffled order spread the machine's noise over all targets alike.
async fn measure(case: &Case, callers: usize, targets: &[Target], time: Duration) -> Result<Row> {
    let mut size = 0;
    targets[0]
        .call(case.method, case.requests[0].clone(), |chunk| {
            size += chunk.len()
        })
        .await?;
    let name = format!("{}, {size} B, {callers} at once", case.name);
    eprintln!("Measuring {name}");
    let batch = if callers == 1 {
        case.batch
    } else {
        case.batch.div_ceil(4)
    };
    let mut samples = vec![Samples::default(); targets.len()];
    let mut order = Vec::from_iter(0..targets.len());
    let started = Instant::now();
    let mut random = fastrand::Rng::with_seed(1);
    let mut left_out = 0;
    for round in (0..).take_while(|round| *round <= PARTS || started.elapsed() < time) {
        random.shuffle(&mut order);
        for &index in &order {
            let target = &targets[index];
            let before = targets[index].usage();
            let batches =
                (0..callers).map(|caller| case.calls(target, (round + caller) * batch, batch));
            let times = match try_join_all(batches).await {
                // HAProxy 2.6 now and then ends a large reply without its status.
                Err(error) if target.name == "HAProxy" && left_out <= 1 + round / 2 => {
                    left_out += 1;
                    println!("A batch of HAProxy is left out of {name}: {error:#}");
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
    Ok(Row { name, samples })
}

/// A container whose list entry is 10 MiB long. It is never started.
async fn create_large_container(direct: &Target, beside: &Container) -> Result<String> {
    let metadata = Some(ContainerMetadata {
        name: "large".into(),
        attempt: 0,
    });
    let annotations = [("filler".into(), "x".repeat(10 << 20))].into();
    let config = Some(ContainerConfig {
        metadata,
        image: beside.image.clone(),
        annotations,
        ..Default::default()
    });
    let sandbox_config = Some(PodSandboxConfig {
        metadata: Some(Default::default()),
        ..Default::default()
    });
    let request = CreateContainerRequest {
        pod_sandbox_id: beside.pod_sandbox_id.clone(),
        config,
        sandbox_config,
    };
    Ok(direct
        .typed::<CreateContainerResponse>("CreateContainer", request)
        .await?
        .container_id)
}

fn print_table(
    title: &str,
    targets: &[Target],
    rows: &[Row],
    skip: usize,
    cell: impl Fn(&Row, usize) -> String,
) {
    let names: Vec<_> = targets[skip..]
        .iter()
        .map(|target| target.name.as_str())
        .collect();
    println!(
        "\n| {title} | {} |\n|---|{}",
        names.join(" | "),
        "--:|".repeat(names.len())
    );
    for row in rows {
        let cells: Vec<_> = (skip..targets.len())
            .map(|target| cell(row, target))
            .collect();
        println!("| {} | {} |", row.name, cells.join(" | "));
    }
}

fn print_comparisons(rows: &[Row], proxies: Range<usize>) {
    println!(
        "\n| Added | Median ÷ the better proxy's | Median ÷ socat's | 99th percentile − the better proxy's, µs |"
    );
    println!("|---|--:|--:|--:|");
    for row in rows {
        // Noise can make it seem that the other adds nothing.
        let ratio = |others| row.against(others, 50, |ours, theirs| ours / theirs.max(0.0));
        let [of_proxies, of_copy] = [proxies.clone(), 1..2]
            .map(ratio)
            .map(|[all, low, high]| format!("{all:.2} ({low:.2} to {high:.2})"));
        let [all, low, high] = row.against(proxies.clone(), 99, |ours, theirs| ours - theirs);
        println!(
            "| {} | {of_proxies} | {of_copy} | {all:+.0} ({low:+.0} to {high:+.0}) |",
            row.name
        );
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["footprint", role, pid] => return footprint::measure(Janitor::new(role, pid)?).await,
        ["idle", role, pid] => return footprint::idle(Janitor::new(role, pid)?).await,
        ["dense", role, pid] => return footprint::dense(Janitor::new(role, pid)?).await,
        ["start"] => return pods::Pods::connect().await?.start(0..footprint::PODS).await,
        _ => {}
    }
    let [seconds, plot_path, targets @ ..] = &arguments[..] else {
        bail!("run this through benches/run")
    };
    let time = Duration::from_secs(seconds.parse()?);
    let targets = try_join_all(targets.iter().map(|target| Target::connect(target))).await?;
    let direct = targets.first().context("no targets")?;

    let containers = direct
        .typed::<ListContainersResponse>("ListContainers", ())
        .await?
        .containers;
    let status = |it: &Container| ContainerStatusRequest {
        container_id: it.id.clone(),
        verbose: false,
    };
    let cases = [
        Case::new("Version", "Version", 20, vec![VersionRequest::default()]),
        Case::new(
            "ContainerStatus",
            "ContainerStatus",
            20,
            containers.iter().map(status).collect(),
        ),
        Case::new(
            "ListContainers",
            "ListContainers",
            10,
            vec![ListContainersRequest::default()],
        ),
    ];
    let mut rows = vec![];
    for case in &cases {
        for callers in [1, 32] {
            rows.push(measure(case, callers, &targets, time).await?);
        }
    }
    println!(
        "\n| System calls for each call |{}",
        targets[1..]
            .iter()
            .map(|it| format!(" {} |", it.name))
            .collect::<String>()
    );
    println!("|---|{}", "--:|".repeat(targets.len() - 1));
    for case in &cases {
        const CALLS: usize = 500;
        print!("| {} |", case.name);
        for target in &targets[1..] {
            print!(
                " {:.1} |",
                target.system_calls(case.calls(target, 0, CALLS)).await? as f64 / CALLS as f64
            );
        }
        println!();
    }

    let id = create_large_container(
        direct,
        containers
            .first()
            .context("the runtime has no containers")?,
    )
    .await?;
    let filter = Some(ContainerFilter {
        id: id.clone(),
        ..Default::default()
    });
    let large = Case::new(
        "Large reply",
        "ListContainers",
        1,
        vec![ListContainersRequest { filter }],
    );
    for callers in [1, 32] {
        // A batch takes far longer, and a median needs its samples.
        rows.push(measure(&large, callers, &targets, time * 2).await?);
    }
    direct
        .typed::<()>(
            "RemoveContainer",
            RemoveContainerRequest { container_id: id },
        )
        .await?;

    for (title, percentile) in [("Median, µs", 50), ("99th percentile, µs", 99)] {
        print_table(title, &targets, &rows, 0, |row, target| match target {
            0 => format!("{:.0}", row.micros(0, percentile, None)),
            _ => format!("{:+.0}", row.added(target, percentile, None)),
        });
    }
    print_comparisons(&rows, 2..targets.len() - 1);
    print_table(
        "CPU µs / wake-ups for each call",
        &targets,
        &rows,
        1,
        |row, target| {
            let Samples { times, usage } = &row.samples[target];
            let calls = times.len() as f64;
            format!(
                "{:.0} / {:.1}",
                usage.cpu_nanos as f64 / 1e3 / calls,
                usage.wake_ups as f64 / calls
            )
        },
    );
    println!(
        "\nCalls through each target: {:?}",
        Vec::from_iter(rows.iter().map(|row| row.samples[0].times.len()))
    );
    std::fs::write(plot_path, plot::added_latency(&targets, &rows))
        .with_context(|| format!("write {plot_path}"))
}

//! Goes past each stated limit, with the janitor's memory capped so that it would abort if it tried to hold it all.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use engine::proxy::grpc;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use super::node::Node;
use super::runtime::{HUGE, SOCKET, Script};

const CAP: &str = "--data=268435456";
const LISTEN: &str = "/run/capped.sock";

pub async fn exceed_each(janitor: &str, node: &Node, script: &Script) -> Result<()> {
    println!(
        "\n| Under a cap of 256 MiB | Outcome | Time, ms | Peak memory, MiB |\n|---|---|--:|--:|"
    );
    let refusal = |name, expected| {
        let run = super::run(&[
            "prlimit",
            CAP,
            janitor,
            "status",
            "--runtime-endpoint",
            SOCKET,
        ])?;
        ensure!(
            run.stderr.contains(expected),
            "{name} was not refused: {}",
            run.stderr
        );
        print_row(name, &run.stderr, run.time, run.peak_mib);
        Ok(())
    };
    script.lock().unwrap().huge = Some("ListContainers");
    refusal("A list of 1 GiB", "the limit is")?;
    script.lock().unwrap().huge = Some("ContainerStatus");
    node.with_mounts(30_000, &format!("{}/", "x".repeat(250)).repeat(15), || {
        refusal("A mount table of 100 MiB", "over the limit")
    })?;

    for (name, header, expected) in [
        ("Headers of 300 KiB", 300 << 10, "status 431".into()),
        (
            "Headers of 16 MiB",
            16 << 20,
            "the connection is closed".into(),
        ),
        (
            "A status of 1 GiB",
            0,
            format!("{} bytes are relayed", HUGE + grpc::PREFIX),
        ),
    ] {
        let proxy = serve(janitor).await?;
        let (outcome, time) = call("ContainerStatus", header).await?;
        ensure!(outcome == expected, "{name}: {outcome}");
        ensure!(
            call("Version", 0).await?.0 == "5 bytes are relayed",
            "{name} broke the proxy"
        );
        print_row(name, &outcome, time, stop(proxy).await?);
    }
    Ok(())
}

fn print_row(name: &str, outcome: &str, time: Duration, peak_mib: f64) {
    println!(
        "| {name} | {outcome} | {} | {peak_mib:.0} |",
        time.as_millis()
    );
}

async fn serve(janitor: &str) -> Result<Child> {
    let mut command = Command::new("prlimit");
    command.args([
        CAP,
        janitor,
        "serve",
        "--listen",
        LISTEN,
        "--runtime-endpoint",
        SOCKET,
    ]);
    let mut proxy = command.stderr(Stdio::null()).kill_on_drop(true).spawn()?;
    while UnixStream::connect(LISTEN).await.is_err() {
        ensure!(proxy.try_wait()?.is_none(), "the proxy did not start");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(proxy)
}

/// Returns its peak memory in MiB.
async fn stop(mut proxy: Child) -> Result<f64> {
    let status = std::fs::read_to_string(format!(
        "/proc/{}/status",
        proxy.id().context("the proxy ended")?
    ))?;
    let peak = status
        .split_once("VmHWM:")
        .and_then(|(_, rest)| rest.split_whitespace().next());
    proxy.kill().await?;
    Ok(peak.context("the proxy ended")?.parse::<f64>()? / 1024.0)
}

/// A call with a header of this many bytes, on a connection of its own.
async fn call(method: &str, header: usize) -> Result<(String, Duration)> {
    let mut builder = h2::client::Builder::new();
    builder
        .initial_window_size(16 << 20)
        .initial_connection_window_size(16 << 20);
    let (mut sender, connection) = builder
        .handshake(UnixStream::connect(LISTEN).await?)
        .await?;
    let head = http::Request::post(format!(
        "http://localhost/runtime.v1.RuntimeService/{method}"
    ));
    // HPACK's code for this letter is a whole byte.
    let (response, mut stream) =
        sender.send_request(head.header("filler", "X".repeat(header)).body(())?, false)?;
    stream.send_data(grpc::frame(b"\x0a\x01a"), true)?;
    tokio::spawn(connection);
    let started = Instant::now();
    let outcome = match response.await {
        Err(_) => "the connection is closed".into(),
        Ok(response) if response.status() != 200 => {
            format!("status {}", response.status().as_u16())
        }
        Ok(response) => {
            let mut body = response.into_body();
            let mut size = 0;
            while let Some(chunk) = body.data().await.transpose()? {
                body.flow_control().release_capacity(chunk.len())?;
                size += chunk.len();
            }
            format!("{size} bytes are relayed")
        }
    };
    Ok((outcome, started.elapsed()))
}

//! The metrics, their endpoint, and the files in `monitoring/` that name them.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use engine::cri::{Client, Method};
use engine::report::metrics::{self, Metrics};
use nix::sys::socket::{Shutdown, shutdown};
use planner::model::{Mode, Outcome, Repair};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tonic::Code;

use crate::support::*;

const ALERTS: &str = include_str!("../../monitoring/alerts.yaml");
const DASHBOARD: &str = include_str!("../../monitoring/dashboard.json");
const OPERATIONS: &str = include_str!("../../docs/operations.md");

#[tokio::test]
async fn calls_are_counted_by_how_they_end() {
    let proxy = Proxy::start();
    let (_runtime, mut calls) = manual_runtime(&proxy.runtime_socket);
    let caller = Caller::connect(&proxy.socket).await;
    let mut call = async |path: &str| {
        (
            caller.send(path, frame(b"")),
            soon(calls.recv()).await.unwrap(),
        )
    };

    let (response, exchange) = call(&format!("{RUNTIME}/Version")).await;
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(100)).await;
    tokio::time::resume();
    exchange.ok(());
    Answer::read(response).await;
    for path in ["/a.B/C", "/a.B/D"] {
        let (response, exchange) = call(path).await;
        exchange.fail(Code::Unimplemented, "no");
        Answer::read(response).await;
    }
    let (response, exchange) = call(&format!("{RUNTIME}/ExecSync")).await;
    assert!(
        proxy
            .metrics
            .render()
            .contains("cri_janitor_calls_in_flight 1\n")
    );
    drop(response);
    soon(exchange.hang()).await;

    let text = proxy.metrics.render();
    for line in [
        "calls_total{method=\"Version\"} 1",
        "calls_total{method=\"Other\"} 2",
        "call_errors_total{method=\"Other\",code=\"Unimplemented\"} 2",
        "call_errors_total{method=\"ExecSync\",code=\"Canceled\"} 1",
        "calls_in_flight 0",
        // The runtime's 100 s are not the proxy's.
        "added_latency_seconds_bucket{le=\"60.0\",method=\"Version\"} 1",
    ] {
        assert!(
            text.contains(&format!("cri_janitor_{line}\n")),
            "no {line} in {text}"
        );
    }
    assert!(!text.contains("errors_total{method=\"Version\""));
}

async fn get(address: SocketAddr, path: &str) -> std::io::Result<String> {
    let mut stream = TcpStream::connect(address).await?;
    let mut text = String::new();
    stream
        .write_all(format!("GET {path} HTTP/1.1\r\nHost: x\r\n\r\n").as_bytes())
        .await?;
    soon(stream.read_to_string(&mut text)).await.map(|_| text)
}

/// The first socket is only bound, which keeps the port from other tests and lets the endpoint have it.
fn taken_port() -> (TcpSocket, TcpListener, SocketAddr) {
    let [reserved, taken] = [(); 2].map(|()| TcpSocket::new_v4().unwrap());
    [&reserved, &taken]
        .iter()
        .for_each(|socket| socket.set_reuseaddr(true).unwrap());
    reserved.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = reserved.local_addr().unwrap();
    taken.bind(address).unwrap();
    (reserved, taken.listen(1).unwrap(), address)
}

#[tokio::test(start_paused = true)]
async fn the_endpoint_takes_over_its_port_as_soon_as_a_predecessor_leaves_it() {
    let (_reserved, taken, address) = taken_port();
    tokio::spawn(metrics::serve(
        Metrics::default(),
        address,
        Client::new("/nonexistent".as_ref()),
    ));
    tokio::time::sleep(Duration::from_millis(20)).await;
    // Closing would not do: a process that another test is starting may hold a copy.
    shutdown(taken.as_raw_fd(), Shutdown::Both).unwrap();
    tokio::time::sleep(Duration::from_millis(30)).await;
    std::net::TcpStream::connect(address).unwrap();
}

#[tokio::test]
async fn the_endpoint_waits_for_its_port_and_outlasts_idle_connections() {
    let proxy = Proxy::start();
    let (_reserved, taken, address) = taken_port();
    tokio::spawn(metrics::serve(
        proxy.metrics.clone(),
        address,
        Client::new(&proxy.socket),
    ));
    tokio::task::yield_now().await;
    drop(taken);
    until(async || {
        get(address, "/healthz")
            .await
            .is_ok_and(|text| text.starts_with("HTTP/1.1 200"))
    })
    .await;

    let mut idle = vec![];
    for _ in 0..40 {
        idle.push(TcpStream::connect(address).await.unwrap());
    }
    let unready = get(address, "/readyz").await.unwrap();
    assert!(
        unready.starts_with("HTTP/1.1 503") && unready.contains("cannot reach the runtime"),
        "{unready}"
    );
    assert_eq!(
        idle[0].try_read(&mut [0]).unwrap(),
        0,
        "the oldest connection was closed"
    );

    let _runtime = proxy.runtime(async |call| call.ok(()));
    until(async || {
        get(address, "/readyz")
            .await
            .unwrap()
            .starts_with("HTTP/1.1 200")
    })
    .await;
    let scrape = get(address, "/metrics").await.unwrap();
    assert!(
        scrape.contains("cri_janitor_build_info{version=") && scrape.ends_with("# EOF\n"),
        "{scrape}"
    );
    assert!(get(address, "/").await.unwrap().starts_with("HTTP/1.1 404"));
}

fn names_in(text: &str) -> BTreeSet<&str> {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    words
        .filter(|word| word.len() > "cri_janitor_".len() && word.starts_with("cri_janitor_"))
        .collect()
}

#[test]
fn alerts_dashboard_and_manual_name_only_metrics_that_exist_and_the_manual_names_all() {
    let metrics = Metrics::default();
    metrics.set_mode(Mode::Repair);
    metrics.call_began(Method::Status);
    metrics.call_delayed(Method::Status, Duration::ZERO);
    metrics.call_ended(Method::Status, Code::Unavailable);
    metrics.status_amended(Method::ContainerStatus, "hung");
    metrics.set_stuck_pods([("cause", Duration::ZERO)]);
    metrics.set_needs(&[]);
    metrics.set_guard(&engine::report::Guard::On);
    metrics.repair_observed(Repair::Thaw);
    metrics.repair_tried(Repair::Thaw, &Outcome::Failed(String::new()));
    let samples: String = (metrics.render()
        + &deploy::rollout::controller::Status::default().render())
        .split_inclusive('\n')
        .filter(|line| !line.starts_with('#'))
        .collect();
    let exported = names_in(&samples);

    serde_json::from_str::<serde_json::Value>(DASHBOARD).unwrap();
    for text in [ALERTS, DASHBOARD, OPERATIONS] {
        let named = names_in(text);
        assert!(
            named.len() > 10 && named.is_subset(&exported),
            "{:?}",
            named.difference(&exported)
        );
    }
    let documented = names_in(OPERATIONS);
    for name in exported
        .iter()
        .filter(|name| !name.ends_with("_sum") && !name.ends_with("_count"))
    {
        assert!(
            documented.contains(name),
            "{name} is not in docs/operations.md"
        );
    }
}

#[test]
fn every_alert_has_a_runbook_and_a_test() {
    let alerts: Vec<_> = ALERTS
        .lines()
        .filter_map(|line| line.trim().strip_prefix("- alert: "))
        .collect();
    assert!(!alerts.is_empty());
    for alert in alerts {
        assert!(
            OPERATIONS.contains(&format!("### {alert}\n")),
            "{alert} has no runbook"
        );
        assert!(
            ALERTS.contains(&format!("docs/operations.md#{}\n", alert.to_lowercase())),
            "{alert} has no link"
        );
        assert!(
            include_str!("../../monitoring/alerts_test.yaml").contains(alert),
            "{alert} has no test"
        );
    }
}

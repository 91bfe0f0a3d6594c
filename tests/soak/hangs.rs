//! Many pods' mounts hang at once, as when a file server goes away.

use std::time::Instant;

use crate::drills::volumes::{busy_secret, fuse_daemon};
use crate::footprint::workers;
use crate::size::short_or_full;
use crate::support::csi::Backing;
use crate::support::pod::Pod;
use crate::support::spec::Spec;
use crate::support::wait::until;
use crate::support::{api, cli, janitor, node};

/// Beside one probe for each pod: the inspections and the other pod's repair.
const SPARE_WORKERS: usize = 5;

/// Such a pod's process outlives SIGKILL.
fn has_open_file(number: usize) -> bool {
    number.is_multiple_of(2)
}

pub fn many_mounts_hang(name: &str) {
    let create = |number: usize| {
        let spec = Spec::csi(&format!("{name}-{number}"), Backing::Fuse);
        if has_open_file(number) {
            spec.script("exec 3>/v/log; exec /bin/sleep 9999")
        } else {
            spec
        }
        .create()
    };
    let mut pods: Vec<_> = (0..short_or_full(4, 50)).map(create).collect();
    for (number, pod) in pods.iter_mut().enumerate() {
        pod.await_ready();
        pod.keeps(pod.disk.join("sub/precious"));
        until("the file is open", || {
            !has_open_file(number) || pod.succeeds("grep -x sleep /proc/$PID/comm")
        });
    }
    let daemons: Vec<_> = pods.iter().map(fuse_daemon).collect();
    daemons.iter().for_each(|daemon| daemon.suspend());
    pods.iter().for_each(Pod::delete);

    let mut most_workers = 0;
    let mut assert_the_node_works = |suffix| {
        let other = busy_secret(&format!("{name}-{suffix}"));
        other.delete();
        until("another pod is freed", || {
            most_workers = most_workers.max(workers());
            other.object().is_none()
        });
        assert!(api::is_ready(&api::get(api::NODE).unwrap()));
        assert_eq!(cli::http_get("/readyz").0, 200);
    };
    assert_the_node_works("early");
    for pod in &pods {
        pod.await_event(&["TeardownBlocked"], &["does not answer", "--mode force"]);
        assert!(pod.object().is_some(), "{} was forced away", pod.name);
    }
    if crate::size::is_full() {
        assert_the_node_works("late");
    }
    most_workers = most_workers.max(workers());
    assert!(
        most_workers <= pods.len() + SPARE_WORKERS,
        "{most_workers} workers"
    );

    let forced = Instant::now();
    janitor::configure("mode = 'force'");
    until("every pod leaves Terminating", || {
        pods.iter().all(|pod| pod.object().is_none())
    });
    let took = forced.elapsed();
    pods.iter().for_each(Pod::await_gone);
    assert!(
        daemons.iter().all(|daemon| daemon.is_alive()),
        "a FUSE daemon, which is no pod's, was killed"
    );
    until("no worker is left", || {
        workers() == 0 && cli::metric("blocked_workers") == 0.0
    });
    assert!(
        !node::log("janitor").contains("panicked"),
        "the proxy panicked"
    );
    eprintln!(
        "{name}: {} pods, at most {most_workers} workers, all gone {took:.0?} after `force`",
        pods.len()
    );
}

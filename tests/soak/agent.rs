//! How much of the data guard the agent gives, measured on a machine whose cores are all kept busy.

use std::process::{Command, Stdio};
use std::thread;

use serde_json::json;

use crate::drills::empty_dirs::{await_emptying, nest_bind};
use crate::size;
use crate::support::pod::Pod;
use crate::support::shell::Process;
use crate::support::spec::Spec;
use crate::support::wait::until;
use crate::support::{api, node};

const AT_ONCE: usize = 10;

type End = fn(&Pod);

/// The pod's container exits at once, which leaves the agent the least time. Only a deleted pod's files must be kept.
pub fn what_its_guard_keeps_under_load(_: &str) {
    let spin = || Process::spawn(Command::new("sh").args(["-c", "while :; do :; done"]).stdin(Stdio::null()), "load");
    let load: Vec<_> =
        (0..if size::is_full() { thread::available_parallelism().unwrap().get() } else { 0 }).map(|_| spin()).collect();
    let ends: [(&str, End); 3] = [
        ("deleted", Pod::delete),
        ("force-deleted", Pod::force_delete),
        ("completed", |pod| drop(pod.sh("touch $VOLUME/done"))),
    ];
    let count = if size::is_full() { 5 * AT_ONCE } else { 2 };
    let kept = ends.map(|(way, end)| {
        let names = Vec::from_iter((0..count).map(|number| format!("{way}-{number}")));
        let round = |names: &[String]| {
            thread::scope(|scope| {
                let pods: Vec<_> = names.iter().map(|name| scope.spawn(move || keeps_its_file(name, end))).collect();
                pods.into_iter().map(|pod| usize::from(pod.join().unwrap())).sum::<usize>()
            })
        };
        let kept: usize = names.chunks(AT_ONCE).map(round).sum();
        node::note(&format!("the files of {kept} of {count} {way} pods were kept"));
        kept
    });
    load.into_iter().for_each(Process::kill);
    assert_eq!(kept[..2], [count; 2]);
}

fn keeps_its_file(name: &str, end: End) -> bool {
    let spec = Spec::empty_dir(name).script("trap exit TERM; until [ -e /v/done ]; do sleep 0.5 & wait; done");
    let pod = nest_bind(spec.set("/spec", json!({"restartPolicy": "Never"})).start());
    end(&pod);
    await_emptying(&pod);
    api::delete(&pod.path());
    until("the pod is freed", || pod.object().is_none() && node::mounts_with(&pod.uid).is_empty());
    pod.disk.join("sub/precious").exists()
}

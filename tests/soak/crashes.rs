//! `kill -9` after each step of parking, putting back and quarantining.
//!
//! A step is a system call that changes something. The steps are not listed here but found in the trace: each round
//! takes a new pod, and kills at the first step that no earlier round has killed at.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::drills::empty_dirs::bind_in_emptydir;
use crate::drills::live::sees;
use crate::drills::volumes::files_under_mountpoint;
use crate::size;
use crate::support::janitor::{self, QUARANTINE};
use crate::support::pod::Pod;
use crate::support::runner::catch;
use crate::support::wait::until;
use crate::support::{api, cli, node};
use crate::tracer::{Call, Tracer};

const CHANGES: &str = "fdatasync,pwrite64,mkdirat,renameat,renameat2,unlinkat,umount2";
const LONGEST_OPERATION: Duration = Duration::from_secs(150);

struct Operation {
    plant: fn(&str) -> Pod,
    begin: fn(&Pod),
    /// Runs while the proxy is held at a step.
    meddle: fn(&mut Pod, &str),
    is_last_step: fn(&str) -> bool,
    /// The one step of a short run.
    worst_step: &'static str,
    verify: fn(&Pod),
}

/// Also the unmount and the release that follow.
pub fn killed_while_parking(name: &str) {
    let operation = Operation {
        plant: bind_in_emptydir,
        begin: Pod::delete,
        meddle: |_, _| {},
        is_last_step: |step| step.starts_with("renameat2") && step.contains(".handed-back-"),
        // The runtime has stopped the sandbox, and the volume is still in the kubelet's reach.
        worst_step: "fdatasync",
        verify: await_gone,
    };
    operation.kill_at_each_step(name);
}

/// Someone has written in the parked volume's place, so that has to make way first.
pub fn killed_while_putting_back(name: &str) {
    let operation = Operation {
        plant: |name| {
            let mut pod = bind_in_emptydir(name);
            pod.sh("touch $VOLUME/scratch");
            sees(&mut pod, "scratch");
            sees(&mut pod, "data/sub/precious");
            pod
        },
        begin: |pod| pod.running().end_sandbox(),
        meddle: |pod, step| {
            if renames(step, "/pods/", "/parked/") {
                // The stand-in may be there already.
                until("the place is taken", || {
                    let _ = fs::remove_file(&pod.volume);
                    fs::create_dir(&pod.volume).is_ok()
                });
                fs::write(pod.volume.join("file"), "meanwhile").unwrap();
                pod.requires("DATA LOST: what was written meanwhile", |pod| {
                    quarantined(pod, "file") == ["meanwhile"]
                });
            }
        },
        is_last_step: |step| renames(step, "/parked/", "/pods/"),
        // The volume's place is empty.
        worst_step: r#""data", RENAME_NOREPLACE"#,
        verify: |pod| {
            hurry_until(pod, || pod.restarts() > 0);
            pod.await_restart(1);
            pod.assert_unharmed();
            assert!(
                janitor::set_aside(janitor::PARKED, &pod.uid).is_empty(),
                "a volume is still parked"
            );
            // A pod that was still going would put its steps among the next round's.
            if size::is_full() {
                pod.delete();
                until("the pod is gone", || {
                    !pod.dir.exists() && janitor::set_aside(janitor::PARKED, &pod.uid).is_empty()
                });
            }
        },
    };
    operation.kill_at_each_step(name);
}

pub fn killed_while_quarantining(name: &str) {
    let operation = Operation {
        plant: files_under_mountpoint,
        begin: Pod::delete,
        meddle: |_, _| {},
        is_last_step: |step| renames(step, "/pods/", "/quarantine/"),
        // The record is there, and the data is not.
        worst_step: r#""record.json")"#,
        verify: |pod| {
            await_gone(pod);
            assert_eq!(
                quarantined(pod, "sub/file"),
                [format!("only-copy-{}\n", pod.uid)]
            );
        },
    };
    operation.kill_at_each_step(name);
}

fn renames(step: &str, from: &str, to: &str) -> bool {
    step.starts_with("renameat2")
        && step
            .split_once(from)
            .is_some_and(|(_, rest)| rest.contains(to))
}

/// That file of each item that `quarantine list` shows with the pod's volume as its origin.
fn quarantined(pod: &Pod, file: &str) -> Vec<String> {
    let list = cli::json("quarantine list");
    let items = list["items"].as_array().unwrap().iter();
    (items.filter(|item| item["kind"] == "quarantined" && item["origin"] == json!(pod.volume)))
        .map(|item| {
            fs::read_to_string(Path::new(item["path"].as_str().unwrap()).join(file)).unwrap()
        })
        .collect()
}

fn await_gone(pod: &Pod) {
    hurry_until(pod, || pod.object().is_none());
    pod.await_gone();
}

/// After a failed call the kubelet waits 10 s, unless the pod changes.
fn hurry_until(pod: &Pod, holds: impl Fn() -> bool) {
    until(&format!("{} recovers", pod.name), || {
        let change = json!({"metadata": {"annotations": {"hurry": jiff::Timestamp::now()}}});
        // The pod may have gone already.
        let _ = catch(|| api::patch(&pod.path(), &change));
        sleep(Duration::from_millis(400));
        holds()
    });
}

/// A step, as it is the same in each round, and whom to kill there.
#[derive(PartialEq, Eq, Hash)]
struct Crash {
    shape: String,
    occurrence: usize,
    worker_alone: bool,
}

impl Operation {
    fn kill_at_each_step(&self, name: &str) {
        let mut crashes = HashSet::new();
        for round in 0.. {
            let mut pod = (self.plant)(&format!("{name}-{round}"));
            let tracer = Tracer::attach(
                janitor::proxy(),
                CHANGES,
                size::short_or_full("delay_exit=40ms", "delay_exit=100ms"),
            );
            (self.begin)(&pod);
            let next = self.await_a_new_step(&mut pod, &tracer, &crashes);
            let is_over = next.is_none();
            match next {
                Some((crash, step)) => {
                    let is_on_time = kill(&crash, &step, tracer);
                    crashes.extend(is_on_time.then_some(crash));
                }
                None => drop(tracer.detach()),
            }
            (self.verify)(&pod);
            if is_over || !(size::is_full() || crashes.is_empty()) {
                break;
            }
        }
        assert!(!crashes.is_empty(), "the trace showed no step to kill at");
        let alone = crashes.iter().filter(|crash| crash.worker_alone).count();
        eprintln!(
            "{name}: killed the proxy at {} steps, and a worker alone at {alone}",
            crashes.len() - alone
        );
    }

    fn await_a_new_step(
        &self,
        pod: &mut Pod,
        tracer: &Tracer,
        past: &HashSet<Crash>,
    ) -> Option<(Crash, Call)> {
        let subjects = [
            pod.uid.clone(),
            pod.running().sandbox.clone(),
            "actions.log".into(),
            QUARANTINE.into(),
            "umount2".into(),
        ];
        let mut seen = HashMap::new();
        let deadline = Instant::now() + LONGEST_OPERATION;
        loop {
            let step = tracer
                .next(deadline - Instant::now())
                .expect("the operation reaches its last step");
            if !subjects.iter().any(|subject| step.text.contains(subject)) {
                continue;
            }
            (self.meddle)(pod, &step.text);
            let shape: String = step
                .text
                .chars()
                .filter(|c| !c.is_ascii_hexdigit() && *c != ' ')
                .collect();
            let occurrence = *seen
                .entry(shape.clone())
                .and_modify(|count| *count += 1)
                .or_insert(0);
            let is_workers =
                !Path::new(&format!("/proc/{}/task/{}", janitor::proxy(), step.thread)).exists();
            let crashes = [false, is_workers].map(|worker_alone| Crash {
                shape: shape.clone(),
                occurrence,
                worker_alone,
            });
            let is_wanted = size::is_full() || step.text.contains(self.worst_step);
            if let Some(crash) = crashes
                .into_iter()
                .find(|crash| is_wanted && !past.contains(crash))
            {
                return Some((crash, step));
            }
            if (self.is_last_step)(&step.text) {
                return None;
            }
        }
    }
}

/// False if the thread had gone on by then, which a busy machine can cause.
fn kill(crash: &Crash, step: &Call, tracer: Tracer) -> bool {
    let proxy = format!("/proc/{}", janitor::proxy());
    // A worker dies with its proxy.
    let was_there = catch(|| {
        if crash.worker_alone {
            step.thread.kill()
        } else {
            janitor::kill()
        }
    })
    .is_ok();
    let is_on_time = tracer
        .detach()
        .iter()
        .all(|later| later.thread != step.thread)
        && was_there;
    let whom = if crash.worker_alone {
        "the worker"
    } else {
        "the proxy"
    };
    node::note(&format!(
        "killed {whom} {} {}",
        if is_on_time { "at" } else { "too late for" },
        step.text
    ));
    if !crash.worker_alone {
        until("its last thread has ended", || !Path::new(&proxy).exists());
        janitor::start(&[]);
    }
    is_on_time
}

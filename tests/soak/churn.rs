//! Pods with random faults come and go beside healthy ones, while the node's services are killed and restarted.
//!
//! The seed decides each pod's fault and each disruption. How they interleave is up to the machine.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, thread};

use fastrand::Rng;
use k8s_cri::v1::{ListPodSandboxRequest, RemovePodSandboxRequest};

use crate::disruptions::Disruption;
use crate::drills::{self, Drill, Fate};
use crate::footprint::Footprint;
use crate::size::{self, short_or_full};
use crate::support::pod::Pod;
use crate::support::runner::{attempt, catch};
use crate::support::shell::sh;
use crate::support::spec::Spec;
use crate::support::wait::{eventually, none_of, until};
use crate::support::{api, cri, janitor, node};
use crate::writers;

/// A short run takes only drills that wait neither for the patience nor for one of the kubelet's back-offs.
const QUICK: &[&str] = &[
    "healthy",
    "busy_secret",
    "busy_rootfs",
    "stacked_netns",
    "frozen_cgroup",
    "bind_in_emptydir",
    "rbind_in_emptydir",
    "bind_over_emptydir",
    "immutable_file",
    "files_under_mountpoint",
];

/// A job's pod fails if containerd is away when it ends, and the drill waits for its success.
fn survives_restarts(drill: &Drill) -> bool {
    drill.name != "job_completes"
}

struct Life {
    name: String,
    drill: Drill,
    /// From the fault to the deletion, and from that to the cure of a fault that has no repair.
    pause: Duration,
}

/// Only the first half kills the proxy, so that the second shows what one process accumulates.
pub fn pods_churn_while_services_restart(_: &str) {
    let started = Instant::now();
    let mut rng = Rng::with_seed(size::seed());
    let drills = short_or_full(
        drills::named(QUICK),
        drills::all().filter(survives_restarts).collect(),
    );
    let lives: Vec<_> = (0..size::lifecycles())
        .map(|number| Life::choose(number, &drills, &mut rng))
        .collect();
    let (first, second) = lives.split_at(lives.len() / 2);
    let schedules = [
        schedule(first.len(), true, &mut rng),
        schedule(second.len(), false, &mut rng),
    ];

    let writers = writers::start();
    let mut failures = churn(first, &schedules[0]);
    // The proxy connects to the runtime at a client's first call, and the kubelet asks about images only now and then.
    let pod = Spec::secret("half-time").start();
    pod.delete();
    pod.await_gone();
    let proxy = janitor::proxy();
    let before = Footprint::at_rest();
    failures.extend(churn(second, &schedules[1]));
    assert!(proxy.is_alive(), "the proxy ended by itself");
    failures.extend(attempt(|| await_a_node_with_only(writers.len())).err());
    let mut records = 0;
    let mut after = None;
    failures.extend(attempt(|| records = writers.iter().map(writers::Writer::verify).sum()).err());
    failures.extend(attempt(|| after = Some(before.await_return().to_string())).err());

    eprintln!(
        "churn: seed {}, {} lifecycles in {:.0?}",
        size::seed(),
        lives.len(),
        started.elapsed()
    );
    eprintln!(
        "  fates: {:?}",
        tally(lives.iter().map(|life| format!("{:?}", life.drill.fate)))
    );
    eprintln!(
        "  disruptions: {:?}",
        tally(schedules.iter().flatten().map(|strike| strike.disruption))
    );
    eprintln!(
        "  records verified: {records}\n  proxy at half time: {before}\n  proxy at the end: {}",
        after.unwrap_or_default()
    );
    assert!(
        failures.is_empty(),
        "{} failures:\n{}",
        failures.len(),
        failures.join("\n")
    );
    assert!(
        !node::log("janitor").contains("panicked"),
        "the proxy panicked"
    );
    until("the node is ready", || {
        api::is_ready(&api::get(api::NODE).unwrap())
    });
}

fn tally<T: Ord>(items: impl Iterator<Item = T>) -> BTreeMap<T, usize> {
    let mut counts = BTreeMap::new();
    items.for_each(|item| *counts.entry(item).or_default() += 1);
    counts
}

struct Strike {
    /// It comes once this many pods have their fault.
    after: u64,
    disruption: Disruption,
    downtime: Duration,
}

/// Each kind of restart comes up in turn, in a random order. In a full run each fault of the node comes once.
fn schedule(pods: usize, kills: bool, rng: &mut Rng) -> Vec<Strike> {
    let mut kinds = short_or_full(Vec::new(), Disruption::RESTARTS.to_vec());
    if kills {
        kinds = [
            &Disruption::RESTARTS[..],
            &[Disruption::ProxyKilled].repeat(short_or_full(1, 4)),
        ]
        .concat();
    }
    let mut strikes = Vec::new();
    while !kinds.is_empty()
        && (strikes.is_empty() || strikes.len() < pods / if kills { 18 } else { 80 })
    {
        rng.shuffle(&mut kinds);
        strikes.extend(kinds.iter().map(|kind| {
            (
                *kind,
                Duration::from_millis(rng.u64(..short_or_full(300, 3000))),
            )
        }));
    }
    for fault in Disruption::FAULTS.into_iter().filter(|_| size::is_full()) {
        strikes.insert(rng.usize(..=strikes.len()), (fault, Duration::ZERO));
    }
    // The last fifth is calm, so that the proxy that is measured has seen some pods first.
    let spacing = pods as f64 * 0.8 / strikes.len() as f64;
    let place = |(index, (disruption, downtime))| Strike {
        after: (index as f64 * spacing) as u64 + 1,
        disruption,
        downtime,
    };
    strikes.into_iter().enumerate().map(place).collect()
}

/// The file holds new pods and disruptions back, so that one can look around on the node.
fn is_paused() -> bool {
    fs::exists("/run/pause-churn").unwrap()
}

fn await_no_pause() {
    while is_paused() {
        thread::sleep(Duration::from_secs(1));
    }
}

/// Returns what went wrong with each pod that failed.
fn churn(lives: &[Life], strikes: &[Strike]) -> Vec<String> {
    let queue = Mutex::new(lives.iter());
    let planted = AtomicU64::new(0);
    let failures = Mutex::new(Vec::new());
    let next = || {
        await_no_pause();
        queue.lock().unwrap().next()
    };
    let run = |name: &str, step: &mut dyn FnMut()| {
        if let Err(failure) = attempt(step) {
            node::note(&format!("{name} FAILED: {failure}"));
            failures.lock().unwrap().push(format!("{name}: {failure}"));
        }
    };
    thread::scope(|scope| {
        for _ in 0..short_or_full(8, 24) {
            scope.spawn(|| {
                std::iter::from_fn(next)
                    .for_each(|life| run(&life.name, &mut || life.live(&planted)))
            });
        }
        for strike in strikes {
            run(&format!("{:?}", strike.disruption), &mut || {
                // One at a time, or the deadline would be a limit on the machine's speed.
                for count in planted.load(Relaxed)..strike.after {
                    until("another pod has its fault", || {
                        planted.load(Relaxed) > count || is_paused()
                    });
                }
                await_no_pause();
                strike
                    .disruption
                    .strike(&format!("strike{}", fastrand::u32(..)), strike.downtime);
            });
        }
    });
    failures.into_inner().unwrap()
}

impl Life {
    fn choose(number: u64, drills: &[Drill], rng: &mut Rng) -> Self {
        let drill = *rng.choice(drills).unwrap();
        let pause = Duration::from_millis(rng.u64(..short_or_full(1000, 4000)));
        Self {
            name: format!("p{number}-{}", drill.name.replace('_', "-")),
            drill,
            pause,
        }
    }

    /// Events are not awaited, since a killed proxy takes those that it has not sent along.
    fn live(&self, planted: &AtomicU64) {
        let kubelet = kubelets_pid();
        let is_restarted_with =
            |fault| self.drill.name.starts_with(fault) && kubelets_pid() != kubelet;
        let mut pod = (self.drill.plant)(&self.name);
        planted.fetch_add(1, Relaxed);
        thread::sleep(self.pause);
        match self.drill.fate {
            Fate::Healthy | Fate::Copes | Fate::Repaired => pod.delete(),
            Fate::Forced => {
                pod.allow_force();
                pod.delete();
            }
            Fate::Held | Fate::Kept => {
                pod.delete();
                // Past the grace period and the patience.
                thread::sleep(Duration::from_secs(8) + self.pause);
                let stays = self.drill.fate == Fate::Kept || pod.object().is_some();
                // A new kubelet forgets a device that the last one was unmapping, and unmounts without waiting for DRA.
                assert!(
                    stays || is_restarted_with("raw_block"),
                    "the pod was forced away"
                );
                if is_restarted_with("dra") {
                    pod.allow_force();
                }
                pod.assert_unharmed();
                until("the fault is lifted", || catch(|| pod.lift_fault()).is_ok());
                until(&format!("{} leaves Terminating", pod.name), || {
                    pod.object().is_none()
                });
                if is_restarted_with("raw_block") {
                    unmap(&pod);
                }
            }
            Fate::Lives => pod = retire(pod),
        }
        await_gone_but_for_its_shim(&pod);
        let precious = fs::read_to_string(pod.disk.join("sub/precious"));
        assert!(
            precious.is_err() || precious.is_ok_and(|text| text == "precious"),
            "DATA CHANGED"
        );
        tidy(&pod);
    }
}

/// As an operator would, for a device that the kubelet has forgotten.
fn unmap(pod: &Pod) {
    let bind = drills::waits::bind_of_the_device(pod);
    pod.sh(
        "losetup -nO NAME,BACK-FILE | awk -v uid=$POD '$2 ~ uid {print $1}' | xargs -r losetup -d",
    );
    until("the bind is gone", || {
        !node::is_mounted(&bind) || pod.succeeds(&format!("umount {}", bind.display()))
    });
}

fn kubelets_pid() -> Option<String> {
    fs::read_to_string("/run/kubelet.pid").ok()
}

/// Checks a pod that had to live through its fault, and deletes it. Returns it without the checks of a live pod.
fn retire(mut pod: Pod) -> Pod {
    pod.await_restart(0);
    // Its checks run `kubectl exec`, which any disruption fails. What is lost stays lost, so a retry hides nothing.
    eventually(|| catch(|| pod.assert_unharmed()));
    pod.lift_fault();
    pod.delete();
    let mut retired = Pod::new(&pod.name, &pod.uid, "");
    retired.runs_as(pod.running().clone());
    if pod.disk.exists() {
        retired.keeps(pod.disk.join("sub/precious"));
    }
    retired
}

/// On a node where some pod is always starting, an orphaned shim is given five minutes. So shims are counted at rest.
fn await_gone_but_for_its_shim(pod: &Pod) {
    until(&format!("{} leaves Terminating", pod.name), || {
        pod.object().is_none()
    });
    node::note(&format!("{} gone", pod.name));
    eventually(|| {
        if !size::is_full() {
            collect_sandboxes(&pod.uid)?;
        }
        none_of(
            pod.leftovers()
                .into_iter()
                .filter(|left| left != "left the shim")
                .collect(),
        )
    });
    pod.assert_unharmed();
}

/// Does what the kubelet's collector would within a minute.
fn collect_sandboxes(uid: &str) -> Result<(), String> {
    let mut runtime = cri::v1(janitor::SOCKET);
    let listed = cri::call(runtime.list_pod_sandbox(ListPodSandboxRequest::default()))
        .map_err(|e| e.to_string())?;
    for sandbox in listed
        .items
        .into_iter()
        .filter(|sandbox| sandbox.metadata.as_ref().is_some_and(|pod| pod.uid == uid))
    {
        let request = RemovePodSandboxRequest {
            pod_sandbox_id: sandbox.id,
        };
        cri::call(runtime.remove_pod_sandbox(request)).map_err(|status| status.to_string())?;
    }
    Ok(())
}

/// This also finds what an interrupted start left, which no drill knows of.
fn await_a_node_with_only(pods: usize) {
    let counts = [
        ("pod folders", "ls /var/lib/kubelet/pods", pods),
        ("shims", "pgrep -x containerd-shim", pods),
        ("netns files", "ls /run/netns", pods),
        ("leases", "ls /var/lib/cni/networks/pods/10.*", pods),
        (
            "rootfs mounts",
            "grep '/rootfs ' /proc/self/mounts",
            2 * pods,
        ),
        (
            "parked volumes",
            "ls /var/lib/kubelet/cri-janitor/parked/v1",
            0,
        ),
    ];
    let surplus = |(what, list, expected): (&str, &str, usize)| {
        let listed = sh(list);
        (listed.lines().count() != expected)
            .then(|| format!("expected {expected} {what}: {listed}"))
    };
    eventually(|| none_of(counts.into_iter().filter_map(surplus).collect()));
}

/// Ends what the drill left on the host, or a thousand pods' worth would pile up.
fn tidy(pod: &Pod) {
    pod.holders.iter().for_each(|holder| holder.kill());
    api::delete(&format!("{}-neighbour", pod.path()));
    let daemon = fs::read_to_string(pod.disk.with_extension("pid"));
    if let Ok(daemon) = daemon {
        sh(&format!(
            "! grep -qsx bindfs /proc/{daemon}/comm || kill -CONT {daemon} || true"
        ));
    }
    for mount in [pod.disk.join("m"), pod.disk.clone()]
        .iter()
        .filter(|mount| node::is_mounted(mount))
    {
        sh(&format!("umount -l {}", mount.display()));
    }
}

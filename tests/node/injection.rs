//! Each read, system call and call to the runtime or the API server fails in turn, and nothing unsafe may follow.
//!
//! The calls are not listed here, but found in a run without faults.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};

use nix::errno::Errno;
use serde_json::{Value, json};

use crate::drills::empty_dirs::{bind_in_emptydir, nest_bind, nest_busy_disk};
use crate::drills::volumes::{busy_secret, held};
use crate::drills::{hung, named};
use crate::support::csi::Backing;
use crate::support::dying::DyingRuntime;
use crate::support::inject::{Call, Injector, without_calls_from};
use crate::support::janitor::{self, PARKED, QUARANTINE, SOCKET};
use crate::support::pod::Pod;
use crate::support::runner::catch;
use crate::support::shell::{bash, output, sh};
use crate::support::spec::Spec;
use crate::support::wait::until;
use crate::support::{cli, cri, node};
use crate::{drivers, untouched};

const DRY_RUN: &str = "sweep --patience 0s -o json";
const SWEEP: &str = "sweep --apply --mode force --patience 0s -o json";

/// Names calls so that they are the same in each run.
#[derive(Default)]
struct Shapes {
    socket_writes: usize,
}

impl Shapes {
    /// None for a call that only starts the program, or wakes a thread.
    fn of(&mut self, call: &Call) -> Option<String> {
        if [
            "/lib",
            "/usr",
            "/etc/ld.so",
            "anon_inode",
            "/dev/",
            "/var/log",
            "/proc/self/maps",
            "/proc/sys/",
        ]
        .iter()
        .any(|dull| call.about.starts_with(dull))
        {
            return None;
        }
        // Each is one request to the runtime, the API server or a driver.
        if call.name == "write" && call.about.starts_with("socket:") {
            self.socket_writes += 1;
            return Some(format!(
                "{} write request {}",
                call.caller,
                self.socket_writes.min(40)
            ));
        }
        let parts = Path::new(&call.about)
            .iter()
            .map(|part| part.to_str().unwrap());
        let mut parts: Vec<_> = parts
            .map(|part| {
                if part.contains(|c: char| c.is_ascii_digit()) {
                    "#"
                } else {
                    part
                }
            })
            .collect();
        // One piece of code walks all of a tree, and only what it opens by name has code of its own.
        let is_a_walk = call.caller == "inspect" || ["list", "stat", "unlink"].contains(&call.name);
        if is_a_walk
            && (call.about.starts_with("/var/lib/kubelet/pods/")
                || call.about.starts_with("/sys/fs/cgroup"))
        {
            parts.truncate(5);
        } else if parts.len() > 5 {
            parts.drain(4..parts.len() - 1);
        }
        Some(format!(
            "{} {} {}",
            call.caller,
            call.name,
            parts.iter().collect::<PathBuf>().display()
        ))
    }
}

/// The shapes of all the calls that `run` brings about.
fn record(injector: &Injector, run: impl FnOnce()) -> BTreeSet<String> {
    let found = Arc::new(Mutex::new(BTreeSet::new()));
    let shared = found.clone();
    let mut shapes = Shapes::default();
    injector.set(move |call| {
        shared.lock().unwrap().extend(shapes.of(call));
        None
    });
    run();
    injector.set(|_| None);
    found.lock().unwrap().clone()
}

/// Some calls that fail, for as long as a step runs.
struct Fault<'a> {
    injector: &'a Injector,
    failing: Vec<String>,
    errno: Errno,
    hits: &'a Arc<Mutex<BTreeSet<String>>>,
}

impl Fault<'_> {
    fn during<T>(&self, step: impl FnOnce() -> T) -> T {
        let failing = self.failing.clone();
        let errno = self.errno;
        let hits = self.hits.clone();
        let mut shapes = Shapes::default();
        self.injector.set(move |call| {
            hits.lock()
                .unwrap()
                .insert(shapes.of(call).filter(|shape| failing.contains(shape))?);
            Some(errno)
        });
        let result = step();
        self.injector.set(|_| None);
        result
    }

    fn run(&self, arguments: &str) -> cli::Run {
        let is_among_them = |name: &str| {
            self.failing
                .iter()
                .any(|shape| shape.split(' ').nth(1) == Some(name))
        };
        self.during(|| {
            self.injector
                .cover_only(is_among_them, || cli::run(arguments))
        })
    }
}

/// Runs `round` with each shape failing alone, and then with several at once.
fn fail_in_turn(injector: &Injector, shapes: &BTreeSet<String>, mut round: impl FnMut(&Fault)) {
    let with = |texts: &[&str]| {
        shapes
            .iter()
            .filter(|shape| texts.iter().any(|text| shape.contains(text)))
            .cloned()
            .collect()
    };
    let mut rng = fastrand::Rng::with_seed(1);
    let mut faults: Vec<Vec<String>> = shapes.iter().map(|shape| vec![shape.clone()]).collect();
    faults.extend([
        with(&["/proc/#/stat", "/cgroup"]),
        with(&["inspect "]),
        with(&["/proc/#/fd", "/proc/#/mountinfo"]),
    ]);
    faults.extend((0..10).map(|_| rng.choose_multiple(shapes.iter().cloned(), 8)));
    node::note(&format!("the kinds of call are {shapes:#?}"));
    let hits = Arc::new(Mutex::new(BTreeSet::new()));
    for failing in faults {
        let errno = *rng
            .choice(&[Errno::EMFILE, Errno::EIO, Errno::ENOMEM])
            .unwrap();
        let fault = Fault {
            injector,
            failing,
            errno,
            hits: &hits,
        };
        if let Err(failure) = catch(|| round(&fault)) {
            panic!("with {errno} from {:#?}: {failure}", fault.failing);
        }
    }
    let hits = hits.lock().unwrap().len();
    node::note(&format!(
        "{hits} of {} kinds of call failed in turn",
        shapes.len()
    ));
    assert!(hits > 50, "only {hits} kinds of call were made to fail");
}

/// Pods that no sweep may touch, each for another reason. The kubelet is stopped, so that they stay as they are.
fn start_untouchables(name: &str) -> Vec<Pod> {
    let name = |suffix| format!("{name}-{suffix}");
    let live = held(nest_bind(Spec::empty_dir(&name("live")).start()), |pod| {
        pod.running().rootfs.join("bin/busybox")
    });
    let in_grace = held(
        Spec::memory(&name("in-grace"))
            .set("/spec", json!({"terminationGracePeriodSeconds": 9000}))
            .start(),
        |pod| pod.volume.clone(),
    );
    let waiting = untouched::start_static_pod_with_no_mirror(&name("static"));
    let no_del = (named(&["cni_del_fails"])[0].plant)(&name("no-del"));
    let busy_disk = nest_busy_disk(Spec::memory(&name("disk")).start());
    let uploading = drivers::uploading(&name("upload"), Backing::CachingAborts);
    let still_runs = busy_secret(&name("runs"));
    node::stop("kubelet");
    [&in_grace, &no_del].into_iter().for_each(Pod::delete);
    assert!(cri::try_stop_sandbox(node::runtime_socket(), &no_del.running().sandbox).is_err());
    for pod in [&busy_disk, &uploading] {
        cri::stop_sandbox(node::runtime_socket(), &pod.running().sandbox);
        pod.sh("umount $DIR/volumes/*projected/*");
    }
    [&busy_disk, &uploading, &still_runs]
        .into_iter()
        .for_each(Pod::force_delete);
    let mut pods = vec![live, in_grace, still_runs];
    for pod in &mut pods {
        pod.requires("its processes or its address are gone", |pod| {
            pod.running().process.is_alive()
                && pod.running().shim.is_alive()
                && pod.running().has_lease()
        });
    }
    pods.into_iter()
        .chain([waiting, no_del, busy_disk, uploading])
        .collect()
}

/// The folder of a pod that is gone, with repairs that do harm if a step of theirs is left out.
struct Orphan(Pod);

impl Orphan {
    fn plant(name: &str) -> Self {
        let uid = format!("0bad0bad-0000-4000-8000-{:012x}", fastrand::u32(..));
        let pod = Pod::new(name, &uid, "kubernetes.io~empty-dir/v");
        pod.sh("mkdir -p $VOLUME/data $DIR/plugins/kubernetes.io~empty-dir/v $DIR/volumes/kubernetes.io~nfs/pv
                mount --rbind $DISK $VOLUME/data
                echo only-copy-$POD >$DIR/volumes/kubernetes.io~nfs/pv/file");
        Self(pod)
    }

    /// As an earlier round of repairs would have left it.
    fn parked(self) -> Self {
        self.0.sh(&format!(
            "mkdir -p {PARKED}; mv $VOLUME {PARKED}/$POD,1,parked,kubernetes.io~empty-dir,v"
        ));
        self
    }

    fn assert_unharmed(&self) {
        let is_handed_back = |mount: &String| mount.contains(".handed-back-");
        assert!(
            !node::mounts_with(&self.0.uid).iter().any(is_handed_back),
            "a mount was handed to the kubelet"
        );
        assert!(
            self.0.disk.join("m/in-submount").exists(),
            "the host's own mount went"
        );
        let search = format!("grep -rqs only-copy-$POD $DIR/volumes/*nfs {QUARANTINE}");
        assert!(self.0.succeeds(&search), "the only copy is lost");
    }

    fn remove_all() {
        sh("while point=$(grep -om1 '/var/lib/kubelet/[^ ]*0bad0bad[^ ]*' /proc/self/mountinfo); do
                mount --make-rprivate $point; umount -l $point
            done
            rm -rf /var/lib/kubelet/pods/0bad0bad-* /var/lib/kubelet/cri-janitor");
    }
}

/// Each repair that a sweep would make, now or after a wait. One that fails plans none.
fn planned(sweep: &cli::Run) -> BTreeSet<String> {
    let report = serde_json::from_str(&sweep.stdout).unwrap_or_default();
    let repair = |finding: &Value| {
        Some(format!(
            "{} {}: {}",
            finding["pod"]["uid"],
            finding["path"],
            finding["action"].as_str()?
        ))
    };
    cli::findings(&report)
        .into_iter()
        .filter_map(repair)
        .collect()
}

pub fn no_failed_call_leads_a_sweep_to_harm(name: &str) {
    let pods = start_untouchables(name);
    sh(&format!(
        "mkdir -p {0}/{name}/m; cd {0}/{name}; mount -t tmpfs tmpfs m; touch m/in-submount",
        node::DISKS
    ));
    let injector = Injector::new();
    let other_mounts = || {
        node::mounts_with("")
            .into_iter()
            .filter(|line| !line.contains("0bad0bad"))
            .collect::<Vec<_>>()
    };
    let before = other_mounts();
    let assert_untouched = || {
        let now = other_mounts();
        let changed: Vec<_> = before.iter().filter(|mount| !now.contains(mount)).collect();
        assert!(
            changed.is_empty(),
            "these mounts were changed: {changed:#?}"
        );
        pods[..3].iter().for_each(Pod::assert_unharmed);
    };

    // A dry run costs a fifth of a whole sweep, so what fails in one is judged by the plan that follows from it.
    let orphans = [Orphan::plant(name), Orphan::plant(name).parked()];
    until(
        "the folders of the two finished pods count as orphaned",
        || {
            planned(&cli::run(DRY_RUN))
                .iter()
                .filter(|repair| repair.contains("kubernetes.io~projected"))
                .count()
                == 2
        },
    );
    let mut sound_plan = BTreeSet::new();
    let of_a_dry_run = record(&injector, || {
        sound_plan = planned(&injector.cover(|| cli::run(DRY_RUN)))
    });
    assert!(
        sound_plan
            .iter()
            .any(|repair| repair.ends_with("after cutting propagation")),
        "{sound_plan:#?}"
    );
    fail_in_turn(&injector, &of_a_dry_run, |fault| {
        let plan = planned(&fault.run(DRY_RUN));
        let unsound: Vec<_> = plan.difference(&sound_plan).collect();
        assert!(
            unsound.is_empty(),
            "the fault leads to other repairs: {unsound:#?}"
        );
    });

    let mut of_a_sweep = record(&injector, || drop(injector.cover(|| cli::run(SWEEP))));
    for orphan in orphans {
        assert_eq!(
            node::mounts_with(&orphan.0.uid),
            [""; 0],
            "a sweep with no fault frees it"
        );
        orphan.assert_unharmed();
    }
    assert_untouched();
    let alone = |orphan: &Orphan| format!("{SWEEP} --pod {}", orphan.0.uid);
    let mut of_one_pod = BTreeSet::new();
    if std::env::var_os("CRI_JANITOR_TEST_APPLY_ALL").is_none() {
        of_a_sweep.retain(|shape| !of_a_dry_run.contains(shape));
        // A sweep of one pod is cheaper, and does for the calls that it makes too.
        Orphan::remove_all();
        let sweep = alone(&Orphan::plant(name));
        of_one_pod = record(&injector, || drop(injector.cover(|| cli::run(&sweep))));
    }
    fail_in_turn(&injector, &of_a_sweep, |fault| {
        Orphan::remove_all();
        let orphan = Orphan::plant(name);
        let is_of_one_pod = fault.failing.iter().all(|shape| of_one_pod.contains(shape));
        let sweep = fault.run(&if is_of_one_pod {
            alone(&orphan)
        } else {
            SWEEP.into()
        });
        assert!(
            !sweep.stderr.contains("still changes"),
            "the sweep went round in circles"
        );
        orphan.assert_unharmed();
        assert_untouched();
    });
    pods.iter().for_each(Pod::assert_unharmed);
}

/// Whatever fails, a stop succeeds only with the volume parked, and a container is made only with it back.
pub fn no_failed_call_gets_past_the_guard(name: &str) {
    fail_each_call_of_the_guard(name, u32::MAX);
}

/// There the guard reads the whole mount table.
pub fn nor_on_a_kernel_without_listmount(name: &str) {
    fail_each_call_of_the_guard(name, linux_raw_sys::general::__NR_statmount);
}

fn fail_each_call_of_the_guard(name: &str, first_missing_call: u32) {
    let pod = bind_in_emptydir(name);
    node::stop("kubelet");
    let injector = Injector::new();
    let _runtime = DyingRuntime::start();
    // With no way to the runtime's namespaces it makes no sweep, which could make up for the guard.
    let proxy = injector.cover(|| {
        without_calls_from(first_missing_call, || {
            janitor::start(&["--runtime-endpoint", DyingRuntime::SOCKET])
        })
    });
    let stop = || cri::try_stop_sandbox(SOCKET, &pod.running().sandbox).is_ok();
    let reaches_the_runtime =
        || cri::create_container_fails_with(SOCKET, &pod).contains("find sandbox");
    let is_in_place = || node::is_mounted(&pod.volume.join("data"));
    assert!(stop() && reaches_the_runtime());
    let shapes = record(&injector, || {
        assert!(stop() && !is_in_place() && reaches_the_runtime() && is_in_place())
    });
    fail_in_turn(&injector, &shapes, |fault| {
        fault.during(|| assert!(!stop() || !is_in_place(), "the stop succeeded unparked"));
        until("a stop succeeds", stop);
        fault.during(|| {
            assert!(
                !reaches_the_runtime() || is_in_place(),
                "a container came without its volume"
            )
        });
        until("the volume is back", || {
            reaches_the_runtime() && is_in_place()
        });
        assert!(proxy.is_alive(), "the proxy died");
    });
    pod.assert_unharmed();
}

/// Such a kernel can skip a line if anything is unmounted during the read. Here the line is missed for being late.
pub fn an_old_kernels_table_is_read_again_after_an_unmount(name: &str) {
    let mut pod = Spec::empty_dir(name).start();
    pod.make_disk();
    pod.sh(
        "mount --mkdir --bind $DISK $DIR/elsewhere/data; mount --mkdir -t tmpfs tmpfs $DIR/other",
    );
    node::stop("kubelet");
    cri::stop_sandbox(node::runtime_socket(), &pod.running().sandbox);
    let injector = Injector::new();
    let _runtime = DyingRuntime::start();
    // With no way to the runtime's namespaces it makes no sweep, so the only reader is the guard.
    injector.cover(|| {
        janitor::start_as(&mut bash(&format!(
            "exec setarch --uname-2.6 cri-janitor serve --runtime-endpoint {}",
            DyingRuntime::SOCKET
        )))
    });
    let mut disturb = Some(pod.command("mv $DIR/elsewhere $VOLUME/; umount $DIR/other"));
    injector.set(move |call| {
        let table = fs::read("/proc/self/mountinfo").unwrap();
        let is_at_its_end = || {
            fs::read_to_string(&call.fdinfo)
                .unwrap()
                .starts_with(&format!("pos:\t{}\n", table.len()))
        };
        if call.name == "read" && call.about.ends_with("/mountinfo") && is_at_its_end() {
            disturb
                .take()
                .map(|mut script| output(&mut script).unwrap());
        }
        (call.name == "listmount").then_some(Errno::ENOSYS)
    });
    cri::stop_sandbox(SOCKET, &pod.running().sandbox);
    assert_eq!(janitor::set_aside(PARKED, &pod.uid).len(), 1);
}

pub fn an_unmount_follows_a_rename_in_a_parked_volume(name: &str) {
    let mut pod = Spec::empty_dir(name).start();
    let injector = Injector::new();
    pod.make_disk();
    pod.sh("mount --mkdir --bind $DISK $VOLUME/old/data");
    injector.cover_only(|call| call == "open", || janitor::start(&[]));
    let (renamed, renames) = mpsc::channel();
    let uid = pod.uid.clone();
    let unmounts = move || {
        let is_one = |it: &serde_json::Value| {
            it["repair"] == "unmount" && it["phase"] == "intent" && it["pod"]["uid"] == uid
        };
        janitor::action_log().into_iter().filter(is_one).count()
    };
    let begun = unmounts.clone();
    injector.set(move |call| {
        if call.caller == "act" && call.about.ends_with(",v/old") && begun() > 0 {
            let old = Path::new(&call.about);
            renamed
                .send(fs::rename(old, old.with_file_name("new")).is_ok())
                .ok();
        }
        None
    });
    pod.delete();
    pod.await_gone();
    assert_eq!((renames.try_recv(), unmounts()), (Ok(true), 1));
}

/// An NFS folder that the node itself has removed answers so even to an `O_PATH` open.
pub fn a_mount_that_gives_no_handle_is_unmounted(name: &str) {
    let spec = Spec::csi(name, Backing::Fuse).sub_path("sub");
    let mut pod = spec.start();
    let injector = Injector::new();
    let point = pod.dir.join(format!("volume-subpaths/{name}/c/0"));
    pod.hold(&point);
    let stale = point.clone();
    injector.set(move |call| {
        (call.caller != "main" && stale == Path::new(&call.about)).then_some(Errno::ESTALE)
    });
    pod.delete();
    until("it is unmounted", || {
        injector.cover_only(
            |call| call == "open",
            || cli::run(&format!("{SWEEP} --pod {name}")),
        );
        !node::is_mounted(&point)
    });
    pod.await_gone();
}

pub fn a_kill_goes_through_a_pidfd_where_the_kernel_has_them(name: &str) {
    let plant = |suffix| hung::hung_shim(&format!("{name}-{suffix}"));
    let new = plant("new");
    let old = plant("old");
    let injector = Injector::new();
    for (pod, missing, used) in [
        (new, "kill", "pidfd_send_signal"),
        (old, "pidfd_open", "kill"),
    ] {
        let calls = Arc::new(Mutex::new(BTreeSet::new()));
        let seen = calls.clone();
        injector.set(move |call| {
            seen.lock()
                .unwrap()
                .extend((call.caller == "act").then_some(call.name));
            (call.caller == "act" && call.name == missing).then_some(Errno::ENOSYS)
        });
        pod.delete();
        until("the shim is killed", || {
            injector.cover(|| cli::run(&format!("{SWEEP} --pod {}", pod.name)));
            !pod.running().shim.is_alive()
        });
        assert!(calls.lock().unwrap().contains(used));
    }
}

//! Pods on the kernel's own NFS client and server.

use std::fs;
use std::process::Stdio;

use serde_json::json;

use crate::drills::{Fate, in_force_mode, in_repair_mode};
use crate::support::api;
use crate::support::csi::Backing;
use crate::support::nfs::Server;
use crate::support::node::{self, DISKS};
use crate::support::pod::{ANY_REASON, Pod};
use crate::support::runner::Scenario;
use crate::support::shell::{Process, sh};
use crate::support::spec::Spec;
use crate::support::wait::{WATCH, throughout, until};

/// One way to mount the export.
#[derive(Clone, Copy)]
struct Way {
    version: &'static str,
    recovery: &'static str,
    /// None for the kubelet's own plugin.
    driver: Option<Backing>,
    sub_path: bool,
}

const fn way(
    version: &'static str,
    recovery: &'static str,
    driver: Option<Backing>,
    sub_path: bool,
) -> Way {
    Way {
        version,
        recovery,
        driver,
        sub_path,
    }
}

/// Each fault gets one of these pairs, so it meets both values of every choice.
const PAIRS: [[Way; 2]; 4] = [
    [
        way("4.1", "hard", None, true),
        way("3", "soft", Some(Backing::Nfs), false),
    ],
    [
        way("3", "hard", None, false),
        way("4.1", "soft", Some(Backing::Nfs), true),
    ],
    [
        way("4.1", "hard", Some(Backing::Nfs), false),
        way("3", "soft", None, true),
    ],
    [
        way("3", "hard", Some(Backing::Nfs), true),
        way("4.1", "soft", None, false),
    ],
];

type Fault = fn(&Volume, &str, Judge);
type Judge = fn(Fate, Pod);

pub fn in_repair_mode_scenarios() -> Vec<Scenario> {
    let faults: [(_, Fault); 6] = [
        ("shared", shared),
        ("comes_back", comes_back),
        ("gone_dirty", gone_with_dirty_pages),
        ("stale", stale),
        ("removed_here", removed_by_this_node),
        ("healthy", healthy),
    ];
    let mut scenarios = paired(&faults, in_repair_mode);
    scenarios.push(scenario(
        "staged",
        staged,
        way("4.1", "hard", Some(Backing::StagedNfs), false),
        in_repair_mode,
    ));
    scenarios
}

pub fn in_force_mode_scenarios() -> Vec<Scenario> {
    let faults: [(_, Fault); 5] = [
        ("forced_dirty", gone_with_dirty_pages),
        ("forced", gone),
        ("forced_shared", shared),
        ("shared_dirty", shared_with_dirty_pages),
        ("two_dirty", two_writers),
    ];
    let mut scenarios = paired(&faults, in_force_mode);
    let staged = way("3", "hard", Some(Backing::StagedNfs), true);
    scenarios.push(scenario(
        "forced_dirty",
        gone_with_dirty_pages,
        staged,
        in_force_mode,
    ));
    scenarios.extend(for_the_agent_too("nfs_unmount_hangs_first"));
    scenarios
}

pub fn for_the_agent_too(name: &'static str) -> Vec<Scenario> {
    vec![Scenario::new(name, unmount_hangs_first)]
}

fn paired(faults: &[(&str, Fault)], judge: Judge) -> Vec<Scenario> {
    let pairs = faults.iter().zip(PAIRS.iter().cycle());
    pairs
        .flat_map(|((name, fault), pair)| pair.map(|way| scenario(name, *fault, way, judge)))
        .collect()
}

fn scenario(fault_name: &str, fault: Fault, way: Way, judge: Judge) -> Scenario {
    let driver = match way.driver {
        None => "",
        Some(Backing::StagedNfs) => "_staged",
        Some(_) => "_csi",
    };
    let sub_path = if way.sub_path { "_subpath" } else { "" };
    let name = format!(
        "nfs_{fault_name}_v{}_{}{driver}{sub_path}",
        &way.version[..1],
        way.recovery
    );
    Scenario::new(name.leak(), move |name| {
        fault(
            &Volume {
                server: Server::start(),
                way,
            },
            name,
            judge,
        )
    })
}

struct Volume {
    server: Server,
    way: Way,
}

impl Volume {
    /// Version 4 counts from the export.
    fn path(&self, below: &str) -> String {
        let top = if self.way.version == "3" {
            self.server.export.to_str().unwrap()
        } else {
            ""
        };
        format!("{top}/{below}")
    }

    /// With the default timeouts, each call on a soft mount waits three minutes, and a teardown makes several.
    fn options(&self) -> String {
        format!("vers={},{},nolock", self.way.version, self.way.recovery)
    }

    fn mount_arguments(&self, below: &str) -> String {
        format!(
            "-t nfs -o {} {}:{}",
            self.options(),
            self.server.address,
            self.path(below)
        )
    }

    /// What the pod has at `/v`, below the export.
    fn folder(&self) -> &'static str {
        if self.way.sub_path {
            "volume/sub"
        } else {
            "volume"
        }
    }

    fn spec(&self, name: &str) -> Spec {
        let spec = match self.way.driver {
            None => Spec::nfs(
                name,
                &self.server.address,
                &self.path("volume"),
                &self.options(),
            ),
            Some(backing) => {
                fs::write(
                    format!("{DISKS}/{name}.nfs"),
                    self.mount_arguments("volume"),
                )
                .unwrap();
                Spec::csi(name, backing)
            }
        };
        if self.way.sub_path {
            spec.sub_path("sub")
        } else {
            spec
        }
    }

    fn start(&self, spec: Spec) -> Pod {
        let mut pod = spec.start();
        pod.cure = self.server.return_script();
        pod
    }

    fn pod(&self, name: &str) -> Pod {
        self.start(self.spec(name))
    }

    fn writer(&self, name: &str) -> Pod {
        let pod = self.start(self.spec(name).script(&format!(
            "exec 3>/v/{name}; while echo line >&3; do sleep 3; done"
        )));
        until("the pod writes", || {
            self.server.export.join(self.folder()).join(name).exists()
        });
        pod
    }

    /// Afterwards each writer has a page that the server has not got.
    fn go_away_under(&self, writers: &[&Pod]) {
        self.server.go_away();
        // A write can also wait for a page that was on its way out.
        let is_past = |pod: &Pod, from: &str| pod.sh("grep ^pos /proc/$PID/fdinfo/3") != from;
        for pod in writers {
            let from = pod.sh("grep ^pos /proc/$PID/fdinfo/3");
            until("the pod writes on", || {
                is_past(pod, &from) || pod.succeeds("grep ^State:.D /proc/$PID/status")
            });
        }
    }

    /// Takes the server away under a pod that lives on. Its write must wait, and never fail.
    fn go_away_beside(&self, name: &str, writers: &[&Pod], meanwhile: impl FnOnce()) {
        let live = self.pod(&format!("{name}-live"));
        self.go_away_under(writers);
        let mut write = live.command(
            "echo whole | dd of=$VOLUME/file conv=fsync status=none && touch $DISK.written",
        );
        let write = Process::spawn(write.stdin(Stdio::null()), "nfs");
        meanwhile();
        sh(&self.server.return_script());
        until("the write ends", || !write.is_alive());
        // A soft mount may give up by itself.
        if self.way.recovery == "hard" {
            assert!(
                live.disk.with_extension("written").exists(),
                "a live pod's write failed"
            );
            assert_eq!(
                fs::read_to_string(self.server.export.join("volume/file")).unwrap(),
                "whole\n"
            );
        }
        assert!(live.running().process.is_alive() && node::is_mounted(&live.volume));
        live.assert_no_event(ANY_REASON);
    }
}

fn healthy(volume: &Volume, name: &str, judge: Judge) {
    judge(Fate::Healthy, volume.start(volume.spec(name).unhurried()));
}

/// As when a provisioner reclaims the volume. A holder keeps the kubelet from coping.
fn stale(volume: &Volume, name: &str, judge: Judge) {
    let (pod, point) = held(volume, name);
    sh(&format!(
        "rm -r {:?}",
        volume.server.export.join(volume.folder())
    ));
    until("the handle is stale", || {
        !pod.succeeds(&format!("stat -f {point}"))
    });
    judge(Fate::Repaired, pod);
}

/// The client then knows that the folder has no link, and refuses even a handle on the mount.
fn removed_by_this_node(volume: &Volume, name: &str, judge: Judge) {
    let (pod, _) = held(volume, name);
    let top = volume.mount_arguments("");
    pod.sh(&format!(
        "mount --mkdir {top} $DISK.top; rm -r $DISK.top/{}; umount $DISK.top",
        volume.folder()
    ));
    judge(Fate::Repaired, pod);
}

/// With the mount point that its container has.
fn held(volume: &Volume, name: &str) -> (Pod, String) {
    let mut pod = volume.pod(name);
    let point = if volume.way.sub_path {
        pod.dir.join(format!("volume-subpaths/{name}/c/0"))
    } else {
        pod.volume.clone()
    };
    pod.hold(&point);
    (pod, point.display().to_string())
}

fn gone(volume: &Volume, name: &str, judge: Judge) {
    let pod = volume.pod(name);
    volume.server.go_away();
    judge(Fate::Forced, pod);
}

/// The kubelet's own `umount` of the subPath hangs before any repair, since the pod opts out until then.
fn unmount_hangs_first(name: &str) {
    let server = Server::start();
    // From the cache, the kubelet's stat succeeds.
    let spec = Spec::nfs(
        name,
        &server.address,
        "/volume",
        "vers=4.1,hard,actimeo=600",
    );
    let skip = json!({"annotations": {"cri-janitor/skip": "true"}});
    let pod = spec.sub_path("sub").set("/metadata", skip).start();
    server.go_away();
    pod.delete();
    until("the kubelet's umount hangs", || {
        pod.succeeds(
            "ps -eo etimes,args | awk -v uid=$POD '$1 > 3 && $2 ~ /umount/ && $0 ~ uid' | grep .",
        )
    });
    api::patch(&pod.path(), &json!({"metadata": {"annotations": null}}));
    pod.await_gone();
    pod.await_event(&["Repaired"], &["abort the connection"]);
}

/// Its process cannot exit until the pages are written.
fn gone_with_dirty_pages(volume: &Volume, name: &str, judge: Judge) {
    let mut pod = volume.writer(name);
    volume.go_away_under(&[&pod]);
    if volume.way.recovery == "hard" {
        pod.requires("UNSAFE: aborted unforced", |pod| {
            pod.running().process.is_alive()
        });
        pod.blamed.push(pod.running().process.to_string());
    }
    judge(Fate::Forced, pod);
}

/// Without `force` nothing is dropped, so the pages arrive in the end.
fn comes_back(volume: &Volume, name: &str, judge: Judge) {
    let mut pod = volume.writer(name);
    volume.go_away_under(&[&pod]);
    let written: u64 = pod
        .sh("awk '/^pos/ {print $2}' /proc/$PID/fdinfo/3")
        .parse()
        .unwrap();
    let file = volume.server.export.join(volume.folder()).join(name);
    pod.delete();
    pod.await_event(&["TeardownBlocked"], &["does not answer"]);
    pod.lift_fault();
    judge(Fate::Copes, pod);
    assert!(
        volume.way.recovery == "soft" || file.metadata().unwrap().len() >= written,
        "writes were lost"
    );
}

fn shared(volume: &Volume, name: &str, judge: Judge) {
    let pod = volume.pod(name);
    volume.go_away_beside(name, &[], || judge(Fate::Repaired, pod));
}

/// Only an abort would let its process exit, and that would fail the live pod's write too.
fn shared_with_dirty_pages(volume: &Volume, name: &str, _: Judge) {
    let pod = volume.writer(name);
    volume.go_away_beside(name, &[&pod], || {
        pod.delete();
        pod.await_event(
            &["TeardownBlocked"],
            &["An abort would break its other users"],
        );
        throughout(WATCH / 2, || {
            assert!(
                volume.way.recovery == "soft" || pod.running().process.is_alive(),
                "its writes were aborted"
            );
        });
    });
    pod.await_gone();
}

/// Neither may hold the other back.
fn two_writers(volume: &Volume, name: &str, _: Judge) {
    let pods = [volume.writer(name), volume.writer(&format!("{name}-2"))];
    volume.go_away_under(&pods.each_ref());
    pods.iter().for_each(Pod::delete);
    pods.iter().for_each(Pod::await_gone);
}

/// The staging mount keeps the filesystem.
fn staged(volume: &Volume, name: &str, judge: Judge) {
    let pod = volume.pod(name);
    volume.server.go_away();
    judge(Fate::Repaired, pod);
}

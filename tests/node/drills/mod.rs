//! Faults to plant. Each drill starts a pod, breaks something and returns the pod; a suite then judges its fate.

pub mod corrupt;
pub mod empty_dirs;
pub mod held;
pub mod hung;
pub mod live;
pub mod node_wide;
pub mod runtime;
pub mod volumes;
pub mod waits;

use std::path::Path;

use crate::support::node;
use crate::support::pod::{ANY_REASON, Pod};
use crate::support::runner::Scenario;
use crate::support::shell::sh;
use crate::support::wait::{WATCH, throughout};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    /// Nothing is wrong: the pod goes, and the janitor says nothing.
    Healthy,
    /// The node copes by itself, with some versions at least: the pod goes and leaves nothing.
    Copes,
    /// Without the janitor the pod stays, leaves something behind or loses data.
    Repaired,
    /// The same, but the repair kills a process or aborts I/O, and so needs `force`.
    Forced,
    /// No safe repair exists: the pod stays, with an event that says why, until the fault is lifted.
    Held,
    /// The same, except that the pod may go while its volume is kept.
    Kept,
    /// The pod is not deleted, and must end up ready with its data.
    Lives,
}

#[derive(Clone, Copy)]
pub struct Drill {
    pub name: &'static str,
    pub fate: Fate,
    pub plant: fn(&str) -> Pod,
}

impl Drill {
    /// CRI-O detaches a busy rootfs itself, and gives up on a CNI DEL that fails.
    fn is_mended_by_crio(&self) -> bool {
        node::has_crio()
            && [
                "busy_rootfs",
                "busy_sandbox_rootfs",
                "cni_del_fails",
                "empty_plugin_file",
            ]
            .contains(&self.name)
    }

    /// Whether CRI-O lets the pod go with no repair, where containerd would not.
    pub fn goes_on_crio(&self) -> bool {
        self.is_mended_by_crio()
            || node::has_crio() && ["hung_shim", "stacked_netns"].contains(&self.name)
    }

    /// CRI-O mounts an image volume in no folder of the sandbox's. This is asked outside the node too.
    fn can_be_planted(&self) -> bool {
        let node = std::env::var("CRI_JANITOR_TEST_NODE").unwrap_or_default();
        !(node.contains("--crio") && self.name.ends_with("image_volume"))
    }

    fn run(&self, name: &str, judge: fn(Fate, Pod)) {
        let mut pod = (self.plant)(name);
        if self.is_mended_by_crio() {
            pod.allow_force();
            return judge(Fate::Copes, pod);
        }
        judge(self.fate, pod);
    }
}

macro_rules! drills {
    ($($fate:ident: $($plant:ident),+;)+) => {
        &[$($(super::Drill { name: stringify!($plant), fate: super::Fate::$fate, plant: $plant }),+),+]
    };
}
use drills;

pub fn all() -> impl Iterator<Item = Drill> {
    // Under cgroup v2, SIGKILL ends a frozen task.
    let copes = |drill: &Drill| {
        drill.name == "frozen_cgroup" && !Path::new("/sys/fs/cgroup/freezer").exists()
    };
    let all = [
        volumes::ALL,
        empty_dirs::ALL,
        runtime::ALL,
        hung::ALL,
        held::ALL,
        waits::ALL,
        corrupt::ALL,
        live::ALL,
    ]
    .into_iter()
    .flatten();
    all.map(move |drill| Drill {
        fate: if copes(drill) {
            Fate::Copes
        } else {
            drill.fate
        },
        ..*drill
    })
}

pub fn named(names: &[&str]) -> Vec<Drill> {
    names
        .iter()
        .map(|name| {
            all()
                .find(|drill| drill.name == *name)
                .expect("a drill's name")
        })
        .collect()
}

pub fn judged(drills: impl IntoIterator<Item = Drill>, judge: fn(Fate, Pod)) -> Vec<Scenario> {
    let scenario = |drill: Drill| Scenario::new(drill.name, move |name| drill.run(name, judge));
    drills
        .into_iter()
        .filter(Drill::can_be_planted)
        .map(scenario)
        .collect()
}

pub fn in_repair_mode(fate: Fate, mut pod: Pod) {
    if fate != Fate::Forced {
        return in_force_mode(fate, pod);
    }
    pod.delete();
    let event = pod.await_event(
        &["TeardownBlocked"],
        &[pod.blamed.as_slice(), &["--mode force".into()]].concat(),
    );
    if node::has_crio() && pod.name == "hung-shim" {
        return hung::goes_without_its_conmon(pod);
    }
    throughout(WATCH / 2, || {
        assert!(pod.object().is_some(), "the pod was forced away");
        pod.assert_unharmed();
    });
    pod.allow_force();
    sh(&(force_command(&event.message) + " || true"));
    pod.await_gone();
}

/// The command that an event suggests, as an operator would copy it.
fn force_command(message: &str) -> String {
    let command = message
        .rfind("cri-janitor sweep --pod ")
        .map(|start| &message[start..]);
    command
        .filter(|it| it.ends_with(" --mode force --apply"))
        .unwrap_or_else(|| panic!("no command in: {message}"))
        .into()
}

pub fn in_force_mode(fate: Fate, mut pod: Pod) {
    if fate != Fate::Lives {
        pod.delete();
    }
    match fate {
        Fate::Healthy => {
            pod.await_gone();
            throughout(WATCH / 2, || pod.assert_no_event(ANY_REASON));
        }
        Fate::Copes => pod.await_gone(),
        Fate::Repaired => {
            pod.await_gone();
            pod.await_event(&["Repaired"], &pod.blamed);
        }
        Fate::Forced => {
            pod.allow_force();
            pod.await_gone();
            pod.await_event(&["Repaired"], &[""; 0]);
        }
        Fate::Held | Fate::Kept => {
            pod.await_event(&["TeardownBlocked"], &pod.blamed);
            throughout(WATCH / 2, || {
                assert!(
                    fate == Fate::Kept || pod.object().is_some(),
                    "the pod was forced away"
                )
            });
            pod.assert_unharmed();
            pod.lift_fault();
            pod.await_gone();
        }
        Fate::Lives => {
            throughout(WATCH, || pod.assert_no_event(&["RepairFailed"]));
            pod.await_restart(0);
            pod.assert_unharmed();
        }
    }
}

//! Someone on call, on a node with no proxy and no agent, pastes each next step that `explain` prints. The pod must go.

use serde_json::Value;

use crate::drills::{self, Drill, Fate};
use crate::observing::cause_of;
use crate::support::pod::Pod;
use crate::support::runner::Scenario;
use crate::support::shell::bash;
use crate::support::wait::{eventually, none_of, until};
use crate::support::{cli, node};

pub const ONE_OF_EACH_STEP: [&str; 6] = [
    "busy_secret",
    "stacked_netns",
    "finalizer",
    "busy_block_volume",
    "signals_refused",
    "pre_stop_outlasts_its_grace",
];

/// But those whose cure lies outside the node or takes two steps, and those whose files only a running cri-janitor can save.
pub fn every_drill_with_a_step() -> Vec<Drill> {
    let sticks = |drill: &Drill| !matches!(drill.fate, Fate::Healthy | Fate::Copes | Fate::Lives);
    let has_a_step = |drill: &Drill| {
        ![
            "cni_del_fails",
            "hung_fuse_of_the_host",
            "file_beside_mountpoint",
        ]
        .contains(&drill.name)
            && !["exposed-mount", "propagated-mount", "deleting-folder"]
                .contains(&cause_of(drill.name))
    };
    drills::all().filter(sticks).filter(has_a_step).collect()
}

pub fn followed(drills: Vec<Drill>) -> Vec<Scenario> {
    drills
        .into_iter()
        .map(|drill| Scenario::new(drill.name, move |name| follow(drill, name)))
        .collect()
}

fn follow(drill: Drill, name: &str) {
    let mut pod = (drill.plant)(name);
    pod.delete();
    let explain = format!("explain {}", pod.uid);
    let command = eventually(|| {
        let report = cli::json(&explain);
        let text = cli::run(&explain);
        assert!(
            !text.stdout.contains("cri-janitor will"),
            "nothing runs that would: {text:?}"
        );
        let finding = cli::findings(&report)
            .into_iter()
            .find(|finding| finding["cause"] == cause_of(drill.name));
        let command = finding
            .and_then(|finding| finding["command"].as_str())
            .map(|command| format!(": {command}"));
        let is_printed = |command: &String| {
            text.stdout
                .lines()
                .any(|line| line.contains("Next:") && line.ends_with(command))
        };
        command
            .filter(is_printed)
            .map(|command| command[2..].to_owned())
            .ok_or_else(|| format!("no command in {text:?}"))
    });
    pod.allow_force();
    if command.starts_with("cri-janitor sweep") {
        assert_says_repaired(&pod, &command);
    } else {
        pod.holders.clear();
        pod.sh(&command);
    }
    until("the pod goes", || pod.object().is_none());
    // A force delete leaves the node's side to the driver.
    if command.ends_with("--force") {
        pod.lift_fault();
    }
    // What it has left behind comes with a step too.
    eventually(|| {
        let report = cli::json(&explain);
        let commands = cli::findings(&report)
            .into_iter()
            .filter_map(|finding| finding["command"].as_str());
        commands
            .filter(|command| command.starts_with("cri-janitor sweep"))
            .take(1)
            .for_each(|it| _ = pod.succeeds(it));
        none_of(pod.leftovers())
    });
    pod.await_gone();
}

fn assert_says_repaired(pod: &Pod, command: &str) {
    let done = bash(&format!("{command} -o json")).output().unwrap();
    let report: Value = serde_json::from_slice(&done.stdout).unwrap();
    assert_eq!(
        (&report["result"], done.status.code()),
        (&"repaired".into(), Some(0)),
        "{report:#}"
    );
    let story = cli::json(&format!("explain {}", pod.name));
    let is_its = |action: &Value| action["by"] == "command" && action["outcome"] == "done";
    assert!(
        story["history"].as_array().unwrap().iter().any(is_its),
        "{story:#}"
    );
}

/// The kubelet removes `vol_data.json` before it fails on the file beside it, and nothing has kept a copy.
pub fn a_restart_follows_a_sweep(name: &str) {
    let pod = (drills::named(&["file_beside_mountpoint"])[0].plant)(name);
    pod.delete();
    pod.succeeds(
        cli::await_finding(
            &format!("explain {name}"),
            "files-under-mount-point",
            "sweep",
        )["command"]
            .as_str()
            .unwrap(),
    );
    cli::await_finding(
        &format!("explain {name}"),
        "lost-vol-data",
        "Restart the kubelet",
    );
    node::start_kubelet(node::runtime_socket());
    until("the pod goes", || pod.object().is_none());
    pod.assert_unharmed();
}

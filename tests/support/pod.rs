//! A pod on the node: what it owns there, and what must hold when a scenario ends.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::api::{self, Event};
use super::running::Running;
use super::shell::{Process, bash, must, output};
use super::wait::{eventually, none_of, until};
use super::{janitor, node, runner, spec};

type Check = Box<dyn Fn(&Pod) -> bool>;

pub struct Pod {
    pub name: String,
    pub uid: String,
    /// Its folder below the kubelet's root.
    pub dir: PathBuf,
    pub volume: PathBuf,
    /// A folder of the host with the pod's name, for data that is not the pod's to lose.
    pub disk: PathBuf,
    running: Option<Running>,
    /// Processes of the host that hold a file of the pod's.
    pub holders: Vec<Process>,
    /// Words that an event about the pod must hold.
    pub blamed: Vec<String>,
    /// A script that lifts the fault.
    pub cure: String,
    invariants: Vec<(String, Check)>,
    leftovers: Vec<(&'static str, Check)>,
}

impl Pod {
    pub fn new(name: &str, uid: &str, volume: &str) -> Self {
        runner::show_logs_about(uid);
        let dir = Path::new("/var/lib/kubelet/pods").join(uid);
        Self {
            name: name.into(),
            uid: uid.into(),
            volume: dir.join("volumes").join(volume),
            dir,
            disk: Path::new(node::DISKS).join(name),
            running: None,
            holders: Vec::new(),
            blamed: Vec::new(),
            cure: String::new(),
            invariants: Vec::new(),
            leftovers: Vec::new(),
        }
    }

    pub fn path(&self) -> String {
        format!("{}/{}", api::PODS, self.name)
    }

    #[track_caller]
    pub fn object(&self) -> Option<Value> {
        api::get(&self.path())
    }

    /// The status of its container, or null.
    #[track_caller]
    pub fn container_status(&self) -> Value {
        self.object().unwrap_or_default()["status"]["containerStatuses"][0].clone()
    }

    pub fn restarts(&self) -> u64 {
        self.container_status()["restartCount"]
            .as_u64()
            .unwrap_or_default()
    }

    /// Waits until the pod is ready, and notes what the runtime has made for it.
    #[track_caller]
    pub fn await_ready(&mut self) {
        let status = eventually(|| {
            let object = self.object().unwrap_or_default();
            let status = object["status"].clone();
            let is_up = api::is_ready(&object) && status["podIP"].is_string();
            if is_up {
                Ok(status)
            } else {
                Err(format!("{} is not ready: {status}", self.name))
            }
        });
        let (_, container) = status["containerStatuses"][0]["containerID"]
            .as_str()
            .unwrap()
            .split_once("//")
            .unwrap();
        self.runs_as(Running::find(container, status["podIP"].as_str().unwrap()));
    }

    pub fn runs_as(&mut self, running: Running) {
        runner::show_logs_about(&running.sandbox[..12]);
        runner::show_logs_about(&running.container[..12]);
        self.running = Some(running);
    }

    #[track_caller]
    pub fn await_restart(&self, count: u64) {
        eventually(|| {
            let status = self.container_status();
            let is_back = status["ready"] == true && status["restartCount"].as_u64() >= Some(count);
            is_back
                .then_some(())
                .ok_or_else(|| format!("{} has not come back: {status}", self.name))
        });
    }

    #[track_caller]
    pub fn running(&self) -> &Running {
        self.running.as_ref().expect("a pod that has run")
    }

    #[track_caller]
    pub fn delete(&self) {
        api::delete(&self.path());
        node::note(&format!("{} deleted", self.name));
    }

    #[track_caller]
    pub fn force_delete(&self) {
        api::delete(&format!("{}?gracePeriodSeconds=0", self.path()));
    }

    /// A script that has the pod's paths as variables.
    pub fn command(&self, script: &str) -> Command {
        let mut command = bash(script);
        command.envs([("NAME", &self.name), ("POD", &self.uid)]);
        command.envs([
            ("DIR", &self.dir),
            ("VOLUME", &self.volume),
            ("DISK", &self.disk),
        ]);
        if let Some(run) = &self.running {
            command
                .env("SANDBOX", &run.sandbox)
                .env("PID", run.process.to_string());
            command.envs([
                ("CGROUP", &run.cgroup),
                ("ROOTFS", &run.rootfs),
                ("SHM", &run.shm),
                ("NETNS", &run.netns),
            ]);
        }
        command
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        must(output(&mut self.command(script)))
    }

    pub fn succeeds(&self, script: &str) -> bool {
        output(&mut self.command(script)).is_ok()
    }

    /// Keeps a path open from a process of the host, as a backup or scanning agent would.
    #[track_caller]
    pub fn hold(&mut self, path: impl AsRef<Path>) -> Process {
        let holder = Process::spawn(
            Command::new("sleep")
                .arg("infinity")
                .stdin(File::open(path).unwrap()),
            "holders",
        );
        self.holders.push(holder);
        holder
    }

    /// Fills `disk` with a file that must survive.
    pub fn make_disk(&mut self) {
        spec::make_disk(&self.name);
        self.keeps(self.disk.join("sub/precious"));
    }

    pub fn keeps(&mut self, file: PathBuf) {
        self.requires(&format!("DATA LOST: {file:?}"), move |_| file.exists());
    }

    pub fn requires(&mut self, complaint: &str, holds: impl Fn(&Self) -> bool + 'static) {
        self.invariants.push((complaint.into(), Box::new(holds)));
    }

    /// Something more that must be gone with the pod.
    pub fn may_leave(&mut self, what: &'static str, is_there: impl Fn(&Self) -> bool + 'static) {
        self.leftovers.push((what, Box::new(is_there)));
    }

    /// Drops the invariants that last only while the fault must be respected: those that begin with UNSAFE.
    pub fn allow_force(&mut self) {
        self.invariants
            .retain(|(complaint, _)| !complaint.starts_with("UNSAFE"));
    }

    /// Ends the holders and runs the cure.
    #[track_caller]
    pub fn lift_fault(&mut self) {
        self.allow_force();
        self.holders.drain(..).for_each(Process::kill);
        self.sh(&self.cure);
    }

    #[track_caller]
    pub fn assert_unharmed(&self) {
        let broken = self
            .invariants
            .iter()
            .filter(|(_, holds)| !holds(self))
            .map(|(complaint, _)| complaint.clone());
        let killed = self.holders.iter().filter(|holder| !holder.is_alive());
        must(none_of(
            broken
                .chain(killed.map(|holder| format!("BYSTANDER KILLED: {holder}")))
                .collect(),
        ));
    }

    pub fn leftovers(&self) -> Vec<String> {
        let own = [
            ("mounts", !node::mounts_with(&self.uid).is_empty()),
            ("the folder", self.dir.symlink_metadata().is_ok()),
            (
                "a parked volume",
                !janitor::set_aside(janitor::PARKED, &self.uid).is_empty(),
            ),
        ];
        (own.into_iter()
            .chain(self.running.iter().flat_map(Running::leftovers)))
        .chain(
            self.leftovers
                .iter()
                .map(|(what, is_there)| (*what, is_there(self))),
        )
        .filter(|(_, is_there)| *is_there)
        .map(|(what, _)| format!("left {what}"))
        .collect()
    }

    /// Waits until neither the API server nor the node has anything of the pod, and checks that nothing was harmed.
    #[track_caller]
    pub fn await_gone(&self) {
        until(&format!("{} leaves Terminating", self.name), || {
            self.object().is_none()
        });
        node::note(&format!("{} gone", self.name));
        self.assert_unharmed();
        eventually(|| none_of(self.leftovers()));
        self.assert_unharmed();
    }

    /// The janitor's events on the pod, and those on the node that name it.
    pub fn events(&self) -> Vec<Event> {
        let names_it = |text: &str| {
            has_word(text, &self.uid) || has_word(text, &format!("default/{}", self.name))
        };
        let events = api::janitor_events();
        let is_about = |event: &&Event| {
            event.object == self.name || event.object == "node" && names_it(&event.message)
        };
        events.iter().filter(is_about).cloned().collect()
    }

    /// Waits for an event with one of the reasons and all of the words.
    #[track_caller]
    pub fn await_event(
        &self,
        reasons: &[&str],
        words: &[impl AsRef<str> + std::fmt::Debug],
    ) -> Event {
        let event = eventually(|| {
            let events = self.events();
            let has_words = |event: &&Event| {
                words
                    .iter()
                    .all(|word| has_word(&event.message, word.as_ref()))
            };
            let found = events
                .iter()
                .filter(has_words)
                .find(|event| reasons.contains(&&*event.reason));
            found
                .cloned()
                .ok_or_else(|| format!("no {reasons:?} event names {words:?}: {events:#?}"))
        });
        assert_eq!(
            event.kind,
            if event.reason == "Repaired" {
                "Normal"
            } else {
                "Warning"
            },
            "{event:?}"
        );
        event
    }

    #[track_caller]
    pub fn assert_no_event(&self, reasons: &[&str]) {
        let events = self.events();
        assert!(
            !events.iter().any(|event| reasons.contains(&&*event.reason)),
            "unwanted events: {events:#?}"
        );
    }
}

pub const ANY_REASON: &[&str] = &[
    "Repaired",
    "TeardownBlocked",
    "WouldRepair",
    "RepairFailed",
    "FilesMayBeLost",
];

/// Whether `word` stands in the text by itself, so that a PID is not found inside a UID.
pub fn has_word(text: &str, word: &str) -> bool {
    let is_part =
        |neighbour: Option<char>| neighbour.is_some_and(|c| c.is_alphanumeric() || c == '-');
    (text.match_indices(word)).any(|(at, _)| {
        !is_part(text[..at].chars().next_back()) && !is_part(text[at + word.len()..].chars().next())
    })
}

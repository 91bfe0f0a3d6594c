//! Healthy pods that live through the whole soak, and write checksummed records.

use std::fs;
use std::path::PathBuf;

use serde_json::json;

use crate::drills::empty_dirs::nest_bind;
use crate::support::csi::Backing;
use crate::support::pod::{ANY_REASON, Pod};
use crate::support::shell::Process;
use crate::support::spec::Spec;
use crate::support::wait::until;

/// Each record's sum is taken before it is written, and goes to a ledger outside the volume. Any failure ends the pod.
const SCRIPT: &str = r#"set -e
    until [ -e /gate/go ]; do sleep 0.2; done
    for record in $(seq 1000000); do
        head -c 512 /dev/urandom >/tmp/$record
        sum=$(cd /tmp && sha256sum $record)
        mv /tmp/$record /v/data/
        echo "$sum" >>/gate/ledger
        sleep 2
    done"#;

pub struct Writer {
    pod: Pod,
    ledger: PathBuf,
}

fn gate(name: &str) -> PathBuf {
    format!("/run/gate-of-{name}").into()
}

/// One on each kind of volume that the janitor would treat differently if it took the pod for finished.
pub fn start() -> Vec<Writer> {
    let specs = [
        Spec::empty_dir("writer-nested").set(
            "/spec/containers/0/volumeMounts/0",
            json!({"mountPropagation": "HostToContainer"}),
        ),
        Spec::memory("writer-memory"),
        Spec::csi("writer-block", Backing::Block),
        Spec::csi("writer-fuse", Backing::Fuse),
    ];
    let pods = specs.map(|spec| {
        let gate = gate(spec.manifest["metadata"]["name"].as_str().unwrap());
        fs::create_dir(&gate).unwrap();
        spec.script(SCRIPT)
            .waiting_for(gate.to_str().unwrap())
            .create()
    });
    let begin = |mut pod: Pod| {
        pod.await_ready();
        if pod.name == "writer-nested" {
            pod = nest_bind(pod);
        }
        fs::create_dir_all(pod.volume.join("data")).unwrap();
        pod.hold(pod.volume.join("data"));
        fs::write(gate(&pod.name).join("go"), "").unwrap();
        Writer {
            ledger: gate(&pod.name).join("ledger"),
            pod,
        }
    };
    pods.into_iter().map(begin).collect()
}

impl Writer {
    fn records(&self) -> usize {
        fs::read_to_string(&self.ledger)
            .unwrap_or_default()
            .lines()
            .count()
    }

    /// Returns how many records were checked.
    pub fn verify(&self) -> usize {
        let pod = &self.pod;
        let before = self.records();
        assert!(
            pod.running().process.is_alive() && pod.running().pause.is_some_and(Process::is_alive),
            "{} was ended",
            pod.name
        );
        until(&format!("{} still writes", pod.name), || {
            self.records() > before
        });
        let checked = self.records();
        pod.sh(&format!(
            "cd $VOLUME/data && sha256sum --check --strict --quiet {}",
            self.ledger.display()
        ));
        assert_eq!(pod.restarts(), 0, "{} was restarted", pod.name);
        assert!(
            pod.running().has_lease() && pod.succeeds("mountpoint $NETNS"),
            "{} lost its network",
            pod.name
        );
        pod.assert_unharmed();
        pod.assert_no_event(ANY_REASON);
        checked
    }
}

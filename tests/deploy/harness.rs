//! Drives the `cluster` script beside this file.

use std::io::{BufRead, BufReader, Lines};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub const REPO: &str = env!("CARGO_MANIFEST_DIR");
pub const BINARY: &str = env!("CARGO_BIN_EXE_cri-janitor");
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The oldest version that nodes are upgraded from.
pub const OLDEST: &str = "04dfa7b";
/// The nodes that rollouts go to.
pub const POOL: [&str; 3] = ["n1", "n2", "n3"];
const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/deploy/cluster");
const PATIENCE: Duration = Duration::from_secs(120);
/// Asks the kernel, not the files.
const KUBELET_IS_CONNECTED: &str = r#"peers=$(ss -xH src /run/cri-janitor/cri.sock | awk '{print $8}')
    ss -xpH | awk '/"(kubelet|k3s-agent)"/ {print $6}' | grep -Fx "$peers""#;

/// The file of the packaged test build whose name ends so, for this machine's architecture.
pub fn package(ending: &str) -> String {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        if let Some(folder) = std::env::var_os("CRI_JANITOR_TEST_PACKAGES") {
            return folder.into();
        }
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("dist");
        // Under nextest each test is a process, and they must not build over each other.
        let newer = format!(
            "[ {0}/SHA256SUMS -nt {BINARY} ] && [ -z \"$(find {REPO}/packaging {REPO}/scripts/package -newer {0}/SHA256SUMS)\" ]",
            folder.display()
        );
        let build = format!(
            "rm -rf {0} && {REPO}/scripts/package --binary {BINARY} --out {0}",
            folder.display()
        );
        here(&format!(
            "exec 9>{}.lock && flock 9 && {{ {newer} || {{ {build}; }}; }}",
            folder.display()
        ));
        folder
    });
    let other = if cfg!(target_arch = "aarch64") {
        "amd64|x86_64"
    } else {
        "arm64|aarch64"
    };
    here(&format!(
        "ls {}/*{ending} | grep -vE '({other})[^/]*$'",
        FOLDER.display()
    ))
}

pub fn old_binary(commit: &str) -> String {
    here(&format!("{REPO}/scripts/fetch janitor={commit}")) + "/cri-janitor"
}

fn cluster_script() -> Command {
    let mut command = Command::new(SCRIPT);
    // Cargo sets it, and each program would search all of it.
    command.env_remove("LD_LIBRARY_PATH");
    command
}

/// Runs a script on this machine.
pub fn here(script: &str) -> String {
    Outcome::of(Command::new("bash").args(["-euo", "pipefail", "-c", script])).success()
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    fn of(command: &mut Command) -> Self {
        let output = command.stdin(Stdio::null()).output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim_end().to_owned();
        Self {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{}\n{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn assert_fails(&self, code: i32, words: &str) {
        let text = format!("{}\n{}", self.stdout, self.stderr);
        assert!(
            self.code == Some(code) && text.contains(words),
            "wanted {code} and {words:?}, got {:?}:\n{text}",
            self.code
        );
    }
}

#[track_caller]
pub fn assert_has(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in:\n{text}");
}

#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    eventually_within(PATIENCE, what, holds);
}

#[track_caller]
pub fn eventually_within(limit: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + limit;
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(400));
    }
}

pub struct Cluster {
    keeper: Mutex<Child>,
    dir: PathBuf,
    last_node: AtomicUsize,
}

impl Cluster {
    /// Boots a control plane with no nodes.
    pub fn boot() -> Self {
        Self::boot_with(&[])
    }

    /// With no controller manager and no scheduler.
    pub fn boot_api_server() -> Self {
        Self::boot_with(&["bare"])
    }

    fn boot_with(options: &[&str]) -> Self {
        let dir = tempfile::Builder::new()
            .prefix("cri-janitor-cluster-")
            .tempdir_in("/var/tmp")
            .unwrap()
            .keep();
        let mut script = cluster_script();
        script
            .arg("run")
            .arg(&dir)
            .args(options)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut keeper = script.spawn().unwrap();
        let word = BufReader::new(keeper.stdout.take().unwrap()).lines().next();
        assert_eq!(
            word.transpose().unwrap().as_deref(),
            Some("ready"),
            "the cluster did not boot"
        );
        Self {
            keeper: keeper.into(),
            dir,
            last_node: AtomicUsize::new(POOL.len()),
        }
    }

    /// It also goes down, a little later, if this process dies.
    pub fn take_down(&self) {
        // Waiting closes the script's input.
        assert!(
            self.keeper.lock().unwrap().wait().unwrap().success(),
            "the cluster left something behind"
        );
    }

    /// The path of the control plane's network namespace.
    pub fn network(&self) -> String {
        Outcome::of(cluster_script().arg("network").arg(&self.dir)).success()
    }

    pub fn control(&self) -> Host<'_> {
        Host {
            cluster: self,
            name: "control",
        }
    }

    /// Boots a node that is not in the pool.
    pub fn add_node(&self) -> Node<'_> {
        self.add(format!("n{}", self.last_node.fetch_add(1, Relaxed) + 1).leak())
    }

    pub fn add(&self, name: &'static str) -> Node<'_> {
        let node = Node(Host {
            cluster: self,
            name,
        });
        Outcome::of(&mut node.0.verb("add")).success();
        node
    }

    /// Starts a busybox pod, and returns its UID. `spec` is laid over the pod's, and `container` over its container.
    pub fn start_pod(&self, name: &str, node: &str, spec: Value, container: Value) -> String {
        let merged = |mut base: Value, extra: Value| {
            base.as_object_mut()
                .unwrap()
                .extend(extra.as_object().unwrap().clone());
            base
        };
        let container = merged(
            json!({"name": "c", "image": "localhost/busybox:1"}),
            container,
        );
        let spec = merged(
            json!({"nodeName": node, "containers": [container], "terminationGracePeriodSeconds": 1}),
            spec,
        );
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
        self.control()
            .sh(&format!("kubectl create -f - <<'POD'\n{pod}\nPOD"));
        self.control().sh(&format!(
            "kubectl wait --for=condition=Ready pod/{name} --timeout=150s"
        ));
        self.pod_field(name, "metadata.uid")
    }

    pub fn pod_field(&self, name: &str, path: &str) -> String {
        self.control()
            .sh(&format!("kubectl get pod {name} -o 'jsonpath={{.{path}}}'"))
    }
}

/// A node that loses its power when this is dropped.
pub struct Node<'a>(pub Host<'a>);

impl Drop for Node<'_> {
    fn drop(&mut self) {
        let Self(node) = self;
        let logs = Path::new(env!("CARGO_TARGET_TMPDIR")).join("deploy-logs");
        let file = logs.join(node.name);
        let log = node
            .attempt("cat /var/log/console /var/log/pods/cri-janitor_*/*/*.log || true; journalctl -o short-precise");
        let _ = std::fs::create_dir_all(logs).and_then(|()| std::fs::write(&file, log.stdout));
        if std::thread::panicking() {
            let log =
                node.attempt("journalctl -n 15 -u cri-janitor -u cri-janitor-revert | cut -c-260");
            eprintln!("--- The end of {}:\n{}", file.display(), log.stdout);
        }
        Outcome::of(&mut node.verb("remove"));
    }
}

#[derive(Clone, Copy)]
pub struct Host<'a> {
    pub cluster: &'a Cluster,
    pub name: &'static str,
}

impl<'a> Host<'a> {
    fn verb(&self, verb: &str) -> Command {
        let mut command = cluster_script();
        command.arg(verb).arg(&self.cluster.dir).arg(self.name);
        command
    }

    pub fn attempt(&self, script: &str) -> Outcome {
        Outcome::of(
            self.verb("exec")
                .args(["timeout", "400", "bash", "-euo", "pipefail", "-c", script]),
        )
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.attempt(script).success()
    }

    /// Whether the script succeeds. A host that cannot be entered is a panic, never a "no".
    #[track_caller]
    pub fn holds(&self, script: &str) -> bool {
        let outcome = self.attempt(&format!("echo entered\n{script}"));
        assert!(
            outcome.stdout.starts_with("entered"),
            "cannot enter {}: {}",
            self.name,
            outcome.stderr
        );
        outcome.code == Some(0)
    }

    #[track_caller]
    pub fn wait_for(&self, script: &str) {
        let name = self.name;
        let limit = PATIENCE.as_secs();
        let poll = format!(
            "until {script}; do ((SECONDS < {limit})) || exit 1; sleep 0.5; done &>/dev/null"
        );
        assert!(
            self.holds(&poll),
            "timed out waiting on {name} for: {script}"
        );
    }

    /// Starts a command whose output is read as it comes.
    pub fn start(&self, command: &str) -> Running<'_> {
        let mut shell = self.verb("exec");
        shell
            .args(["bash", "-c", &format!("echo $$; exec {command} 2>&1")])
            .stderr(Stdio::null())
            .stdin(Stdio::null())
            .stdout(Stdio::piped());
        let mut child = shell.spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Running {
            host: *self,
            pid: lines.next().unwrap().unwrap(),
            child,
            lines,
            seen: String::new(),
        }
    }

    /// The node's path, as this process can reach it.
    pub fn path(&self, path: &str) -> PathBuf {
        (Outcome::of(&mut self.verb("root")).success() + path).into()
    }

    pub fn reboot(&self) {
        Outcome::of(&mut self.verb("reboot")).success();
    }

    pub fn main_pid(&self, unit: &str) -> String {
        self.sh(&format!("systemctl show --property MainPID --value {unit}"))
    }

    pub fn import_image(&self, archive: &str) {
        self.sh(&format!("ctr -n k8s.io images import {archive}"));
    }

    /// The bytes, mode and owner of each file that can name the kubelet's endpoint.
    pub fn kubelet_files(&self) -> String {
        self.sh("cd /var/lib/kubelet; sha256sum *.yaml *.env; stat -c '%n %a %U' *.yaml *.env")
    }

    /// The files and links that an installation can leave.
    pub fn traces(&self) -> String {
        self.sh(
            "find /etc/systemd/system /usr/local/bin /var/lib/cri-janitor/install /etc/cri-janitor \
                 -path '*cri-janitor*' ! -type d ! -name reverted 2>/dev/null || true",
        )
    }

    /// Waits, since a reload closes the kubelet's connection, and it makes a new one only with its next call.
    #[track_caller]
    pub fn assert_kubelet_uses_proxy(&self) {
        self.wait_for(KUBELET_IS_CONNECTED);
    }

    pub fn kubelet_is_connected(&self) -> bool {
        self.holds(KUBELET_IS_CONNECTED)
    }

    /// What was logged up to now, though journald may lag.
    #[track_caller]
    pub fn journal(&self, options: &str) -> String {
        self.sh(&format!("journalctl --sync; journalctl {options}"))
    }

    /// The Ready condition's status and the time of its last change.
    pub fn readiness(&self) -> String {
        let ready =
            r#"range .status.conditions[?(@.type=="Ready")]}{.status} {.lastTransitionTime}{end"#;
        self.cluster.control().sh(&format!(
            "kubectl get node {} -o 'jsonpath={{{ready}}}'",
            self.name
        ))
    }

    /// Shows that the node works, by starting a pod on it and deleting it.
    #[track_caller]
    pub fn assert_runs_pods(&self) {
        let name = format!("proof-{}", self.name);
        self.cluster
            .start_pod(&name, self.name, json!({}), json!({}));
        self.cluster
            .control()
            .sh(&format!("kubectl delete pod {name} --timeout=150s"));
        assert!(self.readiness().starts_with("True"));
    }

    /// Starts a pod that nothing may disturb, and returns the check of that.
    pub fn start_bystander(&self) -> impl Fn() + Send + use<'a> {
        let name = format!("bystander-{}", self.name);
        self.cluster
            .start_pod(&name, self.name, json!({}), json!({}));
        let id = self
            .cluster
            .pod_field(&name, "status.containerStatuses[0].containerID")
            .replace("containerd://", "");
        let task = move |node: &Self| {
            node.sh(&format!(
                "ctr -n k8s.io tasks list | grep '^{id} .*RUNNING' | tr -s ' '"
            ))
        };
        let node = *self;
        let before = task(self);
        move || {
            assert_eq!(task(&node), before);
            assert_eq!(
                node.cluster
                    .pod_field(&name, "status.containerStatuses[0].restartCount"),
                "0"
            );
        }
    }
}

pub struct Running<'a> {
    host: Host<'a>,
    pub pid: String,
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    seen: String,
}

impl Running<'_> {
    #[track_caller]
    pub fn wait_for(&mut self, words: &str) {
        for line in self.lines.by_ref().map(Result::unwrap) {
            println!("{line}");
            self.seen += &format!("{line}\n");
            if line.contains(words) {
                return;
            }
        }
        panic!("it ended without saying {words:?}");
    }

    pub fn finish(mut self) -> Outcome {
        for line in self.lines.by_ref().map(Result::unwrap) {
            println!("{line}");
            self.seen += &format!("{line}\n");
        }
        Outcome {
            code: self.child.wait().unwrap().code(),
            stdout: self.seen,
            stderr: String::new(),
        }
    }

    pub fn kill(self) -> Outcome {
        self.host.sh(&format!("kill -KILL {}", self.pid));
        self.finish()
    }
}

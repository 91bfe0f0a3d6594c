//! Runs a kubeconfig's exec credential plugin, and keeps what it says.
//!
//! kube-client would run it three times for each client, on the caller's thread and with no deadline.

use std::process::{Output, Stdio};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::ByteString;
use kube::config::{AuthInfo, ExecConfig};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use planner::model::printable;

/// After this a run is killed, so that the next can succeed.
const LONGEST_RUN: Duration = Duration::from_secs(60);
/// The least time between two runs, whatever came of the first.
const PAUSE: Duration = Duration::from_secs(5);
const MAX_OUTPUT: u64 = 1 << 20;

pub struct Plugin {
    config: ExecConfig,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    credential: Option<Arc<Credential>>,
    /// Dead once the run has ended, or its runtime has.
    running: Weak<()>,
    /// When the last run ended, and why it failed.
    last_run: Option<(Instant, Option<String>)>,
}

pub struct Credential {
    pub auth: AuthInfo,
    issued: Instant,
    life: Duration,
}

impl Plugin {
    /// The same one for every client of this process, until the kubeconfig names another.
    pub fn shared(config: ExecConfig) -> Arc<Self> {
        static LAST: Mutex<Option<Arc<Plugin>>> = Mutex::new(None);
        let mut last = LAST.lock();
        let identity = |config: &ExecConfig| json!([config, config.cluster]);
        last.take_if(|plugin| identity(&plugin.config) != identity(&config));
        last.get_or_insert_with(|| Self::new(config)).clone()
    }

    pub fn new(config: ExecConfig) -> Arc<Self> {
        Arc::new(Self {
            config,
            state: watch::Sender::default(),
        })
    }

    pub fn name(&self) -> String {
        format!(
            "the credential plugin {}",
            self.config.command.as_deref().unwrap_or_default()
        )
    }

    /// Waits only if there is no valid credential. A run goes on if the caller gives up.
    pub async fn credential(self: &Arc<Self>) -> Result<Arc<Credential>> {
        let mut state = self.state.subscribe();
        loop {
            self.run_if_due();
            {
                let state = state.borrow_and_update();
                if let Some(valid) = state
                    .credential
                    .as_ref()
                    .filter(|it| it.issued.elapsed() < it.life)
                {
                    return Ok(valid.clone());
                }
                if let (0, Some((_, failure))) = (state.running.strong_count(), &state.last_run) {
                    let failure = failure
                        .as_deref()
                        .unwrap_or("the API server refuses its credential");
                    return Err(anyhow!("{}: {failure}", self.name()));
                }
            }
            state.changed().await?;
        }
    }

    /// The API server has refused it.
    pub fn discard(&self, refused: &Arc<Credential>) {
        self.state
            .send_modify(|state| drop(state.credential.take_if(|kept| Arc::ptr_eq(kept, refused))));
    }

    /// A credential is renewed halfway through its life, so that a slow plugin keeps nobody waiting.
    fn run_if_due(self: &Arc<Self>) {
        let running = Arc::new(());
        let is_due = self.state.send_if_modified(|state| {
            let is_due = state.running.strong_count() == 0
                && state
                    .credential
                    .as_ref()
                    .is_none_or(|it| it.issued.elapsed() >= it.life / 2)
                && state
                    .last_run
                    .as_ref()
                    .is_none_or(|(ended, _)| ended.elapsed() >= PAUSE);
            if is_due {
                state.running = Arc::downgrade(&running);
            }
            is_due
        });
        if !is_due {
            return;
        }
        let plugin = self.clone();
        tokio::spawn(async move {
            let outcome = run(&plugin.config).await;
            plugin.state.send_modify(|state| {
                drop(running);
                state.last_run = Some((
                    Instant::now(),
                    outcome.as_ref().err().map(|error| format!("{error:#}")),
                ));
                state.credential = outcome.ok().map(Arc::new).or(state.credential.take());
            });
        });
    }
}

async fn run(config: &ExecConfig) -> Result<Credential> {
    let mut child = command(config)?.spawn().context("cannot start it")?;
    let leader = Pid::from_raw(child.id().context("it has no PID")?.cast_signed());
    // A plugin is often a script, whose children must end with it.
    let group = scopeguard::guard(leader, |leader| _ = killpg(leader, Signal::SIGKILL));
    let Ok(ended) = timeout(LONGEST_RUN, output(&mut child)).await else {
        drop(group);
        // One that cannot be killed must not be joined by more.
        child.wait().await?;
        return Err(anyhow!("no answer in {LONGEST_RUN:?}"));
    };
    let Output {
        status,
        stdout,
        stderr,
    } = ended?;
    scopeguard::ScopeGuard::into_inner(group);
    let complaint = stderr.trim_ascii();
    ensure!(
        status.success(),
        "{status}: {}",
        printable(&complaint[complaint.len().saturating_sub(300)..])
    );
    parse(&stdout)
}

/// Reaps the child last, so that until then its PID is the group's. A daemon that it started may keep stderr open.
async fn output(child: &mut Child) -> Result<Output> {
    let (answer, complaints) = child
        .stdout
        .take()
        .zip(child.stderr.take())
        .context("it has no pipes")?;
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    let listen = async {
        let _ = complaints.take(MAX_OUTPUT).read_to_end(&mut stderr).await;
        std::future::pending().await
    };
    let end = async {
        answer.take(MAX_OUTPUT).read_to_end(&mut stdout).await?;
        child.wait().await
    };
    let status = tokio::select! {
        biased;
        never = listen => never,
        status = end => status?,
    };
    Ok(Output {
        status,
        stdout,
        stderr,
    })
}

fn command(config: &ExecConfig) -> Result<Command> {
    let mut spec = json!({"interactive": false});
    if let Some(cluster) = &config.cluster {
        spec["cluster"] = serde_json::to_value(cluster)?;
    }
    let info = json!({"apiVersion": config.api_version, "kind": "ExecCredential", "spec": spec});
    let variables = config
        .env
        .iter()
        .flatten()
        .filter_map(|pair| pair.get("name").zip(pair.get("value")));
    let mut command = Command::new(config.command.as_ref().context("it has no command")?);
    command
        .args(config.args.iter().flatten())
        .envs(variables)
        .env("KUBERNETES_EXEC_INFO", info.to_string());
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0);
    // SAFETY: between fork and exec this makes one system call, and allocates nothing.
    #[allow(unsafe_code)]
    unsafe {
        command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?));
    }
    Ok(command)
}

fn parse(answer: &[u8]) -> Result<Credential> {
    #[derive(Deserialize)]
    struct Answer {
        status: Status,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Status {
        token: Option<String>,
        client_certificate_data: Option<String>,
        client_key_data: Option<String>,
        expiration_timestamp: Option<jiff::Timestamp>,
    }
    // client-go takes YAML too. The parser's error would quote the secret.
    let Answer { status } = serde_saphyr::from_slice(answer)
        .ok()
        .context("it prints no ExecCredential")?;
    let given = |text: Option<String>| text.filter(|text| !text.is_empty());
    let pem = |text| given(text).map(|text| ByteString(text.into()));
    let token = given(status.token);
    let certificate = pem(status.client_certificate_data);
    let key = pem(status.client_key_data);
    ensure!(
        token.is_some() || certificate.is_some(),
        "it prints neither a token nor a certificate"
    );
    let auth =
        json!({"token": token, "client-certificate-data": certificate, "client-key-data": key});
    let left = |end: jiff::Timestamp| {
        end.duration_since(jiff::Timestamp::now())
            .try_into()
            .unwrap_or_default()
    };
    // One that has expired by this machine's clock may be good by the server's.
    let life = status
        .expiration_timestamp
        .map_or(Duration::MAX, left)
        .max(PAUSE * 2);
    Ok(Credential {
        auth: serde_json::from_value(auth)?,
        issued: Instant::now(),
        life,
    })
}

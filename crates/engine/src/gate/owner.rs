//! The janitor's side: keeps a gate running while the policy parks, and reports on it.

use std::convert::Infallible;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::{GateConfig, Message};
use crate::config::Settings;
use crate::kernel::fanotify;
use crate::observe::{Caller, PodStates, host_binds};
use crate::report::{Attempt, EventTarget, Guard, Metrics, Recorder, Reporter};
use crate::store::gate::Ownership;
use planner::model::Policy;

/// A gate that has lived this long is replaced at once.
const RESTART_INTERVAL: Duration = Duration::from_secs(5);
const REMINDER: Duration = Duration::from_secs(60);

pub struct Owner {
    pub settings: Arc<Settings>,
    pub caller: Caller,
    /// As the operator chose it, since parking also works where no repair does.
    pub policy: watch::Receiver<Policy>,
    pub states: Arc<PodStates>,
    pub recorder: Arc<Recorder>,
    pub reporter: Arc<Reporter>,
    pub metrics: Metrics,
}

impl Owner {
    /// If this is dropped, the gate stays until another janitor has one.
    pub async fn run(self) -> Infallible {
        let guard = watch::Sender::new(Guard::Starting);
        tokio::select! {
            never = self.follow_the_policy(&guard) => never,
            never = self.publish(guard.subscribe()) => never,
        }
    }

    async fn follow_the_policy(&self, guard: &watch::Sender<Guard>) -> Infallible {
        loop {
            if !self.policy.borrow().parks() {
                let _relieves_other_gates = Ownership::take(&self.settings.run_dir());
                guard.send_replace(Guard::SwitchedOff);
                self.until_policy(Policy::parks).await;
                guard.send_replace(Guard::Starting);
            }
            let began = Instant::now();
            if let Err(error) = self.run_one_gate(guard).await {
                // A gate that has said why it fails knows better than its exit code.
                if !matches!(*guard.borrow(), Guard::Failed(_)) {
                    guard.send_replace(Guard::Failed(format!("{error:#}")));
                }
                sleep(RESTART_INTERVAL.saturating_sub(began.elapsed())).await;
            }
        }
    }

    async fn until_policy(&self, holds: impl FnMut(&Policy) -> bool) {
        if self.policy.clone().wait_for(holds).await.is_err() {
            std::future::pending().await
        }
    }

    /// Returns without an error when the policy no longer parks.
    async fn run_one_gate(&self, guard: &watch::Sender<Guard>) -> Result<()> {
        let mut gate = self.spawn().await.context("its gate cannot be started")?;
        tokio::select! {
            () = self.until_policy(|policy| !policy.parks()) => Ok(gate.start_kill()?),
            () = self.listen(&mut gate, guard) => Err(anyhow!("its gate has ended ({})", gate.wait().await?)),
        }
    }

    async fn spawn(&self) -> Result<Child> {
        let Settings {
            kubelet_root,
            state_dir,
            listen,
            kubeconfig,
            node_name,
            ..
        } = Settings::clone(&self.settings);
        let run_dir = self.settings.run_dir();
        let absolute = std::path::absolute;
        let config = GateConfig {
            kubelet_root: absolute(kubelet_root)?,
            run_dir: absolute(run_dir)?,
            state_dir: absolute(state_dir)?,
            listen,
            kubeconfig: absolute(kubeconfig)?,
            node_name,
            owner: self.caller,
        };
        let mut gate = Command::new("/proc/self/exe")
            .arg0(super::process::NAME.to_str()?)
            .arg("gate")
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // The runtime would wait for a process that keeps the pod's log open.
            .stderr(Stdio::null())
            .spawn()?;
        let input = gate.stdin.as_mut().context("it has no input")?;
        input
            .write_all(format!("{}\n", serde_json::to_string(&config)?).as_bytes())
            .await?;
        Ok(gate)
    }

    /// Returns when the gate has ended.
    async fn listen(&self, gate: &mut Child, guard: &watch::Sender<Guard>) {
        let Some(output) = gate.stdout.as_mut() else {
            return;
        };
        let mut lines = BufReader::new(output).lines();
        let mut _relieves_other_gates = None;
        while let Ok(Some(line)) = lines.next_line().await {
            match serde_json::from_str(&line) {
                Ok(Message::Armed) => {
                    _relieves_other_gates = Ownership::take(&self.settings.run_dir()).ok();
                    guard.send_replace(Guard::On);
                }
                Ok(Message::Off(why)) => _ = guard.send_replace(Guard::Failed(why)),
                Ok(Message::Parked(attempt)) => self.announce(*attempt),
                Ok(Message::Unrecorded(why)) => host_binds::warn(format!("in the gate: {why}")),
                Err(error) => tracing::warn!(%error, "the gate has said something unreadable"),
            }
        }
    }

    fn announce(&self, attempt: Attempt) {
        let pod = attempt
            .finding
            .pod
            .clone()
            .map(|named| self.states.cached_pod(named));
        self.recorder
            .announce(&EventTarget::of(pod.as_ref()), &attempt);
    }

    async fn publish(&self, mut guard: watch::Receiver<Guard>) -> Infallible {
        loop {
            let now = match guard.borrow_and_update().clone() {
                Guard::Failed(why)
                    if self.caller == Caller::Proxy && why.contains(fanotify::UNSUPPORTED) =>
                {
                    Guard::AtStopsOnly
                }
                now => now,
            };
            self.metrics.set_guard(&now);
            self.reporter.guard(&now, self.caller);
            // The operator's own choice is told once, and a failure for as long as it lasts.
            let wait = if matches!(now, Guard::Failed(_)) {
                REMINDER
            } else {
                Duration::MAX
            };
            let _ = timeout(wait, guard.changed()).await;
        }
    }
}

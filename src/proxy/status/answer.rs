//! Decides what the caller gets.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::time::Instant;

use super::memory::Kind;
use super::patience::LONGEST;
use super::probes::Attempt;
use super::question::{Listed, Question};
use super::reason::Reason;
use super::{StatusLayer, addresses, replay};
use crate::cri::api::PodSandboxStatusResponse;
use crate::cri::{Code, Failure, Method, Status};
use crate::model::Mode;
use crate::proxy::Reply;

/// How long Docker's shim is asked about stopped sandboxes too, after its list was slow.
const SHORTCUT_PAUSE: Duration = Duration::from_secs(5 * 60);

/// What became of a status that did not come in time.
enum Late {
    Slow(Box<Reply>),
    Hung(Listed),
}

// What a healthy call does not need is boxed, since its state would be copied with every call's.
impl StatusLayer {
    pub(super) async fn answer(self: Arc<Self>, question: Arc<Question>) -> Reply {
        if self.policy.borrow().mode == Mode::Observe {
            return Box::pin(self.observe(&question)).await;
        }
        let reply = if question.asks_status() {
            match self.status(&question).await {
                Ok(reply) => reply,
                Err(in_its_place) => return in_its_place,
            }
        } else {
            Box::pin(question.send()).await
        };
        if reply.status().is_ok() { reply } else { Box::pin(self.amend_failure(&question, reply)).await }
    }

    async fn amend_failure(&self, question: &Question, reply: Reply) -> Reply {
        let amendment = match reply.status().err().map(|status| (Failure::of(status), status)) {
            Some((Failure::NoSuchContainer, status)) if self.fresh_list(question).await.not_running() => {
                self.memory.forget(&question.subject);
                let not_found = || Reply::error(Status::not_found(status.message()));
                Some((Reason::NoSuchContainer, if question.asks_status() { not_found() } else { Reply::ok("") }))
            }
            Some((Failure::NetnsFile | Failure::Nsenter, _)) if question.asks_status() => {
                self.despite_netns(question).await.map(|message| (Reason::Netns, Reply::ok(message)))
            }
            _ => None,
        };
        amendment.map_or(reply, |(reason, amended)| self.report(question, reason, amended))
    }

    /// The runtime's reply, or else what the caller gets in its place.
    async fn status(self: &Arc<Self>, question: &Arc<Question>) -> Result<Reply, Reply> {
        if let Some(message) = self.of_stopped_docker_sandbox(question).await {
            return Err(self.report(question, Reason::Stopped, Reply::ok(message)));
        }
        let netns_failed = Arc::new(AtomicBool::new(false));
        let probe = self.clone().probe(question.clone(), netns_failed.clone()).boxed();
        if question.verbose {
            return Ok(probe.await);
        }
        let mut attempt = self.probes.attempt(&question.subject, question.unary.deadline(), probe);
        if let Some(reply) = attempt.wait(Duration::ZERO).await {
            return Ok(reply);
        }
        let listed = match Box::pin(self.slow_or_hung(question, attempt)).await {
            Late::Slow(reply) => return Ok(*reply),
            Late::Hung(listed) => listed,
        };
        let (id, earlier) = (&question.subject.id, self.memory.reply(&question.subject));
        let (reason, message) = if netns_failed.load(Relaxed) {
            (Reason::Netns, replay::with_listed_state(id, earlier, &listed))
        } else {
            (Reason::Hung, earlier.and_then(|earlier| replay::if_list_agrees(id, earlier, &listed)))
        };
        Err(match message {
            Some(message) => self.report(question, reason, Reply::ok(message)),
            None => {
                let text = format!("cri-janitor: the runtime does not answer for {}", question.subject);
                self.report(question, Reason::HungUnanswered, Reply::error(Status::unavailable(text)))
            }
        })
    }

    /// Only a runtime that is quick to list is known to hang on this one ID. For any other the kubelet would wait
    /// at its next call anyway, so failing this one gains nothing.
    async fn slow_or_hung(&self, question: &Question, mut attempt: Attempt) -> Late {
        if attempt.is_behind_a_hang() && self.memory.reply(&question.subject).is_none() {
            return Late::Hung(Listed::Unclear);
        }
        let asked = Instant::now();
        let listed = tokio::select! {
            biased;
            reply = attempt.reply() => return Late::Slow(reply.into()),
            listed = self.fresh_list(question) => listed,
        };
        let listed_at = Instant::now();
        let took = if matches!(listed, Listed::Unclear) { LONGEST } else { listed_at - asked };
        if let Some(reply) = attempt.wait(took).await {
            return Late::Slow(reply.into());
        }
        attempt.give_up();
        let is_fresh = listed_at.elapsed() < self.probes.patience().shortest();
        Late::Hung(if is_fresh { listed } else { self.fresh_list(question).await })
    }

    /// Notes how long an answer took. A failure that the kubelet can do nothing with is not worth a wait.
    async fn send_status(&self, question: &Question) -> Reply {
        use Failure::*;
        let sent = Instant::now();
        let reply = question.send().await;
        let failure = reply.status().err().map(Failure::of);
        if !question.verbose && matches!(failure, None | Some(NotFound | NoSuchContainer | NetnsFile | Nsenter)) {
            self.memory.answered_in(&question.subject, sent.elapsed());
        }
        reply
    }

    /// Asks the runtime, once more after a repair, and remembers its answer. This may outlive the caller.
    async fn probe(self: Arc<Self>, question: Arc<Question>, netns_failed: Arc<AtomicBool>) -> Reply {
        let asked = self.memory.now();
        let mut reply = self.send_status(&question).await;
        if let Some(Failure::NetnsFile | Failure::Nsenter) = reply.status().err().map(Failure::of) {
            netns_failed.store(true, Relaxed);
            if question.subject.kind == Kind::Sandbox {
                // A task of its own, so that it ends whole if the caller gives up, and may panic.
                let _ = tokio::spawn((self.repair_netns)(question.subject.id.to_string())).await;
            }
            reply = Box::pin(self.send_status(&question)).await;
        }
        if let Some(message) = self.with_lost_address(&question, &reply).await {
            return self.report(&question, Reason::LostAddress, Reply::ok(message));
        }
        self.remember(&question, asked, &reply);
        reply
    }

    /// Keeps the memory ready for a change of mode, and logs the calls that another mode would look into.
    async fn observe(&self, question: &Question) -> Reply {
        let (asked, started) = (self.memory.now(), Instant::now());
        let is_status = question.asks_status();
        let reply = if is_status { self.send_status(question).await } else { question.send().await };
        let failure = reply.status().err().map(Failure::of);
        let trouble = match failure {
            Some(Failure::NoSuchContainer) => Some(Reason::NoSuchContainer),
            Some(Failure::NetnsFile | Failure::Nsenter) if is_status => Some(Reason::Netns),
            _ => (is_status && !question.verbose && started.elapsed() > self.timeout).then_some(Reason::Hung),
        };
        if is_status {
            self.remember(question, asked, &reply);
        }
        if trouble.is_some_and(|reason| self.memory.is_news(&question.subject, reason)) {
            let (method, id, took) = (question.method().name(), &question.subject.id, started.elapsed());
            tracing::warn!(method, ?id, ?failure, ?took, "in repair mode the proxy would try to answer this call");
        }
        reply
    }

    fn remember(&self, question: &Question, asked: u64, reply: &Reply) {
        match reply.status() {
            Ok(()) => self.memory.store(&question.subject, asked, reply.message().and_then(replay::lasting_part)),
            Err(status) if status.code() == Code::NotFound => self.memory.forget(&question.subject),
            Err(_) => {}
        }
    }

    async fn fresh_list(&self, question: &Question) -> Listed {
        question.fresh_list(self.probes.patience().for_list()).await
    }

    async fn despite_netns(&self, question: &Question) -> Option<Bytes> {
        let listed = self.fresh_list(question).await;
        replay::with_listed_state(&question.subject.id, self.memory.reply(&question.subject), &listed)
    }

    async fn of_stopped_docker_sandbox(self: &Arc<Self>, question: &Arc<Question>) -> Option<Bytes> {
        if question.method() != Method::PodSandboxStatus || self.is_docker.get() == Some(&false) {
            return None;
        }
        self.memory.reply(&question.subject).filter(|earlier| replay::says_stopped(earlier))?;
        if self.shortcut_was_slow.lock().is_some_and(|at| at.elapsed() < SHORTCUT_PAUSE) {
            return None;
        }
        let (layer, asked) = (self.clone(), question.clone());
        // A task of its own, so that even a slow runtime's name is learned.
        let list = tokio::spawn(async move {
            layer.asks_docker(&asked).await.then_some(())?;
            Some(layer.fresh_list(&asked).await)
        });
        let Ok(listed) = tokio::time::timeout(self.timeout, list).await else {
            *self.shortcut_was_slow.lock() = Some(Instant::now());
            return None;
        };
        replay::if_list_agrees(&question.subject.id, self.memory.reply(&question.subject)?, &listed.ok()??)
    }

    /// Docker's shim reports no address when `nsenter` fails, and the kubelet would recreate a healthy sandbox.
    async fn with_lost_address(&self, question: &Question, reply: &Reply) -> Option<Bytes> {
        if question.method() != Method::PodSandboxStatus || self.is_docker.get() == Some(&false) {
            return None;
        }
        let status = reply.decode::<PodSandboxStatusResponse>()?.status.filter(replay::lacks_address)?;
        let earlier = replay::network_of(&status.id, &self.memory.reply(&question.subject)?)?;
        if !self.asks_docker(question).await {
            return None;
        }
        let procfs = self.procfs.clone();
        let present = tokio::task::spawn_blocking(move || addresses::of_sandbox(&procfs, &status.id)).await.ok()??;
        replay::with_network(reply.message()?, earlier, &present)
    }

    async fn asks_docker(&self, question: &Question) -> bool {
        match self.is_docker.get() {
            Some(known) => *known,
            None => {
                let name = question.runtime_name(self.probes.patience().for_list()).await;
                name.is_some_and(|name| *self.is_docker.get_or_init(|| name == "docker"))
            }
        }
    }

    fn report(&self, question: &Question, reason: Reason, reply: Reply) -> Reply {
        let ((label, why), method) = (reason.describe(), question.method());
        self.metrics.status_amended(method, label);
        // Every healthy pod on Docker ends as a stopped sandbox.
        if reason != Reason::Stopped && self.memory.is_news(&question.subject, reason) {
            let code = reply.status().err().map_or(Code::Ok, Status::code);
            tracing::warn!(method = method.name(), id = ?question.subject.id, ?code, "answered for the runtime: {why}");
        }
        reply
    }
}

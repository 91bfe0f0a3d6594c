//! Decides whether the caller gets the runtime's own reply, an earlier one, or an error.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::time::Instant;

use super::memory::Kind;
use super::probes::Attempt;
use super::query::{Listed, StatusQuery};
use super::reason::Reason;
use super::timeouts::LONGEST;
use super::{StatusLayer, addresses, replay};
use crate::cri::api::PodSandboxStatusResponse;
use crate::cri::{Code, Failure, Method, Status};
use crate::hooks::Answer;
use crate::proxy::Reply;
use planner::model::Mode;

/// How long Docker's shim is asked about stopped sandboxes too, after its list was slow.
const SHORTCUT_PAUSE: Duration = Duration::from_secs(5 * 60);

/// What became of a status that did not come in time.
enum Late {
    Slow(Box<Reply>),
    Hung(Listed),
}

// What a healthy call does not need is boxed, since its state would be copied with every call's.
impl StatusLayer {
    pub(super) async fn answer(self: Arc<Self>, query: Arc<StatusQuery>) -> Reply {
        if self.policy.borrow().mode == Mode::Observe {
            return Box::pin(self.observe(&query)).await;
        }
        let reply = if query.asks_status() {
            match self.status(&query).await {
                Ok(reply) => reply,
                Err(in_its_place) => return in_its_place,
            }
        } else {
            Box::pin(query.send()).await
        };
        if reply.status().is_ok() {
            reply
        } else {
            Box::pin(self.amend_failure(&query, reply)).await
        }
    }

    async fn amend_failure(&self, query: &StatusQuery, reply: Reply) -> Reply {
        let amendment = match reply
            .status()
            .err()
            .map(|status| (Failure::of(status), status))
        {
            Some((Failure::NoSuchContainer, status))
                if self.fresh_list(query).await.not_running() =>
            {
                self.memory.forget(&query.subject);
                let not_found = || Reply::error(Status::not_found(status.message()));
                Some((
                    Reason::NoSuchContainer,
                    if query.asks_status() {
                        not_found()
                    } else {
                        Reply::ok("")
                    },
                ))
            }
            Some((Failure::NetnsFile | Failure::Nsenter, _)) if query.asks_status() => self
                .despite_netns(query)
                .await
                .map(|message| (Reason::Netns, Reply::ok(message))),
            _ => None,
        };
        amendment.map_or(reply, |(reason, amended)| {
            self.report(query, reason, amended)
        })
    }

    /// The runtime's reply, or else what the caller gets in its place.
    async fn status(self: &Arc<Self>, query: &Arc<StatusQuery>) -> Result<Reply, Reply> {
        if let Some(message) = self.of_stopped_docker_sandbox(query).await {
            return Err(self.report(query, Reason::Stopped, Reply::ok(message)));
        }
        let netns_failed = Arc::new(AtomicBool::new(false));
        let probe = self
            .clone()
            .probe(query.clone(), netns_failed.clone())
            .boxed();
        if query.verbose {
            return Ok(probe.await);
        }
        let mut attempt = self
            .probes
            .attempt(&query.subject, query.unary.call.deadline, probe);
        if let Some(reply) = attempt.wait(Duration::ZERO).await {
            return Ok(reply);
        }
        let listed = match Box::pin(self.slow_or_hung(query, attempt)).await {
            Late::Slow(reply) => return Ok(*reply),
            Late::Hung(listed) => listed,
        };
        let id = &query.subject.id;
        let earlier = self.memory.reply(&query.subject);
        let (reason, message) = if netns_failed.load(Relaxed) {
            (
                Reason::Netns,
                replay::with_listed_state(id, earlier, &listed),
            )
        } else {
            (
                Reason::Hung,
                earlier.and_then(|earlier| replay::if_list_agrees(id, earlier, &listed)),
            )
        };
        let text = format!(
            "cri-janitor: the runtime does not answer for {}",
            query.subject
        );
        Err(match message {
            Some(message) => self.report(query, reason, Reply::ok(message)),
            None => self.report(
                query,
                Reason::HungUnanswered,
                Reply::error(Status::unavailable(text)),
            ),
        })
    }

    /// Only a runtime that is quick to list is known to hang on this one ID. For any other the kubelet would wait
    /// at its next call anyway, so failing this one gains nothing.
    async fn slow_or_hung(&self, query: &StatusQuery, mut attempt: Attempt) -> Late {
        if attempt.is_behind_a_hang() && self.memory.reply(&query.subject).is_none() {
            return Late::Hung(Listed::Unclear);
        }
        let asked = Instant::now();
        let listed = tokio::select! {
            biased;
            reply = attempt.reply() => return Late::Slow(reply.into()),
            listed = self.fresh_list(query) => listed,
        };
        let listed_at = Instant::now();
        let took = if matches!(listed, Listed::Unclear) {
            LONGEST
        } else {
            listed_at - asked
        };
        if let Some(reply) = attempt.wait(took).await {
            return Late::Slow(reply.into());
        }
        attempt.give_up();
        let is_fresh = listed_at.elapsed() < self.probes.timeouts().shortest();
        Late::Hung(if is_fresh {
            listed
        } else {
            self.fresh_list(query).await
        })
    }

    /// Notes how long an answer took. A failure that the kubelet can do nothing with is not worth a wait.
    async fn send_status(&self, query: &StatusQuery) -> Reply {
        use Failure::*;
        let sent = Instant::now();
        let reply = query.send().await;
        let failure = reply.status().err().map(Failure::of);
        if !query.verbose
            && matches!(
                failure,
                None | Some(NotFound | NoSuchContainer | NetnsFile | Nsenter)
            )
        {
            self.memory.answered_in(&query.subject, sent.elapsed());
        }
        reply
    }

    /// Asks the runtime, once more after a repair, and remembers its answer. This may outlive the caller.
    async fn probe(
        self: Arc<Self>,
        query: Arc<StatusQuery>,
        netns_failed: Arc<AtomicBool>,
    ) -> Reply {
        let asked = self.memory.now();
        let mut reply = self.send_status(&query).await;
        if let Some(Failure::NetnsFile | Failure::Nsenter) = reply.status().err().map(Failure::of) {
            netns_failed.store(true, Relaxed);
            if query.subject.kind == Kind::Sandbox {
                // A task of its own, so that it ends whole if the caller gives up, and may panic.
                let _ = tokio::spawn((self.repair_netns)(query.subject.id.to_string())).await;
            }
            reply = Box::pin(self.send_status(&query)).await;
        }
        if let Some(message) = self.with_lost_address(&query, &reply).await {
            return self.report(&query, Reason::LostAddress, Reply::ok(message));
        }
        self.remember(&query, asked, &reply);
        reply
    }

    /// Keeps the memory ready for a change of mode, and logs the calls that another mode would inspect.
    async fn observe(&self, query: &StatusQuery) -> Reply {
        let asked = self.memory.now();
        let started = Instant::now();
        let is_status = query.asks_status();
        let reply = if is_status {
            self.send_status(query).await
        } else {
            query.send().await
        };
        let failure = reply.status().err().map(Failure::of);
        let trouble = match failure {
            Some(Failure::NoSuchContainer) => Some(Reason::NoSuchContainer),
            Some(Failure::NetnsFile | Failure::Nsenter) if is_status => Some(Reason::Netns),
            _ => (is_status && !query.verbose && started.elapsed() > self.timeout)
                .then_some(Reason::Hung),
        };
        if is_status {
            self.remember(query, asked, &reply);
        }
        if trouble.is_some_and(|reason| self.memory.is_news(&query.subject, reason)) {
            let method = query.method().name();
            let id = &query.subject.id;
            let took = started.elapsed();
            tracing::warn!(
                method,
                ?id,
                ?failure,
                ?took,
                "in repair mode the proxy would try to answer this call"
            );
        }
        reply
    }

    fn remember(&self, query: &StatusQuery, asked: u64, reply: &Reply) {
        match reply.status() {
            Ok(()) => self.memory.store(
                &query.subject,
                asked,
                reply.message().and_then(replay::lasting_part),
            ),
            Err(status) if status.code() == Code::NotFound => self.memory.forget(&query.subject),
            Err(_) => {}
        }
    }

    async fn fresh_list(&self, query: &StatusQuery) -> Listed {
        query.fresh_list(self.probes.timeouts().for_list()).await
    }

    async fn despite_netns(&self, query: &StatusQuery) -> Option<Bytes> {
        let listed = self.fresh_list(query).await;
        replay::with_listed_state(
            &query.subject.id,
            self.memory.reply(&query.subject),
            &listed,
        )
    }

    async fn of_stopped_docker_sandbox(
        self: &Arc<Self>,
        query: &Arc<StatusQuery>,
    ) -> Option<Bytes> {
        if query.method() != Method::PodSandboxStatus || self.is_docker.get() == Some(&false) {
            return None;
        }
        self.memory
            .reply(&query.subject)
            .filter(|earlier| replay::says_stopped(earlier))?;
        if self
            .shortcut_was_slow
            .lock()
            .is_some_and(|at| at.elapsed() < SHORTCUT_PAUSE)
        {
            return None;
        }
        let layer = self.clone();
        let asked = query.clone();
        // A task of its own, so that even a slow runtime's name is learned.
        let list = tokio::spawn(async move {
            layer.asks_docker(&asked).await.then_some(())?;
            Some(layer.fresh_list(&asked).await)
        });
        let Ok(listed) = tokio::time::timeout(self.timeout, list).await else {
            *self.shortcut_was_slow.lock() = Some(Instant::now());
            return None;
        };
        replay::if_list_agrees(
            &query.subject.id,
            self.memory.reply(&query.subject)?,
            &listed.ok()??,
        )
    }

    /// Docker's shim reports no address when `nsenter` fails, and the kubelet would recreate a healthy sandbox.
    async fn with_lost_address(&self, query: &StatusQuery, reply: &Reply) -> Option<Bytes> {
        if query.method() != Method::PodSandboxStatus || self.is_docker.get() == Some(&false) {
            return None;
        }
        let status = reply
            .decode::<PodSandboxStatusResponse>()?
            .status
            .filter(replay::lacks_address)?;
        let earlier = replay::network_of(&status.id, &self.memory.reply(&query.subject)?)?;
        if !self.asks_docker(query).await {
            return None;
        }
        let procfs = self.procfs.clone();
        let present =
            tokio::task::spawn_blocking(move || addresses::of_sandbox(&procfs, &status.id))
                .await
                .ok()??;
        replay::with_network(reply.message()?, earlier, &present)
    }

    async fn asks_docker(&self, query: &StatusQuery) -> bool {
        if let Some(known) = self.is_docker.get() {
            return *known;
        }
        let name = query.runtime_name(self.probes.timeouts().for_list()).await;
        name.is_some_and(|name| *self.is_docker.get_or_init(|| name == "docker"))
    }

    fn report(&self, query: &StatusQuery, reason: Reason, reply: Reply) -> Reply {
        let (label, why) = reason.describe();
        let method = query.method();
        self.metrics.status_amended(method, label);
        // Every healthy pod on Docker ends as a stopped sandbox.
        if reason != Reason::Stopped && self.memory.is_news(&query.subject, reason) {
            let code = reply.status().err().map_or(Code::Ok, Status::code);
            tracing::warn!(method = method.name(), id = ?query.subject.id, ?code, "answered for the runtime: {why}");
        }
        reply
    }
}

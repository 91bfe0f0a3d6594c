//! A seeded fleet on a clock of its own: nodes with a model of the installer, and the noise of a real cluster.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Taint;

use crate::rollout::marks::{Blame, Goal, Progress, Report};
use crate::rollout::node::{NodeView, STARTUP_TAINT};
use crate::rollout::plan::{Intent, TestPod, World, plan};
use crate::rollout::reading::{Calls, Reading, Readings};
use crate::rollout::state::State;
use planner::model::Mode;

const TICK: i64 = 10;
const MEAN_OUTAGE: i64 = 1200;
const REVERT_AFTER: i64 = 90;

/// How a bad version shows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defect {
    FailsToInstall,
    CrashesLater,
    TakesTheNodeDown,
    StartsNoPod,
    RestartsContainers,
    SticksPods,
    FailsCalls,
}

pub const DEFECTS: [Defect; 7] = [
    Defect::FailsToInstall,
    Defect::CrashesLater,
    Defect::TakesTheNodeDown,
    Defect::StartsNoPod,
    Defect::RestartsContainers,
    Defect::SticksPods,
    Defect::FailsCalls,
];

#[derive(Clone, Copy, PartialEq)]
pub enum Outage {
    /// Nothing runs there, or nothing gets through.
    Silent,
    /// The node is not Ready, and its installer and its revert timer work.
    Sick,
}

type Proxy = Option<(String, Mode)>;

#[derive(Default)]
pub struct Host {
    pub view: NodeView,
    pub proxy: Proxy,
    /// What a revert goes back to, during a trial.
    saved: Option<Proxy>,
    work_ends: Option<i64>,
    is_restarting: bool,
    pub restarts: usize,
    pub outage: Option<(Outage, i64)>,
    deleted_at: Option<i64>,
    /// With the time from which it has had it.
    defect: Option<(Defect, i64)>,
    /// It refuses every installation.
    pub is_unfit: bool,
    pub is_unreadable: bool,
    /// It never comes back from a restart of its kubelet.
    pub is_fragile: bool,
    /// Its crashing workloads, and until when each shows.
    crashes: Vec<(String, i64)>,
    calls: Calls,
    error_share: f64,
}

pub struct Fleet {
    pub rng: Rng,
    pub now: i64,
    pub hosts: BTreeMap<String, Host>,
    pub state: Option<State>,
    pub intent: Intent,
    pub is_noisy: bool,
    /// The installer that is bad, and the stage from which it shows on the nodes that get it.
    pub bad: Option<(String, Defect, usize)>,
    /// The controller is killed in the middle of its writes at each change of phase or step.
    pub kills: bool,
    /// The most kubelets that the rollout has had restarting at once.
    pub most_restarting: usize,
    pub is_busy: bool,
    pub writes: usize,
    pods: BTreeMap<String, (String, TestPod)>,
    readings: Option<Readings>,
    joined: usize,
}

fn at(seconds: i64) -> Timestamp {
    Timestamp::UNIX_EPOCH + SignedDuration::from_secs(seconds)
}

impl Fleet {
    pub fn new(seed: u64, nodes: usize, intent: Intent) -> Self {
        let mut fleet = Self {
            rng: Rng::with_seed(seed),
            now: 1_000_000,
            hosts: BTreeMap::new(),
            state: None,
            intent,
            is_noisy: false,
            bad: None,
            kills: false,
            most_restarting: 0,
            is_busy: false,
            writes: 0,
            pods: BTreeMap::new(),
            readings: None,
            joined: 0,
        };
        for _ in 0..nodes {
            let host = fleet.join();
            host.view.taints.clear();
            host.view.ready_changed = Timestamp::UNIX_EPOCH;
        }
        fleet
    }

    /// From now on 1% of the nodes are down, 5% are replaced each hour, and applications crash.
    pub fn with_noise(mut self) -> Self {
        self.is_noisy = true;
        for _ in 0..2 * MEAN_OUTAGE / TICK {
            self.now += TICK;
            self.make_noise();
        }
        self
    }

    pub fn join(&mut self) -> &mut Host {
        let name = format!("n{:04}", self.joined);
        self.joined += 1;
        let view = NodeView {
            name: name.clone(),
            labels: [("kubernetes.io/os".into(), "linux".into())].into(),
            taints: vec![Taint {
                key: STARTUP_TAINT.into(),
                ..Taint::default()
            }],
            ready: true,
            ready_changed: at(self.now),
            ..NodeView::default()
        };
        // Some nodes have always had a container in a crash loop, or a runtime that fails many calls.
        let crash_loop = (self.rng.f64() < 0.1).then(|| (format!("loop-{name}"), i64::MAX));
        let error_share = if self.rng.f64() < 0.02 { 0.1 } else { 0.003 };
        let host = Host {
            view,
            crashes: crash_loop.into_iter().collect(),
            calls: Calls {
                total: 100_000,
                failed: (100_000.0 * error_share) as u64,
                kubelet_started: 0,
            },
            error_share,
            ..Host::default()
        };
        self.hosts.entry(name).or_insert(host)
    }

    pub fn host(&mut self, index: usize) -> &mut Host {
        self.hosts.get_mut(&format!("n{index:04}")).unwrap()
    }

    pub fn state(&self) -> &State {
        self.state.as_ref().unwrap()
    }

    pub fn run_for(&mut self, seconds: i64) {
        (0..seconds / TICK).for_each(|_| self.tick());
    }

    #[track_caller]
    pub fn run_until(&mut self, what: &str, mut holds: impl FnMut(&Self) -> bool) {
        for _ in 0..24 * 3600 / TICK {
            self.tick();
            if holds(self) {
                return;
            }
        }
        panic!(
            "a day has passed, and not: {what}. {}",
            self.state().summary()
        );
    }

    pub fn tick(&mut self) {
        self.now += TICK;
        self.make_noise();
        let stage = self.state.as_ref().map_or(0, |state| state.stage);
        let bad = self.bad.as_ref().filter(|(_, _, from)| stage >= *from);
        for host in self.hosts.values_mut() {
            host.run(self.now, bad, &mut self.rng);
        }
        let restarting = self
            .hosts
            .values()
            .filter(|host| host.is_restarting)
            .count();
        self.most_restarting = self.most_restarting.max(restarting);
        let hosts = &self.hosts;
        self.pods.retain(|_, (node, pod)| {
            let Some(host) = hosts.get(node) else {
                return false;
            };
            pod.ready |= host.view.ready && !host.has(Defect::StartsNoPod);
            pod.deleted.is_none() || !host.view.ready
        });
        // Its own writes wake the controller again.
        if self.reconcile() {
            self.reconcile();
        }
    }

    fn make_noise(&mut self) {
        let now = self.now;
        let per_tick = |events_per_hour: f64| events_per_hour * TICK as f64 / 3600.0;
        // Now and then someone deploys an application that crashes on a third of the nodes.
        let bad_release = self.is_noisy && self.rng.f64() < per_tick(0.5);
        for host in self.hosts.values_mut() {
            let rng = &mut self.rng;
            host.outage.take_if(|(_, ends)| *ends <= now);
            if self.is_noisy && host.deleted_at.is_none() {
                if rng.f64() < 0.01 * TICK as f64 / MEAN_OUTAGE as f64 {
                    let kind = if rng.f64() < 0.3 {
                        Outage::Sick
                    } else {
                        Outage::Silent
                    };
                    host.outage = Some((kind, now + rng.i64(60..2 * MEAN_OUTAGE - 60)));
                }
                if rng.f64() < per_tick(0.05) {
                    // A scale-down announces itself, and a spot node just stops.
                    host.deleted_at = Some(now + 120);
                    host.view.leaving = rng.bool();
                    if !host.view.leaving {
                        host.outage = Some((Outage::Silent, i64::MAX));
                    }
                }
                if rng.f64() < per_tick(0.3) {
                    host.crashes
                        .push((format!("app-{}", rng.u32(..)), now + 600));
                }
                if bad_release && rng.f64() < 0.3 {
                    host.crashes.push((format!("release-{now}"), now + 1800));
                }
            }
            let ready = host.outage.is_none() && !host.has(Defect::TakesTheNodeDown);
            if ready != host.view.ready {
                host.view.ready = ready;
                host.view.ready_changed = at(now);
            }
        }
        let before = self.hosts.len();
        self.hosts
            .retain(|_, host| host.deleted_at.is_none_or(|at| at > now));
        for _ in self.hosts.len()..before {
            self.join();
        }
    }

    /// Returns whether it wrote to a node.
    fn reconcile(&mut self) -> bool {
        let pods = self
            .pods
            .iter()
            .map(|(name, (_, pod))| (name.clone(), pod.clone()));
        let readings = self.readings.take();
        let world = World {
            now: at(self.now),
            state: self.state.as_ref(),
            nodes: self.hosts.values().map(|host| &host.view).collect(),
            test_pods: &pods.collect(),
            readings: readings.as_ref(),
        };
        let mut plan = plan(&self.intent, &world);
        let place = |state: &Option<State>| {
            let state = state.as_ref()?;
            Some((
                state.phase,
                state.stage,
                state
                    .baseline
                    .as_ref()
                    .is_some_and(|it| it.canaries.is_empty()),
            ))
        };
        let is_unlucky =
            !plan.writes.is_empty() && self.soak_is_not_running() && self.rng.f64() < 0.01;
        let is_killed = self.kills && (place(&plan.state) != place(&self.state) || is_unlucky);
        self.writes += plan.writes.len() + usize::from(plan.state != self.state);
        self.is_busy = plan.busy || !plan.writes.is_empty();
        self.state = plan.state;
        if is_killed {
            plan.writes.retain(|_| self.rng.bool());
            self.state = self
                .state
                .take()
                .map(|state| state.driven_by(self.rng.u32(1..)));
        }
        for write in &plan.writes {
            let view = &mut self.hosts.get_mut(&write.name).unwrap().view;
            view.marks = write.marks.clone();
            view.taints.retain(|_| !write.remove_taint);
        }
        if is_killed {
            return true;
        }
        for (name, (_, pod)) in &mut self.pods {
            if !plan.test_pods.contains_key(name) {
                pod.deleted.get_or_insert(at(self.now));
            }
        }
        for (name, node) in plan.test_pods {
            let pod = TestPod {
                created: at(self.now),
                ..TestPod::default()
            };
            self.pods.entry(name).or_insert((node, pod));
        }
        let read = |name: &String| (name.clone(), self.hosts[name].read(self.now));
        self.readings = (!plan.measure.is_empty()).then(|| Readings {
            began: at(self.now),
            nodes: plan.measure.iter().map(read).collect(),
        });
        !plan.writes.is_empty()
    }

    fn soak_is_not_running(&self) -> bool {
        let baseline = self
            .state
            .as_ref()
            .and_then(|state| state.baseline.as_ref());
        baseline.is_none_or(|baseline| baseline.soak_began.is_none())
    }
}

impl Host {
    fn has(&self, defect: Defect) -> bool {
        self.defect.is_some_and(|(own, _)| own == defect)
    }

    fn read(&self, now: i64) -> Result<Reading, String> {
        if self.is_unreadable || !self.view.ready {
            return Err("no answer".into());
        }
        let showing = self.crashes.iter().filter(|(_, until)| *until > now);
        let mut reading = Reading {
            calls: Some(self.calls),
            ..Reading::default()
        };
        reading.troubles.restarting = showing.map(|(name, _)| name.clone()).collect();
        let workloads =
            || -> BTreeSet<_> { (0..12).map(|n| format!("{}-{n}", self.view.name)).collect() };
        if self.has(Defect::RestartsContainers) {
            reading.troubles.restarting.extend(workloads());
        } else if self.has(Defect::SticksPods) {
            reading.troubles.stuck = workloads();
        }
        Ok(reading)
    }

    /// One tick of the kubelet, the revert timer and the installer.
    fn run(&mut self, now: i64, bad: Option<&(String, Defect, usize)>, rng: &mut Rng) {
        let share = if self.has(Defect::FailsCalls) {
            0.5
        } else {
            self.error_share
        };
        self.calls.total += 100;
        self.calls.failed += (100.0 * share + rng.f64()) as u64;
        if matches!(self.outage, Some((Outage::Silent, _))) {
            // A restart that the outage has cut short has happened.
            self.is_restarting = false;
            return;
        }
        let max = self.view.marks.max_mode().unwrap_or(Mode::Force);
        for (_, mode) in self.proxy.iter_mut().chain(self.saved.iter_mut().flatten()) {
            *mode = max.min(*mode);
        }
        if self.saved.is_some() && self.view.marks.mode().is_some() {
            let is_down = !self.view.ready && at(now - REVERT_AFTER) >= self.view.ready_changed;
            let has_crashed =
                matches!(self.defect, Some((Defect::CrashesLater, since)) if now > since + 200);
            if is_down || has_crashed {
                self.revert();
                let blame = if has_crashed {
                    Blame::Version
                } else {
                    Blame::Unclear
                };
                return self.report(Progress::Failed, blame);
            }
        }
        let marks = &self.view.marks;
        let Some(desired) = &marks.desired else {
            return;
        };
        if let Some(report) = marks.answer().filter(|_| marks.is_answered()) {
            if report.desired != *desired {
                self.report(report.progress, report.blame);
            }
        } else if marks.progress() == Some(Progress::Working) {
            if self.work_ends <= Some(now) {
                self.finish(now, bad);
            }
        } else if marks.change.held {
            self.report(Progress::Waiting, Blame::Version);
        } else {
            let will_have_a_proxy = match desired.goal {
                Goal::Install(_) => !self.is_unfit,
                Goal::Revert => self.saved.as_ref().unwrap_or(&self.proxy).is_some(),
                _ => false,
            };
            self.is_restarting = will_have_a_proxy != self.proxy.is_some();
            self.restarts += usize::from(self.is_restarting);
            self.work_ends = Some(now + rng.i64(5..30));
            self.report(Progress::Working, Blame::Version);
        }
    }

    fn finish(&mut self, now: i64, bad: Option<&(String, Defect, usize)>) {
        if std::mem::take(&mut self.is_restarting) && self.is_fragile {
            self.outage = Some((Outage::Silent, i64::MAX));
            return;
        }
        let desired = self.view.marks.desired.clone().unwrap();
        match desired.goal {
            Goal::Install(_) if self.is_unfit => return self.report(Progress::Failed, Blame::Node),
            Goal::Install(mode) => {
                let old = self.proxy.replace((desired.installer.clone(), mode));
                self.saved = desired.trial.then(|| self.saved.take().unwrap_or(old));
                let bad = bad.filter(|(installer, ..)| *installer == desired.installer);
                self.defect = bad.map(|(_, defect, _)| (*defect, now));
                if self.has(Defect::FailsToInstall) {
                    self.revert();
                    return self.report(Progress::Failed, Blame::Version);
                }
            }
            Goal::Revert => self.revert(),
            _ => {
                self.saved = Some(None);
                self.revert();
            }
        }
        self.report(Progress::Done, Blame::Version);
    }

    fn revert(&mut self) {
        self.proxy = self.saved.take().unwrap_or(self.proxy.take());
        self.defect = None;
        self.is_restarting = false;
    }

    /// What config management does when it puts the kubelet's endpoint back.
    pub fn drift(&mut self) {
        self.proxy = None;
        self.report(Progress::Drifted, Blame::Version);
    }

    fn report(&mut self, progress: Progress, blame: Blame) {
        let marks = &mut self.view.marks;
        marks.report = Some(Report {
            format: 1,
            desired: marks.desired.clone().unwrap(),
            attempt: marks.change.attempt,
            binary: String::new(),
            progress,
            blame,
            message: format!("{progress:?}"),
        });
    }
}

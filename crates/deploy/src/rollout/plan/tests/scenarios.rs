//! One event at a time, on a fleet with no noise.

use super::fleet::{Defect, Fleet, Outage};
use super::{Intent, Phase, Spec, spec};
use crate::rollout::node_status::progress;
use planner::model::Mode;

const FOR_EVER: Option<(Outage, i64)> = Some((Outage::Silent, i64::MAX));

fn begin(nodes: usize, spec: &Spec) -> Fleet {
    Fleet::new(1, nodes, Intent::Declared(spec.clone()))
}

fn installed(nodes: usize, spec: &Spec) -> Fleet {
    let mut fleet = begin(nodes, spec);
    assert_eq!(fleet.settle(), Phase::Done);
    fleet
}

fn soak_at(fleet: &mut Fleet, stage: usize) {
    fleet.run_until("the soak begins", |it| {
        let baseline = it.state().baseline.as_ref();
        it.state().stage == stage && baseline.is_some_and(|it| it.soak_began.is_some())
    });
}

fn observing(spec: &Spec) -> Spec {
    Spec {
        modes: vec![Mode::Observe],
        ..spec.clone()
    }
}

fn repairing(fleet: &Fleet) -> usize {
    let proxies = fleet.hosts.values().filter_map(|host| host.proxy.as_ref());
    proxies.filter(|(_, mode)| *mode > Mode::Observe).count()
}

#[test]
fn a_lower_mode_reaches_every_node_at_once_and_no_rollback_restores_the_higher() {
    let old = spec("a:1");
    let new = spec("a:2");
    for phase in [
        Phase::Done,
        Phase::Running,
        Phase::Paused,
        Phase::RollingBack,
        Phase::RolledBack,
    ] {
        let mut fleet = installed(60, &old);
        let mut declared = &old;
        if phase != Phase::Done {
            declared = &new;
            fleet.declare(&new);
            fleet.bad = Some((new.installer(), Defect::RestartsContainers, 3));
            soak_at(&mut fleet, 2);
            if phase == Phase::Paused {
                fleet.state.as_mut().unwrap().phase = phase;
            }
            fleet.run_until("the phase", |it| it.state().phase == phase);
        }
        fleet.host(7).is_unreadable = true;
        fleet.declare(&observing(declared));
        fleet.run_for(20);
        assert_eq!(repairing(&fleet), 0, "{phase:?}");
        if phase != Phase::Paused {
            fleet.run_until("it is at rest", |it| {
                assert_eq!(repairing(it), 0, "{phase:?}");
                it.state().phase.is_over() && !it.is_busy
            });
            assert_eq!(fleet.running(&observing(&old)), 60, "{phase:?}");
        }
        if phase.is_over() {
            assert_eq!(fleet.state().phase, phase, "it begins no rollout");
        }
    }
}

#[test]
fn a_higher_mode_goes_through_the_steps() {
    let spec = spec("a:1");
    let mut fleet = installed(30, &spec);
    fleet.declare(&observing(&spec));
    fleet.settle();
    fleet.declare(&spec);
    soak_at(&mut fleet, 0);
    assert_eq!(repairing(&fleet), 1);
    assert_eq!((fleet.settle(), repairing(&fleet)), (Phase::Done, 30));
    assert!(fleet.hosts.values().all(|host| host.restarts == 1));
}

#[test]
fn a_new_soak_or_new_steps_during_a_run_restart_no_kubelet_twice() {
    let mut spec = spec("a:1");
    let mut fleet = begin(40, &spec);
    soak_at(&mut fleet, 2);
    spec.soak_seconds = 900;
    fleet.declare(&spec);
    fleet.tick();
    assert_eq!(fleet.state().stage, 2);
    spec.steps = ["2", "75%", "100%"]
        .map(|step| step.parse().unwrap())
        .into();
    fleet.declare(&spec);
    soak_at(&mut fleet, 1);
    assert_eq!(fleet.with_a_proxy(), 30);
    assert_eq!(fleet.settle(), Phase::Done);
    assert!(fleet.hosts.values().all(|host| host.restarts == 1));
}

#[test]
fn a_new_version_during_a_run_takes_the_old_trial_back_a_batch_at_a_time() {
    let [mut first, mut second] = ["a:1", "a:2"].map(spec);
    first.batch = 3;
    second.batch = 3;
    let mut fleet = begin(40, &first);
    soak_at(&mut fleet, 2);
    fleet.host(3).outage = FOR_EVER;
    fleet.declare(&second);
    soak_at(&mut fleet, 0);
    assert_eq!((fleet.running(&first), fleet.running(&second)), (1, 1));
    assert_eq!(fleet.settle(), Phase::Done);
    fleet.host(3).outage = None;
    fleet.run_for(300);
    assert_eq!((fleet.running(&second), fleet.most_restarting), (40, 3));
}

#[test]
fn the_old_values_end_a_rollback_with_no_new_steps() {
    let [old, new] = ["a:1", "a:2"].map(spec);
    let mut fleet = installed(10, &old);
    fleet.bad = Some((new.installer(), Defect::FailsToInstall, 0));
    fleet.declare(&new);
    assert_eq!(fleet.settle(), Phase::RolledBack);
    fleet.join();
    fleet.settle();
    assert_eq!(
        fleet.running(&old),
        11,
        "a new node gets the version that has passed"
    );
    fleet.declare(&old);
    fleet.tick();
    assert_eq!(fleet.state().phase, Phase::Done);
}

#[test]
fn dead_nodes_hold_up_no_removal_and_return_within_the_batch() {
    let mut spec = spec("a:1");
    spec.batch = 2;
    let mut fleet = installed(20, &spec);
    (0..6).for_each(|index| fleet.host(index).outage = FOR_EVER);
    fleet.intent = Intent::Withdrawn(spec.pace());
    fleet.settle();
    assert_eq!(fleet.with_a_proxy(), 6);
    assert_eq!(progress(&fleet.host(0).view), Some("unreachable"));
    (0..6).for_each(|index| fleet.host(index).outage = None);
    fleet.run_for(600);
    assert_eq!(
        (
            fleet.with_a_proxy(),
            fleet.labelled(),
            fleet.most_restarting
        ),
        (0, 0, 2)
    );
}

#[test]
fn a_batch_that_does_not_come_back_stops_the_rest_and_says_so() {
    let mut spec = spec("a:1");
    spec.batch = 2;
    let mut fleet = installed(20, &spec);
    fleet
        .hosts
        .values_mut()
        .for_each(|host| host.is_fragile = true);
    fleet.intent = Intent::Withdrawn(spec.pace());
    fleet.run_for(3600);
    assert_eq!(fleet.hosts.values().filter(|it| !it.view.ready).count(), 2);
    assert!(
        fleet
            .state()
            .summary()
            .ends_with("mend or delete n0000, n0001")
    );
}

#[test]
fn a_lost_canary_is_replaced_and_its_step_soaked_again() {
    let spec = spec("a:1");
    let mut fleet = begin(20, &spec);
    soak_at(&mut fleet, 0);
    fleet.run_for(500);
    fleet.hosts.remove("n0000");
    fleet.run_for(500);
    assert_eq!((fleet.state().stage, fleet.with_a_proxy()), (0, 1));
    assert_eq!(fleet.settle(), Phase::Done);
}

#[test]
fn canaries_that_cannot_be_read_pass_no_step() {
    let mut fleet = begin(20, &spec("a:1"));
    soak_at(&mut fleet, 0);
    fleet.host(0).is_unreadable = true;
    fleet.run_for(3600);
    assert_eq!(fleet.state().stage, 0);
    assert_eq!(fleet.state().stalled.as_deref(), Some("no answer"));
    fleet.host(0).is_unreadable = false;
    assert_eq!(
        (fleet.settle(), &fleet.state().stalled),
        (Phase::Done, &None)
    );
}

#[test]
fn unfit_nodes_are_named_and_stop_neither_the_steps_nor_the_new_nodes() {
    let spec = spec("a:1");
    let mut fleet = begin(20, &spec);
    fleet.host(0).is_unfit = true;
    assert_eq!((fleet.settle(), fleet.running(&spec)), (Phase::Done, 19));
    assert_eq!(progress(&fleet.host(0).view), Some("failed"));
    (0..60).for_each(|index| fleet.join().is_unfit = index < 15);
    fleet.run_until("no node is tainted", |it| {
        let is_early = |host: &&super::fleet::Host| {
            host.view.taints.is_empty() && host.proxy.is_none() && !host.is_unfit
        };
        assert_eq!(it.hosts.values().filter(is_early).count(), 0);
        it.hosts.values().all(|host| host.view.taints.is_empty())
    });
    assert_eq!(fleet.running(&spec), 64);
}

#[test]
fn a_pool_with_no_fit_node_stands_still() {
    let mut fleet = begin(3, &spec("a:1"));
    fleet.hosts.values_mut().for_each(|it| it.is_unfit = true);
    fleet.run_for(3600);
    assert_eq!(fleet.state().phase, Phase::Running);
    assert!(fleet.state().stalled.is_some());
}

#[test]
fn drift_is_repaired_once_a_day_and_reported_meanwhile() {
    let spec = spec("a:1");
    let mut fleet = installed(30, &spec);
    fleet.hosts.values_mut().for_each(|host| host.drift());
    fleet.settle();
    assert_eq!((fleet.running(&spec), fleet.most_restarting), (30, 10));
    fleet.host(0).drift();
    fleet.run_for(23 * 3600);
    assert_eq!(progress(&fleet.host(0).view), Some("drifted"));
    fleet.run_for(2 * 3600);
    assert_eq!((fleet.running(&spec), fleet.host(0).restarts), (30, 3));
}

#[test]
fn a_fleet_at_rest_is_not_written_to_and_a_share_stays_a_share() {
    let mut spec = spec("a:1");
    spec.steps.pop();
    let mut fleet = installed(20, &spec);
    fleet.host(0).outage = FOR_EVER;
    let writes = fleet.writes;
    fleet.run_for(3600);
    assert_eq!((fleet.writes, fleet.running(&spec)), (writes, 10));
}

#[test]
fn a_node_that_leaves_the_pool_loses_the_proxy() {
    let mut spec = spec("a:1");
    spec.selector = "!out".parse().unwrap();
    let mut fleet = installed(5, &spec);
    fleet
        .host(2)
        .view
        .labels
        .insert("out".into(), String::new());
    fleet.settle();
    assert_eq!((fleet.with_a_proxy(), fleet.labelled()), (4, 4));
}

//! Whole rollouts under the noise of a real fleet. In every other run the controller is killed at each step.

use super::fleet::{DEFECTS, Fleet};
use super::{Intent, Phase, Spec, spec};
use planner::model::Mode;

fn start(seed: u64, nodes: usize, spec: &Spec) -> Fleet {
    let mut fleet = Fleet::new(seed, nodes, Intent::Declared(spec.clone())).with_noise();
    fleet.kills = seed % 2 == 1;
    fleet
}

/// Lets every outage end, so that the nodes that were down must be finished too.
fn calm_down(fleet: &mut Fleet) {
    fleet.is_noisy = false;
    fleet.run_until("every node is back", |it| {
        it.hosts
            .values()
            .all(|host| host.view.ready && !host.view.leaving)
    });
    fleet.tick();
    fleet.settle();
}

fn a_good_version_reaches_every_node_and_leaves_again(seed: u64, nodes: usize, spec: &Spec) {
    let mut fleet = start(seed, nodes, spec);
    fleet.run_until("it is over", |it| it.state().phase.is_over());
    assert_eq!(fleet.state().reason, None, "seed {seed}");
    calm_down(&mut fleet);
    assert_eq!(fleet.running(spec), nodes, "seed {seed}");
    let is_open = |view: &crate::rollout::node::NodeView| {
        view.marks.is_on_trial() || view.has_startup_taint()
    };
    assert!(
        !fleet.hosts.values().any(|host| is_open(&host.view)),
        "seed {seed}"
    );

    fleet.is_noisy = true;
    fleet.intent = Intent::Withdrawn(spec.pace());
    fleet.settle();
    calm_down(&mut fleet);
    assert_eq!(
        (fleet.with_a_proxy(), fleet.labelled()),
        (0, 0),
        "seed {seed}"
    );
    assert!(
        (1..=spec.batch).contains(&fleet.most_restarting),
        "seed {seed}: {}",
        fleet.most_restarting
    );
}

fn a_bad_version_stops_where_it_shows(seed: u64, nodes: usize, spec: &Spec, stage: usize) {
    let defect = DEFECTS[seed as usize % DEFECTS.len()];
    let case = format!("seed {seed}, {defect:?} from stage {stage}");
    let mut fleet = start(seed, nodes, spec);
    fleet.bad = Some((spec.installer(), defect, stage));
    fleet.run_until(&case, |it| it.state().phase.is_over());
    let state = fleet.state();
    assert_eq!(
        (state.phase, state.stage),
        (Phase::RolledBack, stage),
        "{case}: {:?}",
        state.reason
    );
    calm_down(&mut fleet);
    assert_eq!((fleet.with_a_proxy(), fleet.labelled()), (0, 0), "{case}");
    assert!(
        fleet.most_restarting <= spec.batch,
        "{case}: {}",
        fleet.most_restarting
    );
}

#[test]
fn small_fleets_with_any_batch() {
    for seed in 0..100 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut spec = spec("a:1");
        spec.batch = rng.usize(1..=10);
        if rng.bool() {
            spec.modes = vec![Mode::Observe, Mode::Repair];
        }
        let nodes = rng.usize(20..50);
        a_good_version_reaches_every_node_and_leaves_again(seed, nodes, &spec);
        a_bad_version_stops_where_it_shows(seed, nodes, &spec, rng.usize(..spec.stages().len()));
    }
}

#[test]
#[ignore = "it takes minutes"]
fn a_thousand_nodes() {
    let spec = spec("a:1");
    for seed in 0..100 {
        a_good_version_reaches_every_node_and_leaves_again(seed, 1000, &spec);
        a_bad_version_stops_where_it_shows(seed, 1000, &spec, seed as usize / 2 % 4);
    }
}

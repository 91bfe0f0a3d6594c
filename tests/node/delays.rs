//! Frees one pod at a time on an otherwise idle node, and notes how long each took for `benches/run`. No time is judged.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::drills::{self, Drill, Fate};
use crate::support::node;
use crate::support::pod::Pod;
use crate::support::runner::Scenario;

pub fn every_drill_that_goes() -> Vec<Scenario> {
    // One takes its own time, and the other has ended before it is deleted.
    let is_timed = |drill: &Drill| !["slow_shutdown", "job_completes"].contains(&drill.name);
    let goes = |drill: &Drill| matches!(drill.fate, Fate::Healthy | Fate::Repaired);
    drills::judged(drills::all().filter(goes).filter(is_timed), timed)
}

fn timed(fate: Fate, pod: Pod) {
    let began = Instant::now();
    pod.delete();
    // The usual waits poll too seldom for this.
    while pod.object().is_some() && began.elapsed() < Duration::from_secs(60) {
        sleep(Duration::from_millis(50));
    }
    node::note(&format!(
        "delay: | {} | {fate:?} | {:.1} s |",
        pod.name,
        began.elapsed().as_secs_f64()
    ));
    pod.await_gone();
}

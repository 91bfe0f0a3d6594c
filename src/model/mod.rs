//! The types for what is known about the node and what may be done to it. It does no I/O, and imports no other module.

mod action;
mod evidence;
mod exposure;
mod finding;
mod folder;
mod inspection;
mod inspection_due;
mod known;
mod layout;
mod mount;
mod pod;
mod policy;
mod runtime;
mod snapshot;
mod static_pod;
mod task;
mod text;
mod timing;
mod waits;

pub use action::*;
pub use evidence::*;
pub use exposure::{Exposure, exposures};
pub use finding::{Cause, Finding, FindingKey, Outcome, Remedy, Verdict};
pub use folder::*;
pub use inspection::{Blocked, Holder, Inspected, Inspection, Namespace};
pub use inspection_due::needs_inspection_from;
pub use known::Known;
pub use layout::*;
pub use mount::{Device, Mount, MountId, MountTable, with_their_slaves};
pub use pod::*;
pub use policy::{Actor, Labels, Mode, PodRules, PodSelector, Policy, Repair};
pub use runtime::Runtime;
pub use snapshot::*;
pub use task::*;
pub use text::{NodePath, fingerprint, is_plain_word, printable};
pub use timing::*;
pub use waits::*;

/// The same cases on every run.
#[cfg(test)]
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}

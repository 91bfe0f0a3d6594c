//! What is known about the node and what may be done to it. No I/O.

mod policy;

pub use policy::{Mode, Policy, Repair};

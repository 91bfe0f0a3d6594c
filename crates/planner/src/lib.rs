//! Turns a snapshot of a node into findings and their remedies. It reads nothing and changes nothing.

pub mod faults;
pub mod model;

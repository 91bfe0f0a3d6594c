//! What keeps one object from going, as far as the API tells.

pub mod admission;
pub mod diagnosed;
pub mod finalizer;
pub mod node;
pub mod pod;

use jiff::Timestamp;

use crate::kubectl::Kubectl;
use admission::Admission;
use node::Nodes;

/// What is known beside a pod itself.
pub struct Surroundings<'a> {
    pub nodes: &'a Nodes,
    pub admission: &'a Admission,
    pub kubectl: &'a Kubectl,
    pub now: Timestamp,
}

//! Putting the proxy on nodes, keeping it alive there, and taking it off again.

pub mod doctor;
mod files;
mod health;
pub mod install;
mod kubelet;
pub mod rollout;
pub mod service;
mod systemctl;

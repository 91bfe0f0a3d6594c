//! Puts the proxy on this host, checks it there, and takes it off again.
//!
//! It writes the kubelet's config files and systemd units, and restarts both services. It touches no pod.

pub mod doctor;
mod health;
pub mod install;
pub mod installer;
mod systemctl;

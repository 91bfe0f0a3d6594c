//! Packages, the service, installation and rollouts, on nodes that run systemd as PID 1. Needs root.

mod canary;
mod doctor;
mod harness;
mod install;
mod packages;
mod service;

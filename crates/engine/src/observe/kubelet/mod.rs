//! Reads what the kubelet knows of a pod: where it came from, whether it may be starting, and what has failed.

mod events;
pub(super) mod origin;
pub(super) mod reports;
pub(super) mod unseen_start;

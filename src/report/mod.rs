//! Events, metrics and text.

pub mod metrics;

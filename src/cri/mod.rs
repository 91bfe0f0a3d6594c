//! CRI messages and the runtime client.

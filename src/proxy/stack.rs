//! The layers that a call passes, top to bottom.

use tower::ServiceBuilder;

use super::Next;
use super::upstream::upstream;
use crate::config::Settings;

pub fn stack(settings: &Settings) -> Next {
    ServiceBuilder::new().service(relay_only(settings))
}

/// Passes every call on as it came.
pub fn relay_only(settings: &Settings) -> Next {
    upstream(&settings.runtime_socket, &settings.listen)
}

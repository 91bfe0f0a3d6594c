//! The fixed waits, which follow from how the kubelet and the runtimes behave.

use std::time::Duration;

/// How long the kubelet is left to unmount a finished pod's volumes. It tries three times within it, and again 0.6 s later.
pub const UNMOUNT_TRIES: Duration = Duration::from_secs(1);
/// A runtime unmounts a dead container's rootfs within this, unless something holds it.
pub const ROOTFS_UNMOUNT: Duration = Duration::from_millis(200);
/// The kubelet removes a deleted pod's folder at its next housekeeping, which runs every 2 s.
pub const HOUSEKEEPING: Duration = Duration::from_secs(3);
/// How long past its time a pod counts as stuck.
pub const STUCK_AFTER: Duration = Duration::from_secs(10);
/// The kubelet sends a stop that has failed again within this.
pub const STOP_RETRY: Duration = Duration::from_secs(20);
/// The same for an unmount, whose retries back off to just over two minutes.
pub const UNMOUNT_RETRY: Duration = Duration::from_secs(130);
/// How long a mount or shim that was found hung is taken to be so, since asking again costs the full wait.
pub const HUNG_LASTS: Duration = Duration::from_secs(5);

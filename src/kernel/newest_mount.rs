//! Tells in microseconds whether anything was mounted, where reading the table takes milliseconds.
#![allow(unsafe_code)]

use nix::libc::{c_long, syscall};

/// The same on every architecture.
const SYS_LISTMOUNT: c_long = 458;
const WHOLE_NAMESPACE: u64 = u64::MAX;
const NEWEST_FIRST: u32 = 1;

/// The kernel's `mnt_id_req`.
#[repr(C)]
struct Request {
    size: u32,
    spare: u32,
    below: u64,
    after: u64,
}

/// The unique ID of this namespace's newest mount. These IDs only grow. None before Linux 6.11.
pub fn newest_mount() -> Option<u64> {
    let request = Request { size: size_of::<Request>() as u32, spare: 0, below: WHOLE_NAMESPACE, after: 0 };
    let mut id = 0u64;
    // SAFETY: the kernel reads one request and writes at most one ID, and both live through the call.
    let listed = unsafe { syscall(SYS_LISTMOUNT, &raw const request, &raw mut id, 1usize, NEWEST_FIRST) };
    (listed == 1).then_some(id)
}

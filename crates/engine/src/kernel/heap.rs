//! glibc gives each thread a heap of its own, and keeps what was freed there. After a busy spell that is most of the
//! proxy's memory.
#![allow(unsafe_code)]

/// Call it before any thread starts. Free pages then wait for [`return_free_pages`], or each buffer of a large reply would
/// be mapped anew.
pub fn share_between_threads() {
    #[cfg(target_env = "gnu")]
    for (limit, value) in [
        (nix::libc::M_ARENA_MAX, 1),
        (nix::libc::M_MMAP_THRESHOLD, 1 << 20),
        (nix::libc::M_TRIM_THRESHOLD, 16 << 20),
    ] {
        // SAFETY: it sets one of the allocator's limits, and takes no pointer.
        unsafe { nix::libc::mallopt(limit, value) };
    }
}

pub fn return_free_pages() {
    // SAFETY: it takes no pointer, and locks the heap itself.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::malloc_trim(0)
    };
}

//! glibc gives each thread a heap of its own, and keeps what was freed there. After a busy spell that is most of the
//! proxy's memory.
#![allow(unsafe_code)]

/// Call it before any thread starts.
pub fn share_between_threads() {
    // SAFETY: it sets one of the allocator's limits, and takes no pointer.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1)
    };
}

pub fn return_free_pages() {
    // SAFETY: it takes no pointer, and locks the heap itself.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::malloc_trim(0)
    };
}

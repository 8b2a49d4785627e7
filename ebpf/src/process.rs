//! The process's own privileges and memory.

use rustix::thread::{CapabilitySet, capabilities};

/// The capabilities that the calling thread needs and lacks, by name. `xdp` adds the filter's.
pub fn missing_capabilities(xdp: bool) -> Vec<&'static str> {
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let or_admin = |capability| capability | CapabilitySet::SYS_ADMIN;
    [
        (true, CapabilitySet::NET_ADMIN, "CAP_NET_ADMIN"),
        (true, CapabilitySet::NET_RAW, "CAP_NET_RAW"),
        (xdp, or_admin(CapabilitySet::BPF), "CAP_BPF"),
        // Without it the verifier refuses variable offsets into a frame.
        (xdp, or_admin(CapabilitySet::PERFMON), "CAP_PERFMON"),
    ]
    .into_iter()
    .filter(|&(needed, any_of, _)| needed && !held.intersects(any_of))
    .map(|(_, _, name)| name)
    .collect()
}

/// Stops glibc from raising, after each large allocation, the size at which it frees to the kernel.
/// Otherwise loading one large config would leave its working memory resident for good.
pub fn keep_heap_small() {
    #[cfg(target_env = "gnu")]
    for setting in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: mallopt takes integers, and locks the allocator itself.
        unsafe { libc::mallopt(setting, 256 << 10) };
    }
}

/// Gives freed heap memory back to the kernel, which glibc is slow to do by itself.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim has no preconditions and takes the allocator's locks.
    unsafe {
        libc::malloc_trim(0);
    }
}

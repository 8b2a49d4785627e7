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

/// Gives freed heap memory back to the kernel, which glibc is slow to do by itself.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim has no preconditions and takes the allocator's locks.
    unsafe {
        libc::malloc_trim(0);
    }
}

//! This process's privileges and memory, and other processes' use of AF_XDP.

use std::fs::{self, DirEntry};
use std::path::Path;

use rustix::fs::getxattr;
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

/// The other processes of this network namespace that have an AF_XDP socket, as far as they can be
/// seen. It reads every descriptor of theirs, so call it seldom.
pub fn other_xdp_users() -> Vec<String> {
    let namespace = |process: &Path| fs::read_link(process.join("ns/net")).ok();
    let own = namespace(Path::new("/proc/self"));
    let is_xdp = |descriptor: DirEntry| {
        let (path, mut protocol) = (descriptor.path(), [0; 32]);
        // Following any other link could wait on a dead file system.
        fs::read_link(&path).is_ok_and(|file| file.to_string_lossy().starts_with("socket:"))
            && getxattr(&path, "system.sockprotoname", &mut protocol).is_ok()
            && protocol.starts_with(b"XDP\0")
    };
    let describe = |process: DirEntry| {
        let pid: u32 = process.file_name().to_str()?.parse().ok()?;
        let path = process.path();
        let mut descriptors = fs::read_dir(path.join("fd")).ok()?.flatten();
        let uses = pid != std::process::id() && namespace(&path) == own && descriptors.any(is_xdp);
        let name = fs::read_to_string(path.join("comm")).ok()?;
        uses.then(|| format!("{} (pid {pid})", name.trim()))
    };
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes.filter_map(describe).collect()
}

//! Preparing the daemon's process.

use anyhow::{Context, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::rand::{GetRandomFlags, getrandom};
use tokio::runtime::{Builder, Runtime};

/// The kernel serves most blocking jobs one at a time, so more threads would only wait.
const BLOCKING_THREADS: usize = 2;

pub fn require_capabilities(for_xdp: bool) -> anyhow::Result<()> {
    let missing = evpulse_ebpf::missing_capabilities(for_xdp);
    ensure!(
        missing.is_empty(),
        "evpulse needs {}; run it as root, or grant that",
        missing.join(", ")
    );
    Ok(())
}

pub fn runtime() -> std::io::Result<Runtime> {
    Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(BLOCKING_THREADS)
        .thread_name("kernel-jobs")
        .build()
}

/// A daemon with a dead thread would look alive and do nothing.
pub fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

/// Each tenant and each receive queue takes a descriptor. If this fails, running out is reported
/// where it happens.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

pub fn random<const N: usize>() -> anyhow::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom(&mut bytes, GetRandomFlags::empty()).context("cannot get random numbers")?;
    Ok(bytes)
}

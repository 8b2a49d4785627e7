//! Giving way to the probes.

const NICENESS: i32 = 15;

/// Has this thread yield a shared core from now on. Parsing a large config or writing a large
/// answer takes up to a second of CPU, which probes have the better claim to.
pub fn lower() {
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS);
}

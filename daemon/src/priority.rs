//! Giving way to the probes.

const NICENESS: i32 = 15;

/// Rows of a large answer between two offers of the core: about a quarter of a millisecond.
const ROWS_PER_TURN: usize = 1024;

/// For a thread that must keep its priority through a long job, as control must.
#[derive(Default)]
pub struct YieldEvery(usize);

impl YieldEvery {
    /// Counts work, and now and then lets whatever waits for this core go first.
    pub fn after(&mut self, rows: usize) {
        self.0 += rows;
        if self.0 >= ROWS_PER_TURN {
            self.0 = 0;
            std::thread::yield_now();
        }
    }
}

/// Has this thread yield a shared core from now on. Parsing a large config or writing a large
/// answer takes up to a second of CPU, which probes have the better claim to.
pub fn lower() {
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS);
}

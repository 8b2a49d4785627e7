//! Starting checks that carry data no faster than the check thread finishes them.
//!
//! What a check costs that thread shows only after a round trip, and a full TLS handshake costs a
//! hundred times what a plain request does. Checks that started any faster would all time out.

use std::time::Duration;

use crate::Time;
use crate::rate::Rate;

/// The part of its time for which the thread may be busy.
const UTILISATION: f32 = 0.8;
/// As many checks may start at once as take this long.
const BURST: Duration = Duration::from_millis(20);
const MAX_BURST: u32 = 256;
const MAX_PER_SECOND: u32 = 50_000;
/// The mean cost is taken over about this many checks, or this much work if that is less.
const WINDOW: (f32, Duration) = (512.0, Duration::from_millis(400));

pub struct Pace {
    rate: Rate,
    /// Recent checks that have ended, and the thread's work in that time. Work comes before its check
    /// ends, so their ratio errs on the slow side.
    checks: f32,
    work: Duration,
}

impl Pace {
    /// Until it knows better, a check costs a millisecond.
    pub fn new() -> Self {
        let mut pace = Self {
            rate: Rate::new(1, 1),
            checks: 4.0,
            work: Duration::from_millis(4),
        };
        pace.adjust();
        pace
    }

    pub fn rate(&self) -> &Rate {
        &self.rate
    }

    pub fn count_start(&mut self, now: Time) {
        self.adjust();
        self.rate.take(now);
    }

    pub fn count_end(&mut self) {
        self.checks += 1.0;
    }

    pub fn count_work(&mut self, work: Duration) {
        self.work += work;
    }

    fn adjust(&mut self) {
        while self.checks > WINDOW.0 || (self.work > WINDOW.1 && self.checks > 2.0) {
            (self.checks, self.work) = (self.checks / 2.0, self.work / 2);
        }
        let per_second = UTILISATION * self.checks / self.work.as_secs_f32();
        let per_second = (per_second as u32).min(MAX_PER_SECOND);
        let burst = (BURST.as_secs_f32() * per_second as f32) as u32;
        self.rate.change(per_second, burst.min(MAX_BURST));
    }
}

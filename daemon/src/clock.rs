//! The daemon's one clock.

use evpulse_engine::Time;
use rustix::time::{ClockId, clock_gettime};

/// The time now, on the clock that the XDP filter stamps replies with.
pub fn now() -> Time {
    let time = clock_gettime(ClockId::Boottime);
    Time::from_nanos(time.tv_sec.unsigned_abs() * 1_000_000_000 + time.tv_nsec.unsigned_abs())
}

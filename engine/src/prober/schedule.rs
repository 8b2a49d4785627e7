//! When probes are due.

use std::time::Duration;

use crate::Time;
use crate::message::SessionId;

/// This many sessions in a row share a turn. After a sleep the caches are cold, and a batch of
/// neighbours in memory costs far fewer misses than a scattered one.
const GROUP: SessionId = 8;
/// Sessions beyond the first few thousand are many enough to spread evenly in larger groups.
const LARGE_GROUP: SessionId = 32;
const IN_SMALL_GROUPS: SessionId = 4096;

/// Larger batches of regular probes would save little more.
pub const LARGEST_BATCH: u64 = 512;
/// A direct probe holds a transmit buffer until the NIC has sent it, and many NICs' rings have no more slots.
pub const LARGEST_DIRECT_BATCH: u32 = 256;
/// With fewer checks a second, few wake-ups are to be saved.
const LOW_RATE: u64 = 512;

/// The first time after `after` at which the session has its regular turn.
///
/// Turns are placed by the golden ratio, which spreads any run of session ids evenly over the interval
/// and needs no rebalancing as sessions come and go.
pub fn next_turn(session: SessionId, interval: Duration, after: Time) -> Time {
    let interval = (interval.as_nanos() as u64).max(1);
    let group = session.min(IN_SMALL_GROUPS) / GROUP
        + session.saturating_sub(IN_SMALL_GROUPS) / LARGE_GROUP;
    let fraction = u128::from(group.wrapping_mul(0x9e37_79b9));
    let phase = ((fraction * u128::from(interval)) >> 32) as u64;
    let past = (after.nanos() + interval - phase) % interval;
    Time::from_nanos(after.nanos() + interval - past)
}

/// The session's next turn, with the interval squeezed into `window`.
pub fn turn_within(session: SessionId, interval: Duration, window: Duration, now: Time) -> Time {
    let wait = next_turn(session, interval, now).since(now);
    let window = window.min(interval);
    let wait = wait.as_nanos() * window.as_nanos() / interval.as_nanos().max(1);
    batched(now + Duration::from_nanos(wait as u64), window)
}

/// Whether a probe that has had this `wait` has missed its turn, so that the next is an interval after it.
pub fn is_late(wait: Duration, interval: Duration) -> bool {
    wait > interval / 4
}

/// Delays the end of a wait by at most a tenth of its `span`, to a time that others share.
///
/// Waking costs as much as several probes, and a system call can carry many frames.
pub fn batched(due: Time, span: Duration) -> Time {
    let grid_ms = match span.as_millis() {
        1000.. => 20,
        100.. => 10,
        50.. => 5,
        20.. => 2,
        _ => 1,
    };
    due.rounded_up(Duration::from_millis(grid_ms))
}

/// The same for a regular turn, on a host that makes `rate` checks a second.
///
/// After a sleep the caches are cold, and filling them costs as much as a hundred probes. So the grid is
/// as coarse as gives batches of up to `most`, and no coarser, since bursts overflow rings.
/// It divides the interval, so that it lengthens none.
#[inline]
pub fn batched_turn(turn: Time, interval: Duration, rate: u64, most: u64) -> Time {
    let interval_ms = interval.as_millis() as u64;
    let fits = |&grid_ms: &u64| {
        grid_ms * 10 <= interval_ms
            && grid_ms * rate <= most * 1000
            && interval_ms.is_multiple_of(grid_ms)
    };
    match [100, 50, 20, 10, 5, 2].into_iter().find(fits) {
        _ if rate < LOW_RATE => batched(turn, interval),
        grid_ms => turn.rounded_up(Duration::from_millis(grid_ms.unwrap_or(1))),
    }
}

/// When to come back for probes that are `due`, if a limit lets none go before it is `ready`. If that
/// holds them up, it is late enough for a batch to go at once.
pub fn paced(due: Time, ready: Time) -> Time {
    match ready > due {
        true => ready + Duration::from_millis(2),
        false => due,
    }
}

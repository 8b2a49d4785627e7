//! When an address is written, and for how long. The kernel counts a lifetime in whole seconds.

use std::time::Duration;

use evpulse_engine::Time;

/// An order lasts at least this long, so that the next comes in time however short `max_age` is.
pub const SHORTEST_LEASE: Duration = Duration::from_secs(2);
/// The kernel ends an address this much before its lifetime has passed.
const KERNEL_LEAD: Duration = Duration::from_millis(50);
/// A renewal that adds less is left out, unless the address would lapse within this time.
const SMALLEST_RENEWAL: Duration = Duration::from_millis(500);
/// Rounding up, and the time that a write takes, give an address up to this much beyond its order.
const LARGEST_EXCESS: Duration = Duration::from_millis(1500);

/// How long the kernel keeps an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// An earlier run wrote it.
    Unknown,
    Until(Time),
    Forever,
}

impl Lifetime {
    /// The seconds to write for an order that ends at `until`, and what the kernel then has.
    pub fn for_order(until: Option<Time>, now: Time) -> (Option<u32>, Self) {
        let Some(until) = until else {
            return (None, Self::Forever);
        };
        let seconds = (until.since(now) + KERNEL_LEAD).as_millis().div_ceil(1000);
        // The largest number stands for ever.
        let seconds = seconds.min((u32::MAX - 1).into()) as u32;
        let end = now + (Duration::from_secs(seconds.into()) - KERNEL_LEAD);
        (Some(seconds), Self::Until(end))
    }

    /// When it must be written again for an order that ends at `until`, if ever.
    pub fn renewal(self, until: Option<Time>, now: Time) -> Option<Time> {
        match (self, until) {
            (Self::Forever, None) => None,
            (Self::Until(end), Some(until)) if end >= until => {
                (end.since(until) > LARGEST_EXCESS).then_some(now)
            }
            (Self::Until(end), Some(until)) if until.since(end) < SMALLEST_RENEWAL => {
                Some(now + end.since(now).saturating_sub(SMALLEST_RENEWAL))
            }
            _ => Some(now),
        }
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    fn ms(count: u64) -> Time {
        Time::ZERO + Duration::from_millis(count)
    }

    #[test]
    fn a_lifetime_covers_its_order_and_ends_within_a_second_of_it() {
        for until in (0..7000).step_by(7).map(ms) {
            let (seconds, Lifetime::Until(end)) = Lifetime::for_order(Some(until), ms(0)) else {
                panic!("it is for ever");
            };
            assert!(seconds >= Some(1), "the kernel refuses a lifetime of 0");
            assert!(until <= end && end.since(until) <= Duration::from_secs(1));
            assert_eq!(Lifetime::Until(end).renewal(Some(until), ms(1)), None);
        }
    }

    #[test]
    fn frequent_orders_cost_at_most_two_writes_a_second_and_nothing_lapses() {
        for (lease, every) in [
            (2000, 100),
            (2000, 1000),
            (5000, 250),
            (4960, 1100),
            (60_000, 30_000),
        ] {
            let (mut kernel, mut writes, mut until) = (Lifetime::Unknown, 0, None);
            for now in (0..60_000).step_by(10) {
                if let Lifetime::Until(end) = kernel {
                    assert!(ms(now) < end, "a lease of {lease} ms lapsed at {now}");
                }
                if now % every == 0 {
                    until = Some(ms(now + lease));
                }
                if kernel
                    .renewal(until, ms(now))
                    .is_some_and(|it| it <= ms(now))
                {
                    (kernel, writes) = (Lifetime::for_order(until, ms(now)).1, writes + 1);
                }
            }
            assert!(writes <= 120, "{writes} writes for a lease of {lease} ms");
        }
    }

    #[test]
    fn a_small_renewal_waits_until_the_address_is_about_to_lapse() {
        let renewal = Lifetime::Until(ms(5000)).renewal(Some(ms(5200)), ms(1000));
        assert_eq!(renewal, Some(ms(4500)));
    }

    #[test]
    fn a_shorter_order_and_a_change_to_or_from_for_ever_are_written_at_once() {
        let now = ms(1000);
        for (kernel, until) in [
            (Lifetime::Until(ms(60_000)), Some(ms(6000))),
            (Lifetime::Until(ms(6000)), None),
            (Lifetime::Forever, Some(ms(6000))),
            (Lifetime::Unknown, None),
        ] {
            assert_eq!(kernel.renewal(until, now), Some(now), "{kernel:?}");
        }
        assert_eq!(Lifetime::Forever.renewal(None, now), None);
    }
}

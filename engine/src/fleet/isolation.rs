//! Whether this host has lost most of a tenant's VTEPs, while other hosts have not.

use std::time::Duration;

use crate::Time;

/// After this long, what a host once knew no longer counts, and only the median does.
const PEAK_LIFETIME: Duration = Duration::from_secs(300);

/// How many VTEPs the other live hosts of a tenant know. Each counts itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerVteps {
    median: u32,
    most: u32,
}

impl PeerVteps {
    /// `None` if there is no other host.
    pub(super) fn of(mut counts: Vec<u32>) -> Option<Self> {
        counts.sort_unstable();
        Some(Self {
            most: *counts.last()?,
            median: counts[(counts.len() - 1) / 2],
        })
    }
}

/// Whether a host that knows `vteps` lacks more than half of `all`, or knows only itself although
/// there are others.
pub(super) fn lacks_most(vteps: u32, all: u32) -> bool {
    vteps < all.div_ceil(2) || (vteps == 1 && all > 1)
}

/// The most VTEPs that this host has known lately.
#[derive(Default)]
pub struct VtepPeak {
    vteps: u32,
    at: Time,
}

impl VtepPeak {
    /// `vteps` is what this host knows, itself included. VTEPs that no other host knows either have
    /// left the fabric, so a host with no `peers` is never isolated.
    pub fn is_isolated(&mut self, vteps: u32, peers: Option<PeerVteps>, now: Time) -> bool {
        if vteps >= self.vteps || now.since(self.at) > PEAK_LIFETIME {
            *self = Self { vteps, at: now };
        }
        let Some(PeerVteps { median, most }) = peers else {
            return false;
        };
        let expected = match vteps {
            // It has lost even its peers, which are alive.
            1 => self.vteps.max(most),
            _ => self.vteps.min(most).max(median),
        };
        lacks_most(vteps, expected)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdict on a host that knew 9 VTEPs, and knows `vteps` after `span`.
    fn is_isolated(vteps: u32, peers: &[u32], span: Duration) -> bool {
        let (mut peak, peers) = (VtepPeak::default(), PeerVteps::of(peers.into()));
        peak.is_isolated(9, peers, Time::ZERO);
        peak.is_isolated(vteps, peers, Time::ZERO + span)
    }

    #[test]
    fn it_takes_the_loss_of_more_than_half() {
        let (mut peak, peers) = (VtepPeak::default(), PeerVteps::of(vec![1, 1, 4]));
        let seen = [4, 2, 1, 3].map(|vteps| peak.is_isolated(vteps, peers, Time::ZERO));
        assert_eq!(seen, [false, false, true, false]);
        let seen = [5, 4].map(|vteps| is_isolated(vteps, &[2, 9], Duration::ZERO));
        assert_eq!(seen, [false, true]);
    }

    #[test]
    fn a_loss_that_all_hosts_share_isolates_none() {
        for peers in [&[][..], &[2], &[1, 1, 3], &[2, 4]] {
            assert!(!is_isolated(2, peers, Duration::ZERO), "{peers:?}");
        }
        assert!(!is_isolated(1, &[], Duration::ZERO));
    }

    #[test]
    fn a_loss_is_forgotten_only_if_most_others_share_it() {
        assert!(is_isolated(2, &[2, 9], PEAK_LIFETIME));
        assert!(is_isolated(2, &[9, 9], PEAK_LIFETIME * 2));
        assert!(!is_isolated(2, &[2, 9], PEAK_LIFETIME * 2));
    }

    #[test]
    fn a_host_that_has_lost_its_peers_too_is_isolated_for_as_long_as_one_knows_more() {
        assert!(is_isolated(1, &[1, 1], Duration::ZERO));
        assert!(is_isolated(1, &[1, 1, 2], PEAK_LIFETIME * 2));
    }
}

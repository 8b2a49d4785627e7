//! Whether this host has lost most of a tenant's VTEPs.

use std::time::Duration;

use crate::Time;

/// After this long, a fabric that has shrunk for every host is taken as it is.
const PEAK_LIFETIME: Duration = Duration::from_secs(300);

/// The most VTEPs that this host has known lately.
#[derive(Default)]
pub struct VtepPeak {
    vteps: u32,
    at: Time,
}

impl VtepPeak {
    /// `vteps` is what this host knows, and `usual` what the fleet's hosts do. Each counts itself.
    pub fn is_isolated(&mut self, vteps: u32, usual: u32, now: Time) -> bool {
        if vteps >= self.vteps || now.since(self.at) > PEAK_LIFETIME {
            *self = Self { vteps, at: now };
        }
        vteps < self.vteps.max(usual).div_ceil(2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_the_loss_of_more_than_half() {
        let mut peak = VtepPeak::default();
        let seen = [4, 2, 1, 3].map(|vteps| peak.is_isolated(vteps, 0, Time::ZERO));
        assert_eq!(seen, [false, false, true, false]);
    }

    #[test]
    fn a_loss_is_forgotten_only_if_the_others_share_it() {
        let mut peak = VtepPeak::default();
        peak.is_isolated(9, 9, Time::ZERO);
        assert!(peak.is_isolated(2, 2, Time::ZERO + PEAK_LIFETIME));
        assert!(peak.is_isolated(2, 9, Time::ZERO + PEAK_LIFETIME * 2));
        assert!(!peak.is_isolated(2, 2, Time::ZERO + PEAK_LIFETIME * 2));
    }
}

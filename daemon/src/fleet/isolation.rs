//! Whether this host has lost most of a tenant's VTEPs.

use std::time::Duration;

use evpulse_engine::Time;

/// After this long, a fabric that has shrunk for every host is taken as it is.
const MEMORY: Duration = Duration::from_secs(300);

/// The most VTEPs that this host has known lately.
#[derive(Default)]
pub struct Peak {
    vteps: u32,
    at: Time,
}

impl Peak {
    /// `vteps` is what this host knows, and `usual` what the fleet's hosts do. Each counts itself.
    pub fn is_isolated(&mut self, vteps: u32, usual: u32, now: Time) -> bool {
        if vteps >= self.vteps || now.since(self.at) > MEMORY {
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
        let mut peak = Peak::default();
        let seen = [4, 2, 1, 3].map(|vteps| peak.is_isolated(vteps, 0, Time::ZERO));
        assert_eq!(seen, [false, false, true, false]);
    }

    #[test]
    fn a_loss_is_forgotten_only_if_the_others_share_it() {
        let mut peak = Peak::default();
        peak.is_isolated(9, 9, Time::ZERO);
        assert!(peak.is_isolated(2, 2, Time::ZERO + MEMORY));
        assert!(peak.is_isolated(2, 9, Time::ZERO + MEMORY * 2));
        assert!(!peak.is_isolated(2, 2, Time::ZERO + MEMORY * 2));
    }
}

//! The wait for a link whose driver may have restarted, so that no other uplink is changed before
//! it carries traffic again.

use std::net::IpAddr;
use std::time::Duration;

use crate::{Nic, Time};

/// Enough for autonegotiation, LACP and a new BGP session.
pub const LINK_WAIT_LIMIT: Duration = Duration::from_secs(30);
const READ_INTERVAL: Duration = Duration::from_millis(100);
/// Some drivers report the loss of carrier only after the call that caused it has returned.
const HOLD_WITHOUT_DROP: Duration = Duration::from_secs(1);
/// The routes to the VTEPs are the first that a new BGP session brings. The EVPN routes follow, in
/// both directions, and some speakers batch updates for 5 s.
const HOLD_AFTER_DROP: Duration = Duration::from_secs(6);

/// A request for a [`LinkReport`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkQuery {
    pub nic: Nic,
    /// VTEPs whose routes may lead over the NIC, each with this host's own VTEP address if known.
    pub vteps: Vec<(IpAddr, Option<IpAddr>)>,
}

/// How far a link has come towards carrying traffic. Each state includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkState {
    Down,
    /// It has carrier, but its bond could not send on it yet.
    Carrier,
    Up,
    /// A route to one of the VTEPs leads over it or its bond, to a next hop that is resolved.
    Routed,
}

/// A NIC as the kernel has it now. The view of the fabric would not do: the kernel announces a
/// loss of carrier up to a second late, and a short one not at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkReport {
    pub state: LinkState,
    /// How often it has ever lost carrier.
    pub carrier_losses: u32,
    pub receive_queues: u32,
    /// A digest of what an operator can set, such as the MTU and offloads. Carrier is no part of it.
    pub settings: u64,
}

#[derive(Clone, Debug)]
pub struct LinkWait {
    query: LinkQuery,
    before: LinkReport,
    give_up_at: Time,
    read_at: Time,
    carrier_losses: u32,
    has_dropped: bool,
    /// Since when it has been as good as before, without a break.
    good_since: Option<Time>,
}

impl LinkWait {
    /// `None` if there is nothing to wait for: a software link does not restart, and one that was
    /// down carried nothing.
    pub(super) fn new(query: LinkQuery, before: Option<LinkReport>, now: Time) -> Option<Self> {
        let before = before.filter(|it| it.state > LinkState::Down && !query.nic.software)?;
        Some(Self {
            query,
            before,
            give_up_at: now + LINK_WAIT_LIMIT,
            read_at: now,
            carrier_losses: before.carrier_losses,
            has_dropped: false,
            good_since: None,
        })
    }

    /// Counts the limit from `now`.
    pub(super) fn limit_to(&mut self, limit: Duration, now: Time) {
        self.give_up_at = now + limit.min(LINK_WAIT_LIMIT);
    }

    pub(super) fn query(&self) -> &LinkQuery {
        &self.query
    }

    /// When the next report is wanted.
    pub(super) fn read_at(&self) -> Time {
        self.read_at.min(self.give_up_at)
    }

    pub(super) fn has_dropped(&self) -> bool {
        self.has_dropped
    }

    /// Takes a report, and says whether that ends the wait.
    pub(super) fn take(&mut self, report: Option<LinkReport>, now: Time) -> bool {
        let Some(report) = report else {
            return true;
        };
        let nic = &self.query.nic.name;
        let is_good = report.state >= self.before.state;
        let losses = std::mem::replace(&mut self.carrier_losses, report.carrier_losses);
        if !is_good || losses != report.carrier_losses {
            self.good_since = None;
            if !std::mem::replace(&mut self.has_dropped, true) {
                tracing::info!(nic, "the driver has restarted the link; waiting for it");
            }
        }
        let good_for = is_good.then(|| now.since(*self.good_since.get_or_insert(now)));
        self.read_at = now + READ_INTERVAL;
        let hold = match self.has_dropped {
            true => HOLD_AFTER_DROP,
            false => HOLD_WITHOUT_DROP,
        };
        if good_for < Some(hold) && now < self.give_up_at {
            return false;
        }
        if !is_good {
            let lacks = match report.state {
                LinkState::Down => "has no carrier",
                LinkState::Carrier => "is not back in its bond",
                LinkState::Up | LinkState::Routed => "has no route to a VTEP",
            };
            tracing::warn!(nic, "the link still {lacks}; no longer waiting for it");
        } else if self.has_dropped {
            tracing::info!(nic, "the link carries traffic again");
        }
        true
    }
}

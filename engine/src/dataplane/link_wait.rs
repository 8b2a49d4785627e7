//! The wait for a link whose driver may have restarted, so that no other uplink is changed before
//! it carries traffic again.

use std::net::IpAddr;
use std::time::Duration;

use crate::{Nic, Time};

/// Enough for autonegotiation, LACP and a new BGP session.
pub const LINK_WAIT_LIMIT: Duration = Duration::from_secs(30);
pub(super) const READ_INTERVAL: Duration = Duration::from_millis(100);
/// Some drivers report the loss of carrier only after the call that caused it has returned.
const HOLD_WITHOUT_DROP: Duration = Duration::from_secs(1);
/// The routes to the VTEPs are the first that a new BGP session brings. The EVPN routes follow, in
/// both directions, and some speakers batch updates for 5 s.
pub(super) const HOLD_AFTER_DROP: Duration = Duration::from_secs(6);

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
    /// False if its driver is known to keep the link up through a change of XDP.
    pub may_restart: bool,
    /// It runs an XDP program, ours or another's.
    pub has_program: bool,
}

/// The answer to a [`LinkQuery`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkReading {
    Read(LinkReport),
    /// The kernel gave an error, as it may while a driver resets the NIC.
    Failed,
    /// The kernel has no such NIC.
    Gone,
}

impl LinkReading {
    pub(super) fn report(self) -> Option<LinkReport> {
        match self {
            Self::Read(report) => Some(report),
            Self::Failed | Self::Gone => None,
        }
    }

    pub(super) fn may_restart(self) -> bool {
        self.report().is_none_or(|it| it.may_restart)
    }

    /// What a change of the link could take away. `None` if nothing: a software link does not
    /// restart, and one that is down carries nothing. One that was not read may carry everything.
    pub(super) fn state_to_regain(self, query: &LinkQuery) -> Option<LinkState> {
        let state = match self {
            Self::Read(report) => report.state,
            Self::Failed if query.vteps.is_empty() => LinkState::Up,
            Self::Failed => LinkState::Routed,
            Self::Gone => LinkState::Down,
        };
        (state > LinkState::Down && !query.nic.software).then_some(state)
    }
}

#[derive(Clone, Debug)]
pub struct LinkWait {
    query: LinkQuery,
    before: LinkState,
    may_restart: bool,
    give_up_at: Time,
    read_at: Time,
    carrier_losses: Option<u32>,
    has_dropped: bool,
    has_given_up: bool,
    /// Since when it has been as good as before, without a break.
    good_since: Option<Time>,
}

impl LinkWait {
    /// `None` if there is nothing to wait for.
    pub(super) fn new(query: LinkQuery, before: LinkReading, now: Time) -> Option<Self> {
        Some(Self {
            before: before.state_to_regain(&query)?,
            may_restart: before.may_restart(),
            query,
            give_up_at: now + LINK_WAIT_LIMIT,
            read_at: now,
            carrier_losses: before.report().map(|it| it.carrier_losses),
            has_given_up: false,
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

    /// Whether the link has dropped, or yet may.
    pub(super) fn expects_drop(&self) -> bool {
        self.may_restart || self.has_dropped
    }

    /// The NIC, if the wait has ended without its return.
    pub(super) fn given_up(&self) -> Option<u32> {
        self.has_given_up.then_some(self.query.nic.index)
    }

    /// Takes a reading, and says whether that ends the wait.
    pub(super) fn take(&mut self, reading: LinkReading, now: Time) -> bool {
        let nic = &self.query.nic.name;
        self.read_at = now + READ_INTERVAL;
        let report = match reading {
            LinkReading::Read(report) => report,
            LinkReading::Gone => return true,
            LinkReading::Failed => {
                (self.good_since, self.has_given_up) = (None, self.give_up_at <= now);
                if self.has_given_up {
                    tracing::warn!(nic, "the link cannot be read; no longer waiting for it");
                }
                return self.has_given_up;
            }
        };
        let is_good = report.state >= self.before;
        let losses = self.carrier_losses.replace(report.carrier_losses);
        if !is_good || losses.is_some_and(|it| it != report.carrier_losses) {
            self.good_since = None;
            if !std::mem::replace(&mut self.has_dropped, true) {
                tracing::info!(nic, "the driver has restarted the link; waiting for it");
            }
        }
        let good_for = is_good.then(|| now.since(*self.good_since.get_or_insert(now)));
        let hold = match self.has_dropped {
            true => HOLD_AFTER_DROP,
            false => HOLD_WITHOUT_DROP,
        };
        if good_for < Some(hold) && now < self.give_up_at {
            return false;
        }
        self.has_given_up = !is_good;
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

//! The one rule for a member that awaits a verdict.
//!
//! A wait starts when a member has no verdict although nothing is known to be wrong with it. It
//! ends with a verdict or a drain, and after the check's `max_age` at the latest. A wait that has
//! run out does not start again until the member has had a verdict.

use crate::{Pool, Reason, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    pub until: Time,
    pub cause: WaitCause,
    /// It stays in service meanwhile, because it was selected before a reload or a restart.
    pub selected: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitCause {
    /// evpulse has never checked the pool, so a load balancer may be serving any of its members.
    NewPool,
    /// The member is new in its pool, its check has changed, or the daemon has restarted.
    NewCheck,
    /// Its result is void, because it has moved or the source is gone.
    VoidResult,
}

impl Wait {
    /// A wait for a member of `pool` that starts at `start`.
    pub(super) fn new(cause: WaitCause, pool: &Pool, start: Time) -> Self {
        Self {
            until: start + pool.longest_max_age(),
            cause,
            selected: false,
        }
    }

    /// The wait of a member that was selected before a reload or a restart.
    pub(super) fn in_service(until: Time) -> Self {
        Self {
            until,
            cause: WaitCause::NewCheck,
            selected: true,
        }
    }

    /// The wait of a member that had the wait `earlier`, and now has `reason`.
    pub(super) fn next(
        earlier: Option<Self>,
        reason: Reason,
        pool: &Pool,
        start: Time,
    ) -> Option<Self> {
        let cause = match reason {
            Reason::Pending => WaitCause::NewCheck,
            _ => WaitCause::VoidResult,
        };
        awaits_verdict(reason).then(|| earlier.unwrap_or_else(|| Self::new(cause, pool, start)))
    }
}

/// `stale` is not awaited: its member has had `max_age` already.
pub(super) const fn awaits_verdict(reason: Reason) -> bool {
    matches!(
        reason,
        Reason::Pending | Reason::SourceNotReady | Reason::PathChanged
    )
}

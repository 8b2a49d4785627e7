//! The one rule for a member that awaits a verdict.
//!
//! A wait starts when a member has no verdict although nothing is known to be wrong with it. It
//! ends with a verdict or a drain, and after the check's `max_age` at the latest. A wait that has
//! run out does not start again until the member has had a verdict.
//!
//! With a list of checks, it is the shortest `max_age` among those that have no verdict yet.

use super::{MemberResult, Timing};
use crate::{Pool, Reason, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    /// What `max_age` counts from.
    pub(super) since: Time,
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
            since: start,
            until: start + pool.longest_max_age(),
            cause,
            selected: false,
        }
    }

    /// The wait of a member that an earlier run had selected, with a lease until then. A slow check
    /// gets as much longer as its `max_age` exceeds the one that set that lease.
    pub(super) fn restored(pool: &Pool, until: Time) -> Self {
        let max_ages = pool.checks.iter().map(|check| check.max_age);
        Self {
            since: until - max_ages.min().unwrap_or_default(),
            until,
            cause: WaitCause::NewCheck,
            selected: true,
        }
    }

    /// The wait of a member that had the wait `earlier`, and now has `result`.
    pub(super) fn next(
        earlier: Option<Self>,
        result: &MemberResult,
        pool: &Pool,
        timing: Timing,
    ) -> Option<Self> {
        let cause = match result.reason {
            reason if !awaits_verdict(reason) => return None,
            Reason::Pending => WaitCause::NewCheck,
            _ => WaitCause::VoidResult,
        };
        let mut wait = earlier.unwrap_or_else(|| Self::new(cause, pool, timing.waits_from));
        if let Some(awaited) = result.check.filter(|_| wait.until > timing.cut_off) {
            wait.until = wait.since + pool.checks[usize::from(awaited)].max_age;
        }
        Some(wait)
    }
}

/// `stale` is not awaited: its member has had `max_age` already.
pub(super) const fn awaits_verdict(reason: Reason) -> bool {
    matches!(
        reason,
        Reason::Pending | Reason::SourceNotReady | Reason::PathChanged
    )
}

//! Which status a row should have.

use evpulse_engine::Policy;
use evpulse_engine::selection::{MemberState, Service, WaitCause};

use super::row::{OFFLINE, ONLINE, Row};

/// What the pools that have a row say of it. It has one status for all, so all must serve it.
#[derive(Default)]
pub struct Tally {
    /// Whether it is served by the pools that have a verdict on it, if any has.
    decided: Option<bool>,
    /// The same for those that have had none yet, and so serve by policy or not at all.
    undecided: Option<bool>,
    /// One of those still awaits it.
    awaited: bool,
}

impl Tally {
    pub fn count(&mut self, member: MemberState, served: bool) {
        let all = match member.service {
            Service::Awaiting(wait) | Service::WaitEnded(wait)
                if wait.cause != WaitCause::VoidResult && !member.is_selected() =>
            {
                self.awaited |= matches!(member.service, Service::Awaiting(_));
                &mut self.undecided
            }
            _ => &mut self.decided,
        };
        *all = Some(served && all.unwrap_or(true));
    }

    /// A backup is not left in service to await its verdict, whatever status it has.
    pub fn count_backup(&mut self, served: bool) {
        self.decided = Some(served && self.decided.unwrap_or(true));
    }

    /// Whether no running pool has the row.
    pub fn is_empty(&self) -> bool {
        self.decided.is_none() && self.undecided.is_none()
    }

    /// The row's pool is on its way to being run.
    pub fn await_pool(&mut self) {
        self.awaited = true;
    }

    pub fn status(&self, row: &Row, when_stale: Policy) -> &'static str {
        let stays = row.is_in_service() && (self.awaited || when_stale != Policy::Reject);
        match self
            .decided
            .unwrap_or(self.undecided == Some(true) || stays)
        {
            true => ONLINE,
            false => OFFLINE,
        }
    }
}

#[cfg(test)]
mod tests {
    use evpulse_engine::Reason::{self, PathChanged, Pending, Refused, SourceNotReady, Stale};

    use super::*;
    use crate::testing::{MAX_AGE, Script, at};

    fn row(status: &str, predated: bool) -> Row {
        let mut row = Row::default();
        (row.status, row.predated) = (status.to_owned(), predated);
        row
    }

    /// Each of `pools` gives a reason, and says whether it serves the backend.
    fn after(now: u64, row: &mut Row, pools: &mut [(&mut Script, Reason, bool)]) -> &'static str {
        let mut tally = Tally::default();
        for (script, reason, served) in pools {
            let state = script.select(&[*reason], now);
            state
                .members(at(now))
                .for_each(|it| tally.count(it.1, *served));
        }
        let status = tally.status(row, Policy::Reject);
        row.status = status.to_owned();
        status
    }

    #[test]
    fn only_a_backend_in_service_stays_until_its_verdict_and_not_beyond_max_age() {
        for (status, predated, held) in [
            ("", true, ONLINE),
            (ONLINE, false, ONLINE),
            ("", false, OFFLINE),
            (OFFLINE, true, OFFLINE),
            ("error", true, OFFLINE),
        ] {
            let (row, pool) = (&mut row(status, predated), &mut Script::new("web", 1));
            let mut before_its_pool = Tally::default();
            before_its_pool.await_pool();
            assert_eq!(before_its_pool.status(row, Policy::Reject), held);
            assert_eq!(after(1, row, &mut [(pool, SourceNotReady, false)]), held);
            assert_eq!(after(MAX_AGE - 1, row, &mut [(pool, Pending, false)]), held);
            assert_eq!(after(MAX_AGE, row, &mut [(pool, Pending, false)]), OFFLINE);
        }
    }

    #[test]
    fn a_row_that_was_born_offline_is_in_service_only_if_its_backend_was() {
        for (predated, status) in [(true, ONLINE), (false, OFFLINE)] {
            let (mut row, mut tally) = (row(OFFLINE, predated), Tally::default());
            row.born_offline = true;
            tally.await_pool();
            assert_eq!(tally.status(&row, Policy::Reject), status);
        }
    }

    #[test]
    fn a_result_that_is_lost_or_has_expired_is_not_waited_for() {
        for reason in [SourceNotReady, PathChanged, Stale] {
            let (row, pool) = (&mut row("", false), &mut Script::new("web", 1));
            assert_eq!(after(0, row, &mut [(pool, Reason::Ok, true)]), ONLINE);
            assert_eq!(after(1, row, &mut [(pool, reason, false)]), OFFLINE);
        }
        let stale = &mut [(&mut Script::new("web", 1), Stale, false)];
        assert_eq!(after(0, &mut row(ONLINE, true), stale), OFFLINE);
    }

    #[test]
    fn a_shared_row_needs_every_pool_that_has_a_verdict_on_it() {
        let row = &mut row("", false);
        let (one, two) = (&mut Script::new("one", 1), &mut Script::new("two", 1));
        assert_eq!(
            after(0, row, &mut [(one, Refused, true), (two, Refused, true)]),
            ONLINE
        );
        assert_eq!(
            after(0, row, &mut [(one, Refused, false), (two, Refused, true)]),
            OFFLINE
        );
        assert_eq!(
            after(
                0,
                row,
                &mut [(one, Reason::Ok, true), (two, Pending, false)]
            ),
            ONLINE
        );
    }
}

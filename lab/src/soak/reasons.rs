//! Checks that the reason for which evpulse has a backend out fits a fault that the lab made.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::allowances::{Allowances, MAX_BOUND_WITH_LOCAL_FAULTS};
use super::bounds::{MARGIN, MAX_AGE};
use super::history::{BackendState, History, Reason, Reported};
use super::results::{Failure, SoakResults};

/// No result lasts longer than `max_age`, so every reason has had its cause within that time.
const LOOK_BACK: Duration = MAX_AGE.saturating_add(MARGIN);

fn explains(state: BackendState, reason: Reason) -> bool {
    let causes = state.causes;
    let unlisted = matches!(state.reported, Reported::Unknown | Reported::Unlisted);
    match reason {
        // The host that a backend has left refuses its probes, until it drops them.
        Reason::Refused => causes.port_closed || causes.moved,
        Reason::Timeout => causes.packets_lost || causes.moved,
        Reason::NoRoute => causes.no_route,
        Reason::Stale => causes.cannot_check,
        Reason::PathChanged => causes.moved || causes.no_route || causes.cannot_check,
        Reason::NoResultYet => unlisted || causes.no_route || causes.cannot_check,
        Reason::Other => false,
    }
}

pub struct ReasonCheck {
    checked_until: Instant,
}

impl ReasonCheck {
    pub fn new(origin: Instant) -> Self {
        Self {
            checked_until: origin,
        }
    }

    /// Checks each reason when it is given, whenever its backend's state changes, and at the end.
    pub fn check(
        &mut self,
        history: &History,
        until: Instant,
        allowances: &Allowances,
        results: &mut SoakResults,
    ) {
        // The lab may learn of a cause a moment after evpulse has reported its effect.
        let due = self.checked_until..until - MARGIN;
        self.checked_until = due.end;
        for id in 0..history.backends() {
            let states = history.of(id);
            for (place, &(began, state)) in states.iter().enumerate() {
                let Reported::Out(reason) = state.reported else {
                    continue;
                };
                let is_new = place == 0 || states[place - 1].1.reported != state.reported;
                let ended = states
                    .get(place + 1)
                    .map_or(due.end, |next| due.end.min(next.0));
                let times = is_new.then_some(began).into_iter().chain([ended]);
                for at in times.filter(|&at| due.start < at && at <= due.end && began <= at) {
                    results.reasons_checked += 1;
                    check_one(history, id, reason, at, allowances, results);
                }
            }
        }
    }
}

fn check_one(
    history: &History,
    id: usize,
    reason: Reason,
    at: Instant,
    allowances: &Allowances,
    results: &mut SoakResults,
) {
    let has_cause =
        |window: &Range<Instant>| history.during(id, window).any(|it| explains(it, reason));
    let mut window = at - LOOK_BACK..at + MARGIN;
    if has_cause(&window) {
        return;
    }
    window.start -= allowances.delay_before(&window);
    let local_fault = allowances.has_local_fault(&window);
    if local_fault {
        window.start -= MAX_BOUND_WITH_LOCAL_FAULTS - MAX_AGE;
    }
    if has_cause(&window) || (local_fault && reason == Reason::Stale) {
        results.needed_allowance += 1;
    } else {
        let causes = history.during(id, &(at..at)).next().map(|it| it.causes);
        let detail = format!("backend {id} was out for {reason:?}, with {causes:?}");
        results.fail(Failure::WrongReason, at, &detail);
    }
}

#[cfg(test)]
mod tests {
    use super::super::history::Entry;
    use super::super::lab_state::{Fact, FdbRowKind, LinkState, PortBehaviour};
    use super::super::testing::{Scenario, reports_out, serves};
    use super::*;

    fn is_accepted(entries: impl IntoIterator<Item = (u64, Entry)>) -> bool {
        let mut scenario = Scenario::new(entries);
        let (mut results, history) = scenario.check_verdicts();
        let mut check = ReasonCheck::new(scenario.time(0));
        check.check(&history, scenario.end(), &scenario.allowances, &mut results);
        results.count(Failure::WrongReason) == 0
    }

    #[test]
    fn each_fault_admits_only_its_own_reason() {
        use Reason::*;

        let withdrawn = Entry::Fact(Fact::Route(0, FdbRowKind::Tunnel(None)));
        for (fault, right) in [
            (serves(PortBehaviour::Closed), Refused),
            (serves(PortBehaviour::Silent), Timeout),
            (Entry::Fact(Fact::Link(2, LinkState::Cut)), Timeout),
            (withdrawn, NoRoute),
        ] {
            for reason in [Refused, Timeout, NoRoute, Stale, Other] {
                let accepted = is_accepted([(10_000, fault), (11_000, reports_out(reason))]);
                assert_eq!(accepted, reason == right, "{reason:?} for {fault:?}");
            }
        }
    }

    #[test]
    fn a_reason_may_outlast_its_cause_by_max_age() {
        for (changed_at, accepted) in [(25_000, true), (25_500, false)] {
            let entries = [
                (10_000, serves(PortBehaviour::Closed)),
                (11_000, reports_out(Reason::Refused)),
                (20_000, serves(PortBehaviour::Silent)),
                (changed_at, reports_out(Reason::Timeout)),
            ];
            assert_eq!(is_accepted(entries), accepted);
        }
    }

    #[test]
    fn a_reason_that_is_given_during_a_change_must_fit_its_outcome() {
        for (outcome, accepted) in [
            (PortBehaviour::Closed, true),
            (PortBehaviour::Silent, false),
        ] {
            let entries = [
                (10_000, serves(PortBehaviour::Changing)),
                (11_000, reports_out(Reason::Refused)),
                (13_000, serves(outcome)),
            ];
            assert_eq!(is_accepted(entries), accepted);
        }
    }
}

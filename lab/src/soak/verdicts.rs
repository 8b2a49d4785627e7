//! Checks that evpulse's verdicts follow the lab's state within the bounds of docs/health.md.

use std::time::{Duration, Instant};

use super::allowances::Allowances;
use super::bounds::{MARGIN, MAX_AGE, bound};
use super::history::{BackendState, Entry, History, Reported};
use super::lab_state::{Condition, LabState};
use super::results::{Failure, SoakResults};

/// A period in which neither a backend's condition nor evpulse's report of it has changed.
#[derive(Clone)]
struct Period {
    began: Instant,
    condition: Condition,
    reported: Reported,
    /// Since when evpulse has had the chance to learn of the condition.
    since: Instant,
    /// It has been right since then.
    agreed: bool,
}

impl Period {
    fn is_wrong(&self) -> bool {
        let healthy = self.condition == Condition::Healthy;
        match self.reported {
            Reported::Unknown | Reported::Unlisted => false,
            Reported::In => !healthy,
            Reported::Held => true,
            Reported::Out(_) => healthy,
        }
    }

    /// For how long the report may be wrong.
    fn bound(&self) -> Option<Duration> {
        match self.reported {
            Reported::Unknown | Reported::Unlisted => None,
            Reported::Held => Some(MAX_AGE),
            Reported::In | Reported::Out(_) => bound(self.condition),
        }
    }

    fn set_condition(&mut self, condition: Condition) {
        self.condition = condition;
        if self.reported != Reported::Held {
            self.since = self.began;
        }
        self.agreed = !self.is_wrong();
    }

    fn set_reported(&mut self, reported: Reported, results: &mut SoakResults) {
        let was = std::mem::replace(&mut self.reported, reported);
        let is_verdict = |it| matches!(it, Reported::In | Reported::Out(_));
        if !is_verdict(was) || !is_verdict(reported) {
            self.since = self.began;
            self.agreed = !self.is_wrong();
        } else if !self.is_wrong() && !std::mem::replace(&mut self.agreed, true) {
            let delays = results.delays.entry(self.condition).or_default();
            delays.push(self.began - self.since);
        }
    }

    /// Checks the period up to `at`, except for its last `unchecked`, and begins the next one there.
    fn end(
        &mut self,
        id: usize,
        at: Instant,
        unchecked: Duration,
        allowances: &Allowances,
        results: &mut SoakResults,
    ) {
        let began = std::mem::replace(&mut self.began, at);
        results.backend_time += at - began;
        let Some(bound) = self.bound() else {
            return;
        };
        let deadline = self.since + bound + MARGIN;
        results.decided_backend_time += at - began.max(deadline);
        let end = at - unchecked;
        if !self.is_wrong() || end <= deadline || end < began {
            return;
        }
        if end <= allowances.deadline(self.condition, self.since, bound) {
            results.needed_allowance += 1;
            return;
        }
        let failure = match self.reported {
            Reported::In | Reported::Held => Failure::FalseUp,
            _ => Failure::FalseDown,
        };
        let (condition, reported) = (self.condition, self.reported);
        let [since, began] = [self.since, began].map(|time| at - time);
        let detail = format!(
            "backend {id} had been {condition:?} for {since:.3?}, and {reported:?} for {began:.3?}"
        );
        results.fail(failure, at, &detail);
    }
}

pub struct VerdictCheck {
    /// All that the log has told so far, for the checks of reasons and connections.
    pub history: History,
    lab_state: LabState,
    periods: Vec<Period>,
}

impl VerdictCheck {
    pub fn new(backends: usize, origin: Instant) -> Self {
        let period = Period {
            began: origin,
            condition: Condition::Withdrawn,
            reported: Reported::Unknown,
            since: origin,
            agreed: true,
        };
        Self {
            history: History::new(backends),
            lab_state: LabState::new(backends),
            periods: vec![period; backends],
        }
    }

    /// Checks the entries before `until`, which must all have come, and leaves the others.
    pub fn check(
        &mut self,
        log: &mut Vec<(Instant, Entry)>,
        until: Instant,
        allowances: &Allowances,
        results: &mut SoakResults,
    ) {
        log.sort_by_key(|(at, _)| *at);
        let due = log.partition_point(|(at, _)| *at < until);
        for (at, entry) in log.drain(..due) {
            let ids = match entry {
                Entry::Reported(id, _) => id..id + 1,
                Entry::Fact(fact) => self.lab_state.learn(fact),
            };
            for id in ids {
                let (period, condition) = (&mut self.periods[id], self.lab_state.condition(id));
                match entry {
                    Entry::Reported(_, reported) if reported != period.reported => {
                        period.end(id, at, Duration::ZERO, allowances, results);
                        period.set_reported(reported, results);
                    }
                    Entry::Fact(_) if condition != period.condition => {
                        // evpulse may have learnt of the change before the lab did.
                        period.end(id, at, MARGIN, allowances, results);
                        period.set_condition(condition);
                    }
                    _ => {}
                }
                let state = BackendState::of(&self.lab_state, id, period.reported);
                self.history.record(id, at, state);
            }
        }
        for (id, period) in self.periods.iter_mut().enumerate() {
            period.end(id, until, MARGIN, allowances, results);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::super::history::Reason;
    use super::super::lab_state::{Fact, FdbRowKind, LinkState, PortBehaviour};
    use super::super::testing::{Scenario, reports_out, reports_up, serves};
    use super::*;

    fn says(up: bool) -> Entry {
        if up {
            reports_up()
        } else {
            reports_out(Reason::Timeout)
        }
    }

    /// `allow` gets half a second just after the tenth second.
    fn results(
        entries: impl IntoIterator<Item = (u64, Entry)>,
        allow: impl FnOnce(&mut Allowances, Range<Instant>),
    ) -> SoakResults {
        let mut scenario = Scenario::new(entries);
        let period = scenario.time(10_500)..scenario.time(11_000);
        allow(&mut scenario.allowances, period);
        scenario.check_verdicts().0
    }

    fn false_results(entries: impl IntoIterator<Item = (u64, Entry)>) -> (u64, u64) {
        let results = results(entries, |_, _| ());
        (
            results.count(Failure::FalseUp),
            results.count(Failure::FalseDown),
        )
    }

    #[test]
    fn each_fault_has_its_bound() {
        let faults = || {
            [
                (Entry::Fact(Fact::Route(0, FdbRowKind::Tunnel(None))), 250),
                (serves(PortBehaviour::Closed), 1650),
                (serves(PortBehaviour::Silent), 3150),
                (Entry::Fact(Fact::Service(0, 3, PortBehaviour::Open)), 3150),
                (Entry::Fact(Fact::Link(2, LinkState::Cut)), 3150),
                (Entry::Fact(Fact::Link(1, LinkState::Cut)), 5250),
            ]
        };
        for late in [0, 1] {
            for (fault, bound) in faults() {
                let entries = [(10_000, fault), (10_000 + bound + late, says(false))];
                assert_eq!(false_results(entries), (late, 0), "{bound}");
            }
        }
        assert_eq!(
            false_results([(10_000, serves(PortBehaviour::Closed))]),
            (1, 0)
        );
    }

    #[test]
    fn a_flap_is_false_however_short_and_so_is_a_late_recovery() {
        let flap = [(10_000, says(false)), (10_001, says(true))];
        assert_eq!(false_results(flap), (0, 1));
        let outage = || [(5000, serves(PortBehaviour::Closed)), (6000, says(false))];
        let flap = [(10_000, says(true)), (10_001, says(false))];
        assert_eq!(false_results(outage().into_iter().chain(flap)), (1, 0));
        for late in [0, 1] {
            let recovery = [
                (10_000, serves(PortBehaviour::Open)),
                (13_750 + late, says(true)),
            ];
            assert_eq!(
                false_results(outage().into_iter().chain(recovery)),
                (0, late)
            );
        }
    }

    #[test]
    fn a_selection_from_the_last_process_lasts_max_age_whatever_happens() {
        for late in [0, 1] {
            let entries = [
                (10_000, Entry::Reported(0, Reported::Held)),
                (
                    11_000,
                    Entry::Fact(Fact::Route(0, FdbRowKind::Tunnel(None))),
                ),
                (15_250 + late, says(false)),
            ];
            assert_eq!(false_results(entries), (late, 0));
        }
    }

    /// The results that needed an allowance, and the false ups, if a fault is found `after` ms.
    fn late(
        service: PortBehaviour,
        after: u64,
        allow: impl FnOnce(&mut Allowances, Range<Instant>),
    ) -> (u64, u64) {
        let entries = [(10_000, serves(service)), (10_000 + after, says(false))];
        let results = results(entries, allow);
        (results.needed_allowance, results.count(Failure::FalseUp))
    }

    #[test]
    fn a_stall_adds_its_length_but_at_most_two_seconds() {
        for (millis, added) in [(400, 400), (9000, 2000)] {
            let length = Duration::from_millis(millis);
            let stall = |it: &mut Allowances, period| it.delays.push((period, length));
            assert_eq!(late(PortBehaviour::Closed, 1650 + added, stall), (1, 0));
            assert_eq!(late(PortBehaviour::Closed, 1651 + added, stall), (0, 1));
        }
    }

    #[test]
    fn a_local_fault_adds_one_check_and_only_for_silence() {
        let fault = |it: &mut Allowances, period| it.local_faults.push(period);
        assert_eq!(late(PortBehaviour::Silent, 4650, fault), (1, 0));
        assert_eq!(late(PortBehaviour::Silent, 4651, fault), (0, 1));
        assert_eq!(late(PortBehaviour::Closed, 1651, fault), (0, 1));
    }

    #[test]
    fn endless_local_faults_allow_no_more_than_fall_times_max_age() {
        let endless = |it: &mut Allowances, period: Range<Instant>| {
            let starts = (0..40).map(|second| period.start + Duration::from_secs(second));
            it.local_faults.extend(starts.map(|start| start..start));
        };
        assert_eq!(late(PortBehaviour::Silent, 15_250, endless), (1, 0));
        assert_eq!(late(PortBehaviour::Silent, 15_251, endless), (0, 1));
    }

    #[test]
    fn the_time_to_each_verdict_is_recorded() {
        let entries = [
            (10_000, serves(PortBehaviour::Closed)),
            (10_700, says(false)),
        ];
        let delays = results(entries, |_, _| ()).delays;
        assert_eq!(delays[&Condition::Closed], [Duration::from_millis(700)]);
    }
}

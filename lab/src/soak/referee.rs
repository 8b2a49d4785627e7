//! Holding what evpulse said against the truth, by the bounds in docs/health.md.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::truth::{Condition, Fact, Truth};

/// The default check's.
pub const MAX_AGE: Duration = Duration::from_secs(5);
const FALL: u32 = 3;
/// Six waits may each run 20 ms late. The rest is for round trips, and the error in our own times.
pub const MARGIN: Duration = Duration::from_millis(250);
const EXAMPLES: usize = 10;

/// How soon evpulse must agree with a condition.
pub fn bound(condition: Condition) -> Option<Duration> {
    Some(match condition {
        Condition::Withdrawn => Duration::ZERO,
        Condition::Closed => Duration::from_millis(1400),
        Condition::Silent | Condition::Moved | Condition::HostCut => Duration::from_millis(2900),
        Condition::CheckerCut => MAX_AGE,
        Condition::Healthy => Duration::from_millis(3500),
        Condition::Unsettled => return None,
    })
}

/// What evpulse says of a backend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Claim {
    /// It is not running, or does not list the backend.
    Nothing,
    In,
    /// Selected with no verdict yet, on the lease of the last process.
    Held,
    /// With the reason.
    Out(String),
}

#[derive(Debug)]
pub enum Entry {
    Fact(Fact),
    Claim(usize, Claim),
}

/// What may have made evpulse late, each in order of time.
#[derive(Default)]
pub struct Excuses {
    /// In this period, it lost this long: waiting for a core, or to a reload.
    pub waits: Vec<(Range<Instant>, Duration)>,
    /// In this period, `local_faults` went up.
    pub local_faults: Vec<Range<Instant>>,
}

impl Excuses {
    fn deadline(&self, condition: Condition, since: Instant, mut bound: Duration) -> Instant {
        use Condition::*;

        let faults = &self.local_faults;
        let next = faults.get(faults.partition_point(|period| period.end < since));
        if matches!(condition, Silent | Moved | HostCut | CheckerCut)
            && next.is_some_and(|period| period.start < since + bound)
        {
            bound = FALL * MAX_AGE;
        }
        let mut deadline = since + bound + MARGIN;
        let first = self.waits.partition_point(|(period, _)| period.end < since);
        for (period, waited) in &self.waits[first..] {
            if period.start > deadline {
                break;
            }
            deadline += *waited;
        }
        deadline
    }
}

#[derive(Default)]
pub struct Score {
    pub false_ups: u64,
    pub false_downs: u64,
    /// Results that were beyond their bound, and within what [`Excuses`] add to it.
    pub excused: u64,
    /// How long evpulse took to agree with each condition.
    pub delays: BTreeMap<Condition, Vec<Duration>>,
    /// Summed over all backends: the time in which only one answer was right, and all time.
    pub judged: Duration,
    pub watched: Duration,
}

/// A period in which neither a backend's condition nor the claim about it has changed.
#[derive(Clone)]
struct Case {
    began: Instant,
    condition: Condition,
    claim: Claim,
    /// Since when evpulse has had the chance to learn of the condition.
    since: Instant,
    /// It has been right since then.
    agreed: bool,
}

impl Case {
    fn is_wrong(&self) -> bool {
        let healthy = self.condition == Condition::Healthy;
        match self.claim {
            Claim::Nothing => false,
            Claim::In => !healthy,
            Claim::Held => true,
            Claim::Out(_) => healthy,
        }
    }

    /// For how long the claim may be wrong.
    fn bound(&self) -> Option<Duration> {
        match self.claim {
            Claim::Nothing => None,
            Claim::Held => Some(MAX_AGE),
            Claim::In | Claim::Out(_) => bound(self.condition),
        }
    }
}

pub struct Referee {
    /// The first false results since these were last taken.
    pub examples: Vec<String>,
    truth: Truth,
    cases: Vec<Case>,
    origin: Instant,
    score: Score,
}

impl Referee {
    pub fn new(backends: usize, origin: Instant) -> Self {
        let case = Case {
            began: origin,
            condition: Condition::Withdrawn,
            claim: Claim::Nothing,
            since: origin,
            agreed: true,
        };
        Self {
            examples: Vec::new(),
            truth: Truth::new(backends),
            cases: vec![case; backends],
            origin,
            score: Score::default(),
        }
    }

    pub fn score(&self) -> &Score {
        &self.score
    }

    /// Judges the entries before `until`, which must all have come, and leaves the others.
    pub fn judge(&mut self, log: &mut Vec<(Instant, Entry)>, until: Instant, excuses: &Excuses) {
        log.sort_by_key(|(at, _)| *at);
        let due = log.partition_point(|(at, _)| *at < until);
        for (at, entry) in log.drain(..due) {
            match entry {
                Entry::Claim(id, claim) => self.hear(id, claim, at, excuses),
                Entry::Fact(fact) => {
                    for id in self.truth.learn(fact) {
                        self.review(id, at, excuses);
                    }
                }
            }
        }
        for id in 0..self.cases.len() {
            self.close(id, until, MARGIN, excuses);
        }
    }

    fn review(&mut self, id: usize, at: Instant, excuses: &Excuses) {
        let condition = self.truth.condition(id);
        if condition != self.cases[id].condition {
            // evpulse may have heard of the change before we did.
            self.close(id, at, MARGIN, excuses);
            let case = &mut self.cases[id];
            case.condition = condition;
            if case.claim != Claim::Held {
                case.since = at;
            }
            case.agreed = !case.is_wrong();
        }
    }

    fn hear(&mut self, id: usize, claim: Claim, at: Instant, excuses: &Excuses) {
        if claim == self.cases[id].claim {
            return;
        }
        self.close(id, at, Duration::ZERO, excuses);
        let case = &mut self.cases[id];
        let was = std::mem::replace(&mut case.claim, claim);
        let is_no_verdict = |claim| matches!(claim, &Claim::Nothing | &Claim::Held);
        if is_no_verdict(&was) || is_no_verdict(&case.claim) {
            case.since = at;
            case.agreed = !case.is_wrong();
        } else if !case.is_wrong() && !std::mem::replace(&mut case.agreed, true) {
            let delays = self.score.delays.entry(case.condition).or_default();
            delays.push(at - case.since);
        }
    }

    /// Ends a backend's case at `at`, with no blame for its last `doubt`.
    fn close(&mut self, id: usize, at: Instant, doubt: Duration, excuses: &Excuses) {
        let (case, score) = (&mut self.cases[id], &mut self.score);
        let began = std::mem::replace(&mut case.began, at);
        score.watched += at - began;
        let Some(bound) = case.bound() else {
            return;
        };
        let plain = case.since + bound + MARGIN;
        score.judged += at - began.max(plain);
        let end = at - doubt;
        if !case.is_wrong() || end <= plain || end < began {
            return;
        }
        if end <= excuses.deadline(case.condition, case.since, bound) {
            score.excused += 1;
            return;
        }
        match case.claim {
            Claim::In | Claim::Held => score.false_ups += 1,
            _ => score.false_downs += 1,
        }
        if self.examples.len() < EXAMPLES {
            let [since, began, at] = [case.since, began, at].map(|time| time - self.origin);
            self.examples.push(format!(
                "backend {id} was {:?} since {since:.3?}, and {:?} from {began:.3?} to {at:.3?}",
                case.condition, case.claim
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::truth::{Link, Row, Service};
    use super::*;

    fn serves(service: Service) -> Entry {
        Entry::Fact(Fact::Service(0, 2, service))
    }

    fn says(up: bool) -> Entry {
        let out = Claim::Out("timeout".into());
        Entry::Claim(0, if up { Claim::In } else { out })
    }

    /// Judges a minute of one backend, which starts healthy and up. Times are in milliseconds.
    fn score(
        story: impl IntoIterator<Item = (u64, Entry)>,
        excuse: impl FnOnce(&mut Excuses, Range<Instant>),
    ) -> Score {
        let origin = Instant::now();
        let time = |millis| origin + Duration::from_millis(millis);
        let facts = [
            Fact::Started(true),
            Fact::Neighbour(0, true),
            Fact::Route(0, Row::Bridge(true)),
            Fact::Route(0, Row::Tunnel(Some(2))),
            Fact::Return(2, Row::Bridge(true)),
            Fact::Return(2, Row::Tunnel(Some(1))),
        ];
        let start = (facts.map(Entry::Fact).into_iter()).chain([serves(Service::Open), says(true)]);
        let entries = start.map(|entry| (0, entry)).chain(story);
        let mut log = entries.map(|(at, entry)| (time(at), entry)).collect();
        let (mut referee, mut excuses) = (Referee::new(1, origin), Excuses::default());
        excuse(&mut excuses, time(10_500)..time(11_000));
        referee.judge(&mut log, time(60_000), &excuses);
        referee.score
    }

    fn mistakes(story: impl IntoIterator<Item = (u64, Entry)>) -> (u64, u64) {
        let score = score(story, |_, _| ());
        (score.false_ups, score.false_downs)
    }

    #[test]
    fn each_fault_has_its_bound() {
        let faults = || {
            [
                (Entry::Fact(Fact::Route(0, Row::Tunnel(None))), 250),
                (serves(Service::Closed), 1650),
                (serves(Service::Silent), 3150),
                (Entry::Fact(Fact::Service(0, 3, Service::Open)), 3150),
                (Entry::Fact(Fact::Link(2, Link::Cut)), 3150),
                (Entry::Fact(Fact::Link(1, Link::Cut)), 5250),
            ]
        };
        for late in [0, 1] {
            for (fault, bound) in faults() {
                let story = [(10_000, fault), (10_000 + bound + late, says(false))];
                assert_eq!(mistakes(story), (late, 0), "{bound}");
            }
        }
        assert_eq!(mistakes([(10_000, serves(Service::Closed))]), (1, 0));
    }

    #[test]
    fn a_flap_is_false_however_short_and_so_is_a_late_recovery() {
        let flap = [(10_000, says(false)), (10_001, says(true))];
        assert_eq!(mistakes(flap), (0, 1));
        let outage = || [(5000, serves(Service::Closed)), (6000, says(false))];
        let flap = [(10_000, says(true)), (10_001, says(false))];
        assert_eq!(mistakes(outage().into_iter().chain(flap)), (1, 0));
        for late in [0, 1] {
            let recovery = [(10_000, serves(Service::Open)), (13_750 + late, says(true))];
            assert_eq!(mistakes(outage().into_iter().chain(recovery)), (0, late));
        }
    }

    #[test]
    fn a_selection_from_the_last_process_lasts_max_age_whatever_happens() {
        for late in [0, 1] {
            let story = [
                (10_000, Entry::Claim(0, Claim::Held)),
                (11_000, Entry::Fact(Fact::Route(0, Row::Tunnel(None)))),
                (15_250 + late, says(false)),
            ];
            assert_eq!(mistakes(story), (late, 0));
        }
    }

    #[test]
    fn an_excuse_adds_only_what_it_is_worth() {
        let late = |service, by: u64| [(10_000, serves(service)), (10_000 + by, says(false))];
        let wait = |it: &mut Excuses, period| it.waits.push((period, Duration::from_millis(400)));
        let fault = |it: &mut Excuses, period| it.local_faults.push(period);
        let counts = |score: Score| (score.excused, score.false_ups);
        assert_eq!(counts(score(late(Service::Closed, 2050), wait)), (1, 0));
        assert_eq!(counts(score(late(Service::Closed, 2051), wait)), (0, 1));
        assert_eq!(counts(score(late(Service::Silent, 15_250), fault)), (1, 0));
        assert_eq!(counts(score(late(Service::Silent, 15_251), fault)), (0, 1));
        assert_eq!(counts(score(late(Service::Closed, 1651), fault)), (0, 1));

        let delays = score(late(Service::Closed, 700), wait).delays;
        assert_eq!(delays[&Condition::Closed], [Duration::from_millis(700)]);
    }
}

//! Checks that connections to the VIPs went where evpulse's reports say, and that none was lost.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::allowances::Allowances;
use super::backends::POOL_SIZE;
use super::bounds::{MARGIN, MAX_AGE};
use super::history::{BackendState, History, Reported};
use super::results::{Failure, SoakResults};

/// How long nftables may take to follow an event.
const OUTPUT_DELAY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// By this backend.
    Answered(usize),
    /// It was sent to this backend, which refused it or gave no answer.
    Failed(usize),
    /// The balancer refused or dropped it.
    NotForwarded,
}

#[derive(Clone, Debug)]
pub struct ConnectionRecord {
    pub time: Range<Instant>,
    pub pool: usize,
    pub outcome: Outcome,
}

impl ConnectionRecord {
    /// What is wrong with it, if nftables may be `delay` behind evpulse's events.
    fn failure(&self, history: &History, delay: Duration) -> Option<Failure> {
        let window = self.time.start - delay..self.time.end + MARGIN;
        let always = |id, test: fn(BackendState) -> bool| {
            let mut states = history.during(id, &window).peekable();
            states.peek().is_some() && states.all(test)
        };
        let is_out =
            |it: BackendState| matches!(it.reported, Reported::Out(_) | Reported::Unlisted);
        let is_serving =
            |it: BackendState| it.can_serve && matches!(it.reported, Reported::In | Reported::Held);
        match self.outcome {
            Outcome::Answered(id) | Outcome::Failed(id)
                if id / POOL_SIZE != self.pool || always(id, is_out) =>
            {
                Some(Failure::MisdirectedConnection)
            }
            Outcome::Answered(_) => None,
            Outcome::Failed(id) => always(id, |it| it.can_serve).then_some(Failure::LostConnection),
            Outcome::NotForwarded => {
                let mut pool = (self.pool * POOL_SIZE..history.backends()).take(POOL_SIZE);
                pool.any(|id| always(id, is_serving))
                    .then_some(Failure::LostConnection)
            }
        }
    }

    /// Whether it was forwarded although evpulse had been dead for longer than any lease lasts.
    fn outlasted_the_lease(&self, outage: &Range<Instant>) -> bool {
        self.outcome != Outcome::NotForwarded
            && self.time.start > outage.start + MAX_AGE + MARGIN
            && self.time.end < outage.end
    }
}

#[derive(Default)]
pub struct ConnectionCheck {
    pub unchecked: Vec<ConnectionRecord>,
}

impl ConnectionCheck {
    /// Checks the connections that had ended by `until`, up to which `history` is complete.
    pub fn check(
        &mut self,
        history: &History,
        until: Instant,
        allowances: &Allowances,
        outages: &[Range<Instant>],
        results: &mut SoakResults,
    ) {
        for connection in self
            .unchecked
            .extract_if(.., |it| it.time.end + MARGIN < until)
        {
            let ConnectionRecord {
                time,
                pool,
                outcome,
            } = &connection;
            match outcome {
                Outcome::Answered(id) => {
                    let window = time.start - OUTPUT_DELAY..time.end + MARGIN;
                    let known = *id < history.backends();
                    let required = known && history.during(*id, &window).all(|it| it.can_serve);
                    results.connections.answered += 1;
                    results.connections.answered_as_required += u64::from(required);
                }
                Outcome::Failed(_) => results.connections.failed += 1,
                Outcome::NotForwarded => results.connections.not_forwarded += 1,
            }
            let detail = || {
                format!(
                    "a connection to pool p{pool} was {outcome:?} after {:.3?}",
                    time.end - time.start
                )
            };
            if outages.iter().any(|it| connection.outlasted_the_lease(it)) {
                results.fail(Failure::MisdirectedConnection, time.start, &detail());
            } else if connection.failure(history, OUTPUT_DELAY).is_some() {
                let allowance = allowances.delay_before(&(time.start - OUTPUT_DELAY..time.start));
                match connection.failure(history, OUTPUT_DELAY + allowance) {
                    Some(failure) => results.fail(failure, time.start, &detail()),
                    None => results.needed_allowance += 1,
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::history::{Entry, Reason};
    use super::super::lab_state::PortBehaviour;
    use super::super::testing::{Scenario, reports_out, serves};
    use super::*;

    /// The backend closes at 10 s and is out from 11 s. evpulse is dead from 30 s to 50 s.
    fn failure(at: u64, outcome: Outcome) -> Option<Failure> {
        let mut scenario = Scenario::new([
            (10_000, serves(PortBehaviour::Closed)),
            (11_000, reports_out(Reason::Refused)),
            (30_000, Entry::Reported(0, Reported::Unknown)),
        ]);
        let (mut results, history) = scenario.check_verdicts();
        let time = scenario.time(at)..scenario.time(at + 1);
        let unchecked = vec![ConnectionRecord {
            time,
            pool: 0,
            outcome,
        }];
        let outage = scenario.time(30_000)..scenario.time(50_000);
        let (end, allowances) = (scenario.end(), &scenario.allowances);
        ConnectionCheck { unchecked }.check(&history, end, allowances, &[outage], &mut results);
        Failure::ALL.into_iter().find(|&it| results.count(it) > 0)
    }

    #[test]
    fn a_healthy_pool_must_answer() {
        assert_eq!(failure(5000, Outcome::Answered(0)), None);
        for outcome in [Outcome::Failed(0), Outcome::NotForwarded] {
            assert_eq!(failure(5000, outcome), Some(Failure::LostConnection));
        }
    }

    #[test]
    fn a_broken_backend_gets_connections_only_until_just_after_its_verdict() {
        assert_eq!(failure(11_400, Outcome::Failed(0)), None);
        let late = failure(11_600, Outcome::Failed(0));
        assert_eq!(late, Some(Failure::MisdirectedConnection));
        assert_eq!(failure(11_600, Outcome::NotForwarded), None);
    }

    #[test]
    fn nothing_is_forwarded_once_evpulse_has_been_dead_for_max_age() {
        assert_eq!(failure(35_000, Outcome::Answered(0)), None);
        let late = failure(35_500, Outcome::Answered(0));
        assert_eq!(late, Some(Failure::MisdirectedConnection));
    }

    #[test]
    fn another_pools_backend_is_never_right() {
        let other = failure(5000, Outcome::Answered(POOL_SIZE));
        assert_eq!(other, Some(Failure::MisdirectedConnection));
    }
}

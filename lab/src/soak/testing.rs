//! A scripted minute of one backend, for the tests of the soak's checks.

use std::time::{Duration, Instant};

use super::allowances::Allowances;
use super::history::{Entry, History, Reason, Reported};
use super::lab_state::{Fact, FdbRowKind, PortBehaviour};
use super::results::SoakResults;
use super::verdicts::VerdictCheck;

pub fn serves(service: PortBehaviour) -> Entry {
    Entry::Fact(Fact::Service(0, 2, service))
}

pub fn reports_up() -> Entry {
    Entry::Reported(0, Reported::In)
}

pub fn reports_out(reason: Reason) -> Entry {
    Entry::Reported(0, Reported::Out(reason))
}

pub struct Scenario {
    pub allowances: Allowances,
    origin: Instant,
    log: Vec<(Instant, Entry)>,
}

impl Scenario {
    /// The backend is on hv2, and starts healthy and up. Times are in milliseconds.
    pub fn new(entries: impl IntoIterator<Item = (u64, Entry)>) -> Self {
        let origin = Instant::now();
        let facts = [
            Fact::Started(true),
            Fact::Neighbour(0, true),
            Fact::Route(0, FdbRowKind::Bridge(true)),
            Fact::Route(0, FdbRowKind::Tunnel(Some(2))),
            Fact::Return(2, FdbRowKind::Bridge(true)),
            Fact::Return(2, FdbRowKind::Tunnel(Some(1))),
            Fact::ClientReturn(2, FdbRowKind::Bridge(true)),
            Fact::ClientReturn(2, FdbRowKind::Tunnel(Some(1))),
        ];
        let start =
            (facts.map(Entry::Fact).into_iter()).chain([serves(PortBehaviour::Open), reports_up()]);
        let entries = start.map(|entry| (0, entry)).chain(entries);
        let timed = |(millis, entry)| (origin + Duration::from_millis(millis), entry);
        Self {
            allowances: Allowances::default(),
            origin,
            log: entries.map(timed).collect(),
        }
    }

    pub fn time(&self, millis: u64) -> Instant {
        self.origin + Duration::from_millis(millis)
    }

    pub fn end(&self) -> Instant {
        self.time(60_000)
    }

    pub fn check_verdicts(&mut self) -> (SoakResults, History) {
        let (mut check, mut results) = (
            VerdictCheck::new(1, self.origin),
            SoakResults::new(self.origin),
        );
        let end = self.end();
        check.check(&mut self.log, end, &self.allowances, &mut results);
        (results, check.history)
    }
}

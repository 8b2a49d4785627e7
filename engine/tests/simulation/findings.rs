//! What the health table keeps of checks that carry data. These tests write the reports themselves.

use std::sync::Arc;

use evpulse_engine::health_table::{BackendView, HealthTable, PoolSpec, TableCommand};
use evpulse_engine::message::{Health, Instance, Outcome, ProberCommand, Report, ReportBatch};
use evpulse_engine::{
    Application, Check, DataCheck, DataFailure, Findings, HttpCheck, Reason, SendMode, StepTimes,
};

use crate::network::{Backend, Network, VNI};
use crate::world::{ms, pool};

const INSTANCE: Instance = Instance(1);

fn http(path: &str, interval_ms: u64) -> Check {
    let application = Application::Http(HttpCheck {
        path: path.into(),
        ..HttpCheck::default()
    });
    Check {
        rise: 1,
        fall: 1,
        ..Check::new(DataCheck::plain(application).into(), ms(interval_ms))
    }
}

/// A health table with one backend.
struct Table {
    table: HealthTable,
    network: Network,
}

impl Table {
    fn new() -> Self {
        let network = Network::new(0, vec![Backend::new(0, 2)]);
        let mut table = HealthTable::new(INSTANCE);
        table.set_ready(VNI, true, network.now);
        Self { table, network }
    }

    /// Gives a blank report of the session that the check starts.
    fn define(&mut self, check: Check) -> Report {
        let now = self.network.now;
        let spec = PoolSpec {
            pool: Arc::new(pool(&self.network.backends, check, SendMode::Port).pool),
            vni: VNI,
            send: SendMode::Port,
            drained: Default::default(),
        };
        self.table.put_pool(spec, None, &self.network, now);
        self.table.settle(&self.network, now);
        let mut commands = self.table.take_commands(now).into_iter();
        let started = commands.find_map(|command| match command {
            TableCommand::Prober(ProberCommand::Session(session, spec)) => Some(Report {
                session,
                identity: spec.identity,
                outcome: Outcome::fresh(Health::PENDING),
            }),
            _ => None,
        });
        started.expect("a new session")
    }

    /// Reports that check number `sequence` had this HTTP status. Gives whether a review followed.
    fn answer(&mut self, mut report: Report, sequence: u32, status: u16) -> bool {
        self.network.now = self.network.now + ms(10);
        let now = self.network.now;
        let failure = (status != 200).then_some(DataFailure::HttpStatus(status));
        let outcome = &mut report.outcome;
        let result = failure.map_or(Reason::Ok, DataFailure::reason);
        outcome.health.record(result, &http("/", 1000));
        (outcome.sequence, outcome.rtt_us) = (sequence, 100);
        (outcome.checked_at, outcome.expires) = (now, now + ms(5000));
        let findings = Findings {
            failure,
            steps: StepTimes {
                connect: 100,
                ..StepTimes::default()
            },
            ..Findings::default()
        };
        let batch = ReportBatch {
            instance: INSTANCE,
            progress: None,
            stretches: Vec::new(),
            host_faults: Vec::new(),
            reports: vec![report],
            findings: vec![(report.session, findings)],
            notices: Vec::new(),
            rejections: Vec::new(),
            tally: Default::default(),
        };
        self.table.take_reviews();
        self.table.read(&batch, now);
        self.table.settle(&self.network, now);
        !self.table.take_reviews().is_empty()
    }

    fn view(&self) -> BackendView {
        let pool = self.table.pool("web", self.network.now);
        pool.unwrap().backends.remove(0)
    }
}

#[test]
fn findings_count_only_with_their_report() {
    let mut table = Table::new();
    let old = table.define(http("/old", 1000));
    let new = table.define(http("/new", 1000));
    table.answer(new, 2, 503);
    table.answer(new, 1, 500);
    let identity = old.identity;
    table.answer(Report { identity, ..new }, 3, 404);
    assert_eq!(table.view().failure, Some(DataFailure::HttpStatus(503)));
}

#[test]
fn a_retimed_check_keeps_its_verdict_and_findings() {
    let mut table = Table::new();
    let session = table.define(http("/", 1000));
    table.answer(session, 1, 503);
    table.define(http("/", 2000));
    let failure = table.view().failure_of_verdict();
    assert_eq!(failure, Some(DataFailure::HttpStatus(503)));
}

#[test]
fn another_path_inherits_nothing_and_the_backend_stays_in_service_meanwhile() {
    let mut table = Table::new();
    let first = table.define(http("/first", 1000));
    table.answer(first, 1, 200);
    assert!(table.view().steps.is_some());
    table.define(http("/second", 1000));
    let third = table.define(http("/third", 1000));
    assert_eq!(third.session, first.session, "the id is used again");
    let view = table.view();
    assert_eq!(
        (view.reason, view.selected, view.steps),
        (Reason::Pending, true, None)
    );
    table.answer(third, 1, 404);
    assert!(!table.view().selected);
}

#[test]
fn a_new_detail_brings_a_review_and_the_same_one_does_not() {
    let mut table = Table::new();
    let session = table.define(http("/", 1000));
    let answers = [(1, 503), (2, 503), (3, 500)];
    let reviews = answers.map(|(sequence, status)| table.answer(session, sequence, status));
    assert_eq!(reviews, [true, false, true]);
    let transitions = table.table.take_transitions();
    let failures: Vec<_> = transitions.iter().map(|it| it.failure).collect();
    assert_eq!(failures, [Some(DataFailure::HttpStatus(503))]);
}

//! Taking in the prober's reports, except those that are void.

use super::sessions::MonitorSession;
use super::{EXPIRY_MARGIN, HealthTable, MonitorId};
use crate::message::{Identity, Report, ReportBatch};
use crate::{DataFailure, Findings, Reason, State, Time};

/// What a session whose check carries data has found.
#[derive(Clone, Copy, Default)]
pub(super) struct SessionFindings {
    pub last: Findings,
    /// Whether its last TLS handshake passed. The certificate is shown until the next one, even if
    /// no connection is made meanwhile.
    pub has_passed_handshake: bool,
}

impl SessionFindings {
    fn record(&mut self, findings: Findings) {
        if findings.steps.tls > 0 || findings.steps.answer > 0 {
            self.has_passed_handshake = true;
        } else if matches!(findings.failure, Some(DataFailure::Tls(_))) {
            self.has_passed_handshake = false;
        }
        self.last = findings;
    }
}

impl HealthTable {
    pub fn read(&mut self, report_batch: &ReportBatch, now: Time) {
        if report_batch.instance != self.instance {
            return;
        }
        let mut findings = report_batch.findings.iter().peekable();
        for report in &report_batch.reports {
            let found = findings.next_if(|(session, _)| *session == report.session);
            self.accept(report, found.map(|(_, found)| found), now);
        }
    }

    fn accept(&mut self, report: &Report, findings: Option<&Findings>, now: Time) {
        let Some(id) = self.sessions.get(report.session).map(MonitorId::from) else {
            return;
        };
        let monitor = &mut self.monitors[id];
        let definition = monitor.generation;
        let current = |session: &&mut MonitorSession| {
            let path = session.path;
            session.id == report.session && report.identity == Identity { definition, path }
        };
        let Some(session) = monitor.sessions.iter_mut().find(current) else {
            return;
        };
        let mut outcome = report.outcome;
        let advance = outcome.sequence.wrapping_sub(session.outcome.sequence);
        if advance.cast_signed() <= 0 {
            return;
        }
        // The prober can count a failure just before an expiry that has been announced here.
        let let_go = session.outcome.reason(now + EXPIRY_MARGIN) == Reason::Stale;
        if let_go && outcome.health.is_changing() {
            outcome.health = outcome.health.stale();
        }
        session.outcome = outcome;
        monitor.checks += u64::from(advance);
        let (host, was_down) = (monitor.host, monitor.reason.state() == State::Down);
        if let Some(&findings) = findings {
            let known = self.findings.entry(report.session).or_default();
            let is_news = was_down && known.last.failure != findings.failure;
            known.record(findings);
            // Readers of events learn of a new detail from the pool's review.
            if is_news {
                self.review_pools_soon(id, now);
            }
        }
        if outcome.health.failures() > 0 && outcome.rtt_us == 0 {
            self.mark_mac_stale(host, now);
        }
        self.update_verdict(id, now);
    }
}

//! Results and notices that wait for the next report batch.

use std::collections::VecDeque;
use std::time::Duration;

use super::sessions::{ProbeSession, Sessions};
use crate::Time;
use crate::message::{Notice, Rejection, Report, SessionId};

/// Results that change no verdict are collected for this long, to spare the reader wake-ups.
const ROUTINE: Duration = Duration::from_millis(250);
const HEARTBEAT: Duration = Duration::from_secs(1);
/// How long a routine report batch may wait for a wake-up that is coming anyway.
const SLACK: Duration = Duration::from_millis(100);
const MAX_REPORTS: usize = 4096;
const MAX_NOTICES: usize = 16_384;
const MAX_REJECTIONS: usize = 2048;

#[derive(Default)]
pub struct Outbox {
    sessions: VecDeque<SessionId>,
    notices: Vec<Notice>,
    rejections: Vec<Rejection>,
    urgent: bool,
    last_sent: Time,
}

impl Outbox {
    pub fn report(&mut self, id: SessionId, session: &mut ProbeSession, urgent: bool) {
        if !std::mem::replace(&mut session.unreported, true) {
            self.sessions.push_back(id);
        }
        self.urgent |= urgent || self.sessions.len() >= MAX_REPORTS;
    }

    /// A notice that finds no room is dropped; whatever caused it will be asked or heard again.
    pub fn notice(&mut self, notice: Notice) {
        if self.notices.len() < MAX_NOTICES && self.notices.last() != Some(&notice) {
            self.notices.push(notice);
        }
        self.urgent = true;
    }

    /// Makes the next report batch due now.
    pub fn hurry(&mut self) {
        self.urgent = true;
    }

    /// They only explain, so they hurry no report batch, and those that find no room are dropped.
    pub fn rejection(&mut self, rejection: Rejection) {
        if self.rejections.len() < MAX_REJECTIONS {
            self.rejections.push(rejection);
        }
    }

    pub fn take_rejections(&mut self) -> Vec<Rejection> {
        std::mem::take(&mut self.rejections)
    }

    fn due(&self) -> Time {
        match (self.urgent, self.sessions.is_empty()) {
            (true, _) => self.last_sent,
            (false, false) => self.last_sent + ROUTINE,
            (false, true) => self.last_sent + HEARTBEAT,
        }
    }

    /// When to wake, given the next timer.
    pub fn wake(&self, timer: Option<Time>) -> Time {
        let due = self.due();
        let latest = if self.urgent { due } else { due + SLACK };
        timer.filter(|&timer| timer <= latest).unwrap_or(due)
    }

    pub fn take(
        &mut self,
        sessions: &mut Sessions,
        now: Time,
    ) -> Option<(Vec<Report>, Vec<Notice>)> {
        if now < self.due() {
            return None;
        }
        let count = self.sessions.len().min(MAX_REPORTS);
        let mut reports = Vec::with_capacity(count);
        for id in self.sessions.drain(..count) {
            if let Some(session) = sessions.get_mut(id).filter(|session| session.unreported) {
                session.unreported = false;
                reports.push(Report {
                    session: id,
                    identity: session.identity,
                    outcome: session.outcome,
                });
            }
        }
        self.urgent = !self.sessions.is_empty();
        self.last_sent = now;
        Some((reports, std::mem::take(&mut self.notices)))
    }
}

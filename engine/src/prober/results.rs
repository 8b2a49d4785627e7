//! The end of a check: its result is counted and reported, and the next one is scheduled.

use super::sessions::{Activity, ProbeSession, Turn};
use super::{Prober, schedule};
use crate::message::SessionId;
use crate::{Reason, SendMode, Time, Vni};

const CHECKS_PER_HOP: u32 = 8;

impl Prober {
    /// Counts the session's probe, which had `result` at the time `at`.
    pub(super) fn complete(&mut self, id: SessionId, result: Reason, at: Time, now: Time) {
        let (result, rtt_us) = match result {
            Reason::Timeout => (self.result_of_silence(id), 0),
            _ => (result, self.sessions[id].round_trip(at)),
        };
        if self.sessions[id].check.kind.data().is_some() {
            self.data.clear_findings(id);
        }
        self.conclude(id, Some(result), rtt_us, at, now);
    }

    /// Notes that the session's probe is no longer in flight.
    #[inline]
    pub(super) fn land(&mut self, id: SessionId) -> &mut ProbeSession {
        let session = &mut self.sessions[id];
        session.activity = Activity::Idle;
        self.in_flight -= 1;
        self.deadlines.cancel(id);
        if session.check.kind.data().is_some() {
            self.data.count_end(id, session.vni);
        }
        session
    }

    /// With no `result`, the check renews the session's verdict and moves it neither way.
    #[inline]
    pub(super) fn conclude(
        &mut self,
        id: SessionId,
        result: Option<Reason>,
        rtt_us: u32,
        at: Time,
        now: Time,
    ) {
        self.land(id);
        let session = &mut self.sessions[id];
        self.tally.timeouts += u64::from(result == Some(Reason::Timeout));

        let (check, outcome) = (&*session.check, &mut session.outcome);
        let before = outcome.reason(at);
        if before != outcome.health.reason() {
            outcome.health = outcome.health.voided(Reason::Stale);
        }
        if let Some(result) = result {
            outcome.health.record(result, check);
        }
        if outcome.health.reason() == Reason::Ok && !outcome.health.is_changing() {
            outcome.detail = None;
        }
        outcome.sequence = outcome.sequence.wrapping_add(1);
        outcome.checked_at = at;
        outcome.expires = at + check.max_age;
        outcome.rtt_us = rtt_us;
        let health = outcome.health;

        // Otherwise sessions would never return to an uplink that once failed them. The other uplink may
        // still be broken, so only a backend that can afford a failure tries it.
        let settled = health.reason() == Reason::Ok && result == Some(Reason::Ok) && check.fall > 1;
        if settled && session.outcome.sequence.is_multiple_of(CHECKS_PER_HOP) {
            session.hop = session.hop.wrapping_add(1);
        }

        self.outbox.report(id, session, health.reason() != before);

        // A backend that connects and then says nothing has a path that works.
        let was_silent = result == Some(Reason::Timeout) && rtt_us == 0;
        if was_silent && before == Reason::Ok {
            self.repair_cache(id, now);
        }
        let recheck = match was_silent {
            true => self.note_silence(id, before, now),
            false => self.note_answer(id, result, now),
        };
        let rate = self.sessions.rate();
        let most = self.largest_batch(self.sessions[id].vni);
        let session = &mut self.sessions[id];
        let check = &session.check;
        let sooner = health.is_changing().then_some(check.retry).or(recheck);
        session.is_urgent = sooner.is_some();
        let due = match (sooner, session.turn) {
            (Some(wait), _) => schedule::batched(at + wait, wait),
            (None, Turn::Late) => {
                schedule::batched((session.sent_at + check.interval).max(now), check.interval)
            }
            (None, Turn::OnTime | Turn::Hurried) => {
                let turn = schedule::next_turn(id, check.interval, session.sent_at);
                let batch = match check.kind.data() {
                    Some(_) => schedule::batched(turn, check.interval),
                    None => schedule::batched_turn(turn, check.interval, rate, most),
                };
                // If that batch has gone, waiting for the next would lengthen the interval.
                match batch < now {
                    true => schedule::batched(now, check.interval),
                    false => batch,
                }
            }
        };
        self.due.set(id, due);
    }

    /// About how many of a tenant's regular probes may fall due together.
    fn largest_batch(&self, vni: Vni) -> u64 {
        match self.tenants.get(&vni).map(|tenant| tenant.settings.send) {
            Some(SendMode::Direct) => self
                .regular_batch
                .min(schedule::LARGEST_DIRECT_BATCH.into()),
            _ => self.regular_batch,
        }
    }
}

//! VTEPs that fall silent. Their backends are checked early, so that they leave together, and again
//! when the VTEP answers, so that they return together.

use std::net::IpAddr;
use std::time::Duration;

use super::sessions::{Activity, Turn};
use super::{Prober, schedule};
use crate::message::SessionId;
use crate::{Check, Map, Reason, Time, Vni};

/// The backends behind one VTEP are brought forward at most this often, and this far apart.
const HURRY_EVERY: Duration = Duration::from_secs(1);
const HURRY_SPACING: Duration = Duration::from_micros(50);
/// A silent VTEP is tried again after the time that it has been silent, divided by this.
const BACKOFF_DIVISOR: u32 = 4;

/// A VTEP may fail one tenant and serve the others.
type Key = (Vni, IpAddr);

/// A backend that was up has timed out, and none behind its VTEP has answered since.
struct Outage {
    since: Time,
    /// When the probe that looks for its end is due. One session at a time sends those.
    next_try: Time,
    /// The sessions that have gone down in it.
    lost: Vec<SessionId>,
}

#[derive(Default)]
pub struct Outages {
    open: Map<Key, Outage>,
    /// When recent ones ended. Probes that were in flight then have yet to time out.
    ended: Map<Key, Time>,
}

impl Outages {
    /// Forgets what no probe can be concerned with any more.
    pub fn prune(&mut self, mut is_probed: impl FnMut(Vni, IpAddr) -> bool, now: Time) {
        self.open.retain(|&(vni, vtep), _| is_probed(vni, vtep));
        (self.ended).retain(|_, &mut at| now.since(at) <= Check::MAX_TIMEOUT);
    }
}

impl Prober {
    /// Notes that the session's probe has timed out, `before` which its verdict was as given. Says
    /// how soon to probe again, if that should be before its next turn.
    pub(super) fn note_silence(
        &mut self,
        id: SessionId,
        before: Reason,
        now: Time,
    ) -> Option<Duration> {
        let session = &mut self.sessions[id];
        let key = (session.vni, session.vtep()?);
        let (health, retry) = (session.outcome.health, session.check.retry);
        session.awaits_vtep |= before == Reason::Ok;
        if !session.awaits_vtep {
            return None;
        }
        if (self.outages.ended.get(&key)).is_some_and(|&ended| session.sent_at < ended) {
            return Some(retry);
        }
        let first_failure = health.failures() == 1;
        if first_failure {
            self.outages.open.entry(key).or_insert(Outage {
                since: session.sent_at,
                next_try: now,
                lost: Vec::new(),
            });
        }
        let Some(outage) = self.outages.open.get_mut(&key) else {
            // Others behind its VTEP answer, so the silence is its own.
            session.awaits_vtep = false;
            return None;
        };
        let mut wait = None;
        if !health.is_changing() {
            if first_failure || health.failures() == session.check.fall {
                outage.lost.push(id);
            }
            let backoff = (now.since(outage.since) / BACKOFF_DIVISOR).max(retry);
            let turn = schedule::next_turn(id, session.check.interval, session.sent_at);
            if outage.next_try <= now && now + backoff < turn {
                (outage.next_try, wait) = (now + backoff, Some(backoff));
            }
        }
        if first_failure && before == Reason::Ok {
            self.hurry_out(id, now);
        }
        wait
    }

    /// Notes that the session's check has ended otherwise, with this `result`. Says how soon to probe
    /// again, if that should be before its next turn.
    #[inline]
    pub(super) fn note_answer(
        &mut self,
        id: SessionId,
        result: Option<Reason>,
        now: Time,
    ) -> Option<Duration> {
        let session = &mut self.sessions[id];
        session.awaits_vtep &= result == Some(Reason::Ok) && session.outcome.health.has_failed();
        let rising = session.awaits_vtep.then_some(session.check.retry);
        // A UDP check with no echo passes by silence.
        if !self.outages.open.is_empty() && session.outcome.rtt_us > 0 {
            self.end_outage(id, now);
        }
        rising
    }

    fn end_outage(&mut self, answered: SessionId, now: Time) {
        let session = &self.sessions[answered];
        let Some(key) = session.vtep().map(|vtep| (session.vni, vtep)) else {
            return;
        };
        let Some(Outage { lost, .. }) = self.outages.open.remove(&key) else {
            return;
        };
        self.outages.ended.insert(key, now);
        let window = HURRY_SPACING * lost.len() as u32;
        for id in lost {
            if let Some(session) = self.sessions.get_mut(id).filter(|it| it.awaits_vtep) {
                session.is_urgent = true;
                self.bring_forward(id, window, now);
            }
        }
    }

    /// A healthy backend has fallen silent. If its host died, the others there should leave with it.
    fn hurry_out(&mut self, silent: SessionId, now: Time) {
        for &vtep in self.sessions[silent].path.vteps.clone().iter() {
            let behind = self.sessions.behind(vtep);
            let Some(behind) = behind.filter(|behind| behind.calm_until <= now) else {
                continue;
            };
            behind.calm_until = now + HURRY_EVERY;
            let neighbours = std::mem::take(&mut behind.sessions);
            let window = HURRY_SPACING * neighbours.len() as u32;
            for &id in &neighbours {
                let session = &self.sessions[id];
                let health = session.outcome.health;
                let settled = health.reason() == Reason::Ok && !health.is_changing();
                // A tenant that is behind has no room for more probes.
                let queues = [&self.queue, &self.data.queue];
                let is_behind = queues.iter().any(|it| it.is_behind(session.vni));
                if settled && session.turn != Turn::Hurried && !is_behind {
                    self.bring_forward(id, window, now);
                }
            }
            if let Some(behind) = self.sessions.behind(vtep) {
                behind.sessions = neighbours;
            }
        }
    }

    /// Has an idle session probe within `window`.
    fn bring_forward(&mut self, id: SessionId, window: Duration, now: Time) {
        let session = &mut self.sessions[id];
        let sooner = schedule::turn_within(id, session.check.interval, window, now);
        if session.activity == Activity::Idle && self.due.get(id).is_some_and(|due| sooner < due) {
            session.activity = Activity::Hurried;
            self.due.set(id, sooner);
        }
    }
}

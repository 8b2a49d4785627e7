//! The probes that are due, and the order in which they are sent.
//!
//! The order matters when they cannot all go at once, for `max_rate` or for want of CPU. Tenants take
//! turns. Within a tenant, urgent probes go first, and then the one that has waited for the largest
//! part of its interval, so that all intervals stretch by the same factor.

use std::collections::VecDeque;
use std::time::Duration;

use super::schedule;
use super::stretch::StretchMeter;
use crate::message::SessionId;
use crate::{Map, Time, Vni};

/// A lane that an overload has grown past this many entries gives the memory back afterwards.
const KEPT_CAPACITY: usize = 16_384;

/// Why a probe is due.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The session's turn, which comes once in this interval.
    Regular(Duration),
    /// A verdict waits for it.
    Urgent,
    /// It has had no answer, and goes once more.
    Resend,
}

/// The session may have been retired or answered since.
#[derive(Clone, Copy, Debug)]
pub struct Queued {
    pub id: SessionId,
    pub due: Time,
    pub is_resend: bool,
}

/// The regular probes whose intervals are within a quarter of each other, oldest first.
struct Lane {
    interval: Duration,
    probes: VecDeque<Queued>,
}

#[derive(Default)]
struct TenantQueue {
    urgent: VecDeque<Queued>,
    lanes: Vec<Lane>,
    len: usize,
    /// Urgent probes take at most every other place, so that a mass failure expires no healthy backend.
    urgent_went_last: bool,
    meter: StretchMeter,
}

#[derive(Default)]
pub struct SendQueue {
    tenants: Map<Vni, TenantQueue>,
    /// The tenants that have probes waiting. The first has the turn.
    turns: VecDeque<Vni>,
    /// How many probes it has taken in this turn.
    taken: usize,
    last_due: Time,
}

/// The interval with all but its three leading bits cleared, which bounds the number of lanes.
fn lane_interval(interval: Duration) -> Duration {
    let nanos = (interval.as_nanos() as u64).max(8);
    let shift = nanos.ilog2() - 2;
    Duration::from_nanos(nanos >> shift << shift)
}

impl TenantQueue {
    fn lane(&mut self, interval: Duration) -> &mut VecDeque<Queued> {
        let interval = lane_interval(interval);
        let place = self.lanes.iter().position(|it| it.interval == interval);
        let place = place.unwrap_or_else(|| {
            let probes = VecDeque::new();
            self.lanes.push(Lane { interval, probes });
            self.lanes.len() - 1
        });
        &mut self.lanes[place].probes
    }

    fn pop(&mut self, now: Time) -> Option<Queued> {
        let regular_wait = self.len > self.urgent.len();
        self.len = self.len.checked_sub(1)?;
        self.urgent_went_last =
            !(self.urgent.is_empty() || (self.urgent_went_last && regular_wait));
        if self.urgent_went_last {
            return self.urgent.pop_front();
        }
        let heads = self.lanes.iter_mut().filter_map(|lane| {
            let wait = now.since(lane.probes.front()?.due);
            Some((wait.div_duration_f32(lane.interval), lane))
        });
        let (_, lane) = heads.max_by(|a, b| a.0.total_cmp(&b.0))?;
        lane.probes.pop_front()
    }
}

impl SendQueue {
    pub fn push(&mut self, vni: Vni, id: SessionId, due: Time, purpose: Purpose) {
        let tenant = self.tenants.entry(vni).or_default();
        if tenant.len == 0 {
            self.turns.push_back(vni);
        }
        tenant.len += 1;
        self.last_due = due;
        let is_resend = purpose == Purpose::Resend;
        let probes = match purpose {
            Purpose::Regular(interval) => tenant.lane(interval),
            Purpose::Urgent | Purpose::Resend => &mut tenant.urgent,
        };
        probes.push_back(Queued { id, due, is_resend });
    }

    /// Takes the next probe. A tenant's turn is one probe, unless `is_expiring` says that the probe's
    /// result is near its end. Then the tenant takes up to as many as all tenants would together, so
    /// that many small tenants cannot expire a large one, and it cannot shut them out.
    pub fn pop(&mut self, now: Time, is_expiring: impl Fn(SessionId) -> bool) -> Option<Queued> {
        let tenants = self.turns.len();
        self.pop_in_turns(now, |_, id| if is_expiring(id) { tenants } else { 1 })
    }

    /// Takes the next probe. `turn` says how many in a row its tenant may take.
    #[inline]
    pub fn pop_in_turns(
        &mut self,
        now: Time,
        turn: impl Fn(Vni, SessionId) -> usize,
    ) -> Option<Queued> {
        let &vni = self.turns.front()?;
        let tenant = self.tenants.get_mut(&vni)?;
        let probe = tenant.pop(now)?;
        self.taken += 1;
        if tenant.len == 0 {
            self.turns.pop_front();
            self.taken = 0;
        } else if self.turns.len() == 1 || self.taken >= turn(vni, probe.id) {
            self.turns.rotate_left(1);
            self.taken = 0;
        }
        Some(probe)
    }

    /// Counts a regular probe that has left after this `wait`.
    pub fn count_sent(&mut self, vni: Vni, wait: Duration, interval: Duration) {
        if let Some(tenant) = self.tenants.get_mut(&vni) {
            let late = schedule::is_late(wait, interval);
            tenant
                .meter
                .count(late.then(|| wait.div_duration_f32(interval)));
        }
    }

    /// When the newest probe fell due, if any is waiting.
    pub fn due(&self) -> Option<Time> {
        (!self.turns.is_empty()).then_some(self.last_due)
    }

    /// The tenants that are behind, each with the factor by which its intervals are stretched.
    pub fn stretches(&self) -> Vec<(Vni, f32)> {
        let tenants = self.tenants.iter();
        (tenants.filter_map(|(&vni, it)| Some((vni, it.meter.stretch()?)))).collect()
    }

    pub fn is_behind(&self, vni: Vni) -> bool {
        (self.tenants.get(&vni)).is_some_and(|it| it.meter.stretch().is_some())
    }

    /// Call it once a second. It ends a period of measuring, and forgets the tenants that are gone.
    pub fn end_period(&mut self, exists: impl Fn(Vni) -> bool) {
        self.tenants.retain(|&vni, tenant| {
            tenant.meter.end_period(tenant.len > 0);
            let lanes = tenant.lanes.iter_mut().map(|lane| &mut lane.probes);
            for probes in lanes.chain([&mut tenant.urgent]) {
                if probes.is_empty() {
                    probes.shrink_to(KEPT_CAPACITY);
                }
            }
            tenant.len > 0 || exists(vni)
        });
    }
}

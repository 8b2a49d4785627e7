//! Starting checks that carry data no faster than the check thread finishes them, and sharing its
//! time among tenants.
//!
//! What a check costs that thread shows only after a round trip, and a full TLS handshake costs a
//! hundred times what a plain request does. Checks that started any faster would all time out.

use std::time::Duration;

use crate::{Map, Time, Vni};

/// The part of its time for which the thread may be busy.
const UTILISATION: f32 = 0.8;
/// As many checks may start at once as take this long.
const BURST: Duration = Duration::from_millis(10);
/// However little they cost, at most 50,000 start in a second.
const LEAST_SPACING: Duration = Duration::from_micros(20);
/// What a check is taken to cost before any has run.
const FIRST_GUESS: Duration = Duration::from_millis(1);
/// A mean is taken over about this many checks, or this much work if that is less.
const WINDOW_CHECKS: f32 = 512.0;
const WINDOW_WORK: Duration = Duration::from_millis(400);

/// Recent checks that have ended, and the thread's work in that time. Work comes before its check
/// ends, so their ratio errs on the slow side.
#[derive(Clone, Copy)]
struct Cost {
    checks: f32,
    work: Duration,
    /// Those that have started in this period, less those that have ended.
    unfinished: f32,
}

impl Cost {
    /// The guess has the weight of a few checks.
    fn guessed(mean: Duration) -> Self {
        Self {
            checks: 4.0,
            work: 4 * mean,
            unfinished: 0.0,
        }
    }

    fn add(&mut self, checks: f32, work: Duration) {
        (self.checks, self.work) = (self.checks + checks, self.work + work);
        while self.checks > WINDOW_CHECKS || (self.work > WINDOW_WORK && self.checks > 2.0) {
            (self.checks, self.work) = (self.checks / 2.0, self.work / 2);
        }
    }

    fn mean(self) -> Duration {
        self.work.div_f32(self.checks)
    }

    fn spacing(self) -> Duration {
        self.mean().div_f32(UTILISATION).max(LEAST_SPACING)
    }
}

pub struct Pace {
    host: Cost,
    tenants: Map<Vni, Cost>,
    /// When the thread should have finished the checks that have started.
    busy_until: Time,
    /// The time that each tenant gets in its turn: that of the costliest tenant's check.
    turn: Duration,
}

impl Pace {
    pub fn new() -> Self {
        Self {
            host: Cost::guessed(FIRST_GUESS),
            tenants: Map::default(),
            busy_until: Time::ZERO,
            turn: Duration::ZERO,
        }
    }

    pub fn ready_at(&self) -> Time {
        self.busy_until - BURST
    }

    /// How many of its checks a tenant may start before the next tenant has its turn.
    pub fn checks_per_turn(&self, vni: Vni) -> usize {
        let cost = self.tenants.get(&vni);
        cost.map_or(1, |it| self.turn.div_duration_f32(it.spacing()) as usize)
    }

    fn cost(&mut self, vni: Vni) -> &mut Cost {
        (self.tenants.entry(vni)).or_insert_with(|| Cost::guessed(self.host.mean()))
    }

    pub fn count_start(&mut self, vni: Vni, now: Time) {
        let cost = self.cost(vni);
        cost.unfinished += 1.0;
        let spacing = cost.spacing();
        self.busy_until = self.busy_until.max(now) + spacing;
        self.turn = self.turn.max(spacing);
    }

    pub fn count_end(&mut self, vni: Vni) {
        let cost = self.cost(vni);
        cost.unfinished -= 1.0;
        cost.add(1.0, Duration::ZERO);
        self.host.add(1.0, Duration::ZERO);
    }

    pub fn count_work(&mut self, vni: Vni, work: Duration) {
        self.cost(vni).add(0.0, work);
        self.host.add(0.0, work);
    }

    /// Call it once a second. It forgets the tenants that are gone, and costs that have passed.
    pub fn end_period(&mut self, exists: impl Fn(Vni) -> bool) {
        self.tenants.retain(|&vni, _| exists(vni));
        // Checks of hung backends may not end for a minute, and have cost all that they will.
        for cost in self.tenants.values_mut() {
            let unfinished = std::mem::take(&mut cost.unfinished);
            cost.add(unfinished.max(0.0), Duration::ZERO);
        }
        let spacings = self.tenants.values().map(|cost| cost.spacing());
        self.turn = spacings.max().unwrap_or_default();
    }
}

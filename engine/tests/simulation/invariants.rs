//! The invariants, checked against what crossed the wire and not against the engine's own state.

use std::collections::HashMap;
use std::time::Duration;

use evpulse_engine::packet::{Flags, TcpSegment};
use evpulse_engine::{Check, Family, Reason, State, Time};

use crate::network::Listener;
use crate::world::{LATENCY, World, ms};

/// Each timer may run this much late, to share a wake-up.
const GRID: Duration = Duration::from_millis(20);

/// How long a dead backend can stay up, as docs/health.md states it.
pub fn detection_bound(check: &Check) -> Duration {
    let fall = u32::from(check.fall);
    check.interval + check.timeout * fall + check.retry * (fall - 1) + GRID * 2 * fall + 2 * LATENCY
}

/// How long a healed one can stay out. It may have been failing a probe as it healed.
fn recovery_bound(check: &Check) -> Duration {
    (check.interval + GRID) * (u32::from(check.rise) + 1) + check.timeout + 2 * LATENCY
}

#[derive(Clone, Copy)]
struct Probe {
    sent: Time,
    sequence: u32,
    deadline: Time,
}

#[derive(Clone, Default)]
struct Record {
    probe: Option<Probe>,
    /// Whether a probe sent on the current path has succeeded, in this run.
    proven: bool,
    path_changed: Time,
    /// Sure failures since the last possible success, and when they came to `fall`.
    failures: u8,
    condemned: Option<Time>,
    /// No check that can have completed is valid beyond this.
    checked: Time,
    valid_until: Time,
    /// When its listener or its route last changed.
    changed: Time,
    ports: HashMap<u16, Time>,
    /// The last SYN, until it has been sent once more.
    repeatable: Option<(Time, TcpSegment)>,
}

pub struct Invariants {
    records: Vec<Record>,
    /// The backends before this place always answer in time.
    steady: usize,
    /// The last time at which the daemon was in trouble, or being reconfigured.
    pub disturbed_until: Time,
    /// How often each invariant had something to check.
    pub detections: usize,
    pub recoveries: usize,
    pub expiries: usize,
}

impl Invariants {
    pub fn new(world: &World, steady: usize) -> Self {
        Self {
            records: vec![Record::default(); world.network.backends.len()],
            steady,
            disturbed_until: world.now(),
            detections: 0,
            recoveries: 0,
            expiries: 0,
        }
    }

    pub fn listener_changed(&mut self, place: usize, now: Time) {
        self.records[place].changed = now;
    }

    pub fn path_changed(&mut self, place: usize, now: Time) {
        let record = &mut self.records[place];
        (record.proven, record.path_changed, record.changed) = (false, now, now);
        (record.failures, record.condemned) = (0, None);
    }

    pub fn retimed(&mut self, check: &Check) {
        for record in &mut self.records {
            record.valid_until = record.valid_until.max(record.checked + check.max_age);
        }
    }

    /// Reads what was sent and received since the last call.
    fn observe(&mut self, world: &mut World, check: &Check) {
        let (now, calm_since) = (world.now(), self.disturbed_until + 2 * LATENCY);
        let running = now >= world.prober_frozen_until;
        let complete = |record: &mut Record, at: Time, success: bool, sure: bool| {
            let probe = record.probe.take().expect("a probe in flight");
            // A reload on its way to the prober may bring another max_age.
            let slack = if probe.sent <= calm_since {
                ms(6000)
            } else {
                check.max_age
            };
            record.checked = at;
            record.valid_until = record.valid_until.max(at + slack.max(check.max_age));
            if success {
                record.proven |= probe.sent >= record.path_changed;
                (record.failures, record.condemned) = (0, None);
            } else if sure && probe.sent > calm_since && probe.sent > record.path_changed + LATENCY
            {
                record.failures = record.failures.saturating_add(1);
                if record.failures >= check.fall {
                    record.condemned.get_or_insert(now);
                }
            }
        };
        for (at, place, reply) in world.delivered.drain(..) {
            let record = &mut self.records[place];
            let answered = |probe: &Probe| probe.sequence.wrapping_add(1) == reply.acknowledgement;
            if let Some(probe) = record.probe.filter(answered) {
                let in_time = at <= probe.deadline;
                complete(record, at, reply.flags == Flags::SynAck, in_time);
            }
        }
        for record in &mut self.records {
            // Once its deadline has passed, the prober is given until the next probe to count it.
            if running && record.probe.is_some_and(|probe| probe.deadline <= now) {
                record.checked = now;
                record.valid_until = record.valid_until.max(now + check.max_age);
            }
            if running
                && record
                    .probe
                    .is_some_and(|probe| probe.deadline + GRID < now)
            {
                complete(record, now, false, true);
            }
        }
        for (sent, place, segment) in world.network.sent.drain(..) {
            if segment.flags != Flags::Syn {
                continue;
            }
            let record = &mut self.records[place];
            if let Some((first, _)) = record.repeatable.take().filter(|it| it.1 == segment) {
                // No check that these tests configure has a longer timeout.
                assert!(
                    sent.since(first) <= ms(1000) + GRID,
                    "a SYN was repeated late"
                );
                continue;
            }
            record.repeatable = Some((sent, segment));
            if let Some(probe) = record.probe {
                complete(record, sent, false, probe.deadline <= sent);
            }
            if let Some(before) = record.ports.insert(segment.from_port, sent) {
                assert!(
                    sent.since(before) >= ms(130_000),
                    "backend {place}: a 4-tuple was reused"
                );
            }
            let (sequence, deadline) = (segment.sequence, sent + check.timeout);
            record.probe = Some(Probe {
                sent,
                sequence,
                deadline,
            });
        }
    }

    pub fn check(&mut self, world: &mut World) {
        let check = world.pools[0].pool.checks[0].clone();
        self.observe(world, &check);
        let now = world.now();
        for family in Family::BOTH {
            let choice = world.published[0].of(family);
            for target in choice.serving.iter() {
                let place = world.pools[0].index_of(&target);
                let record = &self.records[place.expect("a configured backend")];
                let overdue = choice
                    .overdue
                    .as_ref()
                    .filter(|it| !it.remaining.iter().any(|it| it == target));
                let served_until = overdue.map(|it| it.until).or(choice.lease);
                let within = served_until.is_some_and(|until| until <= record.valid_until);
                assert!(within, "{target:?}: the lease outlasts the result");
            }
        }
        for (place, view) in world.backends().into_iter().enumerate() {
            let (record, backend) = (&self.records[place], &world.network.backends[place]);
            let calm = now.since(self.disturbed_until.max(record.changed));
            let up = view.reason == Reason::Ok;
            self.expiries += usize::from(view.reason == Reason::Stale);
            if up {
                assert!(
                    now < record.valid_until,
                    "backend {place} is up on an expired result"
                );
                assert!(
                    record.proven,
                    "backend {place} is up on another path's result"
                );
                let told = |at: Time| now > at.max(self.disturbed_until) + 2 * LATENCY;
                assert!(
                    !record.condemned.is_some_and(told),
                    "backend {place} is up after fall failures"
                );
            }
            if place < self.steady {
                assert_ne!(
                    view.reason.state(),
                    State::Down,
                    "backend {place} always answered"
                );
            }
            if !backend.routed {
                assert!(!up, "backend {place} is up with no route");
            } else if backend.listener != Listener::Open
                && calm > detection_bound(&check) + backend.delay
            {
                self.detections += 1;
                assert!(!up, "backend {place} failed {calm:?} ago, beyond the bound");
            } else if backend.listener == Listener::Open
                && backend.loss == 0.0
                && calm > recovery_bound(&check)
            {
                self.recoveries += 1;
                assert!(
                    up,
                    "backend {place} healed {calm:?} ago, and is {}",
                    view.reason
                );
            }
        }
    }
}

//! The probing half of the engine: plans, frames and time go in; frames and report batches come out.
//!
//! Its owner repeats these steps, with `now` read before any frame is, so that a reply which has
//! arrived is always seen before its deadline:
//!
//! 1. [`Prober::apply`] each plan.
//! 2. [`Prober::receive_from_nic`] and [`Prober::receive_from_port`] each frame, and
//!    [`Prober::receive_reset`] each SYN-ACK that the filter has answered.
//! 3. [`Prober::take_stream_events`] from the check thread, and [`Prober::expire`].
//! 4. [`Prober::transmit`] a batch, put it on the wire, and call [`Prober::transmitted`].
//! 5. Pass on the [`Prober::stream_commands`] and the [`Prober::report_batch`], and
//!    sleep until [`Prober::next_wake`] or the next frame.

mod cache_repair;
mod claims;
mod commands;
mod conntrack;
mod data_checks;
mod deadlines;
mod icmp_errors;
mod icmp_rate;
mod interner;
mod origin;
mod outages;
mod outbox;
mod pace;
mod probes;
mod queue;
mod replies;
mod responder;
mod results;
mod routed_sources;
mod schedule;
mod sessions;
mod stream_frames;
mod streams;
mod stretch;
mod tenant;
mod trace;
mod tuples;
mod udp_icmp;
mod wire;
#[cfg(test)]
mod wrap;

use std::net::IpAddr;
use std::time::Duration;

use self::cache_repair::CacheRepairs;
use self::claims::Claims;
use self::data_checks::DataChecks;
use self::icmp_errors::RecentErrors;
use self::icmp_rate::IcmpRateTracker;
use self::outages::Outages;
use self::outbox::Outbox;
use self::queue::SendQueue;
pub use self::replies::ResetReply;
use self::routed_sources::RoutedSources;
pub use self::schedule::LARGEST_DIRECT_BATCH;
use self::sessions::Sessions;
use self::tenant::ProberTenant;
use self::trace::Tracer;
use self::tuples::{RUN_AHEAD, Slot, Tuples};
pub use self::wire::{CapturedFrame, Egress, Wire};
use crate::message::{HostFault, Instance, ReportBatch, Route, SessionId, Tally};
use crate::rate::Rate;
use crate::stream::StreamId;
use crate::timetable::Timetable;
use crate::{Map, Time, Vni};

/// A loop that has probes to send, and has sent none for this long, gives no heartbeat. It is longer
/// than the lowest `max_rate` makes it wait.
const NO_PROGRESS: Duration = Duration::from_secs(2);

/// What sets one run of the daemon apart from others.
#[derive(Clone, Copy)]
pub struct Setup {
    pub instance: Instance,
    /// The secret behind sequence numbers.
    pub key: [u8; 16],
    /// Added to [`Time`] to pick source ports. It must stay the same across restarts, and should
    /// make up for the clock's return to zero across reboots.
    pub epoch: Duration,
}

pub struct Prober {
    instance: Instance,
    tuples: Tuples,
    /// No probe may use this slot or an earlier one: a forgotten session, or an earlier run, may have.
    spent_slot: Slot,
    tenants: Map<Vni, ProberTenant>,
    routed_sources: RoutedSources,
    claims: Claims,
    cache_repairs: CacheRepairs,
    routes: Map<IpAddr, Route>,
    sessions: Sessions,
    icmp_rate: IcmpRateTracker,
    recent_errors: RecentErrors,
    parked: Map<Vni, Vec<SessionId>>,
    outages: Outages,
    /// An idle session has a timer here, or else a place in the queue.
    due: Timetable,
    /// About how many regular probes may fall due together.
    regular_batch: u64,
    queue: SendQueue,
    data: DataChecks,
    /// The last probe that was taken from a queue was of a check that carries data.
    data_went_last: bool,
    /// When a probe last left, or the queue was empty.
    progress_at: Time,
    /// A session whose probe is in flight has a timer here.
    deadlines: Timetable,
    /// Probes handed to the wire, whose deadlines start when it has taken them.
    batch: Vec<SessionId>,
    /// Streams that have handed frames to the wire with them.
    streams_sent: Vec<StreamId>,
    in_flight: usize,
    /// When to look for lost frames even if no deadline has passed.
    audit_at: Time,
    /// When conntrack was last seen full, and whether it still was at the last look.
    conntrack_full_at: Time,
    conntrack_is_full: bool,
    /// Counts the times that a session which was taken to have no conntrack entries had one.
    untracked_round: u8,
    tracer: Tracer,
    limit: Rate,
    outbox: Outbox,
    tally: Tally,
}

impl Prober {
    pub fn new(setup: Setup, now: Time) -> Self {
        let tuples = Tuples::new(setup.key, setup.epoch);
        Self {
            instance: setup.instance,
            spent_slot: tuples.slot(now) + RUN_AHEAD,
            tuples,
            tenants: Map::default(),
            routed_sources: RoutedSources::default(),
            claims: Claims::default(),
            cache_repairs: CacheRepairs::default(),
            routes: Map::default(),
            sessions: Sessions::default(),
            icmp_rate: IcmpRateTracker::new(now),
            recent_errors: RecentErrors::new(),
            parked: Map::default(),
            outages: Outages::default(),
            due: Timetable::default(),
            regular_batch: schedule::LARGEST_BATCH,
            queue: SendQueue::default(),
            data: DataChecks::new(),
            data_went_last: false,
            progress_at: now,
            deadlines: Timetable::default(),
            batch: Vec::new(),
            streams_sent: Vec::new(),
            in_flight: 0,
            audit_at: now,
            conntrack_full_at: Time::ZERO,
            conntrack_is_full: false,
            untracked_round: 0,
            tracer: Tracer::default(),
            limit: commands::limit(u32::MAX),
            outbox: Outbox::default(),
            tally: Tally::default(),
        }
    }

    /// Keeps batches of regular probes to about this size, so that their replies fit in a ring.
    pub fn limit_batches(&mut self, probes: u32) {
        self.regular_batch = schedule::LARGEST_BATCH.min(probes.into());
    }

    /// How many probes await a reply.
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// When a probe or a deadline is next due.
    pub fn next_timer(&self) -> Option<Time> {
        let probe = self.queue.due().or(self.due.earliest());
        let probe = probe.into_iter().chain(self.data.next_start()).min();
        let probe = probe.map(|due| schedule::paced(due, self.limit.ready_at()));
        probe.into_iter().chain(self.next_deadline()).min()
    }

    /// When the wait for a reply, a capture or a holder of the source next ends.
    fn next_deadline(&self) -> Option<Time> {
        let deadlines = [
            self.deadlines.earliest(),
            self.claims.earliest(),
            self.cache_repairs.earliest(),
            self.tracer.ends_at(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// When a timer or a report batch is next due.
    pub fn next_wake(&self) -> Time {
        self.outbox.wake(self.next_timer())
    }

    /// The next batch, if one is due. Ask only when there is room to pass it on; until then each session's
    /// newer results replace its older ones.
    pub fn report_batch(&mut self, now: Time) -> Option<ReportBatch> {
        let (reports, notices) = self.outbox.take(&mut self.sessions, now)?;
        let conntrack = self.conntrack_is_full.then_some(HostFault::ConntrackFull);
        let strays = self.tenants.iter().filter_map(|(&vni, tenant)| {
            Some(HostFault::StrayClaims(
                vni,
                tenant.strays.persistent_claimant(now)?,
            ))
        });
        let host_faults = conntrack
            .into_iter()
            .chain(strays)
            .chain(self.tracer.faults())
            .chain(self.data.faults(now))
            .collect();
        // A tenant may be behind in both queues, and the greater stretch stands for it.
        let mut stretches = [self.queue.stretches(), self.data.queue.stretches()].concat();
        stretches.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.total_cmp(&a.1)));
        stretches.dedup_by_key(|&mut (vni, _)| vni);
        Some(ReportBatch {
            instance: self.instance,
            progress: (now.since(self.progress_at) <= NO_PROGRESS).then_some(now),
            stretches,
            host_faults,
            findings: self.data.findings_of(&reports),
            reports,
            notices,
            rejections: self.outbox.take_rejections(),
            tally: self.tally,
        })
    }
}

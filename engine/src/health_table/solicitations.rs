//! When each host is asked for by ARP or neighbour discovery, and when that has failed.

use std::time::Duration;

use super::HostId;
use super::fair_queue::{FairQueue, Place};
use crate::rate::Rate;
use crate::tables::Sparse;
use crate::timetable::Timetable;
use crate::{Time, Vni};

/// The wait after the first solicitation. It doubles with each one, up to `STEADY_WAIT`. It is below
/// the second of RFC 4861 7.2.2 on purpose, so that one lost frame does not delay a first verdict.
const FIRST_WAIT: Duration = Duration::from_millis(200);
const STEADY_WAIT: Duration = Duration::from_millis(6400);
/// Resolution has failed when this many solicitations have been sent and waited for: 3 s.
const MAX_SOLICITATIONS: u8 = 4;
/// After this long, a host whose resolution has failed waits for a tenth of the time that it has
/// been absent, up to `LONGEST_WAIT`.
const LONG_ABSENCE: Duration = Duration::from_secs(64);
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// Each solicitation is a broadcast to its whole tenant.
const SOLICITATIONS_PER_SECOND: u32 = 1000;
/// How many of those may be for the long absent, so that most are always left for the others.
const LONG_ABSENT_PER_SECOND: u32 = 250;
/// Timers are rounded up to this, so that one wake-up sends several.
const GRID: Duration = Duration::from_millis(10);

/// One attempt to resolve a host, from when it was added or lost.
#[derive(Clone, Copy)]
struct Resolution {
    vni: Vni,
    began: Time,
    step: Step,
    /// The solicitations that the prober was told to send, and those of them that it sent.
    requested: u8,
    sent: u8,
    /// The prober has sent one since the last was requested. It counts when its wait is over.
    last_was_sent: bool,
}

#[derive(Clone, Copy)]
enum Step {
    /// Its timer is running.
    Waiting,
    Queued {
        due: Time,
    },
    /// There was no cause to ask when its turn came.
    Paused {
        since: Time,
    },
}

impl Resolution {
    fn has_failed(&self) -> bool {
        self.sent >= MAX_SOLICITATIONS
    }

    fn is_long_absent(&self, at: Time) -> bool {
        self.has_failed() && at.since(self.began) >= LONG_ABSENCE
    }

    fn wait(&self, now: Time) -> Duration {
        match self.is_long_absent(now) {
            true => (now.since(self.began) / 10).min(LONGEST_WAIT),
            false => (FIRST_WAIT * (1 << self.requested.min(8))).min(STEADY_WAIT),
        }
    }
}

pub(super) struct Solicitations {
    resolutions: Sparse<Resolution>,
    timers: Timetable<HostId>,
    /// The hosts that are due, and wait for the rate limit.
    recent: FairQueue,
    long_absent: FairQueue,
    limit: Rate,
    long_absent_limit: Rate,
}

impl Default for Solicitations {
    fn default() -> Self {
        Self {
            resolutions: Sparse::default(),
            timers: Timetable::default(),
            recent: FairQueue::default(),
            long_absent: FairQueue::default(),
            limit: Rate::new(SOLICITATIONS_PER_SECOND, 256),
            long_absent_limit: Rate::new(LONG_ABSENT_PER_SECOND, 32),
        }
    }
}

impl Solicitations {
    /// There is cause to ask for the host. If it is being asked for already, its back-off holds.
    pub fn request(&mut self, host: HostId, vni: Vni, now: Time) {
        match self.resolutions.get(host.into()).map(|it| it.step) {
            Some(Step::Waiting | Step::Queued { .. }) => {}
            // Checks that go on failing must not start it afresh each time.
            Some(Step::Paused { since }) if now.since(since) < STEADY_WAIT => {
                self.enqueue(host, now);
            }
            Some(Step::Paused { .. }) | None => self.begin(host, vni, now),
        }
    }

    /// Something suggests that the host has changed or returned, so a back-off no longer holds.
    /// Hints that follow one another have no effect until resolution has failed again.
    pub fn end_back_off(&mut self, host: HostId, now: Time) {
        if let Some(&resolution) = self.resolutions.get(host.into())
            && resolution.has_failed()
        {
            self.cancel(host);
            self.begin(host, resolution.vni, now);
        }
    }

    pub fn cancel(&mut self, host: HostId) {
        self.timers.cancel(host);
        if let Some(resolution) = self.resolutions.remove(host.into())
            && let Step::Queued { due } = resolution.step
        {
            let (queue, place) = self.place(host, &resolution, due);
            queue.remove(resolution.vni, place);
        }
    }

    /// The host whose turn it is, if the rate allows one. Follow with [`Self::ask`] or [`Self::pause`].
    pub fn next(&mut self, now: Time) -> Option<HostId> {
        while let Some((host, due)) = self.timers.pop(now) {
            self.enqueue(host, due);
        }
        if self.limit.ready_at() > now {
            return None;
        }
        match !self.long_absent.is_empty() && self.long_absent_limit.take(now) {
            true => self.long_absent.pop(),
            false => self.recent.pop(),
        }
    }

    /// The prober is being told to ask for the host. True if resolution has failed.
    pub fn ask(&mut self, host: HostId, now: Time) -> bool {
        self.limit.take(now);
        let resolution = &mut self.resolutions[host.into()];
        let sent = std::mem::take(&mut resolution.last_was_sent);
        resolution.sent = resolution.sent.saturating_add(sent.into());
        (self.timers).set(host, (now + resolution.wait(now)).rounded_up(GRID));
        resolution.requested = resolution.requested.saturating_add(1);
        resolution.step = Step::Waiting;
        resolution.has_failed()
    }

    pub fn pause(&mut self, host: HostId, now: Time) {
        self.resolutions[host.into()].step = Step::Paused { since: now };
    }

    /// The prober has sent a solicitation for the host.
    pub fn confirm(&mut self, host: HostId) {
        let resolution = self.resolutions.get(host.into());
        if resolution.is_some_and(|it| it.requested > 0) {
            self.resolutions[host.into()].last_was_sent = true;
        }
    }

    /// When [`Self::next`] may next give a host.
    pub fn next_wake(&self) -> Option<Time> {
        let recent = self.limit.ready_at();
        let long_absent = recent.max(self.long_absent_limit.ready_at());
        let queues = [(&self.recent, recent), (&self.long_absent, long_absent)];
        let turns = queues.into_iter().filter(|(queue, _)| !queue.is_empty());
        let turns = turns.map(|(_, ready)| ready.rounded_up(GRID));
        turns.chain(self.timers.earliest()).min()
    }

    fn begin(&mut self, host: HostId, vni: Vni, now: Time) {
        let resolution = Resolution {
            vni,
            began: now,
            step: Step::Waiting,
            requested: 0,
            sent: 0,
            last_was_sent: false,
        };
        self.resolutions.insert(host.into(), resolution);
        self.enqueue(host, now);
    }

    fn enqueue(&mut self, host: HostId, due: Time) {
        self.resolutions[host.into()].step = Step::Queued { due };
        let resolution = self.resolutions[host.into()];
        let (queue, place) = self.place(host, &resolution, due);
        queue.push(resolution.vni, place);
    }

    /// Where the host waits for its turn. A tenant's long absent hosts are all one batch.
    fn place(
        &mut self,
        host: HostId,
        resolution: &Resolution,
        due: Time,
    ) -> (&mut FairQueue, Place) {
        let (queue, batch) = match resolution.is_long_absent(due) {
            true => (&mut self.long_absent, Time::ZERO),
            false => (&mut self.recent, resolution.began),
        };
        (queue, Place { batch, due, host })
    }
}

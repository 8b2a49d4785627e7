//! The wait for a spare: another uplink that carries traffic while one restarts. An earlier run
//! may have left the others restarting.

use std::time::Duration;

use super::link_wait::{
    HOLD_AFTER_DROP, LINK_WAIT_LIMIT, LinkQuery, LinkReading, LinkState, READ_INTERVAL,
};
use crate::Time;

struct Candidate {
    query: LinkQuery,
    /// Since when it has been good, without a break.
    good_since: Option<Time>,
}

pub(super) struct SpareWait {
    /// They are read in turn.
    candidates: Vec<Candidate>,
    next: usize,
    /// A spare must do what the link that will be changed does now.
    needed: LinkState,
    /// None of them was good when it was first read.
    is_delaying: bool,
    has_run_out: bool,
    read_at: Time,
    give_up_at: Time,
}

impl SpareWait {
    /// `None` if there is nothing to wait for: the change of `link` takes nothing down, or there
    /// are no `others`.
    pub fn new(
        link: &LinkQuery,
        before: LinkReading,
        others: impl Iterator<Item = LinkQuery>,
        limit: Duration,
        now: Time,
    ) -> Option<Self> {
        let needed = before.state_to_regain(link)?;
        let others = others.filter(|it| it.nic.index != link.nic.index);
        let good_since = None;
        let candidates = Vec::from_iter(others.map(|query| Candidate { query, good_since }));
        (before.may_restart() && !candidates.is_empty()).then(|| Self {
            candidates,
            next: 0,
            needed,
            is_delaying: false,
            has_run_out: false,
            read_at: now,
            give_up_at: now + limit.min(LINK_WAIT_LIMIT),
        })
    }

    pub fn query(&self) -> &LinkQuery {
        &self.candidates[self.next].query
    }

    /// When the next reading is wanted.
    pub fn read_at(&self) -> Time {
        self.read_at.min(self.give_up_at)
    }

    pub fn is_delaying(&self) -> bool {
        self.is_delaying
    }

    pub fn names(&self) -> String {
        let names = self.candidates.iter().map(|it| &*it.query.nic.name);
        Vec::from_iter(names).join(" or ")
    }

    /// The NICs that were waited for in vain, once the wait has ended.
    pub fn given_up(&self) -> impl Iterator<Item = u32> {
        let candidates = self.candidates.iter();
        let lost = candidates.filter(|it| self.has_run_out && it.good_since.is_none());
        lost.map(|it| it.query.nic.index)
    }

    /// Takes a reading, and says whether that ends the wait.
    pub fn take(&mut self, reading: LinkReading, now: Time) -> bool {
        let good_since = &mut self.candidates[self.next].good_since;
        match reading {
            LinkReading::Read(report) if report.state >= self.needed => {
                let good_for = now.since(*good_since.get_or_insert(now));
                if !self.is_delaying || good_for >= HOLD_AFTER_DROP {
                    return true;
                }
                self.next += 1;
            }
            LinkReading::Read(_) | LinkReading::Failed => {
                *good_since = None;
                self.next += 1;
            }
            LinkReading::Gone => drop(self.candidates.remove(self.next)),
        }
        if self.next < self.candidates.len() {
            return false;
        }
        if self.candidates.is_empty() {
            return true;
        }
        (self.next, self.read_at) = (0, now + READ_INTERVAL);
        self.has_run_out = self.give_up_at <= now;
        if self.has_run_out {
            tracing::warn!("no longer waiting for {} to carry traffic", self.names());
        } else if !std::mem::replace(&mut self.is_delaying, true) {
            let names = self.names();
            tracing::info!("waiting for {names} to carry traffic before another uplink restarts");
        }
        self.has_run_out
    }
}

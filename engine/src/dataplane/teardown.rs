//! Letting go of the NICs at a stop or a cleanup, one at a time and within a limit.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use super::link_wait::{LinkQuery, LinkReading, LinkWait};
use super::spare_wait::SpareWait;
use crate::{Nic, Time};

/// For all the waits together. The systemd unit allows a stop 90 s.
pub const TEARDOWN_LIMIT: Duration = Duration::from_secs(60);

/// The limit at a stop that retains. The next run needs most of `restart_grace` for its first results.
pub fn retaining_teardown_limit(restart_grace: Duration) -> Duration {
    (restart_grace / 3).min(TEARDOWN_LIMIT)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TeardownStep {
    /// Answer with [`Teardown::link_read`].
    ReadLink(LinkQuery),
    /// Answer with [`Teardown::released`].
    Release(Nic),
    SleepUntil(Time),
    Done,
}

enum Stage {
    ReadingBefore,
    AwaitingSpare(SpareWait),
    /// The link may have changed during that wait.
    ReadingAgain,
    Releasing(LinkReading),
    Waiting(LinkWait),
}

pub struct Teardown {
    /// Those that have yet to be released.
    nics: VecDeque<LinkQuery>,
    /// All of them, but for those that were waited for in vain.
    spares: Vec<LinkQuery>,
    /// With one NIC, a wait keeps no other link up. With more, the last is waited for too, in
    /// the time that is left.
    has_several: bool,
    stage: Stage,
    deadline: Time,
}

impl Teardown {
    /// `unfinished` is the wait that the daemon was in when it was told to stop.
    pub fn new(
        nics: Vec<Nic>,
        vteps: &[(IpAddr, Option<IpAddr>)],
        unfinished: Option<LinkWait>,
        limit: Duration,
        now: Time,
    ) -> Self {
        let is_other = |wait: &LinkWait| nics.iter().any(|it| it.index != wait.query().nic.index);
        let unfinished = unfinished.filter(is_other);
        let query = |nic| LinkQuery {
            nic,
            vteps: vteps.to_vec(),
        };
        let mut teardown = Self {
            has_several: nics.len() > 1 || unfinished.is_some(),
            spares: nics.iter().cloned().map(query).collect(),
            nics: nics.into_iter().map(query).collect(),
            stage: Stage::ReadingBefore,
            deadline: now + limit,
        };
        teardown.wait_for(unfinished, now);
        teardown
    }

    pub fn next_step(&self, now: Time) -> TeardownStep {
        match (&self.stage, self.nics.front()) {
            (Stage::Waiting(wait), _) if now < wait.read_at() => {
                TeardownStep::SleepUntil(wait.read_at())
            }
            (Stage::Waiting(wait), _) => TeardownStep::ReadLink(wait.query().clone()),
            (Stage::AwaitingSpare(wait), _) if now < wait.read_at() => {
                TeardownStep::SleepUntil(wait.read_at())
            }
            (Stage::AwaitingSpare(wait), _) => TeardownStep::ReadLink(wait.query().clone()),
            (Stage::ReadingBefore | Stage::ReadingAgain, Some(query)) => {
                TeardownStep::ReadLink(query.clone())
            }
            (Stage::Releasing(_), Some(query)) => TeardownStep::Release(query.nic.clone()),
            (_, None) => TeardownStep::Done,
        }
    }

    pub fn link_read(&mut self, reading: LinkReading, now: Time) {
        let share = self.share(now);
        match &mut self.stage {
            Stage::Waiting(wait) => {
                if wait.take(reading, now) {
                    (self.spares).retain(|it| Some(it.nic.index) != wait.given_up());
                    self.stage = Stage::ReadingBefore;
                }
            }
            Stage::ReadingBefore => {
                let spares = self.spares.iter().cloned();
                let link = self.nics.front();
                let wait = link.and_then(|it| SpareWait::new(it, reading, spares, share, now));
                self.stage = wait.map_or(Stage::Releasing(reading), Stage::AwaitingSpare);
            }
            Stage::AwaitingSpare(wait) => {
                if wait.take(reading, now) {
                    (self.spares).retain(|it| wait.given_up().all(|nic| nic != it.nic.index));
                    self.stage = Stage::ReadingAgain;
                }
            }
            Stage::ReadingAgain | Stage::Releasing(_) => self.stage = Stage::Releasing(reading),
        }
    }

    /// `asked_driver` is as in [`super::FilterOutcome`].
    pub fn released(&mut self, asked_driver: bool, now: Time) {
        if let Stage::Releasing(before) = self.stage
            && let Some(query) = self.nics.pop_front()
        {
            let wait = LinkWait::new(query, before, now);
            self.wait_for(wait.filter(|_| asked_driver && self.has_several), now);
        }
    }

    /// The time is divided among the waits that come before a release, since only those keep a
    /// link up. The wait after the last release has what they leave.
    fn share(&self, now: Time) -> Duration {
        self.deadline.since(now) / self.nics.len().max(1) as u32
    }

    fn wait_for(&mut self, wait: Option<LinkWait>, now: Time) {
        let share = self.share(now);
        self.stage = wait.map_or(Stage::ReadingBefore, |mut wait| {
            wait.limit_to(share, now);
            Stage::Waiting(wait)
        });
    }
}

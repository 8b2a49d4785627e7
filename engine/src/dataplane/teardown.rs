//! Letting go of the NICs at a stop or a cleanup, one at a time and within a limit.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use super::link_wait::{LinkQuery, LinkReport, LinkWait};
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
    Releasing(Option<LinkReport>),
    Waiting(LinkWait),
}

pub struct Teardown {
    /// Those that have yet to be released.
    nics: VecDeque<LinkQuery>,
    /// With one NIC, a wait keeps no other link up. With more, the last is waited for too, since
    /// a start may follow at once and take another link down.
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
            (Stage::ReadingBefore, Some(query)) => TeardownStep::ReadLink(query.clone()),
            (Stage::Releasing(_), Some(query)) => TeardownStep::Release(query.nic.clone()),
            (_, None) => TeardownStep::Done,
        }
    }

    pub fn link_read(&mut self, report: Option<LinkReport>, now: Time) {
        match &mut self.stage {
            Stage::Waiting(wait) => {
                if wait.take(report, now) {
                    self.stage = Stage::ReadingBefore;
                }
            }
            Stage::ReadingBefore | Stage::Releasing(_) => self.stage = Stage::Releasing(report),
        }
    }

    /// `asked_driver` is as in [`super::FilterOutcome`].
    pub fn released(&mut self, asked_driver: bool, now: Time) {
        if let Stage::Releasing(before) = self.stage
            && let Some(query) = self.nics.pop_front()
        {
            let before = before.filter(|_| asked_driver && self.has_several);
            self.wait_for(LinkWait::new(query, before, now), now);
        }
    }

    /// A link that does not return leaves each later one an equal share of the time.
    fn wait_for(&mut self, wait: Option<LinkWait>, now: Time) {
        let share = self.deadline.since(now) / (self.nics.len() as u32 + 1);
        self.stage = wait.map_or(Stage::ReadingBefore, |mut wait| {
            wait.limit_to(share, now);
            Stage::Waiting(wait)
        });
    }
}

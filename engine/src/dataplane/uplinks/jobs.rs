//! The order of the filter's jobs. Attaching and detaching can restart a NIC, so each has the link
//! read before it and waited for after it, and no other job starts meanwhile. The last uplink
//! that works is changed only after a wait for another.

use std::collections::BTreeMap;

use super::{Uplinks, exists};
use crate::dataplane::link_wait::{LINK_WAIT_LIMIT, LinkQuery, LinkReading, LinkReport, LinkWait};
use crate::dataplane::spare_wait::SpareWait;
use crate::dataplane::{Command, Commands, FilterJob, FilterOutcome};
use crate::message::ProberCommand;
use crate::{DevicesError, FabricView, Nic, Time, XdpMode};

#[derive(Default)]
pub(super) enum Work {
    #[default]
    Idle,
    /// Nothing is changed until the routes show what a link carries.
    AwaitingRoutes,
    /// A job that concerns no NIC.
    Job(FilterJob),
    ReadingBefore(Purpose, LinkQuery),
    AwaitingSpare {
        change: (Purpose, LinkQuery),
        wait: SpareWait,
        is_reading: bool,
    },
    /// The link may have changed during that wait.
    ReadingAgain(Purpose, LinkQuery),
    /// The NIC is being changed. The wait follows if the driver was asked to do anything.
    Changing {
        job: FilterJob,
        /// The NIC's settings before the change.
        settings: Option<u64>,
        wait: Option<LinkWait>,
    },
    Waiting {
        wait: LinkWait,
        is_reading: bool,
    },
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Attach,
    Detach,
}

impl Work {
    pub fn is_idle(&self) -> bool {
        matches!(self, Self::Idle)
    }

    /// The wait for a link that is restarting, or may be.
    pub fn link_wait(&self) -> Option<&LinkWait> {
        match self {
            Self::Changing { wait, .. } => wait.as_ref(),
            Self::Waiting { wait, .. } => Some(wait),
            _ => None,
        }
    }

    /// Other work goes on when something completes or changes.
    pub fn next_wake(&self) -> Option<Time> {
        match self {
            Self::Waiting { wait, is_reading } if !is_reading => Some(wait.read_at()),
            Self::AwaitingSpare {
                wait, is_reading, ..
            } if !is_reading => Some(wait.read_at()),
            _ => None,
        }
    }
}

impl Uplinks {
    /// What a stop must wait for before it changes another NIC.
    pub fn link_wait(&self) -> Option<LinkWait> {
        self.work.link_wait().cloned()
    }

    pub(super) fn start_work(
        &mut self,
        view: &impl FabricView,
        commands: &mut Commands,
        now: Time,
    ) {
        match &mut self.work {
            Work::Waiting { wait, is_reading } if !*is_reading && wait.read_at() <= now => {
                *is_reading = true;
                commands.push_back(Command::ReadLink(wait.query().clone()));
            }
            Work::AwaitingSpare {
                wait, is_reading, ..
            } if !*is_reading && wait.read_at() <= now => {
                *is_reading = true;
                commands.push_back(Command::ReadLink(wait.query().clone()));
            }
            Work::Idle | Work::AwaitingRoutes => {
                self.work = self.next_work(view, commands, now);
                match &self.work {
                    Work::Job(job) => commands.push_back(Command::FilterJob(job.clone())),
                    Work::ReadingBefore(_, query) => {
                        commands.push_back(Command::ReadLink(query.clone()));
                    }
                    _ => {}
                }
            }
            _ => {}
        }
    }

    fn next_work(&mut self, view: &impl FabricView, commands: &mut Commands, now: Time) -> Work {
        let needed = self.settings.xdp_mode != XdpMode::Off && !self.tenants.is_empty();
        let keeps_any = needed && !self.outdated;
        self.close_nics(|nic| !keeps_any || !exists(nic, view), commands);
        let routes_are_read = |this: &Self| {
            let is_unread = |vni| matches!(view.devices(vni), Err(DevicesError::NotRead(_)));
            this.routes.is_current() && !this.vnis().any(is_unread)
        };
        if let Some(mut query) = self.leaving.pop_front() {
            if !self.routes.name_vteps(&mut query) && !routes_are_read(self) {
                self.leaving.push_front(query);
                return Work::AwaitingRoutes;
            }
            return Work::ReadingBefore(Purpose::Detach, query);
        }
        if std::mem::take(&mut self.outdated) {
            (self.problem, self.backoff, self.entries) = Default::default();
            if std::mem::take(&mut self.loaded) {
                return Work::Job(FilterJob::Unload);
            }
        }
        if (self.adopt_until)
            .take_if(|until| !needed || *until <= now)
            .is_some()
        {
            return Work::Job(FilterJob::ListAttached);
        }
        if !needed {
            self.problem = None;
            return Work::Idle;
        }
        if !self.loaded {
            return match self.backoff.until() <= now {
                true => Work::Job(FilterJob::Load(self.backends)),
                false => Work::Idle,
            };
        }
        let problem = self.find_nics(view).err();
        self.set_problem(problem, now);
        let are_read = routes_are_read(self);
        let long_frames = self.needs_long_frames();
        let mut uplinks = self.nics.values_mut();
        let Some(uplink) = uplinks.find(|it| it.due(long_frames).is_some_and(|due| due <= now))
        else {
            return Work::Idle;
        };
        if !self.routes.name_vteps(&mut uplink.link) && uplink.queues == 0 && !are_read {
            return Work::AwaitingRoutes;
        }
        uplink.recount = false;
        Work::ReadingBefore(Purpose::Attach, uplink.link.clone())
    }

    /// Stops using the NICs that are `gone`, and has the filter detached from each in its turn.
    fn close_nics(&mut self, gone: impl Fn(&Nic) -> bool, commands: &mut Commands) {
        for (index, uplink) in self.nics.extract_if(.., |_, it| gone(&it.link.nic)) {
            close_sockets(index, commands);
            self.leaving.push_back(uplink.link);
        }
    }

    /// Takes the answer to [`FilterJob::ListAttached`].
    pub(in crate::dataplane) fn take_attached(&mut self, nics: Vec<Nic>) {
        (self.work, self.due) = (Work::Idle, true);
        (self.known).extend(nics.iter().map(|nic| (nic.index, nic.clone())));
        let unused = nics.into_iter();
        let unused = unused.filter(|nic| !self.nics.contains_key(&nic.index));
        (self.leaving).extend(unused.map(|nic| LinkQuery { nic, vteps: vec![] }));
    }

    pub(in crate::dataplane) fn take_link(
        &mut self,
        reading: LinkReading,
        commands: &mut Commands,
        now: Time,
    ) {
        self.due = true;
        match std::mem::take(&mut self.work) {
            Work::ReadingBefore(purpose, query) => {
                let Some(job) = self.job_for(purpose, &query.nic, reading, now) else {
                    return;
                };
                let spares = self.spares(&query);
                let wait = SpareWait::new(&query, reading, spares, LINK_WAIT_LIMIT, now);
                match wait.filter(|_| can_restart(&job, reading)) {
                    Some(wait) => {
                        let (change, is_reading) = ((purpose, query), false);
                        self.work = Work::AwaitingSpare {
                            change,
                            wait,
                            is_reading,
                        };
                    }
                    None => self.change(job, query, reading, commands, now),
                }
            }
            Work::AwaitingSpare {
                change, mut wait, ..
            } => match wait.take(reading, now) {
                true => {
                    self.given_up.extend(wait.given_up());
                    commands.push_back(Command::ReadLink(change.1.clone()));
                    self.work = Work::ReadingAgain(change.0, change.1);
                }
                false => {
                    let is_reading = false;
                    self.work = Work::AwaitingSpare {
                        change,
                        wait,
                        is_reading,
                    };
                }
            },
            Work::ReadingAgain(purpose, query) => {
                if let Some(job) = self.job_for(purpose, &query.nic, reading, now) {
                    self.change(job, query, reading, commands, now);
                }
            }
            Work::Waiting { mut wait, .. } => match wait.take(reading, now) {
                true => {
                    self.given_up.extend(wait.given_up());
                    self.extended_at = now;
                }
                false => {
                    let is_reading = false;
                    self.work = Work::Waiting { wait, is_reading };
                }
            },
            other => self.work = other,
        }
    }

    fn change(
        &mut self,
        job: FilterJob,
        query: LinkQuery,
        before: LinkReading,
        commands: &mut Commands,
        now: Time,
    ) {
        let rebinds = matches!(job, FilterJob::Attach { rebinds: true, .. });
        if rebinds {
            close_sockets(query.nic.index, commands);
        }
        // A rebind reaches the driver only if somebody has removed the filter.
        let wait =
            LinkWait::new(query, before, now).filter(|_| !rebinds || can_restart(&job, before));
        commands.push_back(Command::FilterJob(job.clone()));
        self.work = Work::Changing {
            job,
            settings: before.report().map(|it| it.settings),
            wait,
        };
    }

    /// The uplinks that could stand in for `link`. One without routes must get those of `link`.
    fn spares(&self, link: &LinkQuery) -> impl Iterator<Item = LinkQuery> + use<> {
        let nics = self.known.values().chain(self.routes.nics());
        let nics = nics.filter(|nic| !self.given_up.contains(&nic.index));
        let nics = BTreeMap::from_iter(nics.map(|nic| (nic.index, nic)));
        let queries = nics.into_values().map(|nic| {
            let (nic, vteps) = (nic.clone(), link.vteps.clone());
            let mut query = LinkQuery { nic, vteps };
            self.routes.name_vteps(&mut query);
            query
        });
        Vec::from_iter(queries).into_iter()
    }

    fn job_for(
        &mut self,
        purpose: Purpose,
        nic: &Nic,
        link: LinkReading,
        now: Time,
    ) -> Option<FilterJob> {
        match purpose {
            Purpose::Attach => self.attach_job(nic, link.report(), now),
            Purpose::Detach => Some(FilterJob::Detach(nic.clone())),
        }
    }

    fn attach_job(&mut self, nic: &Nic, link: Option<LinkReport>, now: Time) -> Option<FilterJob> {
        let long_frames = self.needs_long_frames();
        let uplink = self.nics.get_mut(&nic.index).filter(|_| !self.outdated)?;
        let is_wanted = uplink.awaits_rebind(long_frames) || uplink.wants_attach(link, now);
        let rebinds = long_frames && uplink.has_short_sockets();
        is_wanted.then(|| FilterJob::Attach {
            nic: nic.clone(),
            queues: if rebinds { 0 } else { uplink.queues },
            mode: self.settings.xdp_mode,
            zero_copy: self.settings.zero_copy,
            long_frames,
            rebinds,
        })
    }

    pub(in crate::dataplane) fn complete(&mut self, outcome: FilterOutcome, now: Time) {
        self.due = true;
        let (job, settings) = match std::mem::take(&mut self.work) {
            Work::Job(job) => (job, None),
            Work::Changing {
                job,
                settings,
                wait,
            } => {
                if let Some(mut wait) = wait.filter(|_| outcome.asked_driver) {
                    wait.limit_to(LINK_WAIT_LIMIT, now);
                    let is_reading = false;
                    self.work = Work::Waiting { wait, is_reading };
                }
                (job, settings)
            }
            other => return self.work = other,
        };
        match (job, &outcome.failure) {
            (FilterJob::Load(reserved), failure) => {
                (self.loaded, self.reserved) = (failure.is_none(), reserved);
                let last = outcome.last_uplinks.iter();
                self.known.extend(last.map(|nic| (nic.index, nic.clone())));
                self.set_problem(failure.as_ref().map(|it| it.cause.clone()), now);
            }
            (
                FilterJob::Attach {
                    nic,
                    long_frames,
                    rebinds,
                    ..
                },
                _,
            ) => {
                let Some(uplink) = self.nics.get_mut(&nic.index) else {
                    return;
                };
                uplink.long_frames = long_frames;
                if rebinds && outcome.failure.is_none() {
                    tracing::info!(
                        nic = nic.name,
                        "sockets replaced for checks that carry data"
                    );
                }
                if uplink.attached(outcome, settings, now) || rebinds {
                    self.extended_at = now;
                }
            }
            (FilterJob::Detach(nic), Some(failure)) => {
                tracing::warn!(nic = nic.name, "{}", failure.cause);
            }
            (FilterJob::ListAttached, Some(failure)) => {
                tracing::warn!("cannot remove an earlier run's filter: {}", failure.cause);
            }
            _ => {}
        }
    }

    /// Whether the fabric can be reached without the link that `wait` is for.
    fn has_other_link(&self, wait: &LinkWait) -> bool {
        self.routes.has_way_without(wait.query().nic.index)
    }

    /// Whether checks can go on while a link is waited for.
    pub(super) fn can_check_during_wait(&self) -> bool {
        match &self.work {
            Work::Waiting { wait, .. } => !wait.has_dropped() || self.has_other_link(wait),
            Work::AwaitingSpare { wait, .. } => wait.is_delaying(),
            _ => false,
        }
    }

    /// Whether what this host sends to the fabric may be lost because we restart its only uplink.
    pub(in crate::dataplane) fn restarts_only_link(&self) -> bool {
        self.may_have_lost_routes() && self.work.link_wait().is_some_and(LinkWait::expects_drop)
    }

    /// Whether we may have cut this host off from the fabric, so that a route which the routing
    /// daemon withdraws says nothing about its backend.
    pub(in crate::dataplane) fn may_have_lost_routes(&self) -> bool {
        (self.work.link_wait()).is_some_and(|wait| !self.has_other_link(wait))
    }
}

/// Replies that wait in the NIC's rings are lost with them.
fn close_sockets(nic: u32, commands: &mut Commands) {
    commands.extend([
        Command::CloseNic(nic),
        Command::Prober(ProberCommand::LocalFault),
    ]);
}

/// Whether `job` can reach the driver. A program that is there is swapped in place if it is ours,
/// and left alone if it is not.
fn can_restart(job: &FilterJob, link: LinkReading) -> bool {
    let has_program = link.report().map(|it| it.has_program);
    match *job {
        FilterJob::Attach {
            zero_copy: true, ..
        } => true,
        FilterJob::Attach { mode, .. } => mode != XdpMode::Generic && has_program != Some(true),
        _ => has_program != Some(false),
    }
}

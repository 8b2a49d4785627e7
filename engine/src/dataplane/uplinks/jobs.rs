//! The order of the filter's jobs. Attaching and detaching can restart a NIC, so each has the link
//! read before it and waited for after it, and no other job starts meanwhile.

use super::{Uplinks, exists};
use crate::dataplane::link_wait::{LINK_WAIT_LIMIT, LinkQuery, LinkReport, LinkWait};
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
        let mut uplinks = self.nics.values_mut();
        let Some(uplink) = uplinks.find(|uplink| uplink.due().is_some_and(|due| due <= now)) else {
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
            commands.extend([
                Command::CloseNic(index),
                Command::Prober(ProberCommand::LocalFault),
            ]);
            self.leaving.push_back(uplink.link);
        }
    }

    /// Takes the answer to [`FilterJob::ListAttached`].
    pub(in crate::dataplane) fn take_attached(&mut self, nics: Vec<Nic>) {
        (self.work, self.due) = (Work::Idle, true);
        let unused = nics.into_iter();
        let unused = unused.filter(|nic| !self.nics.contains_key(&nic.index));
        (self.leaving).extend(unused.map(|nic| LinkQuery { nic, vteps: vec![] }));
    }

    pub(in crate::dataplane) fn take_link(
        &mut self,
        report: Option<LinkReport>,
        commands: &mut Commands,
        now: Time,
    ) {
        self.due = true;
        match std::mem::take(&mut self.work) {
            Work::ReadingBefore(purpose, query) => {
                let job = match purpose {
                    Purpose::Attach => self.attach_job(&query.nic, report, now),
                    Purpose::Detach => Some(FilterJob::Detach(query.nic.clone())),
                };
                if let Some(job) = job {
                    commands.push_back(Command::FilterJob(job.clone()));
                    self.work = Work::Changing {
                        job,
                        settings: report.map(|it| it.settings),
                        wait: LinkWait::new(query, report, now),
                    };
                }
            }
            Work::Waiting { mut wait, .. } => match wait.take(report, now) {
                true => self.extended_at = now,
                false => {
                    let is_reading = false;
                    self.work = Work::Waiting { wait, is_reading };
                }
            },
            other => self.work = other,
        }
    }

    fn attach_job(&mut self, nic: &Nic, link: Option<LinkReport>, now: Time) -> Option<FilterJob> {
        let uplink = self.nics.get_mut(&nic.index).filter(|_| !self.outdated)?;
        uplink.wants_attach(link, now).then(|| FilterJob::Attach {
            nic: nic.clone(),
            queues: uplink.queues,
            mode: self.settings.xdp_mode,
            zero_copy: self.settings.zero_copy,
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
                self.set_problem(failure.as_ref().map(|it| it.cause.clone()), now);
            }
            (FilterJob::Attach { nic, .. }, _) => {
                let uplink = self.nics.get_mut(&nic.index);
                if uplink.is_some_and(|uplink| uplink.attached(outcome, settings, now)) {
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
            _ => false,
        }
    }

    /// Whether we may have cut this host off from the fabric, so that a route which the routing
    /// daemon withdraws says nothing about its backend.
    pub(in crate::dataplane) fn may_have_lost_routes(&self) -> bool {
        (self.work.link_wait()).is_some_and(|wait| !self.has_other_link(wait))
    }
}

//! One tenant's source, from nothing to advertised and back.
//!
//! The order is: monitor port; ask whether anyone holds the source; filter entries; advertisement;
//! probes. Each step looks at the fabric afresh, so the same code starts a source, adopts one that
//! an earlier run left, and repairs one whose devices were replaced.

use std::time::Duration;

use super::backoff::Backoff;
use super::uplinks::{Readiness, Uplinks};
use super::{Command, Commands, SourceEntry, SourceJob, SourceOutcome, WantedSource};
use crate::health_table::HealthTable;
use crate::message::{self, ADDRESS_PROBE_WAITS, ProberCommand, TenantSettings};
use crate::{DevicesError, FabricView, Source, SourceState, Time, Vni, VniDevices, Vteps};

/// How long a new route may take to reach other hosts. Some speakers batch updates for 5 s.
const ROUTE_PROPAGATION: Duration = Duration::from_secs(6);
/// The most that it waits after a first conflict, which is short so that results outlast it. That
/// doubles with each further one, up to `LONGEST_RETRY`.
const FIRST_CONFLICT_WAIT: Duration = Duration::from_millis(400);
/// A routing daemon may remove another host's rows along with ours, and write them again later. For
/// this long after such a withdrawal, tables without a holder do not show that there is none.
const ROUTE_REINSTALLATION: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(5);

/// What a source acts on.
pub(super) struct Context<'a> {
    pub health_table: &'a mut HealthTable,
    pub uplinks: &'a mut Uplinks,
    pub random: &'a mut fastrand::Rng,
    pub commands: &'a mut Commands,
    pub now: Time,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SetupStep {
    Down,
    /// It has sent this many address probes, and listens for an answer until then.
    Asking {
        sent: usize,
        until: Time,
    },
    /// Its rows are being written. They were there already if it is `adopted`.
    Advertising {
        adopted: bool,
    },
    Advertised {
        spread_by: Time,
    },
}

#[derive(Clone, PartialEq, Eq)]
enum Problem {
    Waiting(String),
    Conflict(String),
}

/// The monitor port, as it was last set up.
struct MonitorPort {
    index: u32,
    source: Source,
    devices: Box<VniDevices>,
}

pub(super) struct TenantSource {
    vni: Vni,
    wanted: Option<WantedSource>,
    stage: SetupStep,
    port: Option<MonitorPort>,
    /// What the prober was last told.
    settings: Option<TenantSettings>,
    /// Who was heard claiming the source since the last step.
    claimant: Option<String>,
    /// The conflicts since it was last advertised for long enough that every host had its route.
    conflicts: u8,
    problem: Option<Problem>,

    job: Option<SourceJob>,
    /// A step fell due while the job ran.
    step_deferred: bool,
    /// The kernel may have rows of ours, and whether they are to go when no job is running.
    has_rows: bool,
    withdrawal_due: bool,
    /// The view was brought up to date after the last step.
    reread: bool,

    next_wake: Option<Time>,
    /// Nothing is tried before this, whatever changes.
    not_before: Time,
    backoff: Backoff,
}

impl TenantSource {
    pub fn new(vni: Vni) -> Self {
        Self {
            vni,
            wanted: None,
            stage: SetupStep::Down,
            port: None,
            settings: None,
            claimant: None,
            conflicts: 0,
            problem: None,
            job: None,
            step_deferred: false,
            has_rows: true,
            withdrawal_due: false,
            reread: false,
            next_wake: None,
            not_before: Time::ZERO,
            backoff: Backoff::default(),
        }
    }

    pub fn wanted(&self) -> Option<&WantedSource> {
        self.wanted.as_ref()
    }

    pub fn want(&mut self, wanted: Option<WantedSource>, now: Time) {
        if wanted == self.wanted {
            return;
        }
        let source = |wanted: &Option<WantedSource>| wanted.as_ref().map(|wanted| wanted.source);
        if source(&self.wanted) != source(&wanted) {
            (self.not_before, self.claimant, self.problem, self.next_wake) = Default::default();
            self.conflicts = 0;
        }
        self.wanted = wanted;
        self.wake(now);
    }

    pub fn report_claim(&mut self, holder: String, now: Time) {
        if self.stage != SetupStep::Down {
            self.claimant = Some(holder);
            self.wake(now);
        }
    }

    /// Something that concerns it has changed.
    pub fn wake(&mut self, now: Time) {
        let soonest = self.not_before.max(now);
        self.next_wake = Some(self.next_wake.map_or(soonest, |wake| wake.min(soonest)));
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.next_wake
    }

    pub fn is_gone(&self) -> bool {
        self.wanted.is_none() && self.next_wake.is_none() && self.job.is_none()
    }

    pub fn state(&self) -> Option<(SourceState, Option<String>)> {
        self.wanted.as_ref()?;
        Some(match (self.problem.clone(), self.stage) {
            (Some(Problem::Conflict(holder)), _) => (SourceState::Conflict, Some(holder)),
            (Some(Problem::Waiting(cause)), _) => (SourceState::Waiting, Some(cause)),
            (None, SetupStep::Advertised { .. }) => (SourceState::Advertised, None),
            (None, _) => (SourceState::Waiting, None),
        })
    }

    /// With `suspect`, the view may lack what the kernel has.
    pub fn step(&mut self, suspect: bool, fabric: &impl FabricView, context: &mut Context<'_>) {
        self.next_wake = None;
        self.step_deferred = self.job.is_some();
        let has_other_port = |wanted: &WantedSource| {
            (self.port.as_ref()).is_some_and(|port| port.source != wanted.source)
        };
        let Some(wanted) = self.wanted.clone().filter(|it| !has_other_port(it)) else {
            self.suspend(context);
            return self.start(SourceJob::Remove, context);
        };
        if suspect {
            let impaired = true;
            let settings = self.settings.clone();
            return self.tell(
                settings.map(|it| TenantSettings { impaired, ..it }),
                context,
            );
        }
        let devices = match fabric.devices(self.vni) {
            Ok(devices) => devices,
            Err(DevicesError::NotRead(_)) => return self.stand_down(context),
            Err(error) => return self.withdraw(Problem::Waiting(error.to_string()), context),
        };
        // While a job runs, the view may show only a part of what it writes.
        let holder = (fabric.holder(self.vni, &wanted.source)).filter(|_| self.job.is_none());
        let claimant = self.claimant.take();
        if let Some(holder) = holder {
            return self.give_way_to_route(holder.to_string(), context);
        }
        if let Some(claimant) = claimant {
            return self.withdraw(Problem::Conflict(claimant), context);
        }
        if self.job.is_none() {
            self.advance(&wanted, devices, fabric, context);
        }
        self.update_prober(fabric, context);
    }

    fn advance(
        &mut self,
        wanted: &WantedSource,
        devices: &VniDevices,
        fabric: &impl FabricView,
        context: &mut Context<'_>,
    ) {
        let (vni, now) = (self.vni, context.now);
        let in_place = fabric.is_advertised(vni, &wanted.source);
        let advertised = matches!(self.stage, SetupStep::Advertised { .. });
        // Rows go with their device, and the view learns of rows first.
        if !std::mem::take(&mut self.reread) && advertised && !in_place {
            return self.start(SourceJob::Reread, context);
        }
        let is_current =
            |it: &&MonitorPort| *it.devices == *devices && fabric.port(vni) == Some(it.index);
        let Some(port) = self.port.as_ref().filter(is_current).map(|it| it.index) else {
            return self.set_up_port(wanted, devices, fabric, context);
        };
        let (sent, until) = match self.stage {
            SetupStep::Advertised { .. } if in_place => {
                match wanted.receive_problem(devices, context.uplinks) {
                    Some(cause) => self.report(Problem::Waiting(cause)),
                    None => self.problem = None,
                }
                self.enter_filter(wanted, devices, context);
                return;
            }
            SetupStep::Advertised { .. } => {
                let tenant = &*wanted.tenant;
                tracing::warn!(tenant, "the source's rows were removed; restoring them");
                self.stand_down(context);
                (0, now)
            }
            SetupStep::Down if in_place => (ADDRESS_PROBE_WAITS.len(), now),
            SetupStep::Down | SetupStep::Advertising { .. } => (0, now),
            SetupStep::Asking { sent, until } => (sent, until),
        };
        let is_asking = matches!(self.stage, SetupStep::Asking { .. });
        if context.uplinks.restarts_only_link() && (is_asking || sent == 0) {
            // No holder could answer, so the asking begins anew. The link's return wakes the source.
            if is_asking {
                self.stage = SetupStep::Asking {
                    sent: 0,
                    until: now,
                };
            }
        } else if now < until {
            self.next_wake = Some(until);
        } else if let Some(&wait) = ADDRESS_PROBE_WAITS.get(sent)
            // An L3VNI carries no broadcasts. Another holder shows there by its route.
            && !devices.is_l3vni()
        {
            // Without the kernel's device, only the filter can bring the answers.
            if !wanted.is_own_vtep() || self.listen(wanted, devices, fabric, context) {
                let (sent, until) = (sent + 1, now + wait);
                (self.stage, self.next_wake) = (SetupStep::Asking { sent, until }, Some(until));
                self.update_prober(fabric, context);
                (context.commands).push_back(Command::Prober(ProberCommand::AddressProbe(vni)));
            }
        } else if self.listen(wanted, devices, fabric, context) {
            (self.stage, self.has_rows) = (SetupStep::Advertising { adopted: in_place }, true);
            let (source, devices) = (wanted.source, Box::new(devices.clone()));
            self.start(
                SourceJob::Advertise {
                    port,
                    source,
                    devices,
                },
                context,
            );
        }
    }

    fn set_up_port(
        &mut self,
        wanted: &WantedSource,
        devices: &VniDevices,
        fabric: &impl FabricView,
        context: &mut Context<'_>,
    ) {
        let open = self.port.as_ref().map(|port| port.index);
        if let Some(cause) = fabric.port_obstacle(self.vni).filter(|_| open.is_none()) {
            return self.fail(cause, context);
        }
        // Probes may have been lost while it was out of the bridge.
        self.stand_down(context);
        let (source, devices) = (wanted.source, Box::new(devices.clone()));
        self.start(
            SourceJob::SetUpPort {
                open,
                source,
                devices,
            },
            context,
        );
    }

    /// Whether the filter is ready to take the source's replies.
    fn listen(
        &mut self,
        wanted: &WantedSource,
        devices: &VniDevices,
        fabric: &impl FabricView,
        context: &mut Context<'_>,
    ) -> bool {
        let obstacle = match context.uplinks.readiness(&fabric.known_vteps(self.vni)) {
            Readiness::Ready => wanted.receive_problem(devices, context.uplinks),
            // Whatever ends that wakes the source.
            Readiness::Settling => return false,
            Readiness::Failed(cause) => Some(cause),
        };
        if let Some(cause) = obstacle {
            self.withdraw(Problem::Waiting(cause), context);
            return false;
        }
        // By the next step it is known whether the filter has refused new entries.
        let entered = self.enter_filter(wanted, devices, context);
        self.next_wake = entered.then_some(context.now);
        !entered
    }

    /// True if the filter had to be told anything.
    fn enter_filter(
        &self,
        wanted: &WantedSource,
        devices: &VniDevices,
        context: &mut Context<'_>,
    ) -> bool {
        let entry = wanted.entry(devices);
        (context.uplinks).put_source(self.vni, entry, context.health_table, context.commands)
    }

    /// A job that has to wait for another is started by the step that follows that one.
    fn start(&mut self, job: SourceJob, context: &mut Context<'_>) {
        if self.job.is_none() {
            self.job = Some(job.clone());
            (context.commands).push_back(Command::SourceJob(self.vni, job));
        }
    }

    pub fn complete(
        &mut self,
        outcome: SourceOutcome,
        fabric: &impl FabricView,
        context: &mut Context<'_>,
    ) {
        let Some(job) = self.job.take() else { return };
        let mut goes_on = job != SourceJob::Withdraw;
        match (job, outcome) {
            (job, SourceOutcome::Failed(cause)) => {
                if matches!(job, SourceJob::SetUpPort { .. }) {
                    self.close_port(context);
                }
                self.back_off(cause, context);
                // A withdrawal that failed is tried again by the step after the back-off.
                self.withdrawal_due = goes_on;
            }
            (_, SourceOutcome::Conflict(holder)) => self.give_way_to_route(holder, context),
            (
                SourceJob::SetUpPort {
                    source, devices, ..
                },
                SourceOutcome::PortReady(index),
            ) => {
                self.port = Some(MonitorPort {
                    index,
                    source,
                    devices,
                });
            }
            (SourceJob::Advertise { source, .. }, _) => self.advertised(source, fabric, context),
            (SourceJob::Withdraw, _) => self.has_rows = false,
            (SourceJob::Remove, _) => {
                (self.has_rows, goes_on) = (false, self.wanted.is_some());
                self.stand_down(context);
                self.close_port(context);
                self.step_deferred = false;
                tracing::info!(vni = %self.vni, "source withdrawn");
            }
            (SourceJob::Reread | SourceJob::SetUpPort { .. }, _) => self.reread = true,
        }
        if std::mem::take(&mut self.step_deferred) || goes_on {
            self.wake(context.now);
        }
        self.start_withdrawal(context);
    }

    fn advertised(&mut self, source: Source, fabric: &impl FabricView, context: &mut Context<'_>) {
        let wanted = self.wanted.as_ref().filter(|it| it.source == source);
        // It may have stood down while the job ran.
        let (Some(wanted), SetupStep::Advertising { adopted }) = (wanted, self.stage) else {
            return;
        };
        let (tenant, receive, now) = (&*wanted.tenant, context.uplinks.receive(), context.now);
        tracing::info!(tenant, vni = %self.vni, adopted, %receive, "source advertised");
        let spread_by = if adopted {
            now
        } else {
            now + ROUTE_PROPAGATION
        };
        self.stage = SetupStep::Advertised { spread_by };
        (self.problem, self.backoff) = Default::default();
        self.update_prober(fabric, context);
        if self.conflicts > 0 {
            // The backends' neighbour caches may still have the MAC of the last holder.
            (context.commands).push_back(Command::Prober(ProberCommand::Announce(self.vni)));
        }
        context.health_table.set_ready(self.vni, true, now);
    }

    fn update_prober(&mut self, fabric: &impl FabricView, context: &mut Context<'_>) {
        let stage = match self.stage {
            SetupStep::Down | SetupStep::Advertising { .. } => return,
            SetupStep::Asking { .. } => message::Stage::Asking,
            SetupStep::Advertised { spread_by } => message::Stage::Probing { spread_by },
        };
        let (Some(wanted), Ok(devices)) = (&self.wanted, fabric.devices(self.vni)) else {
            return;
        };
        let (uplinks, known_vteps) = (&*context.uplinks, || fabric.known_vteps(self.vni));
        let SourceEntry {
            udp_port, routed, ..
        } = wanted.entry(devices);
        let settings = TenantSettings {
            source: wanted.source,
            stage,
            send: wanted.send,
            udp_port,
            l3vni: routed,
            local: devices.local,
            flood: fabric.flood_list(self.vni),
            trusted: match wanted.any_vtep {
                true => known_vteps(),
                false => Vteps::default(),
            },
            peers: wanted.is_own_vtep().then(known_vteps),
            filtered: uplinks.is_filtered(),
            impaired: uplinks.is_cut_off() || wanted.receive_problem(devices, uplinks).is_some(),
        };
        self.tell(Some(settings), context);
    }

    /// Gives the prober these settings, or with `None` has it stop.
    fn tell(&mut self, settings: Option<TenantSettings>, context: &mut Context<'_>) {
        if self.settings != settings {
            self.settings.clone_from(&settings);
            context.commands.push_back(Command::Prober(match settings {
                Some(settings) => ProberCommand::Tenant(self.vni, Box::new(settings)),
                None => ProberCommand::Suspend(self.vni),
            }));
        }
    }

    /// Stops probing and answering.
    fn suspend(&mut self, context: &mut Context<'_>) {
        self.stage = SetupStep::Down;
        context.health_table.set_ready(self.vni, false, context.now);
        self.tell(None, context);
    }

    /// Stops probing and answering, and lets the source's traffic past the filter again.
    pub fn stand_down(&mut self, context: &mut Context<'_>) {
        self.suspend(context);
        (context.uplinks).remove_source(self.vni, context.health_table, context.commands);
    }

    /// Stands down and withdraws what is still ours, until `problem` has passed.
    fn withdraw(&mut self, problem: Problem, context: &mut Context<'_>) {
        if matches!(problem, Problem::Conflict(_)) {
            self.wait_after_conflict(context);
        }
        self.stand_down(context);
        self.report(problem);
        self.withdrawal_due = true;
        self.start_withdrawal(context);
    }

    /// The kernel's tables show that `holder` has the source.
    fn give_way_to_route(&mut self, holder: String, context: &mut Context<'_>) {
        let wrote_rows = matches!(
            self.stage,
            SetupStep::Advertising { .. } | SetupStep::Advertised { .. }
        );
        self.withdraw(Problem::Conflict(holder), context);
        if wrote_rows {
            self.retry_at(self.not_before + ROUTE_REINSTALLATION);
        }
    }

    /// The wait is random, so that two hosts which both withdrew do not meet again.
    fn wait_after_conflict(&mut self, context: &mut Context<'_>) {
        if matches!(self.stage, SetupStep::Advertised { spread_by } if spread_by <= context.now) {
            self.conflicts = 0;
        }
        let longest = (FIRST_CONFLICT_WAIT * (1 << self.conflicts.min(8))).min(LONGEST_RETRY);
        let longest = longest.as_millis() as u64;
        self.conflicts = self.conflicts.saturating_add(1);
        self.retry_at(
            context.now + Duration::from_millis(context.random.u64(longest / 5..longest)),
        );
    }

    /// A step has failed. Without its filter entries or its port, the source must not stay advertised.
    pub fn fail(&mut self, cause: String, context: &mut Context<'_>) {
        self.back_off(cause, context);
        self.withdrawal_due = true;
        self.start_withdrawal(context);
    }

    fn back_off(&mut self, cause: String, context: &mut Context<'_>) {
        self.stand_down(context);
        self.report(Problem::Waiting(cause));
        self.backoff.fail(context.now, LONGEST_RETRY);
        self.retry_at(self.backoff.until());
    }

    fn start_withdrawal(&mut self, context: &mut Context<'_>) {
        if self.job.is_none() && std::mem::take(&mut self.withdrawal_due) && self.has_rows {
            self.start(SourceJob::Withdraw, context);
        }
    }

    fn close_port(&mut self, context: &mut Context<'_>) {
        if self.port.take().is_some() {
            context.commands.push_back(Command::ClosePort(self.vni));
        }
    }

    fn retry_at(&mut self, time: Time) {
        (self.not_before, self.next_wake) = (time, Some(time));
    }

    fn report(&mut self, problem: Problem) {
        if self.problem.as_ref() != Some(&problem) {
            let (tenant, vni) = (self.wanted().map_or("", |wanted| &wanted.tenant), self.vni);
            match &problem {
                Problem::Waiting(cause) => {
                    tracing::warn!(tenant, %vni, "source is waiting: {cause}")
                }
                Problem::Conflict(holder) => {
                    tracing::error!(tenant, %vni, "source conflict: {holder}")
                }
            }
            self.problem = Some(problem);
        }
    }
}

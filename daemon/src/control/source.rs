//! One tenant's source, from nothing to advertised and back.
//!
//! The order is: monitor port; ask whether anyone holds the source; filter entries and sockets;
//! advertisement; probes. Each step looks at the kernel afresh, so the same code starts a source,
//! adopts one that an earlier run left, and repairs one whose devices were replaced.

use std::time::Duration;

use evpulse_ebpf::Tap;
use evpulse_engine::health_table::HealthTable;
use evpulse_engine::message::{self, ProberCommand, TenantSettings};
use evpulse_engine::{self as engine, DevicesError, SendMode, Time, Vni, VniDevices, Vteps};
use evpulse_netlink::{self as netlink, Fabric, port_name};

use super::backoff::Backoff;
use super::desired::Wanted;
use super::uplinks::{Readiness, Uplinks};
use crate::clock;
use crate::probe::{Command, Probe};
use crate::status::{Receive, SourceState};

/// The wait after each question for another holder of the source.
const CHALLENGES: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(150)];
/// How long a new route may take to reach other hosts. Some speakers batch updates for 5 s.
const SPREADING: Duration = Duration::from_secs(6);
/// The wait after a conflict is random, so that two hosts which both gave way do not meet again.
const CONFLICT_WAIT_MS: std::ops::Range<u64> = 1000..5000;

const LONGEST_RETRY: Duration = Duration::from_secs(5);

impl Wanted {
    /// Whether it leaves the kernel's VXLAN device nothing to carry, as it must where Open vSwitch
    /// has the fabric's port. Its ARP and neighbour discovery then go the way of its probes.
    pub fn is_own_vtep(&self) -> bool {
        self.send == SendMode::Direct && self.udp_port.is_some()
    }

    /// Why nothing from the fabric can reach it, if that is so.
    fn deafness(&self, segment: &VniDevices, uplinks: &Uplinks) -> Option<String> {
        let port = self.udp_port.filter(|&port| port != segment.udp_port)?;
        (self.is_own_vtep() && uplinks.summary().receive == Receive::Port).then(|| {
            format!(
                "{} does not listen on UDP port {port}, so replies need the XDP filter, which is not \
                 on every uplink; see dataplane.interfaces and dataplane.xdp_mode",
                segment.vxlan.name
            )
        })
    }
}

/// What a source acts on.
pub struct Parts<'a> {
    pub fabric: &'a mut Fabric,
    pub health_table: &'a mut HealthTable,
    pub uplinks: &'a mut Uplinks,
    pub probe: &'a mut Probe,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Down,
    /// Has asked this many times, and listens until then.
    Asking {
        asked: usize,
        until: Time,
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
struct Port {
    index: u32,
    source: engine::Source,
    segment: Option<VniDevices>,
}

pub struct Source {
    vni: Vni,
    wanted: Option<Wanted>,
    stage: Stage,
    port: Option<Port>,
    has_had_port: bool,
    /// What the prober was last told.
    plan: Option<TenantSettings>,
    rival: Option<String>,
    problem: Option<Problem>,
    wake: Option<Time>,
    /// Nothing is tried before this, whatever changes.
    rests_until: Time,
    backoff: Backoff,
}

impl Source {
    pub fn new(vni: Vni) -> Self {
        Self {
            vni,
            wanted: None,
            stage: Stage::Down,
            port: None,
            has_had_port: false,
            plan: None,
            rival: None,
            problem: None,
            wake: None,
            rests_until: Time::ZERO,
            backoff: Backoff::default(),
        }
    }

    pub fn wanted(&self) -> Option<&Wanted> {
        self.wanted.as_ref()
    }

    pub fn want(&mut self, wanted: Option<Wanted>) {
        let source = |wanted: &Option<Wanted>| wanted.as_ref().map(|wanted| wanted.source);
        if source(&self.wanted) != source(&wanted) {
            (self.rests_until, self.rival, self.problem, self.wake) = Default::default();
        }
        self.wanted = wanted;
        self.touch();
    }

    pub fn rival(&mut self, holder: String) {
        if self.stage != Stage::Down {
            self.rival = Some(holder);
            self.touch();
        }
    }

    /// Something that concerns it has changed.
    pub fn touch(&mut self) {
        let soonest = self.rests_until.max(clock::now());
        self.wake = Some(self.wake.map_or(soonest, |wake| wake.min(soonest)));
    }

    pub fn wake(&self) -> Option<Time> {
        self.wake
    }

    pub fn is_gone(&self) -> bool {
        self.wanted.is_none() && self.wake.is_none()
    }

    pub fn state(&self) -> Option<(SourceState, Option<String>)> {
        self.wanted.as_ref()?;
        Some(match (self.problem.clone(), self.stage) {
            (Some(Problem::Conflict(holder)), _) => (SourceState::Conflict, Some(holder)),
            (Some(Problem::Waiting(cause)), _) => (SourceState::Waiting, Some(cause)),
            (None, Stage::Advertised { .. }) => (SourceState::Advertised, None),
            (None, _) => (SourceState::Waiting, None),
        })
    }

    pub async fn step(&mut self, suspect: bool, parts: &mut Parts<'_>) {
        self.wake = None;
        let outcome = match self.wanted.clone() {
            None => self.remove(parts).await,
            Some(wanted) => self.advance(&wanted, suspect, parts).await,
        };
        if let Err(error) = outcome {
            self.fail(&error, parts);
            // Without its filter entries, the source must not stay advertised.
            let _ = parts.fabric.kernel().withdraw(self.vni).await;
        }
    }

    pub fn fail(&mut self, error: &anyhow::Error, parts: &mut Parts<'_>) {
        self.stand_down(parts);
        self.report(Problem::Waiting(format!("{error:#}")));
        self.backoff.fail(clock::now(), LONGEST_RETRY);
        self.rest_until(self.backoff.until());
    }

    async fn advance(
        &mut self,
        wanted: &Wanted,
        suspect: bool,
        parts: &mut Parts<'_>,
    ) -> anyhow::Result<()> {
        let vni = self.vni;
        if suspect {
            if let Some(plan) = self.plan.clone() {
                self.tell(
                    TenantSettings {
                        impaired: true,
                        ..plan
                    },
                    parts,
                );
            }
            return Ok(());
        }
        if self
            .port
            .as_ref()
            .is_some_and(|port| port.source != wanted.source)
        {
            self.remove(parts).await?;
        }
        // Reading devices can wait seconds for the kernel's lock, and all results with it. A source
        // that is in place can do without: a change to its devices will touch it again.
        let mut steady = matches!(self.stage, Stage::Advertised { .. });
        if steady {
            parts.fabric.sync_rows().await;
            steady = parts.fabric.view().is_advertised(vni, &wanted.source);
        }
        if self.has_had_port && !steady {
            // Our own last writes must not look like somebody's interference.
            parts.fabric.sync().await;
        }
        let segment = match parts.fabric.view().segment(vni) {
            Ok(segment) => segment.clone(),
            Err(DevicesError::NotRead(_)) => {
                self.stand_down(parts);
                return Ok(());
            }
            Err(error) => {
                return self
                    .give_way(Problem::Waiting(error.to_string()), parts)
                    .await;
            }
        };
        let holder = parts.fabric.view().holder(vni, &wanted.source);
        let rival = self.rival.take();
        if let Some(holder) = holder.map(|holder| holder.to_string()).or(rival) {
            return self.give_way(Problem::Conflict(holder), parts).await;
        }
        let is_first = !std::mem::replace(&mut self.has_had_port, true);
        let port = self.set_up_port(wanted, &segment, parts).await?;
        if is_first {
            // A sync after a new port reads every device. Other new sources go first and share it.
            self.touch();
            return Ok(());
        }
        if !(steady && matches!(self.stage, Stage::Advertised { .. })) {
            parts.fabric.sync().await;
        }

        let now = clock::now();
        let in_place = parts.fabric.view().is_advertised(vni, &wanted.source);
        let (asked, until) = match self.stage {
            Stage::Advertised { .. } if in_place => {
                match wanted.deafness(&segment, parts.uplinks) {
                    Some(cause) => self.report(Problem::Waiting(cause)),
                    None => self.problem = None,
                }
                self.enter_filter(wanted, &segment, parts)?;
                self.tell_stage(wanted, &segment, parts);
                return Ok(());
            }
            Stage::Advertised { .. } => {
                tracing::warn!(
                    tenant = wanted.tenant,
                    "the source's rows were removed; restoring them"
                );
                self.stand_down(parts);
                (0, now)
            }
            Stage::Down if in_place => (CHALLENGES.len(), now),
            Stage::Down => (0, now),
            Stage::Asking { asked, until } => (asked, until),
        };
        if now < until {
            self.wake = Some(until);
        } else if let Some(&wait) = CHALLENGES.get(asked) {
            // Without the kernel's device, only the filter can bring the answers.
            if wanted.is_own_vtep() && !self.listen(wanted, &segment, parts).await? {
                return Ok(());
            }
            let (asked, until) = (asked + 1, now + wait);
            (self.stage, self.wake) = (Stage::Asking { asked, until }, Some(until));
            self.tell_stage(wanted, &segment, parts);
            parts.probe.command(ProberCommand::AddressProbe(vni));
        } else {
            self.advertise(wanted, &segment, port, in_place, parts)
                .await?;
        }
        Ok(())
    }

    /// Opens the monitor port and puts it in the bridge, as far as that is not done.
    async fn set_up_port(
        &mut self,
        wanted: &Wanted,
        segment: &VniDevices,
        parts: &mut Parts<'_>,
    ) -> anyhow::Result<u32> {
        let vni = self.vni;
        let port = match &mut self.port {
            Some(port) => port,
            None => {
                let name = port_name(vni);
                if parts.fabric.view().is_foreign(&name) {
                    return Err(netlink::Error::Foreign(name).into());
                }
                let tap = Tap::open(&name, &wanted.source)?;
                let (index, source) = (tap.index(), wanted.source);
                parts.probe.send(Command::OpenPort(vni, tap));
                self.port.insert(Port {
                    index,
                    source,
                    segment: None,
                })
            }
        };
        let index = port.index;
        if port.segment.as_ref() == Some(segment) && parts.fabric.view().port(vni) == Some(index) {
            return Ok(index);
        }
        port.segment = Some(segment.clone());
        // Probes may have been lost while it was out of the bridge.
        self.stand_down(parts);
        if let Err(error) = parts.fabric.kernel().join(index, segment).await {
            self.close_port(parts).await?;
            return Err(error.into());
        }
        Ok(index)
    }

    /// Enters the source in the filter, and says whether the uplinks were ready for that.
    async fn listen(
        &mut self,
        wanted: &Wanted,
        segment: &VniDevices,
        parts: &mut Parts<'_>,
    ) -> anyhow::Result<bool> {
        let obstacle = match parts.uplinks.readiness(self.vni, parts.fabric.view()) {
            Readiness::Ready => wanted.deafness(segment, parts.uplinks),
            // Whatever ends that touches the source.
            Readiness::Settling => return Ok(false),
            Readiness::Failed(cause) => Some(cause),
        };
        if let Some(cause) = obstacle {
            self.give_way(Problem::Waiting(cause), parts).await?;
            return Ok(false);
        }
        self.enter_filter(wanted, segment, parts)?;
        Ok(true)
    }

    async fn advertise(
        &mut self,
        wanted: &Wanted,
        segment: &VniDevices,
        port: u32,
        adopted: bool,
        parts: &mut Parts<'_>,
    ) -> anyhow::Result<()> {
        if !self.listen(wanted, segment, parts).await? {
            return Ok(());
        }
        match parts
            .fabric
            .kernel()
            .advertise(port, segment, &wanted.source)
            .await
        {
            Err(netlink::Error::Conflict(holder)) => {
                return self
                    .give_way(Problem::Conflict(holder.to_string()), parts)
                    .await;
            }
            other => other?,
        }

        let now = clock::now();
        let spread_by = if adopted { now } else { now + SPREADING };
        self.stage = Stage::Advertised { spread_by };
        (self.problem, self.backoff) = Default::default();
        self.tell_stage(wanted, segment, parts);
        parts.health_table.set_ready(self.vni, true, now);
        let receive = parts.uplinks.summary().receive;
        tracing::info!(tenant = wanted.tenant, vni = %self.vni, adopted, %receive, "source advertised");
        Ok(())
    }

    fn enter_filter(
        &self,
        wanted: &Wanted,
        segment: &VniDevices,
        parts: &mut Parts<'_>,
    ) -> anyhow::Result<()> {
        let udp_port = wanted.udp_port.unwrap_or(segment.udp_port);
        let backends = || parts.health_table.backends(self.vni).collect();
        parts.uplinks.enter(self.vni, udp_port, wanted, backends)
    }

    fn tell_stage(&mut self, wanted: &Wanted, segment: &VniDevices, parts: &mut Parts<'_>) {
        let (view, uplinks) = (parts.fabric.view(), parts.uplinks.summary());
        let plan = TenantSettings {
            source: wanted.source,
            stage: match self.stage {
                Stage::Advertised { spread_by } => message::Stage::Probing { spread_by },
                Stage::Down | Stage::Asking { .. } => message::Stage::Asking,
            },
            send: wanted.send,
            udp_port: wanted.udp_port.unwrap_or(segment.udp_port),
            local: segment.local,
            flood: view.vteps(self.vni),
            trusted: match wanted.any_vtep {
                true => view.known_vteps(self.vni),
                false => Vteps::default(),
            },
            peers: wanted.is_own_vtep().then(|| view.known_vteps(self.vni)),
            filtered: uplinks.filtered,
            impaired: uplinks.cut_off || wanted.deafness(segment, parts.uplinks).is_some(),
        };
        self.tell(plan, parts);
    }

    fn tell(&mut self, plan: TenantSettings, parts: &mut Parts<'_>) {
        if self.plan.as_ref() != Some(&plan) {
            self.plan = Some(plan.clone());
            parts
                .probe
                .command(ProberCommand::Tenant(self.vni, Box::new(plan)));
        }
    }

    /// Stops probing and answering, and lets the source's traffic past the filter again.
    pub fn stand_down(&mut self, parts: &mut Parts<'_>) {
        self.stage = Stage::Down;
        parts.health_table.set_ready(self.vni, false, clock::now());
        if self.plan.take().is_some() {
            parts.probe.command(ProberCommand::Suspend(self.vni));
        }
        let backends = || parts.health_table.backends(self.vni).collect();
        if let Err(error) = parts.uplinks.remove_source(self.vni, backends) {
            tracing::error!(vni = %self.vni, "{error:#}");
        }
    }

    /// Stands down and withdraws what is still ours, until `problem` has passed.
    async fn give_way(&mut self, problem: Problem, parts: &mut Parts<'_>) -> anyhow::Result<()> {
        self.stand_down(parts);
        if matches!(problem, Problem::Conflict(_)) {
            self.rest_until(clock::now() + Duration::from_millis(fastrand::u64(CONFLICT_WAIT_MS)));
        }
        self.report(problem);
        Ok(parts.fabric.kernel().withdraw(self.vni).await?)
    }

    async fn remove(&mut self, parts: &mut Parts<'_>) -> anyhow::Result<()> {
        if self.plan.take().is_some() {
            // The last RSTs need the port.
            parts.probe.command(ProberCommand::Suspend(self.vni));
            parts.probe.ask(Command::Sync).await;
        }
        parts.fabric.kernel().withdraw(self.vni).await?;
        self.stand_down(parts);
        self.close_port(parts).await?;
        tracing::info!(vni = %self.vni, "source withdrawn");
        Ok(())
    }

    async fn close_port(&mut self, parts: &mut Parts<'_>) -> anyhow::Result<()> {
        if self.port.take().is_some() {
            parts.probe.send(Command::ClosePort(self.vni));
        }
        Ok(parts.fabric.kernel().remove_port(self.vni).await?)
    }

    fn rest_until(&mut self, until: Time) {
        (self.rests_until, self.wake) = (until, Some(until));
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

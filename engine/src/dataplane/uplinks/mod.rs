//! The NICs that face the fabric, and the filter on them.
//!
//! A NIC that has carried a route to a VTEP keeps the filter while it exists: replies may still come
//! in on it, and detaching can reset it.

mod entries;
mod jobs;
mod long_frames;
mod report;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use self::jobs::Work;
use super::backoff::Backoff;
use super::nic::{LONGEST_RETRY, Uplink};
use super::routes::Routes;
use super::{Commands, LinkQuery, SourceEntry};
use crate::{
    DataplaneSettings, FabricChange, FabricView, Nic, Receive, SendMode, Time, UnderlayRoute, Vni,
    XdpMode,
};

/// Frames sent directly do not keep the kernel's next hops fresh; looking them up does.
const NEXT_HOP_REFRESH: Duration = Duration::from_secs(20);
/// How long an earlier run's links are kept for NICs that this one has yet to find.
const ADOPTION_TIMEOUT: Duration = Duration::from_secs(30);
/// How long it is remembered that a reply got round the filter for no known reason. For that long,
/// `auto` takes replies at the port.
const BYPASS_HOLD: Duration = Duration::from_secs(60);
/// Replies that passed just before a queue was covered may be reported this much later.
const BYPASS_ALLOWANCE: Duration = Duration::from_secs(2);

/// Whether a source may be advertised.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Readiness {
    Ready,
    Settling,
    Failed(String),
}

/// All that sources depend on.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Summary {
    readiness: Readiness,
    receive: Receive,
    filtered: bool,
    cut_off: bool,
    restarts_only_link: bool,
    loaded: bool,
}

pub struct Uplinks {
    settings: DataplaneSettings,
    /// The tenants that have a source.
    tenants: BTreeMap<Vni, SendMode>,
    routes: Routes,
    nics: BTreeMap<u32, Uplink>,
    /// The NICs from which the filter has yet to be detached.
    leaving: VecDeque<LinkQuery>,
    /// Every NIC that this run or the last has taken for an uplink.
    known: BTreeMap<u32, Nic>,
    /// Those that were waited for in vain. They delay nothing more until they have had a route.
    given_up: BTreeSet<u32>,

    work: Work,
    /// Sources were let go on while a link was waited for, before every NIC had the filter.
    was_ready_early: bool,
    loaded: bool,
    /// The filter that is loaded, or being loaded, was made for other settings.
    outdated: bool,
    /// Why the filter is not loaded, or a configured interface not found.
    problem: Option<String>,
    backoff: Backoff,
    /// The sources that the filter has, and the backends that it has room for.
    entries: BTreeMap<Vni, SourceEntry>,
    reserved: usize,
    backends: usize,
    /// Some check has carried data since the daemon started.
    has_carried_data: bool,

    due: bool,
    /// The tenants, or their VTEPs, have changed.
    regrouped: bool,
    bypassed: bool,
    bypassed_until: Option<Time>,
    /// When the filter last came to cover more queues.
    extended_at: Time,
    refresh_at: Option<Time>,
    adopt_until: Option<Time>,
    /// As it stood after the last step.
    announced: Option<Summary>,
}

impl Uplinks {
    pub(super) fn new(now: Time) -> Self {
        Self {
            settings: DataplaneSettings::default(),
            tenants: BTreeMap::new(),
            routes: Routes::default(),
            nics: BTreeMap::new(),
            leaving: VecDeque::new(),
            known: BTreeMap::new(),
            given_up: BTreeSet::new(),
            work: Work::Idle,
            was_ready_early: false,
            loaded: false,
            outdated: false,
            problem: None,
            backoff: Backoff::default(),
            entries: BTreeMap::new(),
            reserved: 0,
            backends: 0,
            has_carried_data: false,
            due: true,
            regrouped: false,
            bypassed: false,
            bypassed_until: None,
            extended_at: Time::ZERO,
            refresh_at: None,
            adopt_until: Some(now + ADOPTION_TIMEOUT),
            announced: None,
        }
    }

    /// True if it takes a new filter, for which the sources must stand down.
    pub(super) fn configure(&mut self, settings: &DataplaneSettings) -> bool {
        let differs = self.settings.differs_in_filter(settings);
        self.outdated |= differs;
        (self.settings, self.due) = (settings.clone(), true);
        differs
    }

    /// Says how a tenant sends, or that it has no source. True if the set of tenants has changed.
    pub(super) fn serve(&mut self, vni: Vni, send: Option<SendMode>) -> bool {
        let before = match send {
            Some(send) => self.tenants.insert(vni, send),
            None => self.tenants.remove(&vni),
        };
        self.due |= before != send;
        self.regrouped |= before.is_some() != send.is_some();
        before.is_some() != send.is_some()
    }

    pub(super) fn vnis(&self) -> impl Iterator<Item = Vni> {
        self.tenants.keys().copied()
    }

    pub(super) fn fabric_changed(&mut self, change: FabricChange) {
        match change {
            FabricChange::Devices(_) | FabricChange::Vteps(_) => self.regrouped = true,
            FabricChange::Underlay | FabricChange::Resynced => {
                self.regrouped |= change == FabricChange::Resynced;
                self.routes.invalidate();
                self.recount();
            }
            FabricChange::Route(..)
            | FabricChange::Neighbour(..)
            | FabricChange::Mac(..)
            | FabricChange::Lost => return,
        }
        self.due = true;
    }

    fn recount(&mut self) {
        self.nics.values_mut().for_each(|it| it.recount = true);
    }

    pub(super) fn bypassed(&mut self) {
        // A NIC may have gained queues. If none has, the reply came some other way.
        if !std::mem::replace(&mut self.bypassed, true) {
            self.recount();
        }
        self.due = true;
    }

    pub(super) fn take_routes(
        &mut self,
        routes: Vec<(IpAddr, Option<UnderlayRoute>)>,
        commands: &mut Commands,
    ) {
        self.routes.take(routes, commands);
        self.given_up.retain(|&nic| !self.routes.has_way_over(nic));
        self.due = true;
    }

    pub(super) fn next_wake(&self) -> Option<Time> {
        if self.due {
            return Some(Time::ZERO);
        }
        let long_frames = self.needs_long_frames();
        let retries = self.nics.values().filter_map(|it| it.due(long_frames));
        let reload = self.problem.as_ref().map(|_| self.backoff.until());
        // The completion of a job brings the next step.
        let jobs = (retries.chain(reload).chain(self.adopt_until)).filter(|_| self.work.is_idle());
        let timers = [self.work.next_wake(), self.bypassed_until, self.refresh_at];
        jobs.chain(timers.into_iter().flatten()).min()
    }

    /// True if anything has changed that sources depend on.
    pub(super) fn step(
        &mut self,
        view: &impl FabricView,
        commands: &mut Commands,
        now: Time,
    ) -> bool {
        self.due = false;
        self.bypassed_until.take_if(|until| *until <= now);
        if std::mem::take(&mut self.regrouped) {
            (self.routes).follow(self.tenants.keys().copied(), view, commands);
        }
        if self.refresh_at.take_if(|at| *at <= now).is_some() {
            self.routes.invalidate();
        }
        if self.tenants.values().any(|&it| it == SendMode::Direct) {
            self.refresh_at.get_or_insert(now + NEXT_HOP_REFRESH);
        }
        self.routes.look_up(commands);
        self.start_work(view, commands, now);
        if self.work.is_idle()
            && std::mem::take(&mut self.bypassed)
            && now.since(self.extended_at) > BYPASS_ALLOWANCE
            && self.bypassed_until.replace(now + BYPASS_HOLD).is_none()
        {
            tracing::warn!("{}", self.bypass_warning());
        }
        let dropped = self.work.link_wait().filter(|wait| wait.has_dropped());
        let dropped = dropped.map(|wait| wait.query().nic.index);
        let long_frames = self.needs_long_frames();
        let has_socket = |it: &Uplink| it.queues > 0 && !it.awaits_rebind(long_frames);
        let can_send =
            |index| dropped != Some(index) && self.nics.get(&index).is_some_and(has_socket);
        self.routes.tell(can_send, self.settings.xdp_tx, commands);
        let summary = Some(self.summary());
        std::mem::replace(&mut self.announced, summary) != self.announced
    }

    /// True once if sources were let go on early, and the filter that the config insists on has
    /// since failed. They must then stand down.
    pub(super) fn take_late_failure(&mut self) -> bool {
        match self.announced.as_ref().map(|it| &it.readiness) {
            Some(Readiness::Ready) => self.was_ready_early = !self.covers_all(),
            Some(Readiness::Failed(_)) => return std::mem::take(&mut self.was_ready_early),
            Some(Readiness::Settling) | None => {}
        }
        false
    }

    fn set_problem(&mut self, problem: Option<String>, now: Time) {
        match &problem {
            Some(cause) => {
                if problem != self.problem {
                    tracing::warn!("no XDP: {cause}");
                }
                self.backoff.fail(now, LONGEST_RETRY);
            }
            None => self.backoff = Backoff::default(),
        }
        self.problem = problem;
    }

    fn find_nics(&mut self, view: &impl FabricView) -> Result<(), String> {
        let (mut found, mut outcome) = (Vec::new(), Ok(()));
        for name in &self.settings.interfaces {
            match view.nics(name) {
                Ok(nics) => found.extend(nics),
                Err(cause) => outcome = Err(cause),
            }
        }
        if self.settings.interfaces.is_empty() {
            found.extend(self.routes.nics().cloned());
        }
        for nic in found.into_iter().filter(|nic| exists(nic, view)) {
            self.known.insert(nic.index, nic.clone());
            (self.nics.entry(nic.index)).or_insert_with(|| Uplink::new(nic));
        }
        outcome
    }

    /// Whether a source may be advertised in a tenant that has these VTEPs.
    pub(super) fn readiness(&self, vteps: &[IpAddr]) -> Readiness {
        // The view can be ahead of the changes that have been reported.
        match self.routes.follows(vteps) {
            true => self.summary().readiness,
            false => Readiness::Settling,
        }
    }

    fn failure(&self) -> Option<&String> {
        let mut problems = self.nics.values().filter_map(|it| it.problem.as_ref());
        self.problem.as_ref().or_else(|| problems.next())
    }

    fn covers_all(&self) -> bool {
        let mut uplinks = self.nics.values();
        !self.outdated
            && self.problem.is_none()
            && uplinks.len() > 0
            && uplinks.all(Uplink::is_covered)
    }

    fn summary(&self) -> Summary {
        // A new try of what has failed before changes nothing until it succeeds.
        let settling = self.due
            || self.outdated
            || !self.routes.is_current()
            || (!self.work.is_idle() && self.failure().is_none())
            || self.nics.values().any(|uplink| uplink.settling);
        // Results would expire during the waits for several links, so checks go on at the port.
        let is_ready_early = self.can_check_during_wait()
            && (self.settings.xdp_mode == XdpMode::Auto || self.failure().is_none());
        let is_only_link_down =
            matches!(self.work, Work::Waiting { .. }) && !self.can_check_during_wait();
        let readiness = match self.settings.xdp_mode {
            XdpMode::Off => Readiness::Ready,
            _ if is_only_link_down => Readiness::Settling,
            _ if self.covers_all() || is_ready_early => Readiness::Ready,
            _ if settling => Readiness::Settling,
            XdpMode::Auto => Readiness::Ready,
            XdpMode::Native | XdpMode::Generic => Readiness::Failed(self.failure().cloned().unwrap_or_else(|| {
                "no route to a VTEP shows an uplink for the filter yet; dataplane.interfaces can name one".into()
            })),
        };
        Summary {
            readiness,
            receive: self.receive(),
            filtered: self.is_filtered(),
            cut_off: self.is_cut_off(),
            restarts_only_link: self.restarts_only_link(),
            loaded: self.loaded,
        }
    }

    /// Where replies from the fabric are taken.
    pub fn receive(&self) -> Receive {
        self.receive_where(self.covers_all())
    }

    fn receive_where(&self, covered: bool) -> Receive {
        match self.settings.xdp_mode {
            XdpMode::Auto | XdpMode::Native if covered => Receive::XdpNative,
            XdpMode::Generic if covered => Receive::XdpGeneric,
            _ => Receive::Port,
        }
    }

    /// See [`crate::message::TenantSettings::filtered`].
    pub(super) fn is_filtered(&self) -> bool {
        let takes_bypassed =
            self.bypassed_until.is_some() && self.settings.xdp_mode == XdpMode::Auto;
        self.covers_all() && !takes_bypassed && !self.is_rebinding()
    }

    /// Whether probes or replies may be lost on this host's own links: it has no way to any VTEP,
    /// we may have restarted an uplink, or an uplink's sockets are being replaced.
    pub(super) fn is_cut_off(&self) -> bool {
        self.routes.cut_off() || self.work.link_wait().is_some() || self.is_rebinding()
    }
}

/// False once the NIC has gone, even if another has taken its name.
fn exists(nic: &Nic, view: &impl FabricView) -> bool {
    (view.interface(&nic.name)).is_some_and(|interface| interface.index == nic.index)
}

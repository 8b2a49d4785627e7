//! The NICs that face the fabric, and the filter on them.
//!
//! A NIC that has carried a route to a VTEP keeps the filter while it exists: replies may still come
//! in on it, and detaching can reset it.

mod entries;
mod nic;
mod report;
mod routes;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use evpulse_ebpf::{AttachMode, Filter};
use evpulse_engine::message::ProberCommand;
use evpulse_engine::{FabricChange, Nic, SendMode, Time, Vni};
use evpulse_netlink::{Fabric, View};

use self::nic::Uplink;
use self::routes::Routes;
use super::backoff::Backoff;
use super::desired::Wanted;
use crate::clock;
use crate::config::{DataplaneSettings, XdpMode};
use crate::probe::{Command, Probe};
use crate::status::Receive;

/// Frames sent directly do not keep the kernel's next hops fresh; looking them up does.
const REFRESH: Duration = Duration::from_secs(20);
/// How long an earlier run's links are kept for NICs that this one has yet to find.
const ADOPTION: Duration = Duration::from_secs(30);
/// How long it is remembered that a reply got round the filter for no known reason. For that long,
/// `auto` takes replies at the port.
const LEAK_MEMORY: Duration = Duration::from_secs(60);
/// Replies that passed just before a queue was covered may be reported this much later.
const STRAGGLERS: Duration = Duration::from_secs(2);

const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// Whether a source may be advertised.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Readiness {
    Ready,
    Settling,
    Failed(String),
}

/// What sources need to know of the uplinks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    readiness: Readiness,
    pub receive: Receive,
    /// See [`evpulse_engine::message::TenantSettings::filtered`].
    pub filtered: bool,
    pub cut_off: bool,
    /// Whether there is a filter to enter sources in.
    loaded: bool,
}

pub struct Uplinks {
    settings: DataplaneSettings,
    pin_dir: Option<PathBuf>,
    vnis: BTreeSet<Vni>,
    any_direct: bool,
    routes: Routes,
    nics: BTreeMap<u32, Uplink>,
    filter: Option<Filter>,
    /// Why the filter is not loaded, or a configured interface not found.
    problem: Option<String>,
    backoff: Backoff,
    backends: usize,
    /// The tenants, or their VTEPs, have changed.
    regrouped: bool,
    due: bool,
    bypassed: bool,
    /// A covered NIC may have more queues. Counting them takes the kernel's lock.
    recount: bool,
    stepped_at: Time,
    leaks_until: Option<Time>,
    extended_at: Time,
    /// As it stood after the last step.
    announced: Option<Summary>,
    refresh_at: Option<Time>,
    adopt_until: Option<Time>,
}

impl Uplinks {
    pub fn new(settings: &DataplaneSettings, pin_dir: Option<PathBuf>) -> Self {
        Self {
            settings: settings.clone(),
            adopt_until: pin_dir.as_ref().map(|_| clock::now() + ADOPTION),
            pin_dir,
            vnis: BTreeSet::new(),
            any_direct: false,
            routes: Routes::default(),
            nics: BTreeMap::new(),
            filter: None,
            problem: None,
            backoff: Backoff::default(),
            backends: 0,
            regrouped: false,
            due: false,
            bypassed: false,
            recount: false,
            stepped_at: Time::ZERO,
            leaks_until: None,
            extended_at: Time::ZERO,
            announced: None,
            refresh_at: None,
        }
    }

    /// If the settings differ in the filter, sources must then stand down.
    pub fn configure(
        &mut self,
        settings: &DataplaneSettings,
        wanted: &BTreeMap<Vni, Wanted>,
        probe: &mut Probe,
    ) {
        if self.settings.differs_in_filter(settings) {
            self.drop_nics(|_| true, probe);
            probe.send(Command::Intake(None));
            (self.filter, self.problem, self.backoff) = Default::default();
        }
        self.settings = settings.clone();
        self.vnis = wanted.keys().copied().collect();
        self.any_direct = wanted
            .values()
            .any(|wanted| wanted.send == SendMode::Direct);
        (self.regrouped, self.due) = (true, true);
    }

    pub fn notice(&mut self, change: &FabricChange) {
        match change {
            FabricChange::Devices(_) | FabricChange::Vteps(_) => self.regrouped = true,
            FabricChange::Underlay => self.doubt_underlay(),
            FabricChange::Resynced => {
                self.regrouped = true;
                self.doubt_underlay();
            }
            FabricChange::Neighbour(..) | FabricChange::Mac(..) | FabricChange::Lost => return,
        }
        self.due = true;
    }

    fn doubt_underlay(&mut self) {
        self.routes.doubt_all();
        self.recount = true;
    }

    /// A reply from the fabric reached a monitor port.
    pub fn bypassed(&mut self) {
        (self.bypassed, self.recount, self.due) = (true, true, true);
    }

    pub fn next_wake(&self) -> Option<Time> {
        if self.routes.is_held_up() {
            return Some(self.stepped_at + routes::PATIENCE);
        }
        if self.due {
            return Some(Time::ZERO);
        }
        let retries = self.nics.values().filter_map(Uplink::retry_at);
        let reload = self.problem.as_ref().map(|_| self.backoff.until());
        let timers = [reload, self.leaks_until, self.refresh_at, self.adopt_until];
        retries.chain(timers.into_iter().flatten()).min()
    }

    /// True if the summary has changed.
    pub async fn step(&mut self, fabric: &Fabric, probe: &mut Probe) -> bool {
        let now = clock::now();
        let passed = |at: &mut Time| *at <= now;
        self.leaks_until.take_if(passed);
        if std::mem::take(&mut self.regrouped) {
            self.routes.follow(&self.vnis, fabric.view(), probe);
        }
        if self.refresh_at.take_if(passed).is_some() {
            self.routes.doubt_all();
        }
        if self.any_direct {
            self.refresh_at.get_or_insert(now + REFRESH);
        }
        self.routes.read(fabric, probe).await;
        (self.due, self.stepped_at) = (!self.routes.is_current(), clock::now());
        if self.routes.is_held_up() {
            // The rest would wait for the same lock, on this thread.
            return false;
        }

        if self.cover(fabric.view(), probe) {
            self.extended_at = clock::now();
        }
        if std::mem::take(&mut self.bypassed) && now.since(self.extended_at) > STRAGGLERS {
            if self.leaks_until.is_none() {
                tracing::warn!("{}", self.leak());
            }
            self.leaks_until = Some(now + LEAK_MEMORY);
        }
        let nics = &self.nics;
        let can_send = |index| nics.get(&index).is_some_and(|uplink| uplink.queues > 0);
        self.routes.tell(can_send, probe);

        let unneeded = self.attach_mode().is_none() || self.vnis.is_empty();
        if self
            .adopt_until
            .take_if(|until| unneeded || passed(until))
            .is_some()
        {
            let released = match (&mut self.filter, &self.pin_dir) {
                (Some(filter), _) => filter.release_unused(),
                (None, Some(pin_dir)) => Filter::cleanup(pin_dir),
                (None, None) => Ok(()),
            };
            if let Err(error) = released {
                tracing::warn!("cannot remove an earlier run's filter: {error}");
            }
        }
        let summary = Some(self.summary());
        std::mem::replace(&mut self.announced, summary) != self.announced
    }

    fn attach_mode(&self) -> Option<AttachMode> {
        match self.settings.xdp_mode {
            XdpMode::Auto | XdpMode::Native => Some(AttachMode::Native),
            XdpMode::Generic => Some(AttachMode::Generic),
            XdpMode::Off => None,
        }
    }

    /// Puts the filter on every NIC that needs it, and says whether it now covers more than it did.
    fn cover(&mut self, view: &View, probe: &mut Probe) -> bool {
        let Some(mode) = self.attach_mode().filter(|_| !self.vnis.is_empty()) else {
            self.drop_nics(|_| true, probe);
            self.problem = None;
            return false;
        };
        if self.filter.is_some() || self.backoff.until() <= clock::now() {
            let problem = self.load(probe).and_then(|()| self.find_nics(view, probe));
            self.set_problem(problem.err().map(|error| format!("{error:#}")));
        }
        let Some(filter) = &mut self.filter else {
            return false;
        };
        let zero_copy = self.settings.zero_copy;
        let recount = std::mem::take(&mut self.recount);
        let uplinks = (self.nics.values_mut()).filter(|uplink| recount || !uplink.is_covered());
        uplinks.fold(false, |more, uplink| {
            uplink.cover(filter, mode, zero_copy, probe) | more
        })
    }

    fn set_problem(&mut self, problem: Option<String>) {
        match &problem {
            Some(cause) => {
                if problem != self.problem {
                    tracing::warn!("no XDP: {cause}");
                }
                self.backoff.fail(clock::now(), LONGEST_RETRY);
            }
            None => self.backoff = Backoff::default(),
        }
        self.problem = problem;
    }

    fn load(&mut self, probe: &mut Probe) -> anyhow::Result<()> {
        if self.filter.is_none() {
            let mut filter = Filter::load(self.pin_dir.as_deref())?;
            filter.reserve(self.backends)?;
            probe.send(Command::Intake(Some(filter.intake())));
            self.filter = Some(filter);
            evpulse_ebpf::release_free_memory();
        }
        Ok(())
    }

    fn find_nics(&mut self, view: &View, probe: &mut Probe) -> anyhow::Result<()> {
        self.drop_nics(
            |nic| {
                view.link(&nic.name)
                    .is_none_or(|link| link.index != nic.index)
            },
            probe,
        );
        let (mut found, mut outcome) = (Vec::new(), Ok(()));
        for name in &self.settings.interfaces {
            match view.nics(name) {
                Ok(nics) => found.extend(nics),
                Err(error) => outcome = Err(error.into()),
            }
        }
        if self.settings.interfaces.is_empty() {
            found.extend(self.routes.nics().cloned());
        }
        for nic in found {
            if view
                .link(&nic.name)
                .is_some_and(|link| link.index == nic.index)
            {
                self.nics
                    .entry(nic.index)
                    .or_insert_with(|| Uplink::new(nic));
            }
        }
        outcome
    }

    fn drop_nics(&mut self, gone: impl Fn(&Nic) -> bool, probe: &mut Probe) {
        for (index, uplink) in self.nics.extract_if(.., |_, uplink| gone(&uplink.nic)) {
            probe.send(Command::CloseNic(index));
            probe.command(ProberCommand::LocalFault);
            if let Some(Err(error)) = self.filter.as_mut().map(|filter| filter.detach(index)) {
                tracing::warn!(nic = uplink.nic.name, "{error}");
            }
        }
    }

    /// Whether the tenant's source may be advertised.
    pub fn readiness(&self, vni: Vni, view: &View) -> Readiness {
        // The view can be ahead of the changes noticed so far.
        match self.routes.follows(&view.known_vteps(vni)) {
            true => self.summary().readiness,
            false => Readiness::Settling,
        }
    }

    pub fn summary(&self) -> Summary {
        let uplinks = || self.nics.values();
        let failure = self.problem.clone();
        let failure = failure.or_else(|| uplinks().find_map(|uplink| uplink.problem.clone()));
        let covered =
            failure.is_none() && !self.nics.is_empty() && uplinks().all(Uplink::is_covered);
        let readiness = match self.settings.xdp_mode {
            XdpMode::Off => Readiness::Ready,
            _ if covered => Readiness::Ready,
            _ if self.due || uplinks().any(|uplink| uplink.settling) => Readiness::Settling,
            XdpMode::Auto => Readiness::Ready,
            XdpMode::Native | XdpMode::Generic => Readiness::Failed(failure.unwrap_or_else(|| {
                "no route to a VTEP shows an uplink for the filter yet; dataplane.interfaces can name one".into()
            })),
        };
        Summary {
            readiness,
            receive: self.receive(covered),
            filtered: covered
                && (self.leaks_until.is_none() || self.settings.xdp_mode != XdpMode::Auto),
            cut_off: self.routes.cut_off(),
            loaded: self.filter.is_some(),
        }
    }

    fn receive(&self, covered: bool) -> Receive {
        match self.attach_mode().filter(|_| covered) {
            Some(AttachMode::Native) => Receive::XdpNative,
            Some(AttachMode::Generic) => Receive::XdpGeneric,
            None => Receive::Port,
        }
    }

    pub fn retain(self) {
        if let Some(filter) = self.filter {
            filter.retain();
        }
    }

    pub fn remove(self) -> anyhow::Result<()> {
        Ok(self.filter.map_or(Ok(()), Filter::remove)?)
    }
}

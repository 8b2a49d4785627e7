//! The announcer's thread: one pass over the orders after another.

use std::collections::BTreeMap;
use std::mem;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use evpulse_engine::Time;
use evpulse_engine::vip::{VipId, VipMode, VipReport, VipRole, VipState};
use evpulse_netlink::{DeviceEvents, HostDevices};
use rustix::event::{PollFd, PollFlags, poll};

use super::addresses::Addresses;
use super::bridged::Bridged;
use super::closed_ports::{ClosedPorts, Leases, Scoped};
use super::missing::HostFacts;
use super::orders::Orders;
use super::pass::{Pass, TenantOrders};
use super::routed::Routed;
use super::sites::Sites;
use super::{Balancers, Exchange};
use crate::mailbox::Mailbox;
use crate::output::Clock;

const PASS_INTERVAL: Duration = Duration::from_secs(1);
/// While devices keep changing, reading them takes about 1 part in this of a core.
const READ_SHARE: u32 = 10;
const LONGEST_READ_PAUSE: Duration = Duration::from_millis(250);
/// How long a stop waits for withdrawals to end.
const LONGEST_STOP: Duration = Duration::from_secs(3);

type Reports = BTreeMap<VipId, VipReport>;

pub(super) fn run(mailbox: &Mailbox<Exchange>, wake: &OwnedFd, clock: Clock, owner: Arc<str>) {
    let mut worker = Worker::new(clock, owner);
    let (mut reported, mut stop_by) = (Reports::new(), None);
    loop {
        let _ = rustix::io::read(wake, &mut [0; 8]);
        let mut exchange = mailbox.lock();
        let (orders, now) = (mem::take(&mut exchange.orders), clock());
        worker.balancers = exchange.balancers;
        stop_by = stop_by.or(exchange.is_stopping.then(|| now + LONGEST_STOP));
        let withdraws_all = exchange.withdraws_all;
        for id in mem::take(&mut exchange.forgotten) {
            reported.remove(&id);
        }
        drop(exchange);
        for (id, order) in orders {
            // The operator may have just added the address, so changed devices are read with no pause.
            if (order.as_ref()).is_some_and(|it| worker.orders.would_start(&id, it)) {
                worker.next_read = now;
            }
            worker.are_sites_stale |= worker.orders.put(id, order, now);
        }
        if withdraws_all {
            worker.are_sites_stale |= !mem::take(&mut worker.orders).is_empty();
        }

        let reports = worker.pass();
        let changes = (reports.iter()).filter(|&(id, report)| reported.get(id) != Some(report));
        let changes = Vec::from_iter(changes.map(|(id, it)| (id.clone(), it.clone())));
        reported = reports;
        if !changes.is_empty() {
            mailbox.post(|it| it.reports.extend(changes));
        }

        let has_ended = match stop_by {
            Some(time) => !worker.is_busy() || clock() >= time,
            None => worker.is_idle(),
        };
        if has_ended {
            let mut is_last = false;
            mailbox.post(|it| {
                is_last = it.orders.is_empty();
                it.wake.take_if(|_| is_last);
            });
            if is_last {
                return;
            }
        }
        worker.wait(wake);
    }
}

struct Worker {
    clock: Clock,
    balancers: Balancers,
    orders: Orders,
    events: Option<DeviceEvents>,
    devices: Option<HostDevices>,
    /// The devices have changed, or could not be read. They are read no sooner than `next_read`.
    are_devices_stale: bool,
    next_read: Time,
    are_sites_stale: bool,
    sites: Sites,
    addresses: Addresses,
    /// Whether this daemon has had an order or a pair. If not, the nftables tables may be another's.
    has_announced: bool,
    closed_ports: ClosedPorts,
    facts: HostFacts,
    routed: Routed,
    bridged: Bridged,
    next_pass: Time,
    /// The last failure that is not one address's own.
    error: Option<String>,
}

impl Worker {
    fn new(clock: Clock, owner: Arc<str>) -> Self {
        Self {
            clock,
            balancers: Balancers::default(),
            orders: Orders::default(),
            events: None,
            devices: None,
            are_devices_stale: true,
            next_read: clock(),
            are_sites_stale: true,
            sites: Sites::default(),
            addresses: Addresses::new(owner),
            has_announced: false,
            closed_ports: ClosedPorts::default(),
            facts: HostFacts::default(),
            routed: Routed::default(),
            bridged: Bridged::new(clock),
            next_pass: clock(),
            error: None,
        }
    }

    /// Whether something is still being withdrawn.
    fn is_busy(&self) -> bool {
        self.routed.is_busy() || self.bridged.is_busy() || self.sites.has_unneeded()
    }

    fn is_idle(&self) -> bool {
        self.orders.is_empty()
            && self.addresses.is_empty()
            && self.error.is_none()
            && !self.is_busy()
    }

    /// Reads the devices again if they have changed, and says whether it did.
    fn follow_devices(&mut self) -> Result<bool> {
        let events = match &mut self.events {
            Some(events) => events,
            // The subscription comes first, so that no change falls between the two.
            None => (self.events)
                .insert(DeviceEvents::with_vips().context("cannot follow the host's interfaces")?),
        };
        self.are_devices_stale |= events.take();
        let now = (self.clock)();
        if self.sites.is_unfinished() && now >= self.next_read + PASS_INTERVAL {
            self.are_devices_stale = true;
        }
        // A pair is never made or deleted by an old snapshot.
        if !self.are_sites_stale && (!self.are_devices_stale || now < self.next_read) {
            return Ok(false);
        }
        (self.are_devices_stale, self.next_read) = (true, now + PASS_INTERVAL);
        let start = Instant::now();
        let mut devices = HostDevices::read()?;
        let pause = (start.elapsed() * READ_SHARE).min(LONGEST_READ_PAUSE);
        if self
            .sites
            .update(&self.orders, &devices, &mut self.addresses)?
        {
            devices = HostDevices::read()?;
        }
        self.addresses.follow(&devices)?;
        self.devices = Some(devices);
        (self.are_devices_stale, self.are_sites_stale) = (false, false);
        self.next_read = (self.clock)() + pause;
        Ok(true)
    }

    fn pass(&mut self) -> Reports {
        // If the devices cannot be read, what is announced is still renewed.
        let followed = self.follow_devices();
        let now = (self.clock)();
        let next_expiry = self.orders.expire(now);
        self.has_announced |= !self.orders.is_empty() || self.sites.has_unneeded();
        self.close_ports(now);
        let mut reports = self.step_modes(matches!(followed, Ok(true)), now);
        let removed = self.remove_unwanted();
        let is_unused = self.orders.is_empty() && self.addresses.is_empty();
        if self.has_announced && (is_unused || !self.closes_ports()) {
            self.closed_ports.open_all();
        }
        let has_more = matches!(removed, Ok(true));
        let error = (followed.and(removed).err()).map(|it| format!("{it:#}"));
        if let Some(error) = error.as_ref().filter(|&it| Some(it) != self.error.as_ref()) {
            tracing::error!("cannot keep the announced addresses up to date: {error}");
        }
        self.error = error;
        self.complete(&mut reports, now);
        let times = [
            next_expiry,
            has_more.then_some(now),
            self.are_devices_stale.then_some(self.next_read),
            self.addresses.take_next_renewal(),
            self.routed.next_step(),
            self.bridged.next_step(),
        ];
        self.next_pass = times
            .into_iter()
            .flatten()
            .fold(now + PASS_INTERVAL, Time::min);
        reports
    }

    /// HAProxy accepts on the host itself, so with it the ports stay open.
    fn closes_ports(&self) -> bool {
        self.balancers.nftables && !self.balancers.haproxy
    }

    /// This comes before an address is added, and leaves alone one that the operator has.
    fn close_ports(&mut self, now: Time) {
        let Some(devices) = self
            .devices
            .as_ref()
            .filter(|_| self.has_announced && self.closes_ports())
        else {
            return;
        };
        let wanted = self.orders.iter().filter_map(|(id, order)| {
            let VipRole::Announce { until, .. } = order.role else {
                return None;
            };
            let site = self.sites.get(&id.tenant)?.as_ref().ok()?;
            let (vrf, ip) = (site.domain.vrf.as_ref(), id.address);
            let is_free = devices.operators_address(ip, &site.domain).is_none();
            is_free.then_some((Scoped::new(vrf, ip), until))
        });
        let held = self.addresses.ips();
        (self.closed_ports).close(&Leases::from_iter(wanted), &held, now);
    }

    fn step_modes(&mut self, devices_changed: bool, now: Time) -> Reports {
        let Some(devices) = self.devices.as_ref().filter(|_| self.has_announced) else {
            return Reports::new();
        };
        let orders = Vec::from_iter(self.orders.iter());
        let tenants = orders
            .chunk_by(|a, b| a.0.tenant == b.0.tenant)
            .filter_map(|orders| {
                let (id, order) = *orders.last()?;
                let site = self.sites.get(&id.tenant)?.as_ref().ok()?;
                Some(TenantOrders {
                    tenant: &order.tenant,
                    domain: site.domain.clone(),
                    device: site.device.clone(),
                    orders: orders.to_vec(),
                })
            });
        let (routed, bridged): (Vec<_>, Vec<_>) =
            tenants.partition(|it| VipMode::of(it.tenant) == VipMode::Routed);
        let mut pass = Pass {
            now,
            devices,
            devices_changed,
            addresses: &mut self.addresses,
        };
        let mut reports = Reports::from_iter(self.bridged.step(&mut pass, &bridged));
        reports.extend(self.routed.step(&mut pass, &routed, self.balancers.haproxy));
        reports
    }

    /// It says whether more is to be removed at once.
    fn remove_unwanted(&mut self) -> Result<bool> {
        self.addresses.end_pass()?;
        match &self.devices {
            Some(devices) if !self.bridged.is_busy() => {
                self.sites.remove_unneeded(devices, &mut self.addresses)
            }
            _ => Ok(false),
        }
    }

    /// Adds what holds for both modes, and a report for each address whose tenant has no site.
    fn complete(&mut self, reports: &mut Reports, now: Time) {
        for (id, order) in self.orders.iter() {
            self.facts.refresh(self.balancers, now);
            let report = reports.entry(id.clone()).or_default();
            match (self.sites.get(&id.tenant), &self.error) {
                (Some(Ok(site)), _) => {
                    report.vtep = report.vtep.or(site.vtep);
                    self.facts.add_faults(id, order, site, report);
                    report.missing.extend(self.closed_ports.failure().cloned());
                }
                (Some(Err(cause)), _) | (None, Some(cause)) => {
                    report.state = VipState::Failed(cause.clone());
                }
                (None, None) => {}
            }
        }
    }

    /// Our own renewals make the device events readable, and start no pass.
    fn wait(&mut self, wake: &OwnedFd) {
        loop {
            if self.events.as_mut().is_some_and(DeviceEvents::take) {
                self.are_devices_stale = true;
                self.next_pass = self.next_pass.min(self.next_read);
            }
            let timeout = self.next_pass.since((self.clock)());
            let mut sources = vec![wake.as_fd()];
            sources.extend(self.events.as_ref().map(AsFd::as_fd));
            let sources = sources
                .into_iter()
                .map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
            let mut sources = Vec::from_iter(sources);
            let ready = poll(&mut sources, timeout.try_into().ok().as_ref());
            let has_input = !sources[0].revents().is_empty();
            if has_input || timeout.is_zero() || !matches!(ready, Ok(1..)) {
                return;
            }
        }
    }
}

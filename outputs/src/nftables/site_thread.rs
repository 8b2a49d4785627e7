//! The thread that follows the host's devices, since each look at them may wait for the kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use evpulse_engine::{Tenant, TenantName, Vni};
use evpulse_netlink::{DeviceEvents, HostDevices};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use super::site::{Site, ingress_error};
use super::snat::{Claim, Snat, Translations};
use crate::known_vrfs::KnownVrfs;
use crate::mailbox::Mailbox;
use crate::output::SHOWN_WARNINGS;
use crate::warning::{Scope, Warning};

/// Routes and neighbours change too often to follow, so ours are looked up, within this time. It is
/// drawn at random, so that two hosts which gave up one address do not take it again together.
const LOOKUP_INTERVAL_MS: std::ops::Range<u64> = 500..1000;
/// With so many tenants that it matters, they take about 1 part in this of a core.
const LOOKUP_SHARE: u32 = 50;
const LONGEST_LOOKUP_INTERVAL: Duration = Duration::from_secs(5);
/// While devices keep changing, reading them takes about 1 part in this of a core.
const READ_SHARE: u32 = 10;
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Default)]
pub struct Request {
    pub serial: u64,
    pub tenants: Arc<[Arc<Tenant>]>,
    /// The VNIs of those that had frontends before they were first in a request.
    pub balanced: Arc<BTreeSet<Vni>>,
    /// `None` until the table has the sites of these tenants.
    pub translations: Option<Arc<Translations>>,
}

#[derive(Default)]
pub struct Report {
    /// That of the request which it answers.
    pub serial: u64,
    /// `None` if the host could not be read. A tenant whose L3VNI has no devices has no site.
    pub sites: Option<BTreeMap<TenantName, Arc<Site>>>,
    /// Whether a tenant keeps its former source while the route to a new `snat` address spreads.
    pub is_spreading: bool,
    pub errors: Vec<String>,
    pub warnings: Vec<Warning>,
}

#[derive(Default)]
struct Exchange {
    request: Request,
    report: Option<Report>,
    is_stopping: bool,
}

struct Shared {
    exchange: Mailbox<Exchange>,
    /// An eventfd, which the thread can wait for together with the kernel's events.
    wake: OwnedFd,
}

/// It is in the network namespace of the thread that starts it. Dropping it waits for its end, so
/// that it cannot bring back an address which is then removed.
pub struct SiteThread {
    shared: Arc<Shared>,
    handle: Option<JoinHandle<()>>,
}

impl SiteThread {
    pub fn start() -> Result<Self> {
        let start = || {
            let shared = Arc::new(Shared {
                exchange: Mailbox::default(),
                wake: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            });
            let theirs = shared.clone();
            let thread = thread::Builder::new().name("nft-sites".into());
            let handle = Some(thread.spawn(move || run(&theirs))?);
            std::io::Result::Ok(Self { shared, handle })
        };
        start().context("cannot start the nft-sites thread")
    }

    pub fn post(&self, request: Request) {
        self.change(|it| it.request = request);
    }

    pub fn take_report(&self) -> Option<Report> {
        self.shared.exchange.lock().report.take()
    }

    fn change(&self, change: impl FnOnce(&mut Exchange)) {
        change(&mut self.shared.exchange.lock());
        // It fails only if the counter is full, and then the thread wakes anyway.
        let _ = rustix::io::write(&self.shared.wake, &1_u64.to_ne_bytes());
    }
}

impl Drop for SiteThread {
    fn drop(&mut self) {
        self.change(|it| it.is_stopping = true);
        self.handle.take().map(JoinHandle::join);
    }
}

fn run(shared: &Shared) {
    let mut watcher = Watcher::default();
    loop {
        let _ = rustix::io::read(&shared.wake, &mut [0; 8]);
        let exchange = shared.exchange.lock();
        if exchange.is_stopping {
            return;
        }
        let request = exchange.request.clone();
        drop(exchange);

        let start = Instant::now();
        let mut report = Report {
            serial: request.serial,
            ..Report::default()
        };
        if let Err(error) = watcher.look(&request, &mut report) {
            report.errors.push(format!("{error:#}"));
            watcher.host = None;
        }
        let is_idle = request.tenants.is_empty() && watcher.snat.is_empty();
        let is_idle = is_idle && report.errors.is_empty();
        let spread_at = watcher.snat.take_spread_time();
        report.is_spreading = spread_at.is_some();
        shared.exchange.lock().report = Some(report);

        let wake = || PollFd::new(&shared.wake, PollFlags::IN);
        if is_idle {
            watcher.host = None;
            wait(&mut [wake()], None);
            continue;
        }
        let time = start.elapsed();
        wait(&mut [wake()], Some((time * READ_SHARE).min(LONGEST_PAUSE)));
        let interval = Duration::from_millis(fastrand::u64(LOOKUP_INTERVAL_MS))
            .max((time * LOOKUP_SHARE).min(LONGEST_LOOKUP_INTERVAL));
        let until_spread = spread_at.map(|it| it.saturating_duration_since(Instant::now()));
        let interval = interval.min(until_spread.unwrap_or(interval));
        let events = watcher.host.as_mut().map(|it| &mut it.events);
        wait_for_change(events, &shared.wake, interval);
    }
}

/// The renewal of an announced address makes `events` readable, and is no change.
fn wait_for_change(events: Option<&mut DeviceEvents>, wake: &OwnedFd, timeout: Duration) {
    let Some(events) = events else {
        return wait(&mut [PollFd::new(wake, PollFlags::IN)], Some(timeout));
    };
    let start = Instant::now();
    while !events.has_changed() && start.elapsed() < timeout {
        let mut sources =
            [wake.as_fd(), events.as_fd()].map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
        wait(&mut sources, Some(timeout.saturating_sub(start.elapsed())));
        if !sources[0].revents().is_empty() {
            return;
        }
    }
}

fn wait(sources: &mut [PollFd<'_>], timeout: Option<Duration>) {
    let timeout = timeout.and_then(|it| it.try_into().ok());
    // An interruption only brings the next look forward.
    let _ = poll(sources, timeout.as_ref());
}

struct Host {
    events: DeviceEvents,
    devices: HostDevices,
}

#[derive(Default)]
struct Watcher {
    host: Option<Host>,
    vrfs: KnownVrfs,
    snat: Snat,
}

impl Watcher {
    fn look(&mut self, request: &Request, report: &mut Report) -> Result<()> {
        let has_changed = self.host.as_mut().is_none_or(|it| it.events.take());
        let host = match self.host.take() {
            Some(host) if !has_changed => host,
            old => Host {
                // The subscription comes first, so that no change falls between the two.
                events: (old.map_or_else(DeviceEvents::open, |it| Ok(it.events)))
                    .context("cannot follow the host's interfaces")?,
                devices: HostDevices::read()?,
            },
        };
        let devices = &self.host.insert(host).devices;
        let domains = devices.domains();
        let (mut sites, mut claims) = (BTreeMap::new(), Vec::new());
        for tenant in request.tenants.iter() {
            let (name, domain) = (&tenant.name, self.vrfs.domain(tenant, &domains));
            let mut warn = |text| {
                let mut warning = Warning::stopping(Scope::Tenant(name.clone()), None, text);
                warning.is_listed = report.warnings.len() < SHOWN_WARNINGS;
                report.warnings.push(warning);
            };
            match &domain {
                Err(cause) if tenant.l3vni.is_some() => {
                    warn(format!(
                        "tenant {name} cannot be balanced on this host: {cause}"
                    ));
                }
                Err(cause) if !tenant.snat.is_empty() => {
                    warn(format!("tenant {name}: its `snat` is not used: {cause}"));
                }
                _ => {}
            }
            let domain = domain.ok();
            if domain.is_some() || tenant.l3vni.is_none() {
                sites.insert(name, Site::on_host(tenant, domain.as_ref(), devices));
            }
            (report.errors)
                .extend((domain.as_ref()).and_then(|it| ingress_error(tenant, it, devices)));
            claims.push(Claim {
                tenant,
                domain,
                was_balanced: request.balanced.contains(&tenant.vni),
            });
        }
        let translations = request.translations.as_deref();
        let usable = (self.snat).step(&claims, translations, devices, &mut report.errors)?;
        for (name, ip) in usable {
            sites.entry(name).and_modify(|it| it.snat.push(ip));
        }
        let sites = sites.into_iter();
        report.sites = Some(sites.map(|(name, it)| (name.clone(), it.into())).collect());
        Ok(())
    }
}

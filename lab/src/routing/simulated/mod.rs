//! Simulated BGP: the lab writes the kernel rows that FRR would install, and runs no daemon.
//!
//! Each host has a thread that reads what the host would advertise, exchanges it through the
//! lab's [`RouteReflector`], and installs the rows for the routes of the other hosts.

mod events;
mod l3vni;
mod reflector;
mod rows;
mod tables;
mod waker;

use std::fs::File;
use std::io::Write;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, bail};

use self::events::KernelEvents;
use self::l3vni::VrfConfig;
pub(crate) use self::reflector::RouteReflector;
use self::rows::InstalledRows;
use self::tables::HostTables;
use self::waker::Waker;
use super::{MacRoute, Router, RouterSpec, VrfSpec};
use crate::lock;
use crate::netns::Netns;
use crate::routed::Prefix;

/// The pause after each round, in which a burst of changes gathers for the next one.
const ROUND_INTERVAL: Duration = Duration::from_millis(10);

/// What a host has in place of a routing daemon. Dropping it ends its thread.
pub(crate) struct SimulatedRouter {
    switches: Arc<Switches>,
    waker: Waker,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Switches {
    paused: AtomicBool,
    cut_off: AtomicBool,
    stopped: AtomicBool,
    vrf: Mutex<VrfConfig>,
}

/// The state of a host's thread.
struct RouteInstaller {
    netns: Netns,
    vtep: IpAddr,
    reflector: Arc<RouteReflector>,
    switches: Arc<Switches>,
    events: KernelEvents,
    /// `None` if the kernel's tables have changed since they were read.
    tables: Option<HostTables>,
    installed: InstalledRows,
    log: File,
}

impl SimulatedRouter {
    pub fn start(node: &RouterSpec<'_>, reflector: &Arc<RouteReflector>) -> Result<Self> {
        let (switches, waker) = (Arc::<Switches>::default(), Waker::new()?);
        reflector.subscribe(waker.clone());
        let installer = RouteInstaller {
            netns: node.netns.clone(),
            vtep: node.loopback(),
            reflector: Arc::clone(reflector),
            switches: Arc::clone(&switches),
            events: KernelEvents::subscribe(node.netns, waker.clone())?,
            tables: None,
            installed: InstalledRows::default(),
            log: File::create(node.netns.path("simulated-bgp.log"))?,
        };
        Ok(Self {
            switches,
            waker,
            thread: Some(thread::spawn(|| installer.run())),
        })
    }

    fn set(&self, switch: &AtomicBool, on: bool) {
        switch.store(on, Ordering::SeqCst);
        self.waker.wake();
    }

    fn configure(&self, change: impl FnOnce(&mut VrfConfig)) -> Result<()> {
        change(&mut lock(&self.switches.vrf));
        self.waker.wake();
        Ok(())
    }
}

impl Drop for SimulatedRouter {
    fn drop(&mut self) {
        self.set(&self.switches.stopped, true);
        drop(self.thread.take().map(JoinHandle::join));
    }
}

impl RouteInstaller {
    fn run(mut self) {
        while !self.switches.stopped.load(Ordering::SeqCst) {
            if let Err(error) = self.round() {
                let _ = writeln!(self.log, "{error:#}");
            }
            thread::sleep(ROUND_INTERVAL);
        }
    }

    /// Waits for a change here or on another host, and brings routes and rows up to date.
    fn round(&mut self) -> Result<()> {
        let tables = self.tables.take();
        let config = || lock(&self.switches.vrf).clone();
        // Tables that could not be read are read again without waiting for an event.
        let mut tables = match tables {
            Some(tables) if !self.events.wait_for_change(&tables)? && tables.config == config() => {
                tables
            }
            _ => {
                let tables = HostTables::read(&self.netns, config)?;
                self.installed.forget_missing(&tables);
                tables
            }
        };
        let held = [&self.switches.paused, &self.switches.cut_off];
        let mut written = Ok(());
        if !held.iter().any(|switch| switch.load(Ordering::SeqCst))
            && let Some(routes) = self.reflector.exchange(self.vtep, tables.advertised())
        {
            let changes = self.installed.update(&mut tables, &routes);
            written = changes.apply(&self.netns, &mut self.log);
        }
        self.tables = Some(tables);
        written
    }
}

fn no_bgp<T>() -> Result<T> {
    bail!("this lab simulates BGP, so it has no routing daemon to ask; build it with Lab::new()")
}

impl Router for SimulatedRouter {
    fn mac_routes(&self) -> Result<Vec<MacRoute>> {
        no_bgp()
    }

    fn bfd_sessions_up(&self) -> Result<usize> {
        no_bgp()
    }

    fn command(&self, _lines: &str) -> Result<String> {
        no_bgp()
    }

    fn pause(&self, on: bool) -> Result<()> {
        self.set(&self.switches.paused, on);
        Ok(())
    }

    fn set_cut_off(&self, on: bool) {
        self.set(&self.switches.cut_off, on);
    }

    fn add_vrf(&self, vrf: &VrfSpec) -> Result<()> {
        self.configure(|config| config.l3vni = Some(vrf.l3vni))
    }

    fn redistribute(&self, _vrf: &VrfSpec, on: bool) -> Result<()> {
        self.configure(|config| config.redistribute = on)
    }

    fn advertise(&self, _vrf: &VrfSpec, prefix: Prefix, on: bool) -> Result<()> {
        self.configure(|config| {
            config.networks.remove(&prefix);
            config.networks.extend(on.then_some(prefix));
        })
    }
}

impl Router for RouteReflector {
    fn mac_routes(&self) -> Result<Vec<MacRoute>> {
        no_bgp()
    }

    fn bfd_sessions_up(&self) -> Result<usize> {
        no_bgp()
    }

    fn command(&self, _lines: &str) -> Result<String> {
        no_bgp()
    }

    fn pause(&self, on: bool) -> Result<()> {
        self.set_paused(on);
        Ok(())
    }
}

//! A whole lab: building it, adding to it and taking it down.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::Result;

use crate::backend::{Backend, BackendBuilder};
use crate::claim::Claim;
use crate::client::Client;
use crate::fabric::Fabric;
use crate::host::Host;
use crate::lock;
use crate::netns::Netns;
use crate::options::{Options, Routing};
use crate::plan::{self, Family, SPINE, VNI};
use crate::routed::{PrefixBackend, Subnet, Vrf};
use crate::routing::{Router, RouterSpec, SpineRouter};
use crate::underlay;
use crate::wait::{WAIT_TIMEOUT, wait_until};

/// Four hosts and a spine that speak BGP EVPN, with no link to the machine's network.
///
/// Dropping it prints its logs, which the test harness shows if the test fails, and removes it.
pub struct Lab {
    pub(crate) fabric: Arc<Fabric>,
    /// Backends serve for as long as the lab lives, whether or not the test keeps their handles.
    pub(crate) backends: Mutex<Vec<Backend>>,
    prefix_backends: Mutex<Vec<PrefixBackend>>,
    spine_router: SpineRouter,
    spine: Netns,
    clients: AtomicU16,
    closed: bool,
}

impl Lab {
    pub(crate) fn build(name: Option<&str>, options: &Options) -> Result<Self> {
        let claim = Claim::new(name)?;
        let spine = claim.add_netns("spine")?;
        underlay::make_router(&spine, SPINE, options)?;
        let spine_router = SpineRouter::start(&RouterSpec {
            netns: &spine,
            number: SPINE,
            options,
        })?;
        let start_host = |number| {
            Host::start(
                number,
                claim.add_netns(&format!("hv{number}"))?,
                &spine,
                spine_router.clone(),
                options,
            )
        };
        let hosts = std::thread::scope(|scope| {
            let threads: Vec<_> = (1..=options.hosts)
                .map(|number| scope.spawn(move || start_host(number)))
                .collect();
            threads
                .into_iter()
                .map(|thread| {
                    thread
                        .join()
                        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })
                .collect::<Result<_>>()
        })?;
        let lab = Self {
            fabric: Arc::new(Fabric {
                hosts,
                options: options.clone(),
                claim,
            }),
            backends: Mutex::default(),
            prefix_backends: Mutex::default(),
            spine_router,
            spine,
            clients: AtomicU16::new(0),
            closed: false,
        };
        if options.routed.is_none() {
            lab.add_tenant(VNI)?;
        }
        if options.bfd {
            // A session that has never been up cannot go down.
            wait_until("BFD to come up", WAIT_TIMEOUT, || {
                Ok(lab.spine_router().bfd_sessions_up()? == lab.hosts().len())
            })?;
        }
        Ok(lab)
    }

    pub fn name(&self) -> &str {
        self.fabric.claim.name()
    }

    /// A folder for files that should go when the lab does.
    pub fn dir(&self) -> PathBuf {
        self.fabric.claim.dir()
    }

    /// The routing daemon that it runs, or whose rows it writes.
    pub fn routing(&self) -> Routing {
        self.fabric.options.routing
    }

    /// The host `hv<number>`.
    ///
    /// # Panics
    /// Unless the lab has that host: 1 to 4, unless it was built with fewer.
    pub fn host(&self, number: u8) -> &Host {
        self.fabric.host(number)
    }

    pub fn hosts(&self) -> &[Host] {
        &self.fabric.hosts
    }

    pub fn spine(&self) -> &Netns {
        &self.spine
    }

    pub fn spine_router(&self) -> &dyn Router {
        self.spine_router.router()
    }

    /// Adds a tenant to every host, and waits until each floods to all the others.
    pub fn add_tenant(&self, vni: u32) -> Result<()> {
        self.add_tenants(&[vni], &Vec::from_iter(1..=self.fabric.options.hosts))?;
        self.wait_converged(vni)
    }

    /// Adds any number of tenants to some hosts, and does not wait for their routes.
    pub fn add_tenants(&self, vnis: &[u32], hosts: &[u8]) -> Result<()> {
        // zebra-rs never installs a route that came before its VNI, so the spine waits.
        let hold = self.routing() == Routing::ZebraRs;
        self.spine_router().pause(hold)?;
        for host in hosts.iter().map(|&number| self.host(number)) {
            host.add_tenants(vnis)?;
            if let Some(&last) = vnis.last().filter(|_| hold) {
                host.wait_route(plan::bridge_mac(host.number(), last), None)?;
            }
        }
        self.spine_router().pause(false)
    }

    /// Waits until every host floods a tenant's frames to all the others.
    pub fn wait_converged(&self, vni: u32) -> Result<()> {
        let others = self.hosts().len() - 1;
        (self.hosts().iter()).try_for_each(|host| host.wait_flood_list(vni, others))
    }

    /// Adds backend `id` to a host: announced, and listening on port 80 in both families.
    pub fn add_backend(&self, host: u8, id: u8) -> Result<Backend> {
        self.backend(host, id).start()
    }

    /// As [`add_backend`](Self::add_backend), with choices.
    pub fn backend(&self, host: u8, id: u8) -> BackendBuilder<'_> {
        BackendBuilder::new(&self.fabric, &self.backends, host, id)
    }

    /// Adds a client whose default routes lead through a host.
    pub fn add_client(&self, host: u8) -> Result<Client> {
        let number = self.clients.fetch_add(1, Ordering::Relaxed) + 1;
        Client::connect(
            self.add_netns(&format!("client{number}"))?,
            number,
            self.host(host),
        )
    }

    /// Adds a VRF with this L3VNI to some hosts of a [routed](crate::routed) lab.
    pub fn add_vrf(&self, l3vni: u32, hosts: &[u8]) -> Result<Vrf> {
        Vrf::add(&self.fabric, l3vni, hosts)
    }

    /// Adds a client to a subnet on a host, as the station `id`. Its default routes lead to the
    /// gateway.
    pub fn add_client_in(&self, subnet: &Subnet, host: u8, id: u8) -> Result<Client> {
        let name = format!("c{id}-{}", subnet.vni());
        let station = self.backend(host, id).subnet(subnet).name(&name);
        Ok(Client::in_subnet(&station.ports(&[]).start()?, subnet))
    }

    /// Adds a client to a bridged tenant on a host, as the station `id`.
    pub fn add_bridged_client(&self, vni: u32, host: u8, id: u8) -> Result<Client> {
        let station = self.backend(host, id).tenant(vni).name(&format!("c{id}"));
        Ok(Client::in_tenant(&station.ports(&[]).start()?))
    }

    /// Adds a backend behind the Type-5 prefix `number`, which each of `hosts` announces. It
    /// listens on port 80 in both families.
    pub fn add_prefix_backend(&self, vrf: &Vrf, number: u8, hosts: &[u8]) -> Result<PrefixBackend> {
        let backend = PrefixBackend::new(vrf, number)?;
        lock(&self.prefix_backends).push(backend.clone());
        for family in Family::BOTH {
            backend.listen(backend.address(family, 80))?;
        }
        hosts.iter().try_for_each(|&host| backend.announce(host))?;
        Ok(backend)
    }

    /// Adds a namespace with nothing but a loopback, to be wired up by the caller.
    pub fn add_netns(&self, role: &str) -> Result<Netns> {
        self.fabric.claim.add_netns(role)
    }

    /// Removes the lab without printing its logs.
    pub fn close(mut self) -> Result<()> {
        self.closed = true;
        self.fabric.claim.release()
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        let claim = &self.fabric.claim;
        // An open socket would keep its namespace alive.
        lock(&self.backends).iter().for_each(Backend::close_sockets);
        (lock(&self.prefix_backends).iter()).for_each(PrefixBackend::close_sockets);
        let shown = if self.closed {
            Ok(())
        } else {
            claim.show_logs()
        };
        if let Err(error) = claim.release().and(shown) {
            eprintln!("cannot clean up the lab {}: {error:#}", claim.name());
        }
    }
}

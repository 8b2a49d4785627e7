//! Chooses the size of a [`VipLab`], and builds it.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use rustix::process::{getpriority_process, setpriority_process};

use super::{Mode, VipLab};
use crate::builder::LabBuilder;
use crate::etcd::Etcd;
use crate::host::Host;
use crate::lab::Lab;
use crate::plan::{HOSTS, VNI};
use crate::routed::{L3VNI, Tables};
use crate::routing::AS_NUMBER;

const FRR_NICENESS: i32 = -15;
const FIRST_BACKEND: u8 = 11;
const FIRST_CLIENT: u8 = 101;

#[derive(Clone, Debug)]
#[must_use]
pub struct VipLabBuilder {
    mode: Mode,
    fabric: Option<LabBuilder>,
    tables: Tables,
    balancers: u8,
    backends: u8,
    clients: u8,
    etcd: bool,
    bfd: bool,
}

impl VipLab {
    pub fn builder(mode: Mode) -> VipLabBuilder {
        VipLabBuilder {
            mode,
            fabric: None,
            tables: Tables::Main,
            balancers: 2,
            backends: 2,
            clients: 1,
            etcd: false,
            bfd: false,
        }
    }
}

impl VipLabBuilder {
    /// The lab's other choices. Default: [`Lab::frr`].
    pub fn fabric(mut self, fabric: LabBuilder) -> Self {
        self.fabric = Some(fabric);
        self
    }

    /// Where a routed lab has its L3VNI. Default: in the main table.
    pub fn tables(mut self, tables: Tables) -> Self {
        self.tables = tables;
        self
    }

    /// The number of hosts that balance, 1 to 3. Default: 2.
    pub fn balancers(mut self, count: u8) -> Self {
        self.balancers = count;
        self
    }

    /// Default: 2.
    pub fn backends(mut self, count: u8) -> Self {
        self.backends = count;
        self
    }

    /// Default: 1.
    pub fn clients(mut self, count: u8) -> Self {
        self.clients = count;
        self
    }

    /// Whether the hosts are a fleet, with etcd on the spine. Default: they are not.
    pub fn etcd(mut self, on: bool) -> Self {
        self.etcd = on;
        self
    }

    /// Without BFD, which is the default, the routes of a host that is cut off stay.
    pub fn bfd(mut self, on: bool) -> Self {
        self.bfd = on;
        self
    }

    /// Builds the fabric, and starts no evpulse.
    pub fn build(self) -> Result<VipLab> {
        ensure!(
            (1..HOSTS).contains(&self.balancers),
            "1 to {} hosts can balance, not {}",
            HOSTS - 1,
            self.balancers
        );
        let balancers = Vec::from_iter(1..=self.balancers);
        let last = HOSTS.min(self.balancers + 2);
        let client_host = self.balancers + 1;
        let fabric = self.fabric.map_or_else(Lab::frr, Ok)?;
        let fabric = fabric.hosts(last).bfd(self.bfd);
        let lab = build_with_priority(match self.mode {
            Mode::Bridged => fabric,
            Mode::Routed => fabric.routed(self.tables),
        })?;
        lab.hosts().iter().try_for_each(use_usual_settings)?;

        let client_ids = (FIRST_CLIENT..).take(self.clients.into());
        let (subnet, clients) = match self.mode {
            Mode::Bridged => {
                (balancers.iter()).try_for_each(|&host| lab.host(host).add_svi(VNI))?;
                let clients = client_ids.map(|id| lab.add_bridged_client(VNI, client_host, id));
                (None, clients.collect::<Result<_>>()?)
            }
            Mode::Routed => {
                let vrf = lab.add_vrf(L3VNI, &Vec::from_iter(1..=last))?;
                let subnet = vrf.add_subnet(0, &[&balancers[..], &[last]].concat())?;
                let far = vrf.add_subnet(1, &[client_host])?;
                let clients = client_ids.map(|id| lab.add_client_in(&far, client_host, id));
                (Some(subnet), clients.collect::<Result<_>>()?)
            }
        };
        let add_backend = |id| match &subnet {
            Some(subnet) => lab.backend(last, id).subnet(subnet).start(),
            None => lab.add_backend(last, id),
        };
        let backends = (FIRST_BACKEND..).take(self.backends.into());
        Ok(VipLab {
            mode: self.mode,
            balancers,
            backends: backends.map(add_backend).collect::<Result<_>>()?,
            clients,
            client_host,
            subnet,
            daemons: BTreeMap::new(),
            etcd: self.etcd.then(|| Etcd::start(&lab)).transpose()?,
            lab,
        })
    }
}

/// Has FRR run ahead of the machine's other work, where that is allowed. When a route changes, FRR 8.4
/// removes it and adds it again, and a wait for a core between the two would lose connections.
fn build_with_priority(fabric: LabBuilder) -> Result<Lab> {
    let own = getpriority_process(None)?;
    let _ = setpriority_process(None, FRR_NICENESS);
    let lab = fabric.build();
    let _ = setpriority_process(None, own);
    lab
}

/// Turns bridge netfilter off, as balancing needs, and FRR's count of a MAC's moves back on.
fn use_usual_settings(host: &Host) -> Result<()> {
    host.netns().disable_bridge_netfilter()?;
    host.router().configure(&format!(
        "router bgp {AS_NUMBER}\naddress-family l2vpn evpn\ndup-addr-detection"
    ))
}

//! A fabric for announced addresses: hosts that balance, with clients and backends on other hosts.
//!
//! ```no_run
//! use evpulse_lab::vips::{Fault, Mode, VipLab};
//! use evpulse_lab::Family;
//!
//! # fn main() -> anyhow::Result<()> {
//! let mut lab = VipLab::builder(Mode::Bridged).etcd(true).build()?;
//! lab.start(&lab.config(&lab.pool("web", 1, 80, &lab.backend_addresses(80))))?;
//! let web = lab.frontend(Family::V4, 1, 80);
//! let holder = lab.wait_holder(web)?;
//! lab.inflict(holder, Fault::Freeze)?;
//! lab.wait_served_by(web, &lab.balancers_but(holder))?;
//! # Ok(())
//! # }
//! ```

mod attempt;
mod attempts;
mod builder;
mod config;
mod daemons;
mod keepalived;
mod serving;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;

use anyhow::Result;

pub use self::attempt::{Answer, Outcome};
pub use self::attempts::{Attempt, Attempts, Tally};
pub use self::builder::VipLabBuilder;
pub use self::daemons::Fault;
pub use self::keepalived::Keepalived;
use crate::backend::Backend;
use crate::client::Client;
use crate::daemon::Daemon;
use crate::etcd::Etcd;
use crate::lab::Lab;
use crate::plan::{self, Family};
use crate::routed::{NO_SUBNET, Source, Subnet};

/// Bridged VIPs are the tenant's stations after this one.
const BRIDGED_VIP_BASE: u8 = 200;

/// Whether the tenant has an L3VNI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Bridged,
    Routed,
}

impl Mode {
    pub const BOTH: [Self; 2] = [Self::Bridged, Self::Routed];

    pub fn name(self) -> &'static str {
        match self {
            Self::Bridged => "bridged",
            Self::Routed => "routed",
        }
    }
}

/// A [`Lab`] with FRR whose first hosts balance for the tenant `blue`. It has no address or route
/// for any VIP.
pub struct VipLab {
    pub mode: Mode,
    /// `hv1` and those after it.
    pub balancers: Vec<u8>,
    /// `b11` and those after it, on the last host. They listen on port 80.
    pub backends: Vec<Backend>,
    /// `c101` and those after it, on [`client_host`](Self::client_host).
    pub clients: Vec<Client>,
    /// The host before the last, or the last if that one balances.
    pub client_host: u8,
    /// In a routed lab, subnet 0, which the balancers and the backends have. Clients are in subnet 1.
    pub subnet: Option<Subnet>,
    daemons: BTreeMap<u8, Daemon>,
    pub etcd: Option<Etcd>,
    pub lab: Lab,
}

impl VipLab {
    /// The VIP `id`, from 1 to 39: 198.18.0.201 and so on in a bridged lab, and 203.0.113.1,
    /// outside all subnets, in a routed one.
    pub fn vip(&self, family: Family, id: u8) -> IpAddr {
        match self.mode {
            Mode::Bridged => plan::backend_ip(family, BRIDGED_VIP_BASE + id),
            Mode::Routed => plan::vip(family, id),
        }
    }

    pub fn frontend(&self, family: Family, id: u8, port: u16) -> SocketAddr {
        SocketAddr::new(self.vip(family, id), port)
    }

    /// A port of the VIP `id`: for IPv4, then for IPv6.
    pub fn frontends(&self, id: u8, port: u16) -> [SocketAddr; 2] {
        Family::BOTH.map(|family| self.frontend(family, id, port))
    }

    /// A port of every backend, in both families.
    pub fn backend_addresses(&self, port: u16) -> Vec<SocketAddr> {
        let both = |backend: &Backend| Family::BOTH.map(|family| backend.address(family, port));
        self.backends.iter().flat_map(both).collect()
    }

    pub fn balancers_but(&self, host: u8) -> Vec<u8> {
        let all = self.balancers.iter().copied();
        all.filter(|&it| it != host).collect()
    }

    /// What the connections that a host balances come from: its SVI's addresses, or its `snat`.
    pub fn balances_from(&self, host: u8) -> [IpAddr; 2] {
        match self.mode {
            Mode::Bridged => Family::BOTH.map(|family| plan::svi_ip(family, host)),
            Mode::Routed => Source::new(NO_SUBNET, host).snat,
        }
    }

    /// Removes the lab without printing its logs.
    pub fn close(self) -> Result<()> {
        drop((self.daemons, self.etcd));
        self.lab.close()
    }
}

impl Deref for VipLab {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

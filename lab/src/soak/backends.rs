//! The benchmark's backends, made to fail and to move.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;

use super::lab_state::{Fact, PortBehaviour};
use super::listeners::Listeners;
use crate::bench::backends::{BACKEND_HOSTS, BackendId, Backends};
use crate::{Family, Lab, Netns, VNI, plan};

/// The benchmark's own listeners cannot be closed, so the soak has others.
const PORT: u16 = 8080;
const DROP_TABLE: &str = "table ip soak {
    set silent { type ipv4_addr; }
    chain input { type filter hook input priority 0; ip daddr @silent drop; }
}";

/// Pools take this many backends each, in the order of their numbers.
pub const POOL_SIZE: usize = 64;

pub fn frontend(pool: usize) -> SocketAddr {
    SocketAddr::new(plan::vip(Family::V4, 10), 1000 + pool as u16)
}

pub fn address(id: usize) -> SocketAddr {
    BackendId(id as u32).address(PORT)
}

/// The backend that would have this address.
pub fn id_at(ip: IpAddr) -> Option<usize> {
    let IpAddr::V4(ip) = ip else { return None };
    Some(ip.to_bits().checked_sub(BackendId(0).ip().to_bits())? as usize)
}

/// The backend that would have this MAC.
pub fn id_with(mac: &[u8]) -> Option<usize> {
    let ([a, b, ..], first) = (BackendId(0).ip().octets(), BackendId(0).mac());
    let &[c, d] = mac.strip_prefix(&first.0[..4])?.first_chunk()?;
    id_at([a, b, c, d].into())
}

struct FaultyBackend {
    /// Its place in [`BACKEND_HOSTS`].
    home: usize,
    service: PortBehaviour,
}

pub struct FaultyBackends<'a> {
    lab: &'a Lab,
    shared: Backends,
    listeners: Listeners,
    backends: Vec<FaultyBackend>,
}

impl<'a> FaultyBackends<'a> {
    pub fn start(lab: &'a Lab, size: u32) -> Result<Self> {
        let shared = Backends::start(lab, size)?;
        let backend = |id: BackendId| FaultyBackend {
            home: BACKEND_HOSTS.partition_point(|&home| home < id.host()),
            service: PortBehaviour::Open,
        };
        let backends = shared.ids().map(backend).collect();
        let faulty = Self {
            lab,
            listeners: Listeners::start(size as usize)?,
            shared,
            backends,
        };
        for stack in &faulty.shared.stacks {
            stack.nft(DROP_TABLE)?;
        }
        let all: Vec<_> = (0..size as usize).collect();
        faulty.listen(&all)?;
        // FRR lets no static MAC move.
        faulty.on_hosts(&all, Netns::bridge, |id| fdb("replace", id, "dynamic"))?;
        Ok(faulty)
    }

    /// What is so of a backend, unless the lab is `changing` it.
    pub fn fact(&self, id: usize, changing: bool) -> Fact {
        let FaultyBackend { home, service, .. } = self.backends[id];
        let service = if changing {
            PortBehaviour::Changing
        } else {
            service
        };
        Fact::Service(id, BACKEND_HOSTS[home], service)
    }

    /// Gives open backends another service, or makes them open again.
    pub fn set(&mut self, ids: &[usize], service: PortBehaviour, on: bool) -> Result<()> {
        for &id in ids {
            self.backends[id].service = if on { service } else { PortBehaviour::Open };
        }
        match (service, on) {
            (PortBehaviour::Closed, true) => self.listeners.close(ids),
            (PortBehaviour::Closed, false) => self.listen(ids)?,
            (PortBehaviour::Silent, _) => {
                let verb = if on { "add" } else { "delete" };
                let line =
                    |id: BackendId| format!("{verb} element ip soak silent {{ {} }}\n", id.ip());
                for (home, script) in self.scripts(ids, line) {
                    self.shared.stacks[home].nft(&script)?;
                }
            }
            (PortBehaviour::Leaving, true) => self.withdraw(ids)?,
            (PortBehaviour::Leaving, false) => self.announce(ids)?,
            (PortBehaviour::Open | PortBehaviour::Changing, _) => {}
        }
        Ok(())
    }

    /// Moves open backends on by `steps` hosts. As with a migrated machine, the old host learns of
    /// it by BGP.
    pub fn migrate(&mut self, ids: &[usize], steps: usize) -> Result<()> {
        self.listeners.close(ids);
        for &id in ids {
            self.backends[id].home = (self.backends[id].home + steps) % BACKEND_HOSTS.len();
        }
        self.listen(ids)?;
        self.announce(ids)
    }

    /// Has backends' hosts learn them anew, or forget them, as their service says.
    pub fn advertise_again(&self, ids: &[usize]) -> Result<()> {
        self.withdraw(ids)?;
        let mut staying = ids.to_vec();
        staying.retain(|&id| self.backends[id].service != PortBehaviour::Leaving);
        self.announce(&staying)
    }

    fn listen(&self, ids: &[usize]) -> Result<()> {
        for (home, stack) in self.shared.stacks.iter().enumerate() {
            let mut here = ids.iter().filter(|&&id| self.backends[id].home == home);
            stack.enter(|| here.try_for_each(|&id| self.listeners.open(id, address(id))))?;
        }
        Ok(())
    }

    /// `use` is what a frame from the backend would do.
    fn announce(&self, ids: &[usize]) -> Result<()> {
        self.on_hosts(ids, Netns::bridge, |id| fdb("replace", id, "dynamic use"))?;
        let bridge = self.lab.host(BACKEND_HOSTS[0]).bridge(VNI);
        self.on_hosts(ids, Netns::ip, |id| {
            let (ip, mac) = (id.ip(), id.mac());
            format!("neighbour replace {ip} lladdr {mac} dev {bridge} nud permanent\n")
        })
    }

    /// FRR may have taken a row away, so each is put in place before it is deleted.
    fn withdraw(&self, ids: &[usize]) -> Result<()> {
        self.on_hosts(ids, Netns::bridge, |id| {
            fdb("replace", id, "dynamic use") + &fdb("delete", id, "")
        })
    }

    fn on_hosts(
        &self,
        ids: &[usize],
        tool: fn(&Netns, &str) -> Result<String>,
        line: impl Fn(BackendId) -> String,
    ) -> Result<()> {
        let mut scripts = self.scripts(ids, line);
        scripts.try_for_each(|(home, it)| {
            tool(self.lab.host(BACKEND_HOSTS[home]).netns(), &it).map(drop)
        })
    }

    /// The lines for the backends of each home that has any.
    fn scripts(
        &self,
        ids: &[usize],
        line: impl Fn(BackendId) -> String,
    ) -> impl Iterator<Item = (usize, String)> {
        let mut scripts = BACKEND_HOSTS.map(|_| String::new());
        for &id in ids {
            scripts[self.backends[id].home] += &line(BackendId(id as u32));
        }
        (0..).zip(scripts).filter(|(_, script)| !script.is_empty())
    }
}

fn fdb(verb: &str, id: BackendId, flags: &str) -> String {
    let (mac, port) = (id.mac(), crate::bench::backends::PORT);
    format!("fdb {verb} {mac} dev {port} master {flags}\n")
}

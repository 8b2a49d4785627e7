//! The benchmark's backends, made to fail and to move.

use std::net::{IpAddr, SocketAddr, TcpListener};

use anyhow::Result;

use super::truth::{Fact, Service};
use crate::bench::backends::{self as shared, BACKEND_HOSTS, BackendId, Backends};
use crate::{Lab, Netns, VNI};

/// The farm's own listeners cannot be closed, so the soak has others.
const PORT: u16 = 8080;
const SILENCER: &str = "table ip soak {
    set silent { type ipv4_addr; }
    chain input { type filter hook input priority 0; ip daddr @silent drop; }
}";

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

struct Backend {
    /// Its place in [`BACKEND_HOSTS`].
    home: usize,
    service: Service,
    listener: Option<TcpListener>,
}

pub struct Herd<'a> {
    lab: &'a Lab,
    farm: Backends,
    backends: Vec<Backend>,
}

impl<'a> Herd<'a> {
    pub fn start(lab: &'a Lab, size: u32) -> Result<Self> {
        let farm = Backends::start(lab, size)?;
        let backend = |member: BackendId| Backend {
            home: BACKEND_HOSTS.partition_point(|&home| home < member.host()),
            service: Service::Open,
            listener: None,
        };
        let backends = farm.ids().map(backend).collect();
        let mut herd = Self {
            lab,
            farm,
            backends,
        };
        for stack in &herd.farm.stacks {
            stack.nft(SILENCER)?;
        }
        let all: Vec<_> = (0..size as usize).collect();
        herd.listen(&all)?;
        // FRR lets no static MAC move.
        herd.on_hosts(&all, Netns::bridge, |member| {
            fdb("replace", member, "dynamic")
        })?;
        Ok(herd)
    }

    /// What is so of a backend, unless the lab is `changing` it.
    pub fn fact(&self, id: usize, changing: bool) -> Fact {
        let Backend { home, service, .. } = self.backends[id];
        let service = if changing { Service::Changing } else { service };
        Fact::Service(id, BACKEND_HOSTS[home], service)
    }

    /// Gives open backends another service, or makes them open again.
    pub fn set(&mut self, ids: &[usize], service: Service, on: bool) -> Result<()> {
        for &id in ids {
            self.backends[id].service = if on { service } else { Service::Open };
        }
        match (service, on) {
            (Service::Closed, true) => self.close(ids),
            (Service::Closed, false) => self.listen(ids)?,
            (Service::Silent, _) => {
                let verb = if on { "add" } else { "delete" };
                let line = |member: BackendId| {
                    format!("{verb} element ip soak silent {{ {} }}\n", member.ip())
                };
                for (home, script) in self.scripts(ids, line) {
                    self.farm.stacks[home].nft(&script)?;
                }
            }
            (Service::Leaving, true) => self.withdraw(ids)?,
            (Service::Leaving, false) => self.announce(ids)?,
            (Service::Open | Service::Changing, _) => {}
        }
        Ok(())
    }

    /// Moves open backends on by `steps` hosts. As with a migrated machine, the old host learns of
    /// it by BGP.
    pub fn migrate(&mut self, ids: &[usize], steps: usize) -> Result<()> {
        self.close(ids);
        for &id in ids {
            self.backends[id].home = (self.backends[id].home + steps) % BACKEND_HOSTS.len();
        }
        self.listen(ids)?;
        self.announce(ids)
    }

    /// Has backends' hosts learn them anew, or forget them, as their service says.
    pub fn insist(&self, ids: &[usize]) -> Result<()> {
        self.withdraw(ids)?;
        let mut staying = ids.to_vec();
        staying.retain(|&id| self.backends[id].service != Service::Leaving);
        self.announce(&staying)
    }

    fn close(&mut self, ids: &[usize]) {
        ids.iter().for_each(|&id| self.backends[id].listener = None);
    }

    fn listen(&mut self, ids: &[usize]) -> Result<()> {
        for (home, stack) in self.farm.stacks.iter().enumerate() {
            let backends = &mut self.backends;
            stack.enter(|| {
                for &id in ids {
                    if backends[id].home == home {
                        backends[id].listener = Some(TcpListener::bind(address(id))?);
                    }
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// `use` is what a frame from the backend would do.
    fn announce(&self, ids: &[usize]) -> Result<()> {
        self.on_hosts(ids, Netns::bridge, |member| {
            fdb("replace", member, "dynamic use")
        })?;
        let bridge = self.lab.host(BACKEND_HOSTS[0]).bridge(VNI);
        self.on_hosts(ids, Netns::ip, |member| {
            let (ip, mac) = (member.ip(), member.mac());
            format!("neighbour replace {ip} lladdr {mac} dev {bridge} nud permanent\n")
        })
    }

    /// FRR may have taken a row away, so each is put in place before it is deleted.
    fn withdraw(&self, ids: &[usize]) -> Result<()> {
        self.on_hosts(ids, Netns::bridge, |member| {
            fdb("replace", member, "dynamic use") + &fdb("delete", member, "")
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

fn fdb(verb: &str, member: BackendId, flags: &str) -> String {
    let (mac, port) = (member.mac(), shared::PORT);
    format!("fdb {verb} {mac} dev {port} master {flags}\n")
}

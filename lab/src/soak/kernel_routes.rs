//! The routes as the hosts' kernels have them, which is all that evpulse can know of BGP.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Instant;

use anyhow::{Context, Result};

use super::backends;
use super::lab_state::{Fact, FdbRowKind};
use crate::bench::CHECKER;
use crate::bench::events::{DELETE_NEIGHBOUR, Event, Events, LINK_ADDRESS, NEIGHBOUR_HEADER, find};
use crate::{Lab, SOURCE_MAC, VNI, plan};

// From linux/socket.h and linux/neighbour.h.
const INET: u8 = 2;
const BRIDGE: u8 = 7;
const DESTINATION: u16 = 1;
const VLAN: u16 = 5;
const MASTER: u16 = 9;

struct Watch {
    host: u8,
    /// The index of the tenant's VXLAN device.
    vxlan: u32,
    events: Events,
}

pub struct KernelRoutes {
    watches: Vec<Watch>,
    /// Each host's, in order.
    vteps: Vec<IpAddr>,
    backends: usize,
}

impl KernelRoutes {
    /// To be called before there are backends, a source or an SVI.
    pub fn watch(lab: &Lab, backends: usize) -> Result<Self> {
        let watch = |host: &crate::Host| {
            let link = host.netns().ip(&format!("link show {}", host.vxlan(VNI)))?;
            let (index, _) = link.split_once(':').context("a link has no index")?;
            Ok(Watch {
                host: host.number(),
                vxlan: index.parse()?,
                events: Events::of_neighbours(host.netns())?,
            })
        };
        Ok(Self {
            watches: lab.hosts().iter().map(watch).collect::<Result<_>>()?,
            vteps: lab.hosts().iter().map(crate::Host::vtep).collect(),
            backends,
        })
    }

    /// Takes what has changed so far.
    pub fn take(&self) -> Result<Vec<(Instant, Fact)>> {
        let mut facts = Vec::new();
        for watch in &self.watches {
            let timed = |event: Event| Some((event.at, self.fact(watch, &event)?));
            facts.extend(watch.events.pending()?.into_iter().filter_map(timed));
        }
        Ok(facts)
    }

    fn fact(&self, watch: &Watch, event: &Event) -> Option<Fact> {
        let (header, attributes) = event.body.split_at_checked(NEIGHBOUR_HEADER)?;
        let attribute = |kind| find(attributes, &[kind]);
        let present = event.kind != DELETE_NEIGHBOUR;
        let (address, mac) = (attribute(DESTINATION).and_then(ip), attribute(LINK_ADDRESS));
        let backend = |id: Option<usize>| id.filter(|&id| id < self.backends);
        if header[0] == INET && watch.host == CHECKER {
            let id = backend(backends::id_at(address?))?;
            return Some(Fact::Neighbour(id, present && mac.is_some()));
        }
        if header[0] != BRIDGE || attribute(VLAN).is_some() {
            return None;
        }
        let row = match attribute(MASTER) {
            Some(_) => FdbRowKind::Bridge(present && header[4..8] == watch.vxlan.to_ne_bytes()),
            None => {
                let host = (1..).zip(&self.vteps).find(|it| Some(*it.1) == address)?;
                FdbRowKind::Tunnel(present.then_some(host.0))
            }
        };
        match watch.host {
            CHECKER => Some(Fact::Route(backend(backends::id_with(mac?))?, row)),
            host if mac? == SOURCE_MAC.0 => Some(Fact::Return(host, row)),
            host => {
                (mac? == plan::bridge_mac(CHECKER, VNI).0).then_some(Fact::ClientReturn(host, row))
            }
        }
    }
}

fn ip(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = bytes.try_into().map(|it| Ipv4Addr::from_octets(it).into());
    let v6 = bytes.try_into().map(|it| Ipv6Addr::from_octets(it).into());
    v4.or(v6).ok()
}

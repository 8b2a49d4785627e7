//! The nexthop objects through which multihomed MACs name their VTEPs.

use std::collections::BTreeMap;
use std::net::IpAddr;

use evpulse_engine::Vteps;

use crate::wire::{Nexthop, Target};

#[derive(Default)]
pub(crate) struct Nexthops(BTreeMap<u32, Nexthop>);

/// FRR 8.4 installs `0.0.0.0` for an IPv6 VTEP, and a flood list may name a multicast group.
pub(super) fn is_vtep(ip: &IpAddr) -> bool {
    !ip.is_unspecified() && !ip.is_multicast()
}

impl Nexthops {
    pub fn insert(&mut self, nexthop: Nexthop) {
        self.0.insert(nexthop.id, nexthop);
    }

    pub fn remove(&mut self, id: u32) {
        self.0.remove(&id);
        // Its ID may be given to another, which is then no member.
        for group in self.0.values_mut() {
            group.members.retain(|&member| member != id);
        }
    }

    pub fn ids(&self) -> impl Iterator<Item = u32> {
        self.0.keys().copied()
    }

    pub fn resolve(&self, target: Target) -> Vteps {
        match target {
            Target::Vtep(ip) => Some(ip).into_iter().filter(is_vtep).collect(),
            Target::Nexthop(id) => {
                let members = self.0.get(&id).into_iter().flat_map(|group| &group.members);
                (members.chain([&id]))
                    .filter_map(|id| self.0.get(id)?.gateway.ip)
                    .filter(is_vtep)
                    .collect()
            }
        }
    }
}

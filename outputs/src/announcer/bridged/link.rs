//! The ARP and ND that evpulse itself sends for a VIP. The kernel sends the answers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::{Context, Result};
use evpulse_ebpf::DiscoverySocket;
use evpulse_engine::Mac;
use evpulse_engine::packet::{Discovery, Ends};
use evpulse_netlink::Segment;

use super::search::Reach;
use super::tunnels::Tunnels;
use crate::announcer::pass::Pass;

/// How old the list of VTEPs may be for a search that an address is taken on, and for anything else.
const FRESH_FLOOD_LIST: Duration = Duration::from_secs(1);
const USUAL_FLOOD_LIST: Duration = Duration::from_secs(30);

/// The ways to a segment's stations.
pub struct Link<'a, 'p> {
    pub segment: &'a Segment,
    pub socket: &'a DiscoverySocket,
    pub tunnels: &'a mut Tunnels,
    pub pass: &'a mut Pass<'p>,
}

impl Link<'_, '_> {
    pub fn announce(&mut self, ip: IpAddr, mac: Mac) -> Result<()> {
        let message = match ip {
            // As a request, which is the form that every station heeds (RFC 5227 3).
            IpAddr::V4(ip) => Discovery::Solicitation {
                mac,
                ends: Ends::V4(ip, ip),
            },
            IpAddr::V6(ip) => {
                Discovery::answer(mac, Ends::V6(ip, Ipv6Addr::UNSPECIFIED), Mac::BROADCAST)
            }
        };
        let holder = &self.segment.pair.holder.name;
        (self.socket.send(message)).with_context(|| format!("cannot send on {holder}"))?;
        let vteps = self.vteps(USUAL_FLOOD_LIST)?;
        self.tunnels.send(self.segment, message, &vteps)
    }

    /// `is_deciding` says that the address is taken if nobody answers.
    pub fn ask(&mut self, ip: IpAddr, reach: &Reach, is_deciding: bool) -> Result<()> {
        let probe = Discovery::probe(self.segment.holder_mac, ip);
        if let Reach::Vteps(vteps) = reach {
            return self.tunnels.send(self.segment, probe, vteps);
        }
        let mut vteps = self.vteps(if is_deciding {
            FRESH_FLOOD_LIST
        } else {
            USUAL_FLOOD_LIST
        })?;
        // Our own bridge answers for nobody only if the question comes from its VXLAN device.
        let loopback = match vteps.first() {
            Some(IpAddr::V6(_)) => Ipv6Addr::LOCALHOST.into(),
            _ => Ipv4Addr::LOCALHOST.into(),
        };
        vteps.push(self.segment.devices.local.unwrap_or(loopback));
        self.tunnels.send(self.segment, probe, &vteps)
    }

    fn vteps(&mut self, max_age: Duration) -> Result<Vec<IpAddr>> {
        (self.tunnels).vteps(self.segment, max_age, self.pass.now, self.pass.addresses)
    }
}

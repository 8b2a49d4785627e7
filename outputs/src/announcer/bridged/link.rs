//! The ARP and ND that evpulse itself sends for a VIP. The kernel sends the answers.

use std::net::{IpAddr, Ipv6Addr};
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
        self.flood(message, message, USUAL_FLOOD_LIST)
    }

    /// `is_deciding` says that the address is taken if nobody answers.
    pub fn ask(&mut self, ip: IpAddr, reach: &Reach, is_deciding: bool) -> Result<()> {
        let mac = self.segment.holder_mac;
        let remote = Discovery::probe(mac, ip);
        let local = match ip {
            IpAddr::V4(_) => remote,
            // Our own bridge would answer one from an address.
            IpAddr::V6(ip) => Discovery::Solicitation {
                mac,
                ends: Ends::V6(Ipv6Addr::UNSPECIFIED, ip),
            },
        };
        match reach {
            Reach::Vteps(vteps) => self.tunnels.send(self.segment, remote, vteps),
            Reach::Everywhere if is_deciding => self.flood(local, remote, FRESH_FLOOD_LIST),
            Reach::Everywhere => self.flood(local, remote, USUAL_FLOOD_LIST),
        }
    }

    fn flood(&mut self, local: Discovery, remote: Discovery, max_age: Duration) -> Result<()> {
        let (segment, holder) = (self.segment, &self.segment.pair.holder.name);
        (self.socket.send(local)).with_context(|| format!("cannot send on {holder}"))?;
        let vteps = (self.tunnels).vteps(segment, max_age, self.pass.now, self.pass.addresses)?;
        self.tunnels.send(segment, remote, &vteps)
    }
}

//! A capture of the underlay, which must never carry a tenant's packet outside VXLAN.

use std::net::{IpAddr, UdpSocket};

use anyhow::{Result, ensure};
use etherparse::{LaxNetSlice, LaxSlicedPacket};
use evpulse_lab::{Family, Lab, Wire, plan};
use evpulse_tests::tap_uplink;

pub struct Underlay {
    /// One for each host.
    wires: Vec<Wire>,
    has_default_routes: bool,
}

impl Underlay {
    /// With `default_routes`, a packet that gets into a host's main table leaves by the uplink.
    pub fn capture(lab: &Lab, default_routes: bool) -> Result<Self> {
        for host in lab.hosts().iter().filter(|_| default_routes) {
            let [_, spine] = plan::uplink_ips(Family::V4, host.number(), 0);
            host.netns().ip(&format!(
                "route add default via {spine}
                 address add fe80::2/64 dev eth0 nodad
                 neighbour add fe80::1 lladdr 02:00:00:00:ff:ff dev eth0
                 route add default via fe80::1 dev eth0"
            ))?;
        }
        let wires = lab.hosts().iter().map(|it| tap_uplink(lab, it.number()));
        Ok(Self {
            wires: wires.collect::<Result<_>>()?,
            has_default_routes: default_routes,
        })
    }

    /// Fails if a bare packet of a tenant has gone by since the last call.
    pub fn ensure_clean(&self) -> Result<()> {
        for wire in &self.wires {
            let frames = wire.frames()?;
            let bare: Vec<_> = frames.iter().filter_map(|it| bare_packet(it)).collect();
            ensure!(bare.is_empty(), "the underlay has carried {bare:?}");
        }
        Ok(())
    }

    /// As `ensure_clean`, and then shows that the capture would have seen a packet that left a VRF.
    pub fn finish(&self, lab: &Lab) -> Result<()> {
        self.ensure_clean()?;
        for family in Family::BOTH.into_iter().filter(|_| self.has_default_routes) {
            // No subnet holds it, so the main table has only the default route for it.
            let to = plan::vip(family, 200);
            let any = if to.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
            let send = || Ok(UdpSocket::bind(any)?.send_to(b"bare", (to, 9))?);
            lab.host(1).netns().enter(send)?;
            let is_ours = |frame: &[u8]| bare_packet(frame).filter(|ips| ips[1] == to);
            self.wires[0].wait_frame("the bare packet", is_ours)?;
        }
        Ok(())
    }
}

/// The outermost source and destination, if either is a tenant's.
fn bare_packet(frame: &[u8]) -> Option<[IpAddr; 2]> {
    let ips: [IpAddr; 2] = match LaxSlicedPacket::from_ethernet(frame).ok()?.net? {
        LaxNetSlice::Ipv4(ip) => [ip.header().source(), ip.header().destination()].map(Into::into),
        LaxNetSlice::Ipv6(ip) => [ip.header().source(), ip.header().destination()].map(Into::into),
        LaxNetSlice::Arp(_) => return None,
    };
    // The underlay has no global IPv6 address.
    let is_tenants = |ip: &IpAddr| match ip {
        IpAddr::V4(ip) => matches!(ip.octets(), [198, 18 | 19, ..] | [203, 0, 113, _]),
        IpAddr::V6(ip) => ip.segments()[0] == 0x2001,
    };
    ips.iter().any(is_tenants).then_some(ips)
}

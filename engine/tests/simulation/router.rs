//! The routed part of the fabric: routes, and what routers do to frames.

use std::net::IpAddr;

use evpulse_engine::packet::{Frame, destination};
use evpulse_engine::{L3vni, Mac, NextHop, Path, RouteMatch, Vni};

use crate::network::{Arrival, Backend, Network, SOURCE, carried, carried_in, vtep};

pub const L3VNI: Vni = match Vni::new(5000) {
    Ok(vni) => vni,
    Err(_) => unreachable!(),
};
pub const GATEWAY: Mac = Mac([2, 0, 0, 0, 0xff, 0xfe]);

pub const fn router_mac(host: u8) -> Mac {
    Mac([2, 0xaa, 0, 0, 0, host])
}

/// Host 4 takes its packets in a VNI of its own.
fn next_hop(host: u8) -> NextHop {
    NextHop {
        vtep: vtep(host),
        router_mac: router_mac(host),
        vni: Vni::new(L3VNI.get() + u32::from(host == 4)).expect("a small number"),
    }
}

pub fn own_end(vni: Vni) -> L3vni {
    L3vni {
        vni,
        router_mac: router_mac(1),
        udp_port: 4789,
        local: Some(vtep(1)),
    }
}

impl Backend {
    /// One in another subnet, behind a route of this length.
    pub fn behind_route(number: u16, host: u8, prefix_len: u8) -> Self {
        Self {
            prefix_len: Some(prefix_len),
            ..Self::new(number, host)
        }
    }
}

impl Network {
    pub fn longest_match(&self, backend: &Backend) -> RouteMatch {
        let (prefix_len, hosts) = match (backend.prefix_len, &self.default_route) {
            (None, _) => return RouteMatch::OwnVni,
            (Some(length), _) if backend.routed => (length, &backend.hosts),
            (_, Some(hosts)) => (0, hosts),
            (_, None) => return RouteMatch::NoRoute,
        };
        RouteMatch::Routed(match hosts[..] {
            [1] => Path::Forwarded {
                prefix_len,
                gateway: GATEWAY,
                interface: 7,
            },
            _ => Path::Routed {
                prefix_len,
                gateway: GATEWAY,
                next_hops: hosts.iter().map(|&host| next_hop(host)).collect(),
            },
        })
    }

    /// A frame of the prober as its backend gets it, or `None` if no router takes it. `tunnel` is
    /// its VTEP and VNI, unless it went by the monitor port.
    pub fn routed(&self, frame: &[u8], tunnel: Option<(IpAddr, Vni)>) -> Option<Vec<u8>> {
        let place = destination(frame).and_then(|ip| self.place_of(ip));
        let backend = place.map(|place| &self.backends[place]);
        let Some(backend) = backend.filter(|it| it.prefix_len.is_some()) else {
            return Some(frame.to_vec());
        };
        let macs = match tunnel {
            None => [GATEWAY.0, SOURCE.mac.0],
            Some(tunnel) => {
                let hop = (2..=4)
                    .map(next_hop)
                    .find(|it| (it.vtep, it.vni) == tunnel)?;
                [hop.router_mac.0, router_mac(1).0]
            }
        };
        let packet = frame.strip_prefix(macs.as_flattened())?;
        Some([&backend.mac.0, &SOURCE.mac.0, packet].concat())
    }

    /// A frame of the backend at `place`, as it comes from `host`.
    pub fn returned(&self, place: usize, mut frame: Frame, host: u8) -> Arrival {
        if self.backends[place].prefix_len.is_none() {
            return carried(frame, host);
        }
        match host {
            1 => frame.set_macs(GATEWAY, SOURCE.mac),
            _ => frame.set_macs(router_mac(host), router_mac(1)),
        }
        carried_in(self.l3vni, frame, host)
    }
}

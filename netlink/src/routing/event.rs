//! The kernel's events that bear on the routing tables that are followed.

use std::net::IpAddr;

use evpulse_engine::Mac;

use super::Scope;
use crate::wire::{
    Address, Device, Entry, Message, Nexthop, RTM_DELNEXTHOP, RTM_NEWNEXTHOP, Route, route_table,
};

#[derive(Clone)]
pub(crate) enum RoutingEvent {
    /// With the flags of its netlink header.
    NewRoute(Route, u16),
    DeletedRoute(Route),
    NewNexthop(Nexthop),
    DeletedNexthop(u32),
    /// A neighbour of an `external` VXLAN device has this MAC, or none.
    Router {
        device: u32,
        ip: IpAddr,
        mac: Option<Mac>,
    },
    /// A device is down, without carrier or gone, or has lost this IPv4 address.
    Impaired {
        device: u32,
        address: Option<IpAddr>,
    },
    /// A device is up, or has gained an IPv4 address.
    Restored {
        device: u32,
    },
}

impl RoutingEvent {
    /// Whether a dump that ran meanwhile may have left something out.
    pub fn disturbs_dumps(&self) -> bool {
        matches!(
            self,
            Self::DeletedRoute(_) | Self::DeletedNexthop(_) | Self::Router { .. }
        )
    }

    /// It parses nothing for a host that has no L3VNI, and no route of another table.
    pub fn parse(message: Message, scope: &Scope) -> Option<Self> {
        let Message { kind, payload, .. } = message;
        if scope.tables.is_empty() {
            return None;
        }
        let family = i32::from(*payload.first()?);
        let route = || {
            route_table(payload).filter(|table| scope.tables.contains(table))?;
            Route::parse(payload)
        };
        let nexthop = || Nexthop::parse(payload).filter(|nexthop| !nexthop.is_fdb);
        Some(match kind {
            libc::RTM_NEWROUTE => Self::NewRoute(route()?, message.flags()),
            libc::RTM_DELROUTE => Self::DeletedRoute(route()?),
            RTM_NEWNEXTHOP => Self::NewNexthop(nexthop()?),
            RTM_DELNEXTHOP => Self::DeletedNexthop(nexthop()?.id),
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH if !scope.tunnels.is_empty() => {
                let entry = Entry::parse(payload)?;
                let is_router = !entry.is_fdb && scope.tunnels.contains(&entry.device);
                Self::Router {
                    device: entry.device,
                    ip: entry.ip.filter(|_| is_router)?,
                    mac: entry.resolved().filter(|_| kind == libc::RTM_NEWNEIGH),
                }
            }
            // A bridge tells of its ports with the same messages.
            libc::RTM_NEWLINK | libc::RTM_DELLINK if family == libc::AF_UNSPEC => {
                let link = Device::parse(payload)?;
                let (device, address) = (link.index, None);
                match kind == libc::RTM_NEWLINK && link.up && link.carrier {
                    true => Self::Restored { device },
                    false => Self::Impaired { device, address },
                }
            }
            libc::RTM_NEWADDR if family == libc::AF_INET => Self::Restored {
                device: Address::parse(payload)?.device,
            },
            libc::RTM_DELADDR if family == libc::AF_INET => {
                let Address { device, ip, .. } = Address::parse(payload)?;
                let address = Some(ip);
                Self::Impaired { device, address }
            }
            _ => return None,
        })
    }
}

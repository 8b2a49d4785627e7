//! Netlink messages in and out.
//!
//! Requests are built with netlink-packet-route. Replies and events are read in place instead: its
//! parser allocates for each attribute, knows no nexthop objects, and rejects a whole message for
//! one attribute that a newer kernel has changed.

mod attributes;
mod link;
mod neighbour;
mod route;
mod socket;

pub(crate) use link::{Address, Device, Kind, Vlans, Vxlan, link_message};
pub(crate) use neighbour::{Entry, Selector, Target};
pub(crate) use route::{Gateway, Nexthop, RTM_DELNEXTHOP, RTM_NEWNEXTHOP, RouteEntry};
pub(crate) use socket::{Listener, Message, Socket};

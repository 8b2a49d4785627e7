//! The kernel's view of an EVPN fabric, and the probe source's place in it.
//!
//! [`Follower`] keeps a [`View`] current from netlink events. [`Kernel`] writes the monitor port and
//! the source's rows, and looks up routes in the underlay. Whatever can wait on the kernel's
//! routing lock runs on a netlink thread, so the caller's runtime never does.

mod address_tables;
mod change;
mod error;
mod follower;
mod host_devices;
mod host_routes;
mod kernel;
mod own_route;
mod owner;
mod requests;
mod routing;
mod snat;
mod thread;
mod topology;
mod uplink;
mod view;
mod vip;
mod vni_devices;
mod wire;

pub use address_tables::{AddressTables, Neighbour};
pub use error::{Error, Result};
pub use follower::{Follower, Update};
pub use host_devices::{DeviceEvents, DomainError, Domains, HostDevices, RoutingDomain};
pub use host_routes::{HostRoutes, Reachability};
pub use kernel::Kernel;
pub use owner::port_name;
pub use snat::{SnatHolder, SnatRow, SnatRows};
pub use view::View;
pub use vip::{
    BRIDGE_PORT_PREFIX, HOLDER_MAC_PREFIX, Listeners, Listing, MacPlace, Segment, Sight,
    VipAddress, VipDevice, VipDevices, VipPlace, VipRows, VipSighting,
};
#[doc(hidden)]
pub use wire::framing;

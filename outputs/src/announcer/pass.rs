//! What each mode is given in one pass over the orders.

use std::sync::Arc;

use evpulse_engine::vip::{VipId, VipOrder};
use evpulse_engine::{Tenant, Time};
use evpulse_netlink::{HostDevices, RoutingDomain, VipDevice};

use super::addresses::Addresses;

pub struct Pass<'a> {
    pub now: Time,
    pub devices: &'a HostDevices,
    /// Whether `devices` has been read again since the last pass.
    pub devices_changed: bool,
    pub addresses: &'a mut Addresses,
}

/// A tenant whose devices are in place.
pub struct TenantOrders<'a> {
    pub tenant: &'a Arc<Tenant>,
    pub domain: RoutingDomain,
    pub device: VipDevice,
    pub orders: Vec<(&'a VipId, &'a VipOrder)>,
}

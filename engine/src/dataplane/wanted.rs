//! What the node asks of a tenant's source, and what the filter must do for that.

use super::SourceEntry;
use super::uplinks::Uplinks;
use crate::{L3vni, Receive, Routing, SendMode, Source, TenantName, Vni, VniDevices};

/// A source that this host should advertise.
#[derive(Clone, Debug, PartialEq)]
pub struct WantedSource {
    pub tenant: TenantName,
    pub source: Source,
    pub l3vni: Option<Vni>,
    pub send: SendMode,
    pub udp_port: Option<u16>,
    pub any_vtep: bool,
    pub replies_per_second: u32,
    /// Whether any of the tenant's checks carries data.
    pub carries_data: bool,
}

impl WantedSource {
    /// Whether it leaves the kernel's VXLAN device nothing to carry, as it must where Open vSwitch
    /// has the fabric's port. Its ARP and neighbour discovery then go the way of its probes.
    pub(super) fn is_own_vtep(&self) -> bool {
        self.send == SendMode::Direct && self.udp_port.is_some()
    }

    /// Why nothing from the fabric can reach it, if that is so.
    pub(super) fn receive_problem(
        &self,
        devices: &VniDevices,
        uplinks: &Uplinks,
    ) -> Option<String> {
        let port = self.udp_port.filter(|&port| port != devices.udp_port)?;
        (self.is_own_vtep() && uplinks.receive() == Receive::Port).then(|| {
            format!(
                "{} does not listen on UDP port {port}, so replies need the XDP filter, which is not \
                 on every uplink; see dataplane.interfaces and dataplane.xdp_mode",
                devices.vxlan.name
            )
        })
    }

    pub(super) fn entry(&self, devices: &VniDevices) -> SourceEntry {
        let routed = devices.routing.as_ref().map(|Routing { l3vni, .. }| L3vni {
            udp_port: self.udp_port.unwrap_or(l3vni.udp_port),
            ..*l3vni
        });
        SourceEntry {
            routed,
            source: self.source,
            udp_port: self.udp_port.unwrap_or(devices.udp_port),
            replies_per_second: self.replies_per_second,
            discovery: self.is_own_vtep(),
            carries_data: self.carries_data,
        }
    }
}

//! Which tenant a routed frame is for.
//!
//! All that is routed to this host in an L3VNI comes to one MAC, and several tenants may share the
//! L3VNI. So a source is known there by its address.

use std::net::IpAddr;

use super::origin::Carrier;
use crate::message::TenantSettings;
use crate::{Map, Source, Vni};

#[derive(Default)]
pub struct RoutedSources {
    by_tenant: Map<Vni, (Vni, Source)>,
    /// The tenant, by L3VNI and address.
    tenants: Map<(Vni, IpAddr), Vni>,
}

impl RoutedSources {
    pub fn set(&mut self, tenant: Vni, settings: Option<&TenantSettings>) {
        if let Some((l3vni, source)) = self.by_tenant.remove(&tenant) {
            for key in source.ips().map(|ip| (l3vni, ip)) {
                // A reload may have given the address to another tenant already.
                if self.tenants.get(&key) == Some(&tenant) {
                    self.tenants.remove(&key);
                }
            }
        }
        if let Some((l3vni, source)) = settings.and_then(|it| Some((it.l3vni?.vni, it.source))) {
            self.by_tenant.insert(tenant, (l3vni, source));
            (self.tenants).extend(source.ips().map(|ip| ((l3vni, ip), tenant)));
        }
    }

    /// The tenant of a packet that came in `vni` and goes `to` an address, and which of its VNIs that is.
    #[inline]
    pub fn tenant_of(&self, vni: Vni, to: impl FnOnce() -> Option<IpAddr>) -> (Vni, Carrier) {
        let routed = (!self.tenants.is_empty()).then(to).flatten();
        match routed.and_then(|to| self.tenants.get(&(vni, to))) {
            Some(&tenant) => (tenant, Carrier::L3vni),
            None => (vni, Carrier::L2vni),
        }
    }
}

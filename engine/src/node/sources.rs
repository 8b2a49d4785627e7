//! Which sources this host should advertise.

use std::collections::BTreeMap;

use crate::dataplane::WantedSource;
use crate::{Map, Tenant, TenantName, Vni};

/// The filter lets through this many times the replies that a tenant's probes should bring, which
/// covers retries, several paths and checks brought forward.
const REPLY_HEADROOM: u32 = 4;
const LEAST_REPLY_RATE: u32 = 1000;

/// `None` if the tenant has no source on this host.
pub(super) fn wanted(tenant: &Tenant, probe_rate: u64, max_rate: u32) -> Option<WantedSource> {
    let rate = u32::try_from(probe_rate).map_or(max_rate, |rate| rate.min(max_rate));
    Some(WantedSource {
        tenant: tenant.name.clone(),
        source: tenant.source?,
        send: tenant.send,
        udp_port: tenant.udp_port,
        any_vtep: tenant.any_vtep,
        replies_per_second: LEAST_REPLY_RATE.saturating_add(rate.saturating_mul(REPLY_HEADROOM)),
    })
}

/// The VNI in which each tenant was last given a source.
#[derive(Default)]
pub(super) struct SourceVnis(Map<TenantName, Vni>);

impl SourceVnis {
    /// Turns changes by tenant into changes by VNI. Two tenants may have swapped their VNIs.
    pub fn by_vni(
        &mut self,
        changes: Vec<(TenantName, Option<(Vni, WantedSource)>)>,
    ) -> BTreeMap<Vni, Option<WantedSource>> {
        let left = changes.iter().filter_map(|it| self.0.remove(&it.0));
        let mut by_vni: BTreeMap<_, _> = left.map(|vni| (vni, None)).collect();
        for (tenant, wanted) in changes {
            if let Some((vni, wanted)) = wanted {
                self.0.insert(tenant, vni);
                by_vni.insert(vni, Some(wanted));
            }
        }
        by_vni
    }
}

//! Where each tenant with an announced address is routed, and its veth pair there.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use evpulse_engine::vip::VipMode;
use evpulse_engine::{TenantName, Vni};
use evpulse_netlink::{HostDevices, RoutingDomain, VipDevice, VipDevices};

use super::addresses::Addresses;
use super::orders::Orders;
use crate::known_vrfs::KnownVrfs;

/// Adding or deleting a device takes the kernel milliseconds. The rest wait for the next pass, so that
/// renewals do not wait for them.
const TIME_FOR_DEVICES: Duration = Duration::from_millis(100);

pub struct Site {
    pub domain: RoutingDomain,
    pub device: VipDevice,
    pub vtep: Option<IpAddr>,
    /// Why the tenant's own devices carry no packets now.
    pub fault: Option<String>,
}

#[derive(Default)]
pub struct Sites {
    vrfs: KnownVrfs,
    /// A tenant that has not had its turn is not here.
    sites: BTreeMap<TenantName, Result<Site, String>>,
    /// The VNIs of this daemon's pairs that no tenant needs.
    unneeded: BTreeSet<Vni>,
    /// Whether a change failed, or was put off.
    is_unfinished: bool,
}

impl Sites {
    pub fn get(&self, tenant: &TenantName) -> Option<&Result<Site, String>> {
        self.sites.get(tenant)
    }

    pub fn is_unfinished(&self) -> bool {
        self.is_unfinished
    }

    pub fn has_unneeded(&self) -> bool {
        !self.unneeded.is_empty()
    }

    /// Makes and repairs the pairs, and says whether that changed the host's devices.
    pub fn update(
        &mut self,
        orders: &Orders,
        devices: &HostDevices,
        kernel: &mut Addresses,
    ) -> Result<bool> {
        let (domains, pairs, start) = (devices.domains(), VipDevices::new(devices), Instant::now());
        self.unneeded = kernel
            .with_rows(|it| Ok(it.owned(&pairs)))?
            .into_iter()
            .collect();
        self.sites.clear();
        self.is_unfinished = false;
        let mut has_changed = false;
        let tenants = BTreeMap::from_iter(orders.iter().map(|it| (&it.0.tenant, &it.1.tenant)));
        for (name, tenant) in tenants {
            let domain = match self.vrfs.domain(tenant, &domains) {
                Ok(domain) => domain,
                Err(cause) => {
                    self.sites.insert(name.clone(), Err(cause.to_string()));
                    continue;
                }
            };
            let has_pair = self.unneeded.remove(&tenant.vni);
            if !has_pair && has_changed && start.elapsed() > TIME_FOR_DEVICES {
                self.is_unfinished = true;
                continue;
            }
            let mode = VipMode::of(tenant);
            let ensured =
                kernel.with_rows(|it| it.ensure_device(tenant.vni, mode, &domain, &pairs));
            self.is_unfinished |= ensured.is_err();
            has_changed |= matches!(ensured, Ok((_, true)));
            let own = domains.devices(tenant);
            let site = ensured.map(|(device, _)| Site {
                domain,
                device,
                vtep: own.as_ref().ok().and_then(|it| {
                    it.routing
                        .as_ref()
                        .map_or(it.local, |routing| routing.l3vni.local)
                }),
                fault: own.err().map(|it| it.to_string()),
            });
            self.sites
                .insert(name.clone(), site.map_err(|it| it.to_string()));
        }
        Ok(has_changed)
    }

    /// Deletes the pairs that no tenant needs, once they have no address. It says whether more are due.
    pub fn remove_unneeded(
        &mut self,
        devices: &HostDevices,
        kernel: &mut Addresses,
    ) -> Result<bool> {
        if self.unneeded.is_empty() {
            return Ok(false);
        }
        let (pairs, start) = (VipDevices::new(devices), Instant::now());
        for vni in self.unneeded.clone() {
            if start.elapsed() > TIME_FOR_DEVICES {
                return Ok(true);
            }
            if !pairs.ends(vni).any(|it| kernel.has_any_on(it)) {
                kernel.with_rows(|it| it.remove_device(vni, &pairs))?;
                self.unneeded.remove(&vni);
            }
        }
        Ok(false)
    }
}

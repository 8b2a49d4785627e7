//! The tenants, pools and drains that this host has been given.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::drains::FleetDrains;
use crate::{ConfigChange, Drained, Listing, Map, Origin, Pool, PoolName, Tenant, TenantName, Vni};

#[derive(Default)]
pub(super) struct DesiredState {
    tenants: BTreeMap<TenantName, (Arc<Tenant>, Listing)>,
    tenants_by_vni: Map<Vni, TenantName>,
    pools: Map<PoolName, (Arc<Pool>, Listing)>,
    drains: Map<PoolName, Drained>,
    pub fleet_drains: FleetDrains,
    is_host_drained: bool,
}

/// What a change concerns.
pub(super) enum Changed {
    Tenant(TenantName),
    /// Its definition or its drains.
    Pool(PoolName),
    FleetDrains,
    HostDrain,
}

impl DesiredState {
    pub fn apply(&mut self, change: ConfigChange) -> Changed {
        match change {
            ConfigChange::PutTenant(tenant, listing) => {
                let name = tenant.name.clone();
                self.remove_tenant(&name);
                self.tenants_by_vni.insert(tenant.vni, name.clone());
                self.tenants.insert(name.clone(), (tenant, listing));
                Changed::Tenant(name)
            }
            ConfigChange::RemoveTenant(name) => {
                self.remove_tenant(&name);
                Changed::Tenant(name)
            }
            ConfigChange::PutPool(pool, listing) => {
                let name = pool.name.clone();
                self.pools.insert(name.clone(), (pool, listing));
                Changed::Pool(name)
            }
            ConfigChange::RemovePool(name) => {
                self.pools.remove(&name);
                Changed::Pool(name)
            }
            ConfigChange::SetDrains(name, drained) => {
                match drained.is_empty() {
                    true => self.drains.remove(&name),
                    false => self.drains.insert(name.clone(), drained),
                };
                Changed::Pool(name)
            }
            ConfigChange::InheritFleetDrains(drains) => {
                self.fleet_drains.inherit(drains);
                Changed::FleetDrains
            }
            ConfigChange::SetHostDrained(is_drained) => {
                self.is_host_drained = is_drained;
                Changed::HostDrain
            }
        }
    }

    pub fn is_host_drained(&self) -> bool {
        self.is_host_drained
    }

    fn remove_tenant(&mut self, name: &TenantName) {
        // Another tenant may have taken its VNI earlier in the same batch.
        if let Some((old, _)) = self.tenants.remove(name)
            && self.tenants_by_vni.get(&old.vni) == Some(name)
        {
            self.tenants_by_vni.remove(&old.vni);
        }
    }

    pub fn tenant(&self, name: &str) -> Option<&Arc<Tenant>> {
        self.tenants.get(name).map(|it| &it.0)
    }

    pub fn tenant_with_vni(&self, vni: Vni) -> Option<&Arc<Tenant>> {
        self.tenant(self.tenants_by_vni.get(&vni)?)
    }

    pub fn tenants(&self) -> impl Iterator<Item = &Arc<Tenant>> {
        self.tenants.values().map(|it| &it.0)
    }

    /// In the order of the status.
    pub fn listed_tenants(&self) -> Vec<&Arc<Tenant>> {
        let mut tenants: Vec<_> = self.tenants.values().collect();
        tenants.sort_by_key(|it| it.1);
        tenants.into_iter().map(|it| &it.0).collect()
    }

    pub fn pool(&self, name: &str) -> Option<(&Arc<Pool>, Listing)> {
        self.pools.get(name).map(|it| (&it.0, it.1))
    }

    /// The pool as this host declares it to the fleet: any that the fleet did not give it.
    pub fn own_pool(&self, name: &str) -> Option<&Arc<Pool>> {
        let (pool, listing) = self.pool(name)?;
        (listing.origin != Origin::Fleet).then_some(pool)
    }

    pub fn pools(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.pools.values().map(|it| &it.0)
    }

    pub fn drains(&self, pool: &str) -> Option<&Drained> {
        self.drains.get(pool)
    }

    /// The names of all pools, and of those that only have drains.
    pub fn pool_names(&self) -> BTreeSet<PoolName> {
        self.pools
            .keys()
            .chain(self.drains.keys())
            .cloned()
            .collect()
    }
}

//! Keeps up to date what the view derives from routes, and says which tenants a change concerns.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use evpulse_engine::{FabricChange, Family, Prefix, Vni, Vteps};

use super::View;
use super::routes::Domain;
use crate::change::Changes;
use crate::routing::{RoutingEvent, RoutingTables, Scope};
use crate::vni_devices::VniIndex;
use crate::wire::{Kind, MAIN_TABLE, Nexthop};

impl View {
    pub(super) fn l3vni(&self, vni: Vni) -> Option<Vni> {
        self.watched.get(&vni).copied().flatten()
    }

    pub(crate) fn scope(&self) -> &Scope {
        &self.scope
    }

    pub(crate) fn apply(&mut self, event: RoutingEvent) {
        self.routing.apply(event);
    }

    pub(crate) fn install(&mut self, read: RoutingTables) {
        self.routing.install(read);
    }

    pub(crate) fn take_doubted_tables(&mut self) -> Option<BTreeSet<u32>> {
        self.routing.take_doubted()
    }

    /// Whether a nexthop object is known to lead only into VNIs, as it was and as it is now.
    pub(crate) fn is_overlay(&self, nexthop: &Nexthop) -> bool {
        let leads_into_vnis = |it: &Nexthop| {
            let mut hops = self.routing.hops_of(it);
            (it.members.iter()).all(|&id| self.routing.nexthop(id).is_some())
                && hops.all(|hop| self.overlay.contains(&hop.device))
        };
        leads_into_vnis(nexthop) && self.routing.nexthop(nexthop.id).is_none_or(leads_into_vnis)
    }

    /// Finds the tables to follow, once the tenants have their devices.
    pub(super) fn place_routes(&mut self) {
        self.scope = Scope::default();
        let devices = (self.tenants.values()).filter_map(|it| it.site.devices.as_ref().ok());
        for devices in devices {
            let table = devices.routing.as_ref().map(|routing| routing.table);
            self.scope.tables.extend(table);
            if devices.is_l3vni() && devices.external {
                self.scope.tunnels.insert(devices.vxlan.index);
            }
        }
        self.routing.restrict(&self.scope);
        self.overlay = match self.scope.tables.is_empty() {
            true => BTreeSet::new(),
            false => VniIndex::new(&self.topology).overlay(),
        };
        let domains = self.find_domains();
        let changed = (domains.iter()).filter(|&(table, it)| self.domains.get(table) != Some(it));
        (self.changed_tables).extend(changed.map(|(&table, _)| table));
        self.domains = domains;
        self.routed_changed = true;
    }

    fn find_domains(&self) -> BTreeMap<u32, Domain> {
        let (topology, tables) = (&self.topology, self.scope.tables.iter());
        let mut domains: BTreeMap<u32, Domain> = tables.map(|&id| (id, <_>::default())).collect();
        for device in topology.all().filter(|device| device.up) {
            let table = topology.table(device);
            let is_tenants = table != MAIN_TABLE || self.overlay.contains(&device.index);
            if let Some(domain) = domains.get_mut(&table)
                && is_tenants
                && !matches!(device.kind, Kind::Vrf { .. } | Kind::Vxlan(_))
            {
                domain.interfaces.insert(device.index);
            }
        }
        for address in topology.addresses.iter().filter(|it| it.is_global) {
            let device = topology.devices.get(&address.device);
            if let Some(domain) = device.and_then(|it| domains.get_mut(&topology.table(it))) {
                domain.addresses.insert(address.ip, address.device);
            }
        }
        domains
    }

    /// Tells of a change to a VNI's rows. The rows of an L3VNI say where its routes lead.
    pub(super) fn tell(&mut self, vni: Vni, change: FabricChange, changes: &mut Changes) {
        if self.watched.contains_key(&vni) {
            changes.push(change);
        }
        if self.l3vnis.contains(&vni) {
            self.changed_l3vnis.insert(vni);
        }
    }

    /// Call it after the rows have settled.
    pub(super) fn settle_routes(&mut self, changes: &mut Changes) {
        if self.l3vnis.is_empty() {
            return;
        }
        let (mut effects, with_other_hops) = self.routing.settle();
        effects.tables.append(&mut self.changed_tables);
        let changed_l3vnis = mem::take(&mut self.changed_l3vnis);
        let has_new_devices = mem::take(&mut self.routed_changed);
        let is_quiet = effects.prefixes.is_empty() && effects.tables.is_empty();
        if is_quiet && with_other_hops.is_empty() && changed_l3vnis.is_empty() && !has_new_devices {
            return;
        }
        let mut vteps_of_l3vni: BTreeMap<Vni, Vteps> = BTreeMap::new();
        let mut updates = Vec::new();
        for (&vni, l3vni) in &self.watched {
            let (Some(l3vni), Some(tenant)) = (*l3vni, self.tenants.get(&vni)) else {
                continue;
            };
            let Some(routed) = self.routed(vni) else {
                if tenant.l3_vteps.is_some() {
                    changes.push(FabricChange::Devices(vni));
                    updates.push((vni, None));
                }
                continue;
            };
            let table = routed.routing.table;
            let all_changed = effects.tables.contains(&table) || changed_l3vnis.contains(&l3vni);
            if tenant.l3_vteps.is_none() {
                changes.push(FabricChange::Devices(vni));
            } else if all_changed {
                for family in [Family::V4, Family::V6] {
                    changes.push(FabricChange::Route(vni, Prefix::all(family)));
                }
            } else {
                let prefixes = effects.prefixes.iter().filter(|(id, _)| *id == table);
                prefixes.for_each(|&(_, prefix)| changes.push(FabricChange::Route(vni, prefix)));
            }
            let routes_name_vteps = !self.scope.tunnels.is_empty();
            if tenant.l3_vteps.is_none()
                || all_changed
                || has_new_devices
                || routes_name_vteps && with_other_hops.contains(&table)
            {
                let vteps = vteps_of_l3vni.entry(l3vni);
                let vteps = vteps.or_insert_with(|| routed.vteps().into_iter().collect());
                if tenant.l3_vteps.as_ref() != Some(vteps) {
                    changes.push(FabricChange::Vteps(vni));
                    updates.push((vni, Some(vteps.clone())));
                }
            }
        }
        for (vni, vteps) in updates {
            self.tenants.entry(vni).and_modify(|it| it.l3_vteps = vteps);
        }
    }
}

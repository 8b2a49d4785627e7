//! Applies topologies, events and dumps to the view, and says what changed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;

use evpulse_engine::{DevicesError, FabricChange, Mac, Vni, VniDevices, Vteps};

use super::site::{Site, Sites};
use super::{Key, Nexthops, Rows, Table, Tenant, View};
use crate::change::Changes;
use crate::owner::Owner;
use crate::topology::Topology;
use crate::vni_devices::RowSelectors;
use crate::wire::{Entry, Nexthop, Selector};

/// How far the dump of a VNI's rows has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reading {
    Wanted,
    Running,
    Done,
}

impl Table {
    fn fdb(devices: &VniDevices) -> [Self; 2] {
        let bridge = Self::Bridge {
            index: devices.bridge.index,
            vlan: devices.vlan,
        };
        let vxlan = Self::Vxlan {
            index: devices.vxlan.index,
            vni: devices.external.then_some(devices.vni.get()),
        };
        [bridge, vxlan]
    }

    fn neighbours(devices: &VniDevices) -> Option<Self> {
        let index = devices.svi.as_ref()?.index;
        Some(Self::Neighbours { index })
    }

    fn of(entry: &Entry) -> Option<(Self, Key)> {
        let index = entry.device;
        if !entry.is_fdb {
            return Some((Self::Neighbours { index }, Key::Neighbour(entry.ip?)));
        }
        let (mac, vlan, vni) = (entry.mac?, entry.vlan, entry.source_vni);
        match entry.master {
            // Older kernels follow each event of a VXLAN device with a copy that names no VTEP.
            None if entry.target().is_none() => None,
            None if mac == Mac::ZERO => Some((Self::Vxlan { index, vni }, Key::Flood(entry.ip?))),
            _ if !mac.is_unicast() => None,
            None => Some((Self::Vxlan { index, vni }, Key::Tunnelled(mac))),
            Some(index) => Some((Self::Bridge { index, vlan }, Key::Bridged(mac))),
        }
    }
}

impl Tenant {
    fn new(site: Site) -> Self {
        Self {
            reading: match site.devices {
                Ok(_) => Reading::Wanted,
                Err(_) => Reading::Done,
            },
            site,
            rows: Rows::default(),
            loaded: false,
            flood_list: Vteps::default(),
            known_vteps: Vteps::default(),
            l3_vteps: None,
        }
    }

    fn move_to(&mut self, site: Site) {
        match (&self.site.devices, &site.devices) {
            (Ok(old), Ok(new)) if Table::fdb(old) == Table::fdb(new) => {
                if Table::neighbours(old) != Table::neighbours(new) {
                    self.reading = Reading::Wanted;
                }
                if old.routing != new.routing {
                    self.l3_vteps = None;
                }
                self.site = site;
            }
            _ => *self = Self::new(site),
        }
    }
}

impl View {
    pub(crate) fn new(owner: Owner, topology: Topology) -> Self {
        Self {
            owner,
            topology,
            tenants: BTreeMap::new(),
            tables: HashMap::new(),
            nexthops: Nexthops::default(),
            nexthops_changed: false,
            rows_changed: false,
            wants_reading: false,
            watched: BTreeMap::new(),
            l3vnis: BTreeSet::new(),
            scope: <_>::default(),
            routing: <_>::default(),
            domains: BTreeMap::new(),
            overlay: BTreeSet::new(),
            changed_tables: BTreeSet::new(),
            changed_l3vnis: BTreeSet::new(),
            routed_changed: false,
        }
    }

    pub(crate) fn watch(&mut self, tenants: BTreeMap<Vni, Option<Vni>>, changes: &mut Changes) {
        self.l3vnis = tenants.values().flatten().copied().collect();
        // An L3VNI that becomes a tenant's own VNI has its rows already.
        let new = tenants.keys().filter(|vni| !self.watched.contains_key(vni));
        for &vni in new.filter(|vni| self.tenants.contains_key(vni)) {
            changes.push(FabricChange::Devices(vni));
        }
        let vnis = &tenants.keys().copied().collect() | &self.l3vnis;
        self.watched = tenants;
        self.tenants.retain(|vni, _| vnis.contains(vni));
        for vni in vnis {
            let unread = || Tenant::new(Site::without(DevicesError::NotRead(vni)));
            self.tenants.entry(vni).or_insert_with(unread);
        }
        self.place_tenants(changes);
        self.settle(changes);
    }

    pub(crate) fn set_topology(&mut self, topology: Topology, changes: &mut Changes) {
        if self.topology.underlay() != topology.underlay() {
            changes.push(FabricChange::Underlay);
        }
        self.topology = topology;
        self.place_tenants(changes);
    }

    fn place_tenants(&mut self, changes: &mut Changes) {
        let sites = Sites::new(&self.topology);
        let mut moved = Vec::new();
        self.tables.clear();
        for (&vni, tenant) in &mut self.tenants {
            let l3vni = self.watched.get(&vni).copied();
            let site = sites.find(vni, l3vni.unwrap_or(Some(vni)), &self.owner);
            if let Ok(devices) = &site.devices {
                let tables = Table::fdb(devices).into_iter();
                let tables = tables.chain(Table::neighbours(devices));
                self.tables.extend(tables.map(|table| (table, vni)));
            }
            if tenant.site != site {
                tenant.move_to(site);
                moved.push(vni);
            }
        }
        for vni in moved {
            self.tell(vni, FabricChange::Devices(vni), changes);
        }
        self.wants_reading = self.devices_in(Reading::Wanted).count() > 0;
        self.place_routes();
    }

    /// The watched VNI that a row belongs to, and its name there.
    pub(crate) fn place(&self, entry: &Entry) -> Option<(Vni, Key)> {
        let (table, key) = Table::of(entry)?;
        Some((*self.tables.get(&table)?, key))
    }

    /// Stores a row, or with `None` removes it. `in_order` says that it is newer than every other.
    pub(crate) fn put(
        &mut self,
        (vni, key): (Vni, Key),
        entry: Option<&Entry>,
        in_order: bool,
        changes: &mut Changes,
    ) {
        let Some(tenant) = self.tenants.get_mut(&vni) else {
            return;
        };
        self.rows_changed = true;
        if !tenant.rows.put(key, entry, &self.nexthops) {
            return;
        }
        let change = match key {
            Key::Bridged(mac) => FabricChange::Mac(vni, mac),
            Key::Tunnelled(mac) => {
                // A dump gives no order, but only FRR leaves `self` rows behind, never permanent.
                if entry.is_some_and(|row| in_order || row.is_permanent()) {
                    tenant.rows.contest(mac);
                }
                FabricChange::Mac(vni, mac)
            }
            Key::Neighbour(ip) => FabricChange::Neighbour(vni, ip),
            Key::Flood(_) => {
                tenant.rows.targets.changed = true;
                return;
            }
        };
        if tenant.loaded {
            self.tell(vni, change, changes);
        }
    }

    pub(crate) fn put_nexthop(&mut self, nexthop: Nexthop) {
        self.nexthops.insert(nexthop);
        self.nexthops_changed = true;
    }

    pub(crate) fn remove_nexthop(&mut self, id: u32) {
        self.nexthops.remove(id);
        self.nexthops_changed = true;
        for tenant in self.tenants.values_mut() {
            tenant.rows.retire(id);
        }
    }

    /// Takes a dump of the nexthops, except for those that an event has told of since.
    pub(crate) fn set_nexthops(&mut self, mut dumped: Vec<Nexthop>, newer: &BTreeSet<u32>) {
        let present: BTreeSet<u32> = dumped.iter().map(|nexthop| nexthop.id).collect();
        let is_gone = |id: &u32| !present.contains(id) && !newer.contains(id);
        for id in self.nexthops.ids().filter(is_gone).collect::<Vec<_>>() {
            self.remove_nexthop(id);
        }
        dumped.retain(|nexthop| !newer.contains(&nexthop.id));
        for nexthop in dumped {
            self.put_nexthop(nexthop);
        }
    }

    /// Brings up to date what is derived from many rows. Call it after each batch of them.
    pub(crate) fn settle(&mut self, changes: &mut Changes) {
        self.settle_rows(changes);
        self.settle_routes(changes);
    }

    fn settle_rows(&mut self, changes: &mut Changes) {
        let nexthops_changed = mem::take(&mut self.nexthops_changed);
        if !(mem::take(&mut self.rows_changed) || nexthops_changed) {
            return;
        }
        let mut changed = Vec::new();
        for (&vni, tenant) in &mut self.tenants {
            if nexthops_changed {
                let affected = tenant.rows.follow(&self.nexthops).into_iter();
                for mac in affected.filter(|_| tenant.loaded) {
                    changed.push((vni, FabricChange::Mac(vni, mac)));
                }
            }
            if mem::take(&mut tenant.rows.targets.changed) {
                let (flood_list, known) = (tenant.rows.flood_list(), tenant.rows.known_vteps());
                if flood_list != tenant.flood_list || known != tenant.known_vteps {
                    (tenant.flood_list, tenant.known_vteps) = (flood_list, known);
                    if tenant.loaded {
                        changed.push((vni, FabricChange::Vteps(vni)));
                    }
                }
            }
        }
        for (vni, change) in changed {
            self.tell(vni, change, changes);
        }
    }

    /// The devices of the VNIs whose dump is in this state.
    pub(crate) fn devices_in(&self, reading: Reading) -> impl Iterator<Item = &VniDevices> {
        let tenants = self.tenants.values().filter(move |t| t.reading == reading);
        tenants.filter_map(|tenant| tenant.site.devices.as_ref().ok())
    }

    pub(crate) fn want_reading(&mut self, which: impl Fn(Vni, Reading) -> bool) {
        for (&vni, tenant) in &mut self.tenants {
            if tenant.site.devices.is_ok() && which(vni, tenant.reading) {
                (tenant.reading, self.wants_reading) = (Reading::Wanted, true);
            }
        }
    }

    pub(crate) fn wants_reading(&self) -> bool {
        self.wants_reading
    }

    pub(crate) fn begin_reading(&mut self) {
        self.wants_reading = false;
        for tenant in self.tenants.values_mut() {
            if tenant.reading == Reading::Wanted {
                tenant.reading = Reading::Running;
                tenant.rows.suspect_all();
            }
        }
    }

    pub(crate) fn finish_reading(&mut self, changes: &mut Changes) {
        let mut loaded = Vec::new();
        for (&vni, tenant) in &mut self.tenants {
            if tenant.reading == Reading::Running {
                tenant.reading = Reading::Done;
                if !mem::replace(&mut tenant.loaded, true) {
                    loaded.push(vni);
                }
            }
        }
        for vni in loaded {
            self.tell(vni, FabricChange::Devices(vni), changes);
            self.routed_changed = true;
        }
    }

    /// Whether the running dump knows better than the view about this row.
    pub(crate) fn is_unconfirmed(&self, (vni, key): (Vni, Key)) -> bool {
        self.tenants.get(&vni).is_some_and(|tenant| {
            tenant.reading == Reading::Running && tenant.rows.is_suspect(key) != Some(false)
        })
    }

    pub(crate) fn has(&self, (vni, key): (Vni, Key)) -> bool {
        (self.tenants.get(&vni)).is_some_and(|tenant| tenant.rows.is_suspect(key).is_some())
    }

    /// The rows that neither the running dump nor an event has confirmed.
    pub(crate) fn suspects(&self) -> Vec<(Vni, Key)> {
        let mut suspects = Vec::new();
        for (&vni, tenant) in &self.tenants {
            if tenant.reading == Reading::Running {
                tenant.rows.suspects(|key| suspects.push((vni, key)));
            }
        }
        suspects
    }

    /// How to ask the kernel for just this row. The flood list can only be dumped.
    pub(crate) fn selector(&self, (vni, key): (Vni, Key)) -> Option<Selector> {
        let devices = self.tenants.get(&vni)?.site.devices.as_ref().ok()?;
        match key {
            Key::Bridged(mac) => Some(devices.bridged(mac)),
            Key::Tunnelled(mac) => Some(devices.tunnelled(mac)),
            Key::Neighbour(ip) => devices.neighbour(ip),
            Key::Flood(_) => None,
        }
    }
}

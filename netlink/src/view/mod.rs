//! What the kernel knows about the watched VNIs, as of the last event read.

mod holder;
mod nexthops;
mod replay;
mod routed_update;
mod routes;
mod rows;
mod site;
mod targets;
mod update;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use evpulse_engine::{
    DevicesError, Fabric, FabricView, Interface, Location, Mac, Nic, RouteMatch, Source,
    SourceHolder, Vni, VniDevices, Vteps,
};

use nexthops::Nexthops;
use routes::Domain;
use rows::Rows;
pub(crate) use rows::{Binding, Key, Origin};
use site::Site;
pub(crate) use update::Reading;

use crate::error::Error;
use crate::owner::{Owner, monitored_vni, owner_name, port_name};
use crate::routing::{RoutingTables, Scope};
use crate::topology::Topology;
use crate::wire::Device;

pub struct View {
    owner: Owner,
    topology: Topology,
    /// Each tenant's VNI, with its L3VNI.
    watched: BTreeMap<Vni, Option<Vni>>,
    l3vnis: BTreeSet<Vni>,
    /// The watched VNIs and their L3VNIs. The rows of an L3VNI are kept as those of a tenant that has no other.
    tenants: BTreeMap<Vni, Tenant>,
    /// Which VNI the rows of each kernel table belong to.
    tables: HashMap<Table, Vni>,
    nexthops: Nexthops,
    nexthops_changed: bool,
    /// With `wants_reading`, it spares a step that has nothing to do a look at every tenant.
    rows_changed: bool,
    wants_reading: bool,

    scope: Scope,
    routing: RoutingTables,
    /// By routing table.
    domains: BTreeMap<u32, Domain>,
    /// The devices through which a route enters a VNI. It is empty unless a table is followed.
    overlay: BTreeSet<u32>,
    /// The tables and L3VNIs in which any match may differ, though no route has changed.
    changed_tables: BTreeSet<u32>,
    changed_l3vnis: BTreeSet<Vni>,
    /// Whether a tenant with an L3VNI may have gained or lost something that it needs.
    routed_changed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Table {
    Bridge { index: u32, vlan: Option<u16> },
    Vxlan { index: u32, vni: Option<u32> },
    Neighbours { index: u32 },
}

struct Tenant {
    site: Site,
    rows: Rows,
    reading: Reading,
    /// Whether the rows of these devices have been read once.
    loaded: bool,
    flood_list: Vteps,
    known_vteps: Vteps,
    /// The VTEPs of its L3VNI, once that and its routes are read too.
    l3_vteps: Option<Vteps>,
}

impl Tenant {
    fn locate(&self, mac: Mac) -> Option<Location> {
        let devices = self.site.devices.as_ref().ok()?;
        let rows = self.rows.macs.get(&mac).copied().unwrap_or_default();
        let is_own = self.site.own_macs.iter().any(|&(own, _)| own == mac);
        match rows.port.map(u32::from) {
            _ if is_own || rows.binding == Binding::Own => {
                Some(Location::Local(devices.bridge.index))
            }
            Some(port) if port != devices.vxlan.index => Some(Location::Local(port)),
            _ => self.behind(mac).cloned().map(Location::Remote),
        }
    }

    /// The VTEPs in the MAC's `self` row, whatever the `master` row says.
    fn behind(&self, mac: Mac) -> Option<&Vteps> {
        let vteps = self.rows.targets.get(self.rows.macs.get(&mac)?.target?);
        (!vteps.is_empty()).then_some(vteps)
    }
}

impl View {
    fn loaded(&self, vni: Vni) -> Option<&Tenant> {
        self.tenants.get(&vni).filter(|tenant| tenant.loaded)
    }

    /// The VNIs that have another daemon's monitor port, each with that owner's name.
    pub fn foreign_ports(&self) -> Vec<(Vni, &str)> {
        let others = self.topology.all().filter(|it| !self.owner.owns(it));
        let ports = others.filter_map(|it| monitored_vni(it).zip(owner_name(it)));
        ports.collect()
    }

    pub fn nic(&self, index: u32) -> Option<Nic> {
        self.topology.devices.get(&index).map(Device::nic)
    }

    pub fn has_carrier(&self, index: u32) -> bool {
        (self.topology.devices.get(&index)).is_some_and(|device| device.up && device.carrier)
    }

    /// Whether somebody else's device has this name.
    pub fn is_foreign(&self, name: &str) -> bool {
        (self.topology.named(name)).is_some_and(|device| !self.owner.may_take(device))
    }

    /// This host's addresses in the tenant, with prefix lengths. Link-local ones are left out.
    pub fn addresses(&self, vni: Vni) -> Vec<(IpAddr, u8)> {
        let tenant = self.tenants.get(&vni).into_iter();
        (tenant.flat_map(|tenant| &tenant.site.addresses))
            .filter(|address| !matches!(address.ip, IpAddr::V6(ip) if ip.is_unicast_link_local()))
            .map(|address| (address.ip, address.prefix))
            .collect()
    }
}

impl Fabric for View {
    /// What the kernel learnt by itself is left out, since nothing keeps that current.
    fn neighbour(&self, vni: Vni, ip: IpAddr) -> Option<Mac> {
        let neighbour = self.loaded(vni)?.rows.neighbours.get(&ip)?;
        (neighbour.origin != Origin::Learnt).then_some(neighbour.mac)
    }

    /// Where the bridge would send a MAC's frames. This host's own are at the bridge's index.
    fn locate(&self, vni: Vni, mac: Mac) -> Option<Location> {
        self.loaded(vni)?.locate(mac)
    }

    fn route(&self, vni: Vni, ip: IpAddr) -> RouteMatch {
        self.find_route(vni, ip)
    }
}

impl FabricView for View {
    fn devices(&self, vni: Vni) -> Result<&VniDevices, DevicesError> {
        let tenant = (self.tenants.get(&vni)).filter(|_| self.watched.contains_key(&vni));
        let tenant = tenant.ok_or(DevicesError::NotRead(vni))?;
        let devices = tenant.site.devices.as_ref().map_err(Clone::clone)?;
        let is_read = tenant.loaded && (devices.routing.is_none() || tenant.l3_vteps.is_some());
        is_read.then_some(devices).ok_or(DevicesError::NotRead(vni))
    }

    fn flood_list(&self, vni: Vni) -> Vteps {
        let tenant = self.loaded(vni);
        tenant.map_or_else(Vteps::default, |tenant| tenant.flood_list.clone())
    }

    fn known_vteps(&self, vni: Vni) -> Vteps {
        let tenant = self.loaded(vni);
        tenant.map_or_else(Vteps::default, |tenant| match &tenant.l3_vteps {
            Some(routed) => (tenant.known_vteps.iter().chain(&**routed).copied()).collect(),
            None => tenant.known_vteps.clone(),
        })
    }

    fn holder(&self, vni: Vni, source: &Source) -> Option<SourceHolder> {
        self.find_holder(vni, source)
    }

    fn is_advertised(&self, vni: Vni, source: &Source) -> bool {
        self.has_rows_of(vni, source)
    }

    fn port(&self, vni: Vni) -> Option<u32> {
        self.tenants.get(&vni)?.site.port
    }

    fn ports(&self) -> Vec<Vni> {
        let ours = self.topology.all().filter(|device| self.owner.owns(device));
        ours.filter_map(monitored_vni).collect()
    }

    fn port_obstacle(&self, vni: Vni) -> Option<String> {
        let name = port_name(vni);
        self.is_foreign(&name)
            .then(|| Error::Foreign(name).to_string())
    }

    fn interface(&self, name: &str) -> Option<Interface> {
        self.topology.named(name).map(Device::interface)
    }

    fn nics(&self, name: &str) -> Result<Vec<Nic>, String> {
        self.topology.nics(name).map_err(|error| error.to_string())
    }
}

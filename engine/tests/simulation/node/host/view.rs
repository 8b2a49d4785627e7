//! The kernel as the node sees it, with as many VTEPs as a test chooses.

use std::net::IpAddr;

use evpulse_engine::{
    DevicesError, Fabric, FabricView, Interface, Location, Mac, Nic, RouteMatch, Source,
    SourceHolder, Vni, VniDevices, Vteps,
};

use crate::network::vtep;
use crate::node::kernel::Kernel;

pub struct View<'a> {
    pub kernel: &'a Kernel,
    /// How many it knows, its own included, in place of the kernel's.
    pub vteps: Option<u8>,
}

impl Fabric for View<'_> {
    fn neighbour(&self, vni: Vni, ip: IpAddr) -> Option<Mac> {
        self.kernel.neighbour(vni, ip)
    }

    fn locate(&self, vni: Vni, mac: Mac) -> Option<Location> {
        self.kernel.locate(vni, mac)
    }

    fn route(&self, vni: Vni, ip: IpAddr) -> RouteMatch {
        self.kernel.route(vni, ip)
    }
}

impl FabricView for View<'_> {
    fn known_vteps(&self, vni: Vni) -> Vteps {
        match self.vteps {
            Some(count) => (2..=count).map(vtep).collect(),
            None => self.kernel.known_vteps(vni),
        }
    }

    fn devices(&self, vni: Vni) -> Result<&VniDevices, DevicesError> {
        self.kernel.devices(vni)
    }

    fn flood_list(&self, vni: Vni) -> Vteps {
        self.kernel.flood_list(vni)
    }

    fn holder(&self, vni: Vni, source: &Source) -> Option<SourceHolder> {
        self.kernel.holder(vni, source)
    }

    fn is_advertised(&self, vni: Vni, source: &Source) -> bool {
        self.kernel.is_advertised(vni, source)
    }

    fn port(&self, vni: Vni) -> Option<u32> {
        self.kernel.port(vni)
    }

    fn ports(&self) -> Vec<Vni> {
        self.kernel.ports()
    }

    fn port_obstacle(&self, vni: Vni) -> Option<String> {
        self.kernel.port_obstacle(vni)
    }

    fn interface(&self, name: &str) -> Option<Interface> {
        self.kernel.interface(name)
    }

    fn nics(&self, name: &str) -> Result<Vec<Nic>, String> {
        self.kernel.nics(name)
    }
}

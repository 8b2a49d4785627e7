//! A host whose VXLAN traffic Open vSwitch carries, with a router and a client.

use anyhow::Result;

use super::{Central, Vswitch};
use crate::lab::Lab;
use crate::netns::Netns;
use crate::plan::VNI;

const CLIENT_MAC: &str = "02:00:00:00:ff:03";

/// The switch `blue` is the lab's tenant, and has no port but the router's, at 198.18.0.1 and
/// 2001:db8:100::1. The router `gateway` joins it to the switch `front`, which has a client.
pub struct Chassis {
    client: Netns,
    _vswitch: Vswitch,
}

impl Chassis {
    /// Turns host `number`, on which `central` runs, into a chassis. It needs IPv4 VTEPs.
    pub fn start(lab: &Lab, number: u8, central: &Central) -> Result<Self> {
        let vswitch = Vswitch::start(lab, number, central, &[VNI])?;
        let name = lab.host(number).name();
        central.run(&format!(
            "ovn-nbctl ls-add blue -- ls-add front -- lr-add gateway \
             -- set logical_router gateway options:chassis={name} options:lb_force_snat_ip=router_ip \
             -- lrp-add gateway to-blue 02:00:00:00:ff:01 198.18.0.1/16 2001:db8:100::1/64 \
             -- lrp-add gateway to-front 02:00:00:00:ff:02 100.127.0.1/24 2001:db8:d::1/64 \
             -- lsp-add-router-port blue blue-gateway to-blue \
             -- lsp-add-router-port front front-gateway to-front \
             -- lsp-add front client \
             -- lsp-set-addresses client '{CLIENT_MAC} 100.127.0.2 2001:db8:d::2'"
        ))?;
        vswitch.stretch("blue", VNI, "fdb,ip")?;
        let client = lab.add_netns("ovn-client")?;
        vswitch.bind("client", &client, CLIENT_MAC)?;
        client.ip("address add 100.127.0.2/24 dev eth0
             address add 2001:db8:d::2/64 dev eth0 nodad
             route add default via 100.127.0.1
             route add default via 2001:db8:d::1")?;
        lab.wait_converged(VNI)?;
        Ok(Self {
            client,
            _vswitch: vswitch,
        })
    }

    pub fn client(&self) -> &Netns {
        &self.client
    }
}

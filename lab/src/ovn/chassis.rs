//! A host whose VXLAN traffic Open vSwitch carries, under OVN's own EVPN support.

use anyhow::{Result, ensure};

use super::{Central, Shell};
use crate::lab::Lab;
use crate::netns::Netns;
use crate::plan::{self, Family, SPINE, VNI, VXLAN_PORT};
use crate::process::Process;
use crate::wait::{WAIT_TIMEOUT, wait_for};

const VSCTL: &str = "ovs-vsctl --db=unix:$PWD/conf.sock";
const APPCTL: &str = "ovs-appctl -t $PWD/vswitchd.ctl";
/// Where the kernel's VXLAN device listens once it is only there for the routing daemon.
const UNUSED_VXLAN_PORT: u16 = 60000;

/// The switch `blue` is the lab's tenant, and has no port but the router's, at 198.18.0.1 and
/// 2001:db8:100::1. The router `gateway` joins it to the switch `front`, which has a client.
pub struct Chassis {
    client: Netns,
    _daemons: [Process; 3],
}

impl Chassis {
    /// Turns host `number`, on which `central` runs, into a chassis. It needs IPv4 VTEPs.
    pub fn start(lab: &Lab, number: u8, central: &Central) -> Result<Self> {
        let (shell, host) = (&central.shell, lab.host(number));
        ensure!(
            shell.netns.name() == host.netns().name(),
            "OVN runs on another host"
        );
        shell.run("ovsdb-tool create conf.db $USR/share/openvswitch/vswitch.ovsschema")?;
        let database = shell.daemon(
            "ovsdb",
            "ovsdb-server conf.db --remote=punix:$PWD/conf.sock",
        )?;
        shell.run(&format!("{VSCTL} --no-wait init"))?;
        let switch = shell.daemon(
            "vswitchd",
            "ovs-vswitchd unix:$PWD/conf.sock --disable-system",
        )?;
        take_over_vxlan(shell, lab, number)?;

        let (name, vtep) = (host.name(), host.vtep());
        shell.run(&format!(
            "{VSCTL} add-br br-int -- set bridge br-int datapath_type=netdev fail_mode=secure \
             -- set open . external_ids:{{system-id={name},ovn-bridge-datapath-type=netdev}} \
                external_ids:{{ovn-remote=$OVN_SB_DB,ovn-encap-type=geneve,ovn-encap-ip={vtep}}} \
                external_ids:{{ovn-evpn-local-ip={vtep},ovn-evpn-vxlan-ports={VXLAN_PORT}}}
             ovn-nbctl ls-add blue -- set logical_switch blue \
                other_config:dynamic-routing-{{vni={VNI},redistribute=fdb\\,ip}} \
                other_config:dynamic-routing-{{bridge-ifname=br,vxlan-ifname=vx,advertise-ifname=lo}}{VNI} \
             -- ls-add front -- lr-add gateway \
             -- set logical_router gateway options:chassis={name} options:lb_force_snat_ip=router_ip \
             -- lrp-add gateway to-blue 02:00:00:00:ff:01 198.18.0.1/16 2001:db8:100::1/64 \
             -- lrp-add gateway to-front 02:00:00:00:ff:02 100.127.0.1/24 2001:db8:d::1/64 \
             -- lsp-add-router-port blue blue-gateway to-blue \
             -- lsp-add-router-port front front-gateway to-front \
             -- lsp-add front client \
             -- lsp-set-addresses client '02:00:00:00:ff:03 100.127.0.2 2001:db8:d::2'"
        ))?;
        let controller = shell.daemon("controller", "ovn-controller unix:$PWD/conf.sock")?;

        let client = lab.add_netns("ovn-client")?;
        shell.run(&format!(
            "ip link add client up type veth peer eth0 address 02:00:00:00:ff:03 netns {}
             {VSCTL} add-port br-int client -- set interface client external_ids:iface-id=client
             ovn-nbctl wait-until logical_switch_port client up=true",
            client.name()
        ))?;
        client.run(
            "ethtool -K eth0 tx off
             ip link set eth0 up
             ip address add 100.127.0.2/24 dev eth0
             ip address add 2001:db8:d::2/64 dev eth0 nodad
             ip route add default via 100.127.0.1
             ip route add default via 2001:db8:d::1",
        )?;
        lab.wait_converged(VNI)?;
        Ok(Self {
            client,
            _daemons: [controller, switch, database],
        })
    }

    pub fn client(&self) -> &Netns {
        &self.client
    }
}

/// Leaves the host as it is under Open vSwitch's kernel datapath, which not every kernel has: the
/// uplink is the kernel's and is routed, but VXLAN's port is the switch's. The userspace datapath
/// ends tunnels only on a bridge of its own, so such a bridge gets a copy of the uplink's frames.
fn take_over_vxlan(shell: &Shell, lab: &Lab, number: u8) -> Result<()> {
    let host = lab.host(number);
    let (uplink, vtep) = (&host.uplinks()[0], host.vtep());
    let (nic, port, spine) = (
        &uplink.name,
        &uplink.spine_port,
        plan::loopback(Family::V4, SPINE),
    );
    // The userspace datapath does not finish checksums that were left to an offload.
    let script = format!("ethtool -K {port} tx off >/dev/null; cat /sys/class/net/{port}/address");
    let spine_mac = lab.spine().run(&script)?;
    host.netns().nft(&format!(
        "table inet ovs {{
            chain input {{ type filter hook input priority 0; udp dport {VXLAN_PORT} drop; }}
        }}"
    ))?;
    shell.run(&format!(
        "mtu=$(</sys/class/net/vx{VNI}/mtu)
         ip link delete vx{VNI}
         ip link add vx{VNI} mtu $mtu master br{VNI} \
             type vxlan id {VNI} local {vtep} dstport {UNUSED_VXLAN_PORT} nolearning
         ip link set vx{VNI} type bridge_slave learning off neigh_suppress on
         ip link set vx{VNI} up
         ip link add lo{VNI} up mtu $mtu master br{VNI} type veth peer lo{VNI}-end
         ip link set lo{VNI}-end up
         {VSCTL} add-br br-phy -- add-port br-phy {nic} -- set bridge br-phy datapath_type=netdev \
             fail_mode=secure other_config:hwaddr=$(</sys/class/net/{nic}/address)
         ip address add {vtep}/24 dev br-phy noprefixroute
         ip link set br-phy up
         ovs-ofctl add-flow unix:$PWD/br-phy.mgmt in_port={nic},udp,tp_dst={VXLAN_PORT},actions=LOCAL
         ovs-ofctl add-flow unix:$PWD/br-phy.mgmt in_port=LOCAL,udp,tp_dst={VXLAN_PORT},actions={nic}
         {APPCTL} tnl/neigh/aging 3600
         {APPCTL} tnl/neigh/set br-phy {spine} {spine_mac}"
    ))?;
    let loopbacks = plan::loopbacks(Family::V4);
    let route = format!("{APPCTL} ovs/route/add {loopbacks} br-phy {spine} src={vtep}");
    wait_for("Open vSwitch to see its address", WAIT_TIMEOUT, || {
        shell.run(&route)
    })
    .map(drop)
}

//! Open vSwitch and ovn-controller on a host, where they carry VXLAN under OVN's own EVPN support.

use anyhow::{Result, ensure};

use super::{Central, Shell};
use crate::lab::Lab;
use crate::netns::Netns;
use crate::plan::{self, Family, SPINE, VXLAN_PORT};
use crate::process::Process;
use crate::wait::{WAIT_TIMEOUT, wait_for};

const VSCTL: &str = "ovs-vsctl --db=unix:$PWD/conf.sock";
const APPCTL: &str = "ovs-appctl -t $PWD/vswitchd.ctl";
/// Where the kernel's VXLAN device listens once it is only there for the routing daemon.
const UNUSED_VXLAN_PORT: u16 = 60000;

pub(crate) struct Vswitch {
    shell: Shell,
    _daemons: [Process; 3],
}

impl Vswitch {
    /// Takes over the tenants `vnis` of host `number`, on which `central` runs. It needs IPv4 VTEPs.
    pub fn start(lab: &Lab, number: u8, central: &Central, vnis: &[u32]) -> Result<Self> {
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
        let (name, vtep) = (host.name(), host.vtep());
        for vni in vnis {
            shell.run(&format!(
                "mtu=$(</sys/class/net/vx{vni}/mtu)
                 ip link delete vx{vni}
                 ip link add vx{vni} mtu $mtu master br{vni} \
                     type vxlan id {vni} local {vtep} dstport {UNUSED_VXLAN_PORT} nolearning
                 ip link set vx{vni} type bridge_slave learning off neigh_suppress on
                 ip link set vx{vni} up
                 ip link add lo{vni} up mtu $mtu master br{vni} type veth peer lo{vni}-end
                 ip link set lo{vni}-end up"
            ))?;
        }
        take_over_vxlan(shell, lab, number)?;
        shell.run(&format!(
            "{VSCTL} add-br br-int -- set bridge br-int datapath_type=netdev fail_mode=secure \
             -- set open . external_ids:{{system-id={name},ovn-bridge-datapath-type=netdev}} \
                external_ids:{{ovn-remote=$OVN_SB_DB,ovn-encap-type=geneve,ovn-encap-ip={vtep}}} \
                external_ids:{{ovn-evpn-local-ip={vtep},ovn-evpn-vxlan-ports={VXLAN_PORT}}} \
                external_ids:hostname={name}"
        ))?;
        let controller = shell.daemon("controller", "ovn-controller unix:$PWD/conf.sock")?;
        Ok(Self {
            shell: shell.clone(),
            _daemons: [controller, switch, database],
        })
    }

    /// Makes a logical switch a part of the fabric's `vni`. `redistribute` is OVN's option.
    pub fn stretch(&self, switch: &str, vni: u32, redistribute: &str) -> Result<()> {
        self.run(&format!(
            "ovn-nbctl set logical_switch {switch} \
                other_config:dynamic-routing-{{vni={vni},redistribute='{redistribute}'}} \
                other_config:dynamic-routing-{{bridge-ifname=br,vxlan-ifname=vx,advertise-ifname=lo}}{vni}"
        ))
    }

    /// Binds the logical port `port` to the `eth0` of `netns`.
    pub fn bind(&self, port: &str, netns: &Netns, mac: &str) -> Result<()> {
        let link = self.plug("br-int", netns, mac)?;
        self.run(&format!(
            "{VSCTL} set interface {link} external_ids:iface-id={port}
             ovn-nbctl wait-until logical_switch_port {port} up=true"
        ))
    }

    /// Makes this chassis a gateway to the physical network `network`, which has only `netns`.
    pub fn add_physical_network(&self, network: &str, netns: &Netns, mac: &str) -> Result<()> {
        self.run(&format!(
            "{VSCTL} add-br br-ex -- set bridge br-ex datapath_type=netdev \
             -- set open . external_ids:ovn-bridge-mappings={network}:br-ex \
                external_ids:ovn-cms-options=enable-chassis-as-gw"
        ))?;
        self.plug("br-ex", netns, mac).map(drop)
    }

    /// Gives `netns` an `eth0` on `bridge`, and returns the name of the link's other end.
    fn plug(&self, bridge: &str, netns: &Netns, mac: &str) -> Result<String> {
        let link = netns.role().to_owned();
        self.run(&format!(
            "ip link add {link} up type veth peer eth0 address {mac} netns {}
             {VSCTL} add-port {bridge} {link}",
            netns.name()
        ))?;
        netns.run("ethtool -K eth0 tx off; ip link set eth0 up")?;
        Ok(link)
    }

    fn run(&self, script: &str) -> Result<()> {
        self.shell.run(script).map(drop)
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
        "{VSCTL} add-br br-phy -- add-port br-phy {nic} -- set bridge br-phy datapath_type=netdev \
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

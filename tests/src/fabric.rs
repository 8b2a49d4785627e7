//! Hosts that are set up in unusual ways.

use anyhow::Result;
use evpulse_lab::{Lab, Netns, VNI};

/// The tenant keys for [`lab_with_unused_vxlan_port`].
pub const OWN_VTEP: &str = "send = \"direct\"\nudp_port = 4789";

/// A lab whose hv1 has its VXLAN device on a port that no other host uses, as where Open
/// vSwitch carries the traffic.
pub fn lab_with_unused_vxlan_port() -> Result<Lab> {
    let lab = Lab::frr()?.build()?;
    let host = lab.host(1);
    let (vxlan, bridge, vtep) = (host.vxlan(VNI), host.bridge(VNI), host.vtep());
    host.netns().ip(&format!(
        "link delete {vxlan}
         link add {vxlan} master {bridge} type vxlan id {VNI} local {vtep} dstport 60100 nolearning
         link set {vxlan} type bridge_slave learning off neigh_suppress on
         link set {vxlan} up"
    ))?;
    lab.wait_converged(VNI)?;
    // Otherwise the other hosts would answer in evpulse's place.
    for host in &lab.hosts()[1..] {
        let flood = format!("link set dev {} neigh_suppress off", host.vxlan(VNI));
        host.netns().bridge(&flood)?;
    }
    Ok(lab)
}

pub fn enable_bridge_netfilter(host: &Netns) -> Result<()> {
    host.sysctl(&[
        ("bridge/bridge-nf-call-iptables", "1"),
        ("bridge/bridge-nf-call-ip6tables", "1"),
    ])
}

/// A kernel that has it turns it on in each new namespace.
pub fn disable_bridge_netfilter(host: &Netns) -> Result<()> {
    host.disable_bridge_netfilter()
}

/// Adds the table `firewall` in this family, with one chain on this hook.
pub fn add_firewall(netns: &Netns, family: &str, hook: &str, rules: &str) -> Result<()> {
    let chain = format!("type filter hook {hook} priority 0; {rules};");
    netns.nft(&format!(
        "table {family} firewall {{ chain only {{ {chain} }}; }}"
    ))?;
    Ok(())
}

/// The rules of a stateful firewall, for [`add_firewall`].
pub const ONLY_A_SYN_BEGINS_A_FLOW: &str =
    "ct state invalid drop; ct state new tcp flags & (syn | rst | ack) != syn drop";

/// Whether evpulse can know that a veth sends by `XDP_TX`. The kernel says so from Linux 6.3 on.
pub fn veth_has_xdp_tx() -> bool {
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let numbers = release.split(|it: char| !it.is_ascii_digit());
    numbers.flat_map(str::parse::<u32>).ge([6, 3])
}

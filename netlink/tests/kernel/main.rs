//! The crate against the running kernel, with rows written as routing daemons write them.

#[path = "../host/mod.rs"]
mod host;
mod host_routes;
mod port;
mod resync;
mod routed;
mod source;
mod underlay;
mod view;

use host::{BLUE, Host};

const BRIDGE: &str = "
    ip link add br0 address 02:00:00:00:0b:01 up type bridge
    ip link add vx0 master br0 up type vxlan id 10100 local 192.0.2.1 dstport 4789 nolearning
    bridge link set dev vx0 learning off neigh_suppress on
";

/// A guest with no address, or the bridge would learn its MAC whenever IPv6 first spoke.
const LOCAL_PORT: &str = "
    ip link add vm0 master br0 up type veth peer name guest0
    ip link set guest0 addrgenmode none
    ip link set guest0 up
";

async fn blue_host() -> Host {
    Host::new(&format!("{BRIDGE}{LOCAL_PORT}"), &[BLUE]).await
}

fn frr_route(mac: &str, target: &str) -> String {
    format!(
        "bridge fdb replace {mac} dev vx0 {target} self extern_learn dynamic
         bridge fdb replace {mac} dev vx0 master extern_learn\n"
    )
}

fn frr_neighbour(ip: &str, mac: &str) -> String {
    format!("ip neigh replace {ip} lladdr {mac} dev br0 extern_learn nud noarp proto zebra\n")
}

fn zebra_rs_route(mac: &str, vtep: &str) -> String {
    format!("bridge fdb replace {mac} dev vx0 dst {vtep} self extern_learn permanent\n")
}

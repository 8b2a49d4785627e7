//! Tenants that have an L3VNI. It is in the main table, except in the tests that need a VRF.

mod churn;
mod random;
mod routes;
mod source;
mod vrf;

use evpulse_engine::{Fabric, FabricChange, Path, RouteMatch, Vni};

use crate::BRIDGE;
use crate::host::{BLUE, Host, ip, vni};

const L3: Vni = vni(5000);
const ROUTER_MAC: &str = "02:00:00:00:05:01";

/// Blue's addresses, the L3VNI, another SVI, and an uplink.
const DEVICES: &str = "
    echo 1 > /proc/sys/net/ipv6/conf/all/forwarding
    ip addr add 198.18.0.1/24 dev br0; ip addr add 2001:db8:100::1/64 dev br0 nodad
    ip link add br5 address 02:00:00:00:05:01 up type bridge
    ip link add vx5 master br5 up type vxlan id 5000 local 192.0.2.1 dstport 4789 nolearning
    ip link add br1 up type bridge
    ip link add vx1 master br1 up type vxlan id 10200 local 192.0.2.1 dstport 4789 nolearning
    ip addr add 198.18.1.1/24 dev br1
    ip link add eth0 up type veth peer name switch0; ip link set switch0 up
    ip addr add 192.0.2.1/24 dev eth0
";

/// What FRR writes for the router behind VTEP 192.0.2.`number`.
fn router(number: u8) -> String {
    let (vtep, mac) = (
        format!("192.0.2.{number}"),
        format!("02:00:00:00:05:0{number}"),
    );
    format!(
        "bridge fdb replace {mac} dev vx5 dst {vtep} self extern_learn dynamic
         bridge fdb replace {mac} dev vx5 master extern_learn
         ip neigh replace {vtep} lladdr {mac} dev br5 extern_learn nud noarp
         ip neigh replace ::ffff:{vtep} lladdr {mac} dev br5 extern_learn nud noarp\n"
    )
}

fn via(number: u8) -> String {
    format!("via 192.0.2.{number} dev br5 onlink")
}

fn via6(number: u8) -> String {
    format!("via ::ffff:192.0.2.{number} dev br5 onlink")
}

/// A host with routers 2 to 4, on which `script` has run before anything is read.
async fn routed_host(script: &str, tenants: &[Vni]) -> Host {
    let routers: String = (2..=4).map(router).collect();
    drop(Host::new(&format!("{BRIDGE}{DEVICES}{routers}{script}"), &[]).await);
    restarted(tenants).await
}

async fn restarted(tenants: &[Vni]) -> Host {
    let tenants: Vec<_> = tenants.iter().map(|&vni| (vni, Some(L3))).collect();
    Host::open_routed("test", &tenants).await
}

impl Host {
    /// A match in words: `/24 to 192.0.2.2 192.0.2.3`, `/24 out of br1`, `own VNI` or `no route`.
    fn way_in(&self, vni: Vni, address: &str) -> String {
        match self.view().route(vni, ip(address)) {
            RouteMatch::OwnVni => "own VNI".into(),
            RouteMatch::NoRoute => "no route".into(),
            RouteMatch::Routed(Path::Routed {
                prefix_len,
                next_hops,
                ..
            }) => {
                let vteps: Vec<_> = next_hops.iter().map(|hop| hop.vtep.to_string()).collect();
                format!("/{prefix_len} to {}", vteps.join(" "))
            }
            RouteMatch::Routed(Path::Forwarded {
                prefix_len,
                interface,
                ..
            }) => {
                let name = self.view().nic(interface).map(|it| it.name);
                format!("/{prefix_len} out of {}", name.unwrap_or_default())
            }
            RouteMatch::Routed(path) => panic!("{path:?} follows no route"),
        }
    }

    fn way(&self, address: &str) -> String {
        self.way_in(BLUE, address)
    }

    fn was_told_of(&self, vni: Vni, address: &str) -> bool {
        self.told.iter().any(|&change| match change {
            FabricChange::Route(of, prefix) => of == vni && prefix.contains(ip(address)),
            _ => change == FabricChange::Devices(vni),
        })
    }

    /// Runs a script, and waits to be told that blue's way to an address has become `expected`.
    async fn expect(&mut self, script: &str, address: &str, expected: &str) {
        assert_ne!(self.way(address), expected, "before `{script}`");
        self.run(script).await;
        let what = format!("{address} to be `{expected}` after `{script}`");
        self.until(&what, |host| {
            host.was_told_of(BLUE, address) && host.way(address) == expected
        })
        .await;
    }
}

//! What needs a kernel with bridge VLAN filtering, 802.1Q and bonding.

mod host;

use evpulse_engine::Hop;
use evpulse_engine::{Fabric, FabricView};
use host::{BACKEND, BLUE, Host, RED, SOURCE, behind, ip, mac, sh, source};

const BRIDGE: &str = "
    ip link add br0 address 02:00:00:00:0b:01 up type bridge vlan_filtering 1
    bridge vlan add dev br0 vid 100 self
    ip link add vlan100 link br0 up type vlan id 100
";

/// Blue is VLAN 100 and has an SVI; red is VLAN 200 and has none. `rows` says where each one's
/// rows go: the device, then what its `self` rows need.
async fn tenants_stay_apart(devices: &str, rows: [(&str, &str); 2]) {
    let mut host = Host::new(&format!("{BRIDGE}{devices}"), &[BLUE, RED]).await;
    let tenants = [(BLUE, 100, "192.0.2.2"), (RED, 200, "192.0.2.3")];
    for ((vni, vlan, vtep), (device, scope)) in tenants.into_iter().zip(rows) {
        assert_eq!(host.devices(vni).vlan, Some(vlan));
        host.run(&format!(
            "bridge fdb add {BACKEND} dev {device} vlan {vlan} master extern_learn
             bridge fdb add {BACKEND} dev {device} dst {vtep} {scope} self extern_learn
             bridge fdb append 00:00:00:00:00:00 dev {device} dst {vtep} {scope} self"
        ))
        .await;
        host.join(vni).await;
        let vlans = sh(&format!(
            "bridge vlan show dev evp{vni} | tail -n +2 | xargs"
        ));
        assert_eq!(vlans, format!("evp{vni} {vlan} PVID Egress Untagged\n"));
        host.advertise(vni, &source()).await.unwrap();
    }
    host.run(&format!(
        "ip neigh add 198.18.0.11 lladdr {BACKEND} dev vlan100 extern_learn nud noarp"
    ))
    .await;
    for host in [&host, &Host::open("test", &[BLUE, RED]).await] {
        for (vni, _, vtep) in tenants {
            assert_eq!(host.view().locate(vni, mac(BACKEND)), behind(&[vtep]));
            assert_eq!(*host.view().flood_list(vni), [ip(vtep)]);
            assert!(host.view().is_advertised(vni, &source()));
            assert_eq!(host.view().holder(vni, &source()), None);
        }
        assert_eq!(
            host.view().neighbour(BLUE, ip("198.18.0.11")),
            Some(mac(BACKEND))
        );
        assert_eq!(host.view().neighbour(RED, ip("198.18.0.11")), None);
    }
    assert_eq!(
        sh("ip neigh show nud permanent dev vlan100")
            .matches(SOURCE)
            .count(),
        2
    );

    host.kernel.withdraw(RED).await.unwrap();
    let (device, scope) = rows[1];
    host.run(&format!(
        "bridge fdb add {SOURCE} dev {device} dst 192.0.2.3 {scope} self"
    ))
    .await;
    let conflict = host.advertise(RED, &source()).await.unwrap_err();
    assert_eq!(
        conflict.to_string(),
        format!("{SOURCE} is behind VTEP 192.0.2.3")
    );
    assert!(host.view().is_advertised(BLUE, &source()));
    assert_eq!(host.view().holder(BLUE, &source()), None);
    assert_eq!(host.kernel.cleanup().await.unwrap(), [BLUE, RED]);
    assert!(!sh("ip neigh show").contains(SOURCE));
}

#[tokio::test]
#[ignore = "needs VLAN and bonding support; make matrix runs it"]
async fn one_external_device_carries_many_tenants() {
    // Red is in the middle of a range, of which the kernel reports only the ends.
    let devices = "
        ip link add vx0 master br0 up type vxlan external vnifilter local 192.0.2.1 dstport 4789
        bridge link set dev vx0 vlan_tunnel on learning off
        bridge vlan add dev vx0 vid 100; bridge vlan add dev vx0 vid 199-201
        bridge vlan add dev vx0 vid 100 tunnel_info id 10100
        bridge vlan add dev vx0 vid 199-201 tunnel_info id 10199-10201
        bridge vni add dev vx0 vni 10100; bridge vni add dev vx0 vni 10200";
    tenants_stay_apart(
        devices,
        [("vx0", "src_vni 10100"), ("vx0", "src_vni 10200")],
    )
    .await;
}

#[tokio::test]
#[ignore = "needs VLAN and bonding support; make matrix runs it"]
async fn a_device_for_each_vni_shares_a_vlan_aware_bridge() {
    let devices = "for n in 1 2; do
            ip link add vx$n master br0 up type vxlan id 10${n}00 dstport 4789 nolearning
            bridge vlan add dev vx$n vid ${n}00 pvid untagged
        done";
    tenants_stay_apart(devices, [("vx1", ""), ("vx2", "")]).await;
}

#[tokio::test]
#[ignore = "needs VLAN and bonding support; make matrix runs it"]
async fn a_tagged_bond_sends_on_its_active_member_and_receives_on_all() {
    let setup =
        "ip link add bond0 address 02:00:00:00:01:01 up type bond mode active-backup miimon 50
        for n in 1 2; do
            ip link add up$n type veth peer name far$n
            ip link set far$n up; ip link set up$n master bond0
        done
        ip link add uplink link bond0 up type vlan id 7
        ip addr add 192.0.2.1/24 dev uplink
        ip neigh add 192.0.2.2 lladdr 02:00:00:00:02:01 dev uplink";
    let mut host = Host::new(setup, &[]).await;
    for active in ["up2", "up1"] {
        host.route("192.0.2.2", 1).await;
        host.run(&format!(
            "ip link set bond0 type bond active_slave {active}"
        ))
        .await;
        host.until("the failover", |host| {
            host.told.contains(&evpulse_engine::FabricChange::Underlay)
        })
        .await;
        let route = host.route("192.0.2.2", 1).await;
        let hop = Hop {
            nic: host.index(active),
            vlan: Some(7),
            source_mac: mac("02:00:00:00:01:01"),
            next_mac: mac("02:00:00:00:02:01"),
        };
        assert_eq!(route.hops, [hop]);
        let names: Vec<_> = route.nics.iter().map(|nic| &nic.name).collect();
        assert_eq!(names, ["up1", "up2"]);
        assert_eq!(host.view().nics("uplink").unwrap(), route.nics);
    }
}

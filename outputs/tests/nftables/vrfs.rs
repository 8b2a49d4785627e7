//! Tenants in VRFs. These need a kernel that has them: see `scripts/vm`.

use std::time::Duration;

use anyhow::Result;
use evpulse_engine::Protocol;
use evpulse_lab::{Family, WAIT_TIMEOUT, Wire, plan, wait_until};

use crate::rig::*;
use crate::routed_rig::*;

/// Fails if the underlay has carried an IP packet other than VXLAN and its own multicast.
fn has_only_vxlan(underlay: &Wire) -> Result<()> {
    let frames = underlay.frames()?;
    let is_vxlan = |it: &Vec<u8>| it[12..14] == [8, 0] && it[23] == 17 && it[36..38] == [18, 181];
    let is_ip = |it: &&Vec<u8>| matches!(it[12..14], [8, 0] | [0x86, 0xdd]) && it[0] & 1 == 0;
    let (vxlan, bare): (Vec<_>, Vec<_>) = frames.iter().filter(is_ip).partition(|it| is_vxlan(it));
    assert!(!vxlan.is_empty() && bare.is_empty(), "{bare:02x?}");
    Ok(())
}

/// Gives the main table default routes, by which a packet that has left its VRF would be seen.
fn add_default_routes(rig: &RoutedRig) -> Result<Wire> {
    rig.host.ip("address add 2001:db8::1/64 dev underlay nodad
         neighbour add 192.0.2.254 dev underlay lladdr 02:00:00:00:00:fe
         neighbour add 2001:db8::fe dev underlay lladdr 02:00:00:00:00:fe
         route add default via 192.0.2.254
         route add default via 2001:db8::fe")?;
    rig.host.wire("underlay")
}

/// The host's own sockets need a route to the frontend.
fn route_frontends(rig: &RoutedRig, vrf: &str, device: &str) -> Result<()> {
    let route = |family| {
        format!(
            "route add {} dev {device} vrf {vrf}\n",
            plan::vip(family, 1)
        )
    };
    rig.host.ip(&Family::BOTH.map(route).concat()).map(drop)
}

fn own_client(rig: &RoutedRig, vrf: &str, protocol: Protocol, family: Family) -> Result<Attempt> {
    let source = (ip(GATEWAY, family), 0).into();
    Attempt::begin(&rig.host, protocol, source, Some(vrf))
}

fn refuses_its_clients(side: &Side) -> Result<()> {
    for (protocol, family) in kinds() {
        is_refused(side.near_client(protocol, family, 0))?;
        is_refused(side.far_client(protocol, family, 0))?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a kernel with VRFs"]
fn two_vrfs_with_the_same_addresses_and_ports_stay_apart() -> Result<()> {
    let mut rig = RoutedRig::with_vrfs()?;
    let underlay = add_default_routes(&rig)?;
    route_frontends(&rig, "vrf0", "l3br0")?;
    route_frontends(&rig, "vrf1", "br1")?;
    let mut flows = Vec::new();
    for (snat, port) in [(SNAT_OUTSIDE, 4000), (SNAT_INSIDE, 4001)] {
        flows.clear();
        (rig.config.tenants.iter_mut()).for_each(|it| it.snat = both(snat));
        rig.serve()?;
        assert_eq!(rig.warnings()?, "");
        assert_eq!(rig.rows(snat)?.len(), 4);
        for (protocol, family) in kinds() {
            for (side, vrf) in rig.sides.iter().zip(["vrf0", "vrf1"]) {
                flows.push(side.accept(side.near_client(protocol, family, port)?)?);
                flows.push(side.accept(side.far_client(protocol, family, port)?)?);
                flows.push(side.accept(own_client(&rig, vrf, protocol, family)?)?);
            }
        }
        assert!(flows.iter().all(|it| both(snat).contains(&it.source.ip())));
        flows.iter_mut().try_for_each(Flow::exchange)?;
    }
    rig.balancer = Balancer::new();
    rig.serve()?;
    flows.iter_mut().try_for_each(Flow::exchange)?;

    // With no source NAT, the backends too see the same addresses.
    rig.config.host.outputs.nftables = Some(evpulse_config::Nftables { masquerade: false });
    (rig.config.tenants.iter_mut()).for_each(|it| it.snat.clear());
    rig.serve()?;
    flows.clear();
    rig.host.enter(|| rig.balancer.finish())?;
    rig.wait_rows(SNAT_INSIDE, 0)?;
    for (protocol, family) in kinds() {
        for side in &rig.sides {
            flows.push(side.accept(side.near_client(protocol, family, 4002)?)?);
        }
    }
    flows.iter_mut().try_for_each(Flow::exchange)?;
    has_only_vxlan(&underlay)
}

#[test]
#[ignore = "needs a kernel with VRFs"]
fn refusals_and_unroutable_packets_stay_in_the_vrf() -> Result<()> {
    let mut rig = RoutedRig::with_vrfs()?;
    rig.host.sysctl(&[("ipv6/icmp/ratelimit", "0")])?;
    rig.config.tenants[1].l3vni = None;
    rig.serve()?;
    let text = rig.warnings()?;
    assert!(text.ends_with(r#"`ingress = ["vrf1"]`"#), "{text}");

    // The second tenant has its VRF from `ingress`, and its table ends as Proxmox VE's do.
    rig.config.tenants[1].ingress = vec!["vrf1".into()];
    rig.host
        .ip("route add unreachable default vrf vrf1 metric 4278198272
                 route add unreachable ::/0 vrf vrf1 metric 4278198272")?;
    rig.reconcile(&serving(&rig.config, &[]))?;
    rig.sides.iter().try_for_each(refuses_its_clients)?;

    // Nothing runs when this lease ends.
    let underlay = add_default_routes(&rig)?;
    let lease = Some(Duration::from_secs(1));
    rig.reconcile(&snapshot(&rig.config, &[(11, 1)], lease, &[]))?;
    rig.balancer = Balancer::new();
    wait_until("the leases to end", WAIT_TIMEOUT, || {
        let table = rig.host.run("nft list table inet evpulse")?;
        Ok(!table.contains(". 80 timeout"))
    })?;
    rig.sides.iter().try_for_each(refuses_its_clients)?;
    route_frontends(&rig, "vrf0", "l3br0")?;
    for (protocol, family) in kinds() {
        is_refused(own_client(&rig, "vrf0", protocol, family))?;
    }

    // The first VRF has no route to its backend, so the lookup goes on to the main table.
    rig.host.ip("route delete 198.18.0.0/24 vrf vrf0
                 route delete 2001:db8:100::/64 vrf vrf0")?;
    rig.serve()?;
    let text = rig.warnings()?;
    let warning = "tenant0: this host has no route to 198.18.0.11 (pool tcp0) in VRF vrf0";
    assert!(
        text.contains(warning) && !text.contains("tenant1"),
        "{text}"
    );
    let [first, second] = [&rig.sides[0], &rig.sides[1]];
    for family in Family::BOTH {
        first.near_client(Protocol::Udp, family, 0)?;
        second.accept(second.near_client(Protocol::Udp, family, 0)?)?;
    }
    has_only_vxlan(&underlay)
}

#[test]
#[ignore = "needs a kernel with VRFs"]
fn a_frontend_exists_on_the_interfaces_of_its_vrf_and_on_no_other() -> Result<()> {
    let mut rig = RoutedRig::with_vrfs()?;
    // The second tenant's devices stay, and have no frontend.
    rig.config.pools.truncate(2);
    rig.serve()?;
    // Where the address is no frontend it is routed, here to the host's own closed port.
    let is_not_balanced = |rig: &RoutedRig, device: &str| {
        let add = |family| format!("address replace {} dev {device}\n", plan::vip(family, 1));
        rig.host.ip(&Family::BOTH.map(add).concat())?;
        let is_refused = |family| is_refused(rig.sides[1].near_client(Protocol::Tcp, family, 0));
        Family::BOTH.into_iter().try_for_each(is_refused)
    };
    is_not_balanced(&rig, "vrf1")?;

    let move_bridge = |rig: &RoutedRig, master: &str| {
        rig.host.ip(&format!(
            "link set br1 {master}
             address replace {}/64 dev br1 nodad
             address replace fe80::1/64 dev br1 nodad",
            GATEWAY[1]
        ))
    };
    move_bridge(&rig, "nomaster")?;
    is_not_balanced(&rig, "lo")?;

    // Nor does `ingress` bring an interface in, even if that leaves the tenant none.
    for ingress in [&["br1"][..], &["br1", "vrf0"]] {
        rig.config.tenants[0].ingress = ingress.iter().map(|&it| it.into()).collect();
        rig.serve_with_error("no frontends on br1, which is not in its VRF vrf0")?;
        is_not_balanced(&rig, "lo")?;
        let table = rig.host.run("nft list table inet evpulse")?;
        assert!(!table.contains("\"br1\""), "{table}");
    }
    rig.comes_from(SNAT_OUTSIDE)?;
    rig.config.tenants[0].ingress.clear();
    rig.serve()?;

    rig.host.ip("address flush dev br0")?;
    move_bridge(&rig, "master vrf0")?;
    wait_until("the new interface", WAIT_TIMEOUT, || {
        rig.serve()?;
        let set = rig
            .host
            .run("nft list set inet evpulse udp6_scoped_ingress")?;
        Ok(set.contains("\"br1\""))
    })?;
    for (protocol, family) in kinds() {
        rig.sides[0].accept(rig.sides[1].near_client(protocol, family, 0)?)?;
    }

    // Deleting the VRF leaves the tenant's devices in the main table.
    rig.host.ip("link delete vrf0")?;
    wait_until("the warning", WAIT_TIMEOUT, || {
        let warning = "was in VRF vrf0 and is now in the main table";
        Ok(rig.warnings()?.contains(warning))
    })?;
    let table = rig.host.run("nft list table inet evpulse")?;
    assert!(
        table.contains("set tcp4_scoped_frontends") && !table.contains("set tcp4_frontends"),
        "{table}"
    );
    let routes = "ip route show proto 229; ip -6 route show proto 229";
    assert_eq!(rig.host.run(routes)?, "");
    Ok(())
}

#[test]
#[ignore = "needs a kernel with VRFs"]
fn bridge_netfilter_is_warned_of_and_spares_the_clients_of_an_svi() -> Result<()> {
    let mut rig = RoutedRig::with_vrfs()?;
    rig.host.run("modprobe br_netfilter")?;
    rig.host.sysctl(&[
        ("bridge/bridge-nf-call-iptables", "1"),
        ("bridge/bridge-nf-call-ip6tables", "1"),
    ])?;
    rig.config.pools.truncate(2);
    let refuses = |rig: &mut RoutedRig| {
        rig.reconcile(&serving(&rig.config, &[]))?;
        kinds().try_for_each(|(protocol, family)| {
            is_refused(rig.sides[0].near_client(protocol, family, 0))
        })
    };
    refuses(&mut rig)?;

    rig.serve()?;
    let text = rig.warnings()?;
    assert!(text.contains("bridge-nf-call-ip6tables=0"), "{text}");
    rig.comes_from(SNAT_OUTSIDE)?;
    // With bridge netfilter on, the kernel considers a redirect for each IPv6 reply that it has
    // translated back, and counts it against the client's ICMPv6 rate limit.
    rig.host.sysctl(&[("ipv6/icmp/ratelimit", "0")])?;
    refuses(&mut rig)
}

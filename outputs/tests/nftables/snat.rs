//! `snat`: the translation, and the address or host route that brings replies back.

use std::net::UdpSocket;

use anyhow::Result;
use evpulse_engine::Protocol;
use evpulse_lab::{Family, VNI, WAIT_TIMEOUT, plan, wait_until};
use evpulse_outputs::{Condition, Output, Progress, nftables};

use crate::rig::*;
use crate::routed_rig::*;

#[test]
fn an_address_outside_the_hosts_subnets_is_a_host_route_and_one_inside_is_on_the_svi() -> Result<()>
{
    let mut rig = RoutedRig::new()?;
    rig.serve()?;
    rig.comes_from(SNAT_OUTSIDE)?;
    let rows = rig.rows(SNAT_OUTSIDE)?;
    assert_eq!(rows.len(), 2, "{rows:?}");
    assert!(rows.iter().all(|it| it.contains("dev l3br0")), "{rows:?}");

    rig.config.tenants[0].snat = both(SNAT_INSIDE);
    rig.serve()?;
    rig.comes_from(SNAT_INSIDE)?;
    rig.host.enter(|| rig.balancer.finish())?;
    rig.wait_rows(SNAT_OUTSIDE, 0)?;
    let rows = rig.rows(SNAT_INSIDE)?;
    assert_eq!(rows.len(), 2, "{rows:?}");
    assert!(rows.iter().all(|it| it.contains(": br0 ")), "{rows:?}");
    Ok(())
}

#[test]
fn without_an_l3vni_backends_find_the_address_by_arp_and_nd() -> Result<()> {
    let mut rig = Rig::new()?;
    let mut config = web();
    config.host.outputs.nftables = Some(evpulse_config::Nftables { masquerade: false });
    config.tenants[0].snat = Family::BOTH.map(|it| plan::backend_ip(it, 241)).into();
    rig.reconcile(&serving(&config, &[(11, 1)]))?;
    // The backends have no route to the client.
    rig.serves(&["b11"])?;
    for family in Family::BOTH {
        let snat = plan::backend_ip(family, 241);
        let neighbour = rig.backends[0]
            .netns()
            .ip(&format!("neighbour show {snat}"))?;
        let mac = plan::bridge_mac(1, VNI).to_string();
        assert!(neighbour.contains(&mac), "{neighbour}");
    }
    Ok(())
}

#[test]
fn a_family_without_an_address_follows_masquerade() -> Result<()> {
    let mut rig = RoutedRig::new()?;
    rig.config.host.outputs.nftables = Some(evpulse_config::Nftables { masquerade: false });
    rig.config.tenants[0].snat.truncate(1);
    rig.serve()?;
    rig.comes_from([SNAT_OUTSIDE[0], NEAR_CLIENT[1]])
}

#[test]
fn a_change_of_pool_or_address_loads_no_rules() -> Result<()> {
    let mut rig = RoutedRig::new()?;
    rig.serve()?;
    let rules = |rig: &RoutedRig| rig.host.run("nft --handle --terse list table inet evpulse");
    let before = rules(&rig)?;
    rig.config.tenants[0].snat = both(SNAT_INSIDE);
    rig.config.pools[0].frontends.push(frontend(Family::V4, 2));
    rig.serve()?;
    let map = rig.host.run("nft list map inet evpulse tcp4_snat")?;
    assert!(map.contains("203.0.113.2 . 80 : 198.18.1.241"), "{map}");
    assert_eq!(rules(&rig)?, before);
    Ok(())
}

#[test]
fn an_ipv4_route_keeps_its_spare_when_the_l3vnis_bridge_is_made_anew() -> Result<()> {
    let mut rig = RoutedRig::new()?;
    rig.serve()?;
    // A spare that was written again would lack the MTU.
    rig.host.run(&format!(
        "ip route change blackhole {} proto 229 metric $((250 << 24 | 1003)) mtu 1400",
        SNAT_OUTSIDE[0]
    ))?;
    rig.host.ip("link delete l3br0
                 link add l3br0 up type bridge
                 link set l3vx0 master l3br0")?;
    rig.wait_rows(SNAT_OUTSIDE, 2)?;
    // This waits until the output has finished with the rows.
    rig.balancer = Balancer::new();
    let spare = rig.host.ip("route show type blackhole")?;
    assert!(spare.contains("mtu 1400"), "{spare}");
    Ok(())
}

#[test]
fn an_address_in_the_underlays_subnet_is_refused() -> Result<()> {
    let mut rig = RoutedRig::new()?;
    // The SVI's own subnet is the longer match.
    rig.host.ip("address add 198.18.200.1/16 dev underlay")?;
    for l3vni in [rig.config.tenants[0].l3vni, None] {
        rig.config.tenants[0].l3vni = l3vni;
        rig.config.tenants[0].snat = vec!["192.0.2.10".parse()?];
        rig.serve_with_error("192.0.2.10 is not used, since it is in the subnet of underlay")?;
        assert_eq!(rig.rows(["192.0.2.10"; 2])?, [""; 0]);

        rig.config.tenants[0].snat = both(SNAT_INSIDE);
        rig.serve()?;
        rig.comes_from(SNAT_INSIDE)?;
    }
    Ok(())
}

#[test]
fn an_svis_only_ipv4_address_is_neither_added_nor_removed() -> Result<()> {
    let mut rig = RoutedRig::new()?;
    let gateway = |verb| format!("address {verb} {}/24 dev br0", GATEWAY[0]);
    rig.host.ip(&gateway("delete"))?;
    rig.config.tenants[0].l3vni = None;
    rig.config.tenants[0].snat = vec![ip(SNAT_INSIDE, Family::V4)];
    rig.serve_with_error("is not used, since it would be the only IPv4 address of br0")?;
    assert_eq!(rig.rows(SNAT_INSIDE)?, [""; 0]);
    rig.host.ip(&gateway("add"))?;
    rig.wait_error(None)?;
    assert_eq!(rig.rows(SNAT_INSIDE)?.len(), 1);

    rig.host.ip(&gateway("delete"))?;
    rig.host.ip("route add 198.18.1.0/24 dev br0")?;
    rig.config.tenants[0].snat.clear();
    rig.serve_with_error("198.18.1.241 stays")?;
    assert_ne!(rig.host.ip("route show 198.18.1.0/24")?, "");
    rig.host.ip(&gateway("add"))?;
    rig.wait_rows(SNAT_INSIDE, 0)
}

#[test]
fn a_removed_address_or_route_comes_back() -> Result<()> {
    let mut rig = RoutedRig::new()?;
    for (ips, delete) in [
        (SNAT_OUTSIDE, "route delete {} dev l3br0"),
        (SNAT_INSIDE, "address delete {} dev br0"),
    ] {
        rig.config.tenants[0].snat = both(ips);
        rig.serve()?;
        for (ip, length) in ips.iter().zip([32, 128]) {
            rig.host
                .ip(&delete.replace("{}", &format!("{ip}/{length}")))?;
        }
        rig.wait_rows(ips, 2)?;
        rig.comes_from(ips)?;
    }
    Ok(())
}

#[test]
fn an_address_that_somebody_else_holds_is_not_used_and_not_touched() -> Result<()> {
    let mut rig = RoutedRig::new()?;
    rig.config.host.outputs.nftables = Some(evpulse_config::Nftables { masquerade: false });
    for family in Family::BOTH {
        let hop = ["192.0.2.10", "fe80::2"][family as usize];
        let (inside, outside) = (ip(SNAT_INSIDE, family), ip(SNAT_OUTSIDE, family));
        let neighbour = format!("{inside} dev br0 lladdr 02:00:00:00:00:77 extern_learn nud noarp");
        for (snat, (object, row), holder) in [
            (
                outside,
                (
                    "route",
                    format!("{outside} via {hop} dev l3br0 onlink metric 20"),
                ),
                format!("another host route for it, via {hop} dev l3br0"),
            ),
            (
                outside,
                ("address", format!("{outside} dev underlay")),
                "an address of this host's underlay".into(),
            ),
            (
                inside,
                ("neighbour", neighbour),
                "belongs to 02:00:00:00:00:77 on br0".into(),
            ),
        ] {
            let source = |rig: &RoutedRig| {
                let side = &rig.sides[0];
                let flow = side.accept(side.near_client(Protocol::Tcp, family, 0)?)?;
                anyhow::Ok(flow.source.ip())
            };
            let own_rows = |rig: &RoutedRig| {
                let rows = [rig.rows(SNAT_INSIDE)?, rig.rows(SNAT_OUTSIDE)?].concat();
                let is_own =
                    |it: &&String| it.contains(&snat.to_string()) && !it.contains("underlay");
                anyhow::Ok(rows.iter().filter(is_own).count())
            };
            rig.config.tenants[0].snat = vec![snat];
            // The holder is there first, and then comes later.
            for _ in 0..2 {
                rig.host.ip(&format!("{object} add {row}"))?;
                rig.serve_with_error(&holder)?;
                assert_eq!(own_rows(&rig)?, 0, "{holder}");
                assert_eq!(source(&rig)?, ip(NEAR_CLIENT, family), "{holder}");

                // This fails if the holder's row has gone.
                rig.host.ip(&format!("{object} delete {row}"))?;
                rig.wait_error(None)?;
                assert_eq!(own_rows(&rig)?, 1, "{holder}");
                assert_eq!(source(&rig)?, snat, "{holder}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_restart_adopts_the_rows_and_keeps_connections() -> Result<()> {
    let mut rig = RoutedRig::new()?;
    let ips = [SNAT_INSIDE[0], SNAT_OUTSIDE[1]];
    rig.config.tenants[0].snat = both(ips);
    rig.serve()?;
    // The kernel drops such marks with the row that has them.
    let rows = |rig: &RoutedRig| {
        rig.host
            .run("ip address show dev br0; ip -6 route show proto 229")
    };
    rig.host.run(&format!(
        "ip -6 route change {} dev l3br0 proto 229 metric $((250 << 24 | 1001)) mtu 1400",
        ips[1]
    ))?;
    let before = rows(&rig)?;
    let side = &rig.sides[0];
    let flows =
        kinds().map(|(protocol, family)| side.accept(side.near_client(protocol, family, 0)?));
    let mut flows = flows.collect::<Result<Vec<_>>>()?;

    rig.balancer = Balancer::new();
    flows.iter_mut().try_for_each(Flow::exchange)?;
    rig.serve()?;
    assert_eq!(rows(&rig)?, before);
    flows.iter_mut().try_for_each(Flow::exchange)?;

    // The key goes while nothing runs.
    rig.balancer = Balancer::new();
    rig.host.run("conntrack -F")?;
    rig.config.tenants[0].snat.clear();
    rig.serve()?;
    rig.wait_rows(ips, 0)
}

#[test]
fn the_address_outlasts_the_last_frontend_until_its_connections_end() -> Result<()> {
    let mut rig = RoutedRig::new()?;
    rig.serve()?;
    let side = &rig.sides[0];
    let mut flow = side.accept(side.near_client(Protocol::Tcp, Family::V4, 0)?)?;
    rig.config.pools.clear();
    rig.serve()?;
    rig.wait_rows(SNAT_OUTSIDE, 1)?;
    assert!(rig.rows(SNAT_OUTSIDE)?[0].contains(SNAT_OUTSIDE[0]));
    flow.exchange()?;
    drop(flow);
    rig.wait_rows(SNAT_OUTSIDE, 0)
}

#[test]
fn a_udp_flow_moves_to_a_new_address() -> Result<()> {
    let mut rig = RoutedRig::new()?;
    rig.serve()?;
    let side = &rig.sides[0];
    let mut flow = side.accept(side.near_client(Protocol::Udp, Family::V4, 0)?)?;
    rig.config.tenants[0].snat = both(SNAT_INSIDE);
    rig.serve()?;
    rig.host.enter(|| rig.balancer.finish())?;
    flow.exchange()?;
    assert_eq!(flow.source.ip(), ip(SNAT_INSIDE, Family::V4));
    Ok(())
}

#[test]
fn removing_the_output_takes_its_rows_and_no_others() -> Result<()> {
    let mut rig = RoutedRig::new()?;
    let listing = |rig: &RoutedRig| rig.host.run("ip -oneline address; ip route; ip -6 route");
    // The second is a probe source's.
    rig.host.run(
        "ip address add 198.18.1.242/32 dev br0
         ip route add 198.18.99.250 dev l3br0 proto 229 metric $((250 << 24 | 1000))",
    )?;
    let before = listing(&rig)?;
    for ips in [SNAT_INSIDE, SNAT_OUTSIDE] {
        rig.config.tenants[0].snat = both(ips);
        rig.balancer = Balancer::new();
        rig.serve()?;
        rig.host.enter(|| rig.balancer.output.remove())?;
        assert_eq!(listing(&rig)?, before);

        // `evpulse cleanup` does this.
        rig.balancer = Balancer::new();
        rig.serve()?;
        rig.balancer = Balancer::new();
        assert_eq!(rig.rows(ips)?.len(), 2);
        rig.host.enter(nftables::remove)?;
        assert_eq!(listing(&rig)?, before);
    }
    Ok(())
}

#[test]
fn a_packet_to_the_address_with_no_connection_is_not_sent_back() -> Result<()> {
    let mut rig = RoutedRig::new()?;
    rig.serve()?;
    rig.host
        .ip("route add default via 192.0.2.10 dev l3br0 onlink
                 route add default via fe80::2 dev l3br0")?;
    let far = &rig.sides[0].far;
    far.nft("table inet seen { chain stray { type filter hook prerouting priority 0; udp dport 9 counter; }; }")?;
    for family in Family::BOTH {
        let socket = far.enter(|| Ok(UdpSocket::bind((ip(FAR_CLIENT, family), 0))?))?;
        socket.send_to(b"?", (ip(SNAT_OUTSIDE, family), 9))?;
    }
    // These follow the strays over the same links.
    rig.comes_from(SNAT_OUTSIDE)?;
    let seen = far.nft("list table inet seen")?;
    assert!(seen.contains("counter packets 0"), "{seen}");
    Ok(())
}

#[test]
fn masquerading_in_a_routed_tenant_is_warned_of() -> Result<()> {
    let mut rig = RoutedRig::new()?;
    let warnings = |rig: &mut RoutedRig| {
        rig.balancer = Balancer::new();
        rig.serve()?;
        rig.warnings()
    };
    // A default route over the L3VNI, whose SVI has no address, is as it should be.
    rig.host.ip("route delete 198.18.0.0/24
                 route add default via 192.0.2.10 dev l3br0 onlink")?;
    assert_eq!(warnings(&mut rig)?, "");

    rig.config.tenants[0].snat.remove(0);
    let text = warnings(&mut rig)?;
    for part in [
        "is an anycast address",
        "no address on the interface that leads to 198.18.0.11",
        "set `snat` to an IPv4 address",
    ] {
        assert!(text.contains(part) && !text.contains("IPv6"), "{text}");
    }

    rig.config.host.outputs.nftables = Some(evpulse_config::Nftables { masquerade: false });
    assert_eq!(warnings(&mut rig)?, "");
    rig.host
        .ip("route replace default via 192.0.2.10 dev underlay")?;
    let text = warnings(&mut rig)?;
    assert!(
        text.contains("only a default route to 198.18.0.11"),
        "{text}"
    );
    Ok(())
}

#[test]
fn a_tenant_whose_l3vni_is_missing_is_named_and_served_once_it_is_there() -> Result<()> {
    let mut rig = RoutedRig::new()?;
    rig.host.ip("link set l3vx0 nomaster")?;
    rig.balancer.set(&serving(&rig.config, &[(11, 1)]));
    wait_until("the output to finish", WAIT_TIMEOUT, || {
        Ok(rig.host.enter(|| rig.balancer.step())? == Progress::Incomplete)
    })?;
    let text = rig.warnings()?;
    assert!(text.contains("l3vx0 is not in a bridge"), "{text}");

    rig.host.ip("link set l3vx0 master l3br0")?;
    rig.wait_error(None)?;
    // The bridge dropped these when it lost its carrier.
    rig.host.ip(
        "neighbour replace 192.0.2.10 dev l3br0 lladdr 02:00:00:00:00:02
                 neighbour replace fe80::2 dev l3br0 lladdr 02:00:00:00:00:02",
    )?;
    rig.comes_from(SNAT_OUTSIDE)
}

#[test]
fn a_warning_that_is_one_too_many_to_list_still_stops_its_tenant() -> Result<()> {
    let mut rig = RoutedRig::new()?;
    let config = &mut rig.config;
    let (tenant, pool) = (config.tenants[0].clone(), config.pools[0].clone());
    for vni in 600..612 {
        let (mut tenant, mut pool) = (tenant.clone(), pool.clone());
        (tenant.name, tenant.vni) = (format!("missing{vni}").into(), vni.try_into()?);
        tenant.l3vni = Some(tenant.vni);
        (pool.name, pool.tenant) = (format!("web{vni}").into(), tenant.name.clone());
        config.tenants.push(tenant);
        config.pools.push(pool);
    }
    rig.balancer.set(&serving(&rig.config, &[(11, 1)]));
    wait_until("the output to finish", WAIT_TIMEOUT, || {
        Ok(rig.host.enter(|| rig.balancer.step())? == Progress::Incomplete)
    })?;
    let condition = Condition {
        warnings: rig.balancer.output.warnings(),
        ..Condition::default()
    };
    assert_eq!(condition.listed_warnings().count(), 10);
    for pool in &rig.config.pools {
        let backend = pool.backends[0].address().ip();
        let obstacles = (condition.warnings.iter()).filter(|it| it.stops(pool, None, backend));
        assert_eq!(obstacles.count(), usize::from(pool.tenant != tenant.name));
    }
    Ok(())
}

#[test]
fn two_l3vnis_in_one_table_cannot_share_a_frontend() -> Result<()> {
    let mut rig = RoutedRig::new()?;
    rig.serve()?;
    rig.host.ip("link add l3br1 up type bridge
                 link add l3vx1 up master l3br1 type vxlan id 501 dstport 4789")?;
    let (mut tenant, mut pool) = (rig.config.tenants[0].clone(), rig.config.pools[0].clone());
    (tenant.name, tenant.vni) = ("other".into(), 501.try_into()?);
    (tenant.l3vni, tenant.snat) = (Some(tenant.vni), both(SNAT_INSIDE));
    (pool.name, pool.tenant) = ("other".into(), tenant.name.clone());
    rig.config.tenants.push(tenant);
    rig.config.pools.push(pool);
    let error = rig.serve().unwrap_err().to_string();
    assert!(
        error.contains("tenant0 has it in the main table"),
        "{error}"
    );
    rig.comes_from(SNAT_OUTSIDE)?;

    // It gets the frontend when that is given up.
    rig.config.pools.remove(0);
    rig.serve()?;
    let side = &rig.sides[0];
    let flow = side.accept(side.near_client(Protocol::Tcp, Family::V4, 0)?)?;
    assert_eq!(flow.source.ip(), ip(SNAT_INSIDE, Family::V4));
    Ok(())
}

//! Where new connections go.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use evpulse_engine::selection::Overdue;
use evpulse_lab::{Family, VNI, plan};
use evpulse_outputs::nftables;

use crate::rig::*;

#[test]
fn connections_are_shared_by_weight_and_refused_when_no_backend_is_left() -> Result<()> {
    let mut rig = Rig::new()?;
    rig.reconcile(&serving(&web(), &[(11, 1), (12, 1), (13, 1)]))?;
    rig.serves(&["b11", "b12", "b13"])?;

    rig.reconcile(&serving(&web(), &[(11, 100), (12, 400), (13, 0)]))?;
    for family in Family::BOTH {
        let answers = rig.client.requests(frontend(family, 1), 500)?;
        assert!(answers.keys().eq(["b11", "b12"]), "{answers:?}");
        // Five standard deviations around a fifth.
        assert!((55..=145).contains(&answers["b11"]), "{answers:?}");
    }

    rig.reconcile(&serving(&web(), &[(12, 1)]))?;
    rig.serves(&["b12"])?;
    for family in Family::BOTH {
        assert_eq!(rig.host().request(frontend(family, 1))?, "b12");
    }

    // The fallback is for an expired lease, not for an empty selection.
    rig.reconcile(&snapshot(&web(), &[], Some(HOUR), &[(11, 1)]))?;
    rig.refuses()
}

#[test]
fn the_kernel_alone_falls_back_when_the_lease_ends() -> Result<()> {
    const LEASE: Option<Duration> = Some(Duration::from_secs(2));
    let mut rig = Rig::new()?;
    let run_out = |rig: &mut Rig, fallback: Members| {
        let snapshot = snapshot(&web(), &[(11, 1)], LEASE, fallback);
        rig.reconcile(&snapshot)?;
        // The promise is about this very moment, give or take a tick.
        let end = snapshot.pools[0].v6.lease.expect("it has a lease");
        sleep(end.since(now()) + Duration::from_millis(20));
        anyhow::Ok(())
    };

    // Written by the load, then in place of one that expired, a later one and an endless one.
    run_out(&mut rig, &[])?;
    rig.refuses()?;
    run_out(&mut rig, &[(12, 1), (13, 1)])?;
    rig.serves(&["b12", "b13"])?;
    for lease in [Some(HOUR), None] {
        rig.reconcile(&snapshot(&web(), &[(11, 1)], lease, &[(12, 1)]))?;
        rig.serves(&["b11"])?;
        run_out(&mut rig, &[(12, 1)])?;
        rig.serves(&["b12"])?;
    }

    rig.reconcile(&serving(&web(), &[(11, 1)]))?;
    rig.reconcile(&snapshot(
        &web(),
        &[(11, 1)],
        Some(Duration::ZERO),
        &[(13, 1)],
    ))?;
    rig.serves(&["b13"])
}

#[test]
fn the_kernel_alone_drops_an_overdue_member_and_keeps_the_others() -> Result<()> {
    let mut rig = Rig::new()?;
    rig.reconcile(&serving(&web(), &[(11, 1), (12, 1)]))?;
    let mut snapshot = snapshot(&web(), &[(11, 1), (12, 1)], Some(HOUR), &[(13, 1)]);
    let (selection, until) = (&mut snapshot.pools[0], now() + Duration::from_secs(1));
    for (family, choice) in Family::BOTH
        .into_iter()
        .zip([&mut selection.v4, &mut selection.v6])
    {
        let remaining = targets(family, &[(12, 1)]);
        choice.overdue = Some(Overdue { until, remaining });
    }
    rig.reconcile(&snapshot)?;
    sleep(until.since(now()) + Duration::from_millis(20));
    rig.serves(&["b12"])
}

#[test]
fn masquerade_is_optional_covers_hairpins_and_spares_other_traffic() -> Result<()> {
    let mut rig = Rig::new()?;
    let (b11, b12) = (rig.backends[0].clone(), rig.backends[1].clone());
    rig.route_replies()?;
    let seen_as_client = |rig: &Rig, family, to| {
        let mut connection = rig.client.open(to)?;
        connection.request()?;
        let [_, client] = plan::client_ips(family, 2);
        let peers = b11.netns().run("ss -Htn state established sport = :80")?;
        anyhow::Ok(peers.contains(&client.to_string()))
    };

    rig.reconcile(&serving(&web(), &[(11, 1)]))?;
    rig.host().disable_bridge_netfilter()?;
    for family in Family::BOTH {
        assert!(!seen_as_client(&rig, family, frontend(family, 1))?);
        assert!(seen_as_client(&rig, family, b11.address(family, 80))?);
        assert_eq!(b12.netns().request(frontend(family, 1))?, "b11");
        assert_eq!(b11.netns().request(frontend(family, 1))?, "b11");
    }

    let mut config = web();
    config.host.outputs.nftables = Some(evpulse_config::Nftables { masquerade: false });
    rig.reconcile(&serving(&config, &[(11, 1)]))?;
    for family in Family::BOTH {
        assert!(seen_as_client(&rig, family, frontend(family, 1))?);
    }
    Ok(())
}

#[test]
fn names_stay_text_and_the_listing_loads_again() -> Result<()> {
    let mut rig = Rig::new()?;
    rig.host().nft("table inet other {}")?;
    let mut config = web();
    config.pools[0].name = "a\" } }; flush ruleset; # $x \\".into();
    config.tenants[0].name = "é".repeat(200).into();
    config.pools[0].tenant = config.tenants[0].name.clone();
    config.tenants[0].ingress = vec![rig.client.host_port().into(), "a;b{$c}#".into()];
    config.tenants[0].mark = Some(u32::MAX);
    rig.reconcile(&serving(&config, &[(11, 1)]))?;
    rig.serves(&["b11"])?;

    let listing = rig.host().run("nft list table inet evpulse")?;
    assert!(
        listing.contains("\"pool a? } }; flush ruleset; # $x ?, tenant éé"),
        "{listing}"
    );
    assert!(
        listing.contains("203.0.113.1 . 80 . 0 : 198.18.0.11 . 80"),
        "{listing}"
    );
    // Removing it twice is no error.
    rig.host()
        .enter(|| nftables::remove().and_then(|()| nftables::remove()))?;
    assert_eq!(
        rig.host().run("nft list tables inet")?.trim(),
        "table inet other"
    );
    rig.host().nft(&listing)?;
    rig.serves(&["b11"])?;

    config.tenants[0].ingress = vec!["a\"b".into()];
    let error = rig.reconcile(&serving(&config, &[(11, 1)])).unwrap_err();
    assert!(
        format!("{error:#}").contains("rename the interface"),
        "{error:#}"
    );
    rig.serves(&["b11"])
}

#[test]
fn a_missing_route_address_or_forwarding_is_named() -> Result<()> {
    let mut rig = Rig::new()?;
    let warnings = |rig: &mut Rig, mark| {
        let mut config = web();
        config.tenants[0].mark = mark;
        // A new output looks at the routes at once.
        rig.balancer = Balancer::new();
        rig.reconcile(&serving(&config, &[]))?;
        rig.finish()?;
        anyhow::Ok(rig.balancer.warnings())
    };
    assert_eq!(warnings(&mut rig, None)?, "");

    let bridge = rig.lab.host(1).bridge(VNI);
    rig.host()
        .ip(&format!("address flush dev {bridge} scope global"))?;
    let text = warnings(&mut rig, None)?;
    assert!(
        text.contains("tenant blue: this host has no route to 198.18.0.11"),
        "{text}"
    );
    assert!(
        text.contains("no route to 2001:db8:100::11 (pool web)"),
        "{text}"
    );

    rig.host().ip(&format!(
        "route add default dev {}\nroute add 2001:db8:100::/64 dev {bridge}",
        rig.client.host_port()
    ))?;
    let text = warnings(&mut rig, None)?;
    assert!(
        text.contains("only a default route to 198.18.0.11"),
        "{text}"
    );
    assert!(
        text.contains("no address on the interface that leads to 2001:"),
        "{text}"
    );

    rig.host()
        .ip(&format!("route delete 2001:db8:100::/64 dev {bridge}"))?;
    rig.lab.host(1).add_svi_in_table(VNI, 7)?;
    assert_eq!(warnings(&mut rig, Some(7))?, "");
    assert!(warnings(&mut rig, Some(8))?.contains("with mark 0x8"));

    rig.host().sysctl(&[("ipv4/ip_forward", "0")])?;
    let text = warnings(&mut rig, Some(7))?;
    assert!(
        text.contains("set net.ipv4.ip_forward=1") && !text.contains("IPv6"),
        "{text}"
    );
    Ok(())
}

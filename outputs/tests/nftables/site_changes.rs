//! Reloads that rename a tenant or change its `snat`, and must cost no connection.

use std::time::{Duration, Instant};

use anyhow::Result;
use evpulse_engine::Protocol;
use evpulse_lab::Family;

use crate::rig::*;
use crate::routed_rig::*;

/// Backends see the client's own address where there is no `snat`.
fn without_masquerade() -> Result<RoutedRig> {
    let mut rig = RoutedRig::new()?;
    rig.config.host.outputs.nftables = Some(evpulse_config::Nftables { masquerade: false });
    Ok(rig)
}

fn connect(rig: &RoutedRig, family: Family) -> Result<Flow> {
    let side = &rig.sides[0];
    side.accept(side.near_client(Protocol::Tcp, family, 0)?)
}

fn rename(config: &mut Config) {
    let name = format!("{}x", config.tenants[0].name);
    config.tenants[0].name = name.as_str().into();
    for pool in &mut config.pools {
        (pool.name, pool.tenant) = (format!("{}x", pool.name).into(), name.as_str().into());
    }
}

/// Now and then a lookup ends within the step that asks for it, and such a rename shows nothing.
fn rename_often(rig: &mut RoutedRig, source: Ips) -> Result<()> {
    (0..5).try_for_each(|_| {
        rename(&mut rig.config);
        rig.serve_checking(|rig| rig.comes_from(source))
    })
}

#[test]
fn renaming_a_tenant_and_its_pools_never_drops_a_frontend() -> Result<()> {
    let mut rig = without_masquerade()?;
    rig.serve()?;
    rename_often(&mut rig, SNAT_OUTSIDE)?;

    rename(&mut rig.config);
    rig.config.tenants[0].snat = both(SNAT_INSIDE);
    rig.serve_checking(|rig| connect(rig, Family::V4).map(drop))?;
    rig.comes_from(SNAT_INSIDE)?;

    let tenant = &mut rig.config.tenants[0];
    (tenant.l3vni, tenant.snat, tenant.ingress) = (None, Vec::new(), vec!["br0".into()]);
    rig.serve()?;
    rename_often(&mut rig, NEAR_CLIENT)
}

#[test]
fn an_address_is_reachable_before_the_table_translates_to_it() -> Result<()> {
    let mut rig = without_masquerade()?;
    let tenant = &mut rig.config.tenants[0];
    (tenant.l3vni, tenant.snat) = (None, Vec::new());
    rig.serve()?;
    rig.config.tenants[0].snat = both(SNAT_INSIDE);
    rig.balancer.set(&serving(&rig.config, &[(11, 1)]));
    // One step only asks for the site.
    rig.host.enter(|| rig.balancer.step())?;
    rig.wait_rows(SNAT_INSIDE, 2)?;
    rig.serve()?;
    rig.comes_from(SNAT_INSIDE)
}

#[test]
fn a_new_tenant_has_its_address_from_the_start() -> Result<()> {
    RoutedRig::new()?.serve_checking(|rig| {
        let rules = rig.host.run("nft list ruleset")?;
        let translations = rules.matches(&format!(": {}", SNAT_OUTSIDE[0])).count();
        let frontends = rules.matches("203.0.113.1 . 80 comment").count();
        assert_eq!(translations == 0, frontends == 0, "{rules}");
        Ok(())
    })
}

#[test]
fn a_routed_tenant_keeps_its_former_source_while_the_new_route_spreads() -> Result<()> {
    let mut rig = without_masquerade()?;
    let tenant = &mut rig.config.tenants[0];
    let l3vni = tenant.l3vni.take();
    tenant.snat.clear();
    rig.serve()?;
    rig.config.tenants[0].l3vni = l3vni;
    for (former, new) in [(NEAR_CLIENT, SNAT_OUTSIDE), (SNAT_OUTSIDE, SNAT_INSIDE)] {
        rig.config.tenants[0].snat = both(new);
        let start = Instant::now();
        rig.serve_checking(|rig| {
            for family in Family::BOTH {
                let source = connect(rig, family)?.source.ip();
                if source != ip(former, family) {
                    assert_eq!(source, ip(new, family));
                    assert!(start.elapsed() >= Duration::from_secs(1));
                }
            }
            Ok(())
        })?;
        rig.comes_from(new)?;
    }
    Ok(())
}

#[test]
fn a_changed_or_removed_address_stays_until_its_connections_end() -> Result<()> {
    let mut rig = without_masquerade()?;
    rig.serve()?;
    for (old, new) in [(SNAT_OUTSIDE, both(SNAT_INSIDE)), (SNAT_INSIDE, Vec::new())] {
        let mut flow = connect(&rig, Family::V4)?;
        rig.config.tenants[0].snat = new;
        rig.serve()?;
        // The IPv6 address has no connection.
        rig.wait_rows(old, 1)?;
        flow.exchange()?;
        (rig.host).run(&format!("conntrack -D --reply-dst {}", old[0]))?;
        rig.wait_rows(old, 0)?;
    }
    Ok(())
}

#[test]
fn an_old_address_gives_way_to_a_holder_in_spite_of_its_connections() -> Result<()> {
    let mut rig = without_masquerade()?;
    rig.serve()?;
    let _flow = connect(&rig, Family::V4)?;
    rig.config.tenants[0].snat.clear();
    rig.serve()?;
    rig.wait_rows(SNAT_OUTSIDE, 1)?;
    let route = "via 192.0.2.10 dev l3br0 onlink metric 20";
    (rig.host).ip(&format!("route add {} {route}", SNAT_OUTSIDE[0]))?;
    rig.wait_rows(SNAT_OUTSIDE, 0)
}

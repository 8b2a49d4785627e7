//! An address's life: its lifetime, adoption, repair and removal.

use std::net::TcpListener;

use anyhow::{Result, ensure};
use evpulse_engine::vip::{VipRole, VipState};
use evpulse_lab::{WAIT_TIMEOUT, wait_for, wait_until};
use evpulse_netlink::DeviceEvents;
use evpulse_outputs::announcer;

use crate::rig::*;

#[test]
fn an_address_ends_by_itself_unless_its_order_has_no_end() -> Result<()> {
    let rig = Rig::new()?;
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    run.announce(&subnet_vips(), FOR_EVER)?;
    run.announce(&vips(), FOR_EVER)?;
    run.order(&vips(), for_seconds(3))?;
    run.stop(true);
    rig.wait_on(&vips(), &[])?;
    rig.expect_on(&subnet_vips(), &["svi"])?;

    rig.host().enter(|| announcer::remove("/run/other"))?;
    rig.expect_on(&subnet_vips(), &["svi"])?;
    rig.host().run("nft list table inet evpulse_vips")?;
    rig.host().enter(|| announcer::remove(OWNER))?;
    rig.expect_on(&subnet_vips(), &[])?;
    rig.wait_clean()
}

#[test]
fn an_order_that_is_not_renewed_is_withdrawn_and_not_repaired() -> Result<()> {
    let rig = Rig::new()?;
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    run.announce(&vips(), FOR_EVER)?;
    run.order(&vips(), for_seconds(0))?;
    run.wait_state(&vips(), VipState::Ready)?;
    rig.expect_on(&vips(), &[])?;
    assert_eq!(
        rig.host()
            .ip(&format!("route show table all {}", vips()[1]))?,
        ""
    );
    run.order(&vips(), None)?;
    rig.wait_clean()
}

#[test]
fn an_address_that_goes_and_comes_back_in_one_batch_is_reported_again() -> Result<()> {
    let (rig, [ip, _]) = (Rig::new()?, vips());
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    run.announce(&[ip], FOR_EVER)?;
    run.order_anew(ip, FOR_EVER)?;
    run.wait_state(&[ip], VipState::Announced)
}

#[test]
fn the_host_never_sends_from_an_announced_address() -> Result<()> {
    let rig = Rig::new()?;
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    run.announce(&[vips(), subnet_vips()].concat(), FOR_EVER)?;
    // The L3VNI's SVI has no address, so the kernel takes one from another device.
    rig.host().ip("route add 203.0.113.0/24 dev l3\nroute add 2001:db8:f::/64 dev l3\nroute add 198.20.0.0/24 dev svi")?;
    for to in [
        "203.0.113.2",
        "2001:db8:f::2",
        "198.19.0.202",
        "2001:db8:19::200",
        "198.20.0.1",
    ] {
        let route = rig.host().ip(&format!("route get {to}"))?;
        let is_source = |ip| route.contains(&format!("src {ip} "));
        assert!(
            !vips().into_iter().chain(subnet_vips()).any(is_source),
            "{route}"
        );
    }
    Ok(())
}

#[test]
fn renewals_are_no_change_to_those_who_follow_the_devices() -> Result<()> {
    let rig = Rig::new()?;
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    run.announce(&vips(), for_seconds(600))?;
    let mut events = rig.host().enter(|| Ok(DeviceEvents::open()?))?;
    // The lab's own devices may still be coming up.
    let mut seconds = 600;
    wait_for("a renewal with no change", WAIT_TIMEOUT, || {
        events.take();
        seconds += 100;
        run.order(&vips(), for_seconds(seconds))?;
        wait_for("the renewal", WAIT_TIMEOUT, || {
            vips().into_iter().try_for_each(|ip| {
                let shown = rig.shown(ip)?;
                let left = shown
                    .split("valid_lft ")
                    .nth(1)
                    .and_then(|it| it.split("sec").next()?.parse::<u64>().ok());
                ensure!(left > Some(seconds - 50), "{shown}");
                Ok(())
            })
        })?;
        ensure!(!events.take());
        Ok(())
    })?;
    rig.host().ip("address add 198.20.0.1/24 dev svi")?;
    assert!(events.take());
    Ok(())
}

#[test]
fn the_next_run_adopts_what_it_names_and_removes_the_rest() -> Result<()> {
    let (rig, all) = (Rig::new()?, [vips(), subnet_vips()].concat());
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    run.announce(&all, for_seconds(600))?;
    run.stop(true);
    // Another daemon, which announces nothing, takes nothing away.
    let other = rig.announcer("/run/other", NFTABLES)?;
    other.order(&[], None)?;
    other.stop(false);
    rig.expect_on(&subnet_vips(), &["svi"])?;
    rig.host().run("nft list table inet evpulse_vips")?;

    // The kernel removes a route together with its source address.
    rig.host().ip(&format!(
        "route add 198.20.0.0/24 dev lo scope host src {}",
        vips()[0]
    ))?;
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    run.announce(&vips(), VipRole::Undecided)?;
    rig.expect_on(&subnet_vips(), &[])?;
    run.order(&vips(), FOR_EVER)?;
    run.stop(true);
    for ip in vips() {
        assert!(rig.shown(ip)?.contains("valid_lft forever"));
    }
    assert_ne!(rig.host().ip("route show 198.20.0.0/24")?, "");

    rig.announcer(OWNER, NFTABLES)?.order(&[], None)?;
    rig.wait_clean()
}

#[test]
fn what_somebody_removes_is_put_back() -> Result<()> {
    let rig = Rig::new()?;
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    run.announce(&[vips(), subnet_vips()].concat(), FOR_EVER)?;
    let purge = subnet_vips().map(|it| format!("address delete {it}/{} dev svi", host_length(it)));
    for damage in [
        format!("address flush dev {HOLDER}"),
        purge.join("\n"),
        format!("link set {HOLDER} down"),
        format!("link set {DORMANT} down"),
        format!("link delete {HOLDER}"),
    ] {
        rig.host().ip(&damage)?;
        rig.wait_on(&vips(), &[HOLDER])?;
        rig.wait_on(&subnet_vips(), &["svi"])?;
        wait_for("the holder to be up", WAIT_TIMEOUT, || {
            let link = rig.host().ip(&format!("link show {HOLDER}"))?;
            ensure!(link.contains("state UP"), "after {damage}: {link}");
            Ok(())
        })?;
    }
    run.stop(false);
    rig.expect_on(&subnet_vips(), &[])?;
    rig.wait_clean()
}

#[test]
fn an_address_follows_its_tenants_devices_and_subnets() -> Result<()> {
    let rig = Rig::new()?;
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    run.announce(&vips(), FOR_EVER)?;
    rig.host().ip("link delete vx5\nlink delete l3")?;
    run.wait_cause(&vips(), "500")?;
    rig.expect_on(&vips(), &[])?;
    rig.host().ip(L3_DEVICES)?;
    rig.wait_on(&vips(), &[HOLDER])?;

    let subnets = |verb| {
        format!("address {verb} 203.0.113.254/24 dev svi\naddress {verb} 2001:db8:f::fe/64 dev svi")
    };
    rig.host().ip(&subnets("add"))?;
    rig.wait_on(&vips(), &["svi"])?;
    rig.host().ip(&subnets("delete"))?;
    rig.wait_on(&vips(), &[HOLDER])
}

#[test]
fn with_haproxy_a_withdrawn_address_accepts_for_a_moment_longer() -> Result<()> {
    let rig = Rig::new()?;
    let _listener = rig.host().enter(|| Ok(TcpListener::bind("[::]:80")?))?;
    let mut run = rig.announcer(OWNER, HAPROXY)?;
    // A busy machine can miss the moment.
    wait_for("a connection after the withdrawal", WAIT_TIMEOUT, || {
        run.announce(&vips(), FOR_EVER)?;
        rig.wait_connects(&vips(), 80)?;
        run.order(&vips(), VipRole::Standby)?;
        run.wait_state(&vips(), VipState::Ready)?;
        wait_until("the withdrawal", WAIT_TIMEOUT, || {
            Ok(!rig.shown(vips()[1])?.contains(HOLDER))
        })?;
        vips()
            .into_iter()
            .try_for_each(|ip| rig.connect(ip, 80).map(drop))?;
        rig.expect_on(&vips(), &[DORMANT])
    })?;
    assert!(
        rig.host()
            .ip(&format!("link show {DORMANT}"))?
            .contains("state DORMANT")
    );
    rig.wait_on(&vips(), &[])
}

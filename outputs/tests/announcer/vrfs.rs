//! What needs a kernel with VRFs.

use std::net::{TcpListener, TcpStream};

use anyhow::{Result, ensure};
use evpulse_engine::vip::{VipRole, VipState};
use evpulse_lab::{WAIT_TIMEOUT, wait_for, wait_until};

use crate::rig::*;

fn rig_in_vrf() -> Result<Rig> {
    let rig = Rig::new()?;
    rig.host().ip("link add blue up type vrf table 1001
         link set l3 master blue
         link set svi master blue
         address add 2001:db8:19::1/64 dev svi nodad")?;
    Ok(rig)
}

/// Waits until the addresses are local in this table alone, or in none.
fn wait_local_in(rig: &Rig, table: Option<&str>) -> Result<()> {
    wait_for(
        &format!("the addresses to be in {table:?}"),
        WAIT_TIMEOUT,
        || {
            vips().into_iter().try_for_each(|ip| {
                let routes = rig
                    .host()
                    .ip(&format!("route show table all type local {ip}"))?;
                let tables = routes
                    .split(" table ")
                    .skip(1)
                    .filter_map(|it| it.split(' ').next());
                ensure!(tables.eq(table), "{routes}");
                Ok(())
            })
        },
    )
}

#[test]
#[ignore = "needs VRF support; make matrix runs it"]
fn an_address_is_put_back_into_its_vrf_and_goes_with_it() -> Result<()> {
    let rig = rig_in_vrf()?;
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    run.announce(&vips(), for_seconds(600))?;
    wait_local_in(&rig, Some("1001"))?;
    // So does ifreload.
    rig.host().ip(&format!(
        "link set {HOLDER} nomaster\nlink set {DORMANT} nomaster"
    ))?;
    wait_local_in(&rig, Some("1001"))?;

    run.order(&vips(), VipRole::Standby)?;
    run.wait_state(&vips(), VipState::Ready)?;
    assert_eq!(
        rig.host()
            .ip(&format!("route show table all {}", vips()[1]))?,
        ""
    );
    run.announce(&vips(), FOR_EVER)?;
    rig.host().ip("link delete blue")?;
    run.wait_cause(&vips(), "was in VRF blue")?;
    wait_local_in(&rig, None)
}

#[test]
#[ignore = "needs VRF support; make matrix runs it"]
fn ports_are_closed_in_the_tenants_vrf_alone_and_with_haproxy_accept_after_a_withdrawal()
-> Result<()> {
    let rig = rig_in_vrf()?;
    let _service = rig.host().enter(|| Ok(TcpListener::bind("[::]:80")?))?;
    let mut run = rig.announcer(OWNER, HAPROXY)?;
    run.order(&vips(), FOR_EVER)?;
    run.wait(&vips(), |it| {
        it.missing.concat().contains("add `interface blue`")
    })?;
    rig.host().sysctl(&[("ipv4/tcp_l3mdev_accept", "1")])?;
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
            .try_for_each(|ip| rig.connect(ip, 80).map(drop))
    })?;
    run.stop(false);

    let in_main_table = vips().map(|ip| format!("address add {ip} dev lo"));
    rig.host().ip(&in_main_table.join("\n"))?;
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    run.announce(&vips(), FOR_EVER)?;
    for ip in vips() {
        assert!(rig.connect(ip, 80).is_err(), "{ip}");
        rig.host()
            .enter(|| Ok(TcpStream::connect_timeout(&(ip, 80).into(), WAIT_TIMEOUT)?))?;
    }
    Ok(())
}

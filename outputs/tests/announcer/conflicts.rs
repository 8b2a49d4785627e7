//! An address or a device that somebody else has is never taken.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use evpulse_engine::vip::{VipRole, VipState, vip_mac};

use crate::rig::*;

/// The routes that a routing daemon installs for another VTEP's announcement.
fn routes_to(vtep: &str) -> String {
    let [ipv4, ipv6] = vips();
    format!(
        "route replace {ipv4} via {vtep} dev l3 onlink proto bgp metric 20
         route replace {ipv6} via ::ffff:{vtep} dev l3 onlink proto bgp metric 20"
    )
}

#[test]
fn an_address_or_a_host_route_of_this_hosts_stops_the_start_until_it_goes() -> Result<()> {
    let rig = Rig::new()?;
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    for (row, words) in [
        ("address VERB IP dev lo", "an address of this host's lo"),
        (
            "route VERB IP dev svi",
            "another host route for it, dev svi",
        ),
    ] {
        let rows = |verb| {
            vips()
                .map(|ip| {
                    row.replace("VERB", verb)
                        .replace("IP", &format!("{ip}/{}", host_length(ip)))
                })
                .join("\n")
        };
        run.order(&vips(), VipRole::Standby)?;
        run.wait_state(&vips(), VipState::Ready)?;
        rig.host().ip(&rows("add"))?;
        run.order(&vips(), FOR_EVER)?;
        run.wait_cause(&vips(), words)?;
        assert!(!rig.shown(vips()[0])?.contains(HOLDER));
        rig.host().ip(&rows("delete"))?;
        run.wait_state(&vips(), VipState::Announced)?;
    }
    Ok(())
}

#[test]
fn a_route_to_another_vtep_is_a_conflict_only_outside_the_fleets_hosts() -> Result<()> {
    let (rig, peer): (_, IpAddr) = (Rig::new()?, "192.0.2.102".parse()?);
    rig.host().ip(&routes_to("192.0.2.102"))?;
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    run.order(&vips(), VipRole::Standby)?;
    let (vtep, others) = (VTEP.parse().ok(), [peer].into_iter().collect());
    run.wait(&vips(), |it| {
        (&it.state, it.vtep, &it.others) == (&VipState::Ready, vtep, &others)
    })?;

    run.peers = Some(Vec::new());
    run.order(&vips(), FOR_EVER)?;
    run.wait_cause(&vips(), "VTEP 192.0.2.102")?;
    run.peers = Some(vec![peer]);
    run.announce(&vips(), FOR_EVER)?;

    // One that comes later ends nothing.
    rig.host().ip(&routes_to("192.0.2.103"))?;
    run.order(&vips(), for_seconds(600))?;
    run.stop(true);
    rig.expect_on(&vips(), &[HOLDER])
}

#[test]
fn a_silent_station_in_the_subnet_is_asked_for_and_keeps_its_address() -> Result<()> {
    let rig = Rig::new()?;
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    let taken = ["198.19.0.11", "2001:db8:19::11"].map(|it| it.parse().unwrap());
    // IPv6 asks from the SVI's link-local address, which must have passed its own check.
    rig.host().ip("address add fe80::1/64 dev svi nodad")?;
    run.order(&[taken, subnet_vips()].concat(), FOR_EVER)?;
    run.wait_cause(&taken, "on svi")?;
    run.wait_state(&subnet_vips(), VipState::Announced)?;
    rig.expect_on(&taken, &[])
}

#[test]
fn a_device_of_somebody_elses_with_our_name_is_left_alone() -> Result<()> {
    let rig = Rig::new()?;
    rig.host().ip(&format!("link add {HOLDER} type bridge"))?;
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    run.order(&vips(), FOR_EVER)?;
    run.wait_cause(&vips(), "evpv200 exists and is not this daemon's")?;
    rig.host().ip(&format!("link delete {HOLDER}"))?;
    run.wait_state(&vips(), VipState::Announced)
}

#[test]
fn a_subnets_network_and_broadcast_addresses_are_conflicts_in_both_modes() -> Result<()> {
    for is_bridged in [false, true] {
        let mut rig = Rig::new()?;
        if is_bridged {
            Arc::make_mut(&mut rig.tenant).l3vni = None;
        }
        rig.host().ip(&format!(
            "address add 198.19.1.0/31 dev svi\naddress add {VTEP} dev lo"
        ))?;
        let all = ["198.19.0.0", "198.19.0.255", "198.19.1.1"].map(|it| it.parse().unwrap());
        let mut run = rig.announcer(OWNER, NFTABLES)?;
        run.order(&all, FOR_EVER)?;
        for (ip, role) in all.into_iter().zip(["network", "broadcast"]) {
            let cause = format!("it is the {role} address of the subnet 198.19.0.0/24 on svi");
            run.wait_state(&[ip], VipState::Conflict(cause))?;
        }
        run.wait_state(&all[2..], VipState::Announced)?;
        rig.expect_on(&all[..2], &[])?;
    }
    Ok(())
}

#[test]
fn the_mac_that_an_address_had_while_it_was_bridged_is_no_other_holder() -> Result<()> {
    let rig = Rig::new()?;
    let list = |mac_of: &dyn Fn(IpAddr) -> IpAddr| {
        let row = |ip| {
            let mac = vip_mac(rig.tenant.vni, mac_of(ip));
            format!("neighbour replace {ip} dev svi lladdr {mac} nud noarp extern_learn\n")
        };
        rig.host().ip(&subnet_vips().map(row).concat())
    };
    list(&|_| vips()[0])?;
    let mut run = rig.announcer(OWNER, NFTABLES)?;
    run.order(&subnet_vips(), FOR_EVER)?;
    run.wait_cause(&subnet_vips(), "it belongs to 0e:76")?;
    list(&|ip| ip)?;
    run.wait_state(&subnet_vips(), VipState::Announced)
}

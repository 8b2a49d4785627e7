//! Each way of building the lab gives a fabric that carries traffic as it claims to.

use anyhow::{Context, Result, ensure};
use evpulse_lab::{
    Backend, Bridging, Family, LEAVES, Lab, LabBuilder, Redundancy, Routing, Uplink, VNI,
    WAIT_TIMEOUT, wait_for, wait_until,
};
use serde_json::{Map, Value};

/// A lab with a backend on `hv1`, and one on `hv2` that it has reached.
struct ConnectedBackends {
    near: Backend,
    far: Backend,
    lab: Lab,
}

impl ConnectedBackends {
    fn new(builder: LabBuilder) -> Result<Self> {
        let lab = builder.build()?;
        let (near, far) = (lab.add_backend(1, 11)?, lab.add_backend(2, 12)?);
        reach(&near, &far)?;
        Ok(Self { near, far, lab })
    }

    /// Waits until `link` has carried an answer to `hv1`, and returns that frame.
    fn answer_on(&self, link: &Uplink) -> Result<Vec<u8>> {
        let wire = self.lab.spine().wire(&link.spine_port)?;
        wait_for(&format!("an answer on {}", link.name), WAIT_TIMEOUT, || {
            reach(&self.near, &self.far)?;
            let mut frames = wire.frames()?;
            frames.retain(|frame| frame.ends_with(b"b12\n"));
            frames.pop().context("none has come")
        })
    }

    fn uplinks_are_used_cut_mended_and_added(&self) -> Result<()> {
        let host = self.lab.host(1);
        let links = host.uplinks();
        for (cut, other) in [(&links[0], &links[1]), (&links[1], &links[0])] {
            self.answer_on(other)?;
            host.cut_uplink(cut)?;
            self.answer_on(other)?;
            host.mend_uplink(cut)?;
            self.answer_on(cut)?;
        }
        self.answer_on(&host.add_uplink()?).map(drop)
    }
}

fn reach(from: &Backend, to: &Backend) -> Result<()> {
    for family in Family::BOTH {
        let answer = from.netns().request(to.address(family, 80))?;
        ensure!(answer == to.name(), "{answer} answered");
    }
    Ok(())
}

#[test]
fn equal_uplinks_carry_traffic_on_another_udp_port() -> Result<()> {
    let connected = ConnectedBackends::new(Lab::frr()?.uplinks(2).udp_port(8472))?;
    let frame = connected.answer_on(&connected.lab.host(1).uplinks()[0])?;
    let ip_header = if frame[12] == 0x86 { 40 } else { 20 };
    assert_eq!(frame[14 + ip_header + 2..][..2], 8472_u16.to_be_bytes());
    connected.uplinks_are_used_cut_mended_and_added()
}

#[test]
fn unnumbered_uplinks_carry_traffic() -> Result<()> {
    let connected = ConnectedBackends::new(Lab::frr()?.uplinks(2).unnumbered(true))?;
    let addresses = connected.lab.host(1).netns().ip("address show dev eth0")?;
    assert!(!addresses.contains("global"), "{addresses}");
    connected.uplinks_are_used_cut_mended_and_added()
}

#[test]
fn a_mended_unnumbered_uplink_is_ready_to_take_over() -> Result<()> {
    let lab = Lab::frr()?.uplinks(2).unnumbered(true).build()?;
    let host = lab.host(1);
    let links = host.uplinks();
    for (mended, other) in [(&links[0], &links[1]), (&links[1], &links[0])] {
        host.cut_uplink(mended)?;
        host.mend_uplink(mended)?;
        host.cut_uplink(other)?;
        assert_eq!(host.router().unnumbered_links()?, [mended.name.as_str()]);
        let spine = lab.spine_router().unnumbered_links()?;
        assert!(spine.contains(&mended.spine_port), "{spine:?}");
        host.mend_uplink(other)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs FRR 10; `make matrix ARGS=frr10` runs it"]
fn keepalives_flush_every_session_of_frr_10() -> Result<()> {
    let builder = Lab::builder().routing(Routing::Frr10);
    let lab = builder.unnumbered(true).build()?;
    let hosts = lab.hosts().iter().map(|host| host.router());
    for router in hosts.chain([lab.spine_router()]) {
        wait_for("keepalives on every session", WAIT_TIMEOUT, || {
            let peers: Map<String, Value> =
                serde_json::from_str(&router.command("show bgp neighbors json")?)?;
            let sent: Vec<_> = (peers.values())
                .filter(|peer| peer["bgpState"] == "Established")
                .map(|peer| peer["messageStats"]["keepalivesSent"].as_u64())
                .collect();
            // A link's session, and the one between the loopbacks.
            ensure!(sent.len() >= 2, "{sent:?}");
            ensure!(sent.iter().all(|&count| count >= Some(4)), "{sent:?}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_multihomed_backend_is_reached_through_both_leaves_and_then_through_one() -> Result<()> {
    let lab = Lab::frr()?.build()?;
    let near = lab.add_backend(1, 11)?;
    let pair = lab.add_pair(Redundancy::Multihomed, 23)?;
    let host = lab.host(1).netns();
    let vtep = |row: &&str| row.contains(" via ") && row.contains(" fdb");
    let group_has = |count: usize| {
        wait_for("the nexthop group", WAIT_TIMEOUT, || {
            let nexthops = host.ip("nexthop show")?;
            ensure!(nexthops.lines().filter(vtep).count() == count, "{nexthops}");
            let rows = host.bridge("fdb show")?;
            ensure!(rows.contains(" nhid "), "{rows}");
            Ok(())
        })
    };
    group_has(2)?;
    for leaf in LEAVES {
        let before = pair.received_through(leaf)?;
        wait_until("requests through each leaf", WAIT_TIMEOUT, || {
            reach(&near, pair.backend())?;
            Ok(pair.received_through(leaf)? > before + 20)
        })?;
    }
    pair.withdraw(2)?;
    group_has(1)?;
    pair.black_hole(2)?;
    (0..10).try_for_each(|_| reach(&near, pair.backend()))
}

#[test]
fn an_anycast_pair_is_reached_at_the_address_that_its_leaves_share() -> Result<()> {
    let lab = Lab::frr()?.build()?;
    let near = lab.add_backend(1, 11)?;
    let pair = lab.add_pair(Redundancy::Anycast, 23)?;
    let vteps = lab.host(1).vteps_of(VNI, pair.backend().mac())?;
    assert_eq!(vteps, [pair.anycast_vtep()]);
    (0..10).try_for_each(|_| reach(&near, pair.backend()))
}

#[test]
#[ignore = "needs bonding and 802.1Q; `make matrix ARGS=linux-6.1-lab` runs it"]
fn a_tagged_bond_carries_traffic() -> Result<()> {
    ConnectedBackends::new(Lab::builder().uplinks(2).bond(true).uplink_vlan(7))?
        .uplinks_are_used_cut_mended_and_added()
}

#[test]
#[ignore = "needs bridge VLAN filtering; `make matrix ARGS=linux-6.1-lab` runs it"]
fn vlan_aware_bridges_carry_two_tenants() -> Result<()> {
    for (bridging, routing) in [
        (Bridging::VlanAware, Routing::Frr),
        (Bridging::SingleVxlan, Routing::Frr10),
    ] {
        let connected = ConnectedBackends::new(Lab::builder().bridging(bridging).routing(routing))?;
        let lab = &connected.lab;
        lab.add_tenant(10200)?;
        let add = |host, id| lab.backend(host, id).tenant(10200).start();
        // Backend 12 is in both tenants, and each must reach its own.
        reach(&add(1, 11)?, &add(3, 12)?)?;
        reach(&connected.near, &connected.far)?;
    }
    Ok(())
}

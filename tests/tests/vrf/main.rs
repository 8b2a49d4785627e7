//! Routed fabrics with real FRR. A lab is slow to build under emulation, so each scenario walks
//! through many steps. Those with VRFs need `scripts/vm`: run `make matrix ARGS=vrf`.

mod balancing;
mod checks;
mod guide;
mod rig;
mod underlay;
mod vips;

use anyhow::Result;
use evpulse_lab::routed::Tables;
use evpulse_lab::{Bridging, Lab, LabBuilder, Routing};

use crate::rig::Rig;

fn walk_through(builder: LabBuilder) -> Result<()> {
    let rig = Rig::new(builder)?;
    let mut hv1 = rig.step("checks", checks::routed_backends_are_checked_in_both_modes)?;
    rig.step("ECMP", |rig| checks::a_black_hole_is_named(rig, &hv1))?;
    rig.step("withdrawal", |rig| checks::routes_are_followed(rig, &hv1))?;
    let hv3 = rig.step("only an L3VNI", checks::a_source_waits_for_its_holder)?;
    rig.step("snat", |rig| balancing::snat_reaches_other_hosts(rig, &hv1))?;
    rig.step("a guest stops", a_port_goes_down)?;
    rig.step("VIP", |rig| balancing::a_vip_is_a_backend(rig, &hv3))?;
    rig.step("reset", |rig| {
        balancing::an_empty_pool_resets(rig, &hv1, &hv3)
    })?;
    if rig.vrf.device().is_some() {
        rig.step("two VRFs", |rig| balancing::vrfs_stay_apart(rig, &hv1))?;
    }
    hv1.stop()?;
    rig.underlay.finish(&rig.lab)
}

/// FRR 10.7 then forgets each IPv4 kernel route out of an interface with no IPv4 address, such as
/// an L3VNI's SVI. The steps after this one need hv1's `snat` and hv3's source to be advertised.
fn a_port_goes_down(rig: &Rig) -> Result<()> {
    for host in [1, 3].map(|number| rig.lab.host(number)) {
        (host.netns())
            .ip("link add guest up type veth peer name guest-peer\nlink set guest-peer up")?;
        host.router().wait_interface("guest")?;
        host.netns().ip("link set guest down")?;
    }
    Ok(())
}

fn with_vrfs(routing: Routing) -> LabBuilder {
    Lab::builder().routing(routing).routed(Tables::Vrfs)
}

#[test]
fn an_l3vni_in_the_main_table_is_checked_and_balanced() -> Result<()> {
    walk_through(Lab::frr()?.routed(Tables::Main))
}

#[test]
#[ignore = "needs VRFs: make matrix"]
fn vrfs_are_checked_and_balanced_with_frr_8() -> Result<()> {
    walk_through(with_vrfs(Routing::Frr))
}

#[test]
#[ignore = "needs VRFs: make matrix"]
fn vrfs_are_checked_and_balanced_with_frr_10() -> Result<()> {
    walk_through(with_vrfs(Routing::Frr10))
}

#[test]
#[ignore = "needs VRFs and VLANs: make matrix"]
fn vrfs_are_checked_and_balanced_on_a_single_vxlan_device() -> Result<()> {
    walk_through(with_vrfs(Routing::Frr10).bridging(Bridging::SingleVxlan))
}

#[test]
#[ignore = "needs VRFs: make matrix"]
fn the_guide_works_and_an_ifreload_costs_no_request() -> Result<()> {
    guide::follow(with_vrfs(Routing::Frr10))
}

#[test]
#[ignore = "needs VRFs: make matrix"]
fn vips_are_announced_and_outlast_an_ifreload_and_a_host() -> Result<()> {
    vips::announce_and_fail_over(with_vrfs(Routing::Frr))
}

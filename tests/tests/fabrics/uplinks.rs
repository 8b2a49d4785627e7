//! Several uplinks, which fail, return and are added.

use std::time::Duration;

use anyhow::Result;
use evpulse_lab::{Lab, LabBuilder, SOURCE_MAC, Status, Uplink, VNI, holds_for};

use crate::rig::{DIRECT_VNI, NATIVE, Rig, wait_nic};

/// Waits until a link has carried a VXLAN frame to the source in each tenant, and one from the
/// direct tenant's source. The kernel may keep a VXLAN device's own frames to one link.
fn wait_in_use(rig: &Rig, link: &Uplink) -> Result<()> {
    wait_nic(&rig.daemon, &link.name, |nic| nic["receive"] == NATIVE)?;
    let wire = rig.lab.spine().wire(&link.spine_port)?;
    for (vni, mac_at) in [(VNI, 8), (DIRECT_VNI, 8), (DIRECT_VNI, 14)] {
        let header = ((0x08 << 56) | (u64::from(vni) << 8)).to_be_bytes();
        wire.wait_frame(&format!("VNI {vni} on {}", link.name), |frame| {
            let mut spans = frame.windows(mac_at + 6);
            spans
                .any(|span| span.starts_with(&header) && span.ends_with(&SOURCE_MAC.0))
                .then_some(())
        })?;
    }
    Ok(())
}

/// Cuts and mends each of two uplinks and adds a third, with no backend changing state.
fn uplinks_are_followed(builder: LabBuilder) -> Result<Rig> {
    let mut rig = Rig::new(builder.uplinks(2))?;
    rig.daemon.start(&[])?;
    let (host, links) = (rig.host(), rig.host().uplinks());
    links.iter().try_for_each(|link| wait_in_use(&rig, link))?;
    let start = rig.settle(NATIVE)?;
    for link in &links {
        host.cut_uplink(link)?;
        rig.stays_up(&start, NATIVE)?;
        host.mend_uplink(link)?;
        wait_in_use(&rig, link)?;
    }
    wait_in_use(&rig, &host.add_uplink()?)?;
    rig.stays_up(&start, NATIVE)?;
    Ok(rig)
}

#[test]
fn equal_uplinks_are_all_used_and_followed_as_they_fail_return_and_are_added() -> Result<()> {
    uplinks_are_followed(Lab::builder()).map(drop)
}

#[test]
fn unnumbered_uplinks_are_all_used_and_followed_as_they_fail_return_and_are_added() -> Result<()> {
    uplinks_are_followed(Lab::frr()?.unnumbered(true)).map(drop)
}

#[test]
#[ignore = "needs bonding and 802.1Q; `make matrix` runs it"]
fn the_members_of_a_tagged_bond_are_all_used_and_followed() -> Result<()> {
    let rig = uplinks_are_followed(Lab::builder().bond(true).uplink_vlan(7))?;

    // So far the tag has travelled beside the frame, as on a NIC that strips it.
    let start = rig.settle(NATIVE)?;
    rig.wait_resets("af-xdp")?;
    for link in rig.host().uplinks() {
        let in_band = format!("ethtool -K {} txvlan off", link.spine_port);
        rig.lab.spine().run(&in_band)?;
    }
    rig.stays_up(&start, NATIVE)
}

#[test]
fn a_silent_backend_still_goes_down_while_one_uplink_is_switched_off() -> Result<()> {
    let rig = Rig::running(Lab::simulated_builder().uplinks(2))?;
    let (host, backend) = (rig.host(), &rig.backends[1]);
    let link = &host.uplinks()[0];
    wait_in_use(&rig, link)?;
    // Frozen, the daemon meets the dead link with probes that are already due on it.
    rig.daemon.freeze()?;
    let switch_off = format!("ip link set {} down; sleep 0.3", link.name);
    host.netns().run(&switch_off)?;
    rig.daemon.resume()?;

    backend.filter(80)?;
    let timed_out = |status: &Status| Ok(status.backends().any(|it| it.reason == "timeout"));
    rig.daemon.wait_status("a timeout", timed_out).map(drop)
}

#[test]
fn replies_that_get_round_the_filter_are_named_and_count_only_in_auto_mode() -> Result<()> {
    let mut rig = Rig::new(Lab::simulated_builder().uplinks(2))?;
    let links = rig.host().uplinks();
    let config = |mode| {
        let one_uplink = format!("[dataplane]\ninterfaces = [\"{}\"]\n", links[0].name);
        rig.config(mode).replacen("[dataplane]\n", &one_uplink, 1)
    };
    let configs = ["native", "auto"].map(config);
    rig.host().cut_uplink(&links[0])?;
    for (config, effect, state) in [
        (&configs[0], "they do not count", "unknown"),
        (&configs[1], "cannot be checked", "up"),
    ] {
        rig.daemon.write_config(config)?;
        rig.daemon.start(&[])?;
        rig.daemon.wait_status(effect, |status| {
            let warnings = rig.daemon.status_json()?["warnings"].to_string();
            Ok(warnings.contains("without the filter")
                && warnings.contains(effect)
                && status.backends().all(|backend| backend.state == state))
        })?;
        rig.daemon.stop()?;
    }
    Ok(())
}

#[test]
fn no_backend_is_blamed_while_the_only_uplink_is_cut() -> Result<()> {
    let rig = Rig::running(Lab::builder())?;
    let link = &rig.host().uplinks()[0];
    rig.host().cut_uplink(link)?;
    holds_for("no backend has timed out", Duration::from_secs(3), || {
        let status = rig.daemon.status()?;
        Ok(status.backends().all(|backend| backend.reason != "timeout"))
    })?;
    // Nor does any stay in service on the strength of an old result.
    rig.daemon.wait_status("all backends to leave", |status| {
        Ok(status.backends().all(|backend| !backend.selected))
    })?;
    rig.host().mend_uplink(link)?;
    rig.settle(NATIVE).map(drop)
}

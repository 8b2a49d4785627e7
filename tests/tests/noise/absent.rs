//! Thousands of backends that answer no ARP or ND, beside one that is new.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Result, ensure};
use evpulse_lab::{Family, Lab, VNI, pool_config, tenant_config};
use evpulse_tests::{DaemonExt, addresses, tap_uplink};

use crate::{NOISY_VNI, OPEN};

/// In each tenant. Together they ask for three times the rate that a host allows.
const ABSENT: u16 = 10_000;
/// Behind the absent ones, a new backend would wait for ten times as many.
const MAX_FRAMES_BEFORE_ITS_TURN: usize = 3000;

fn absent(family: Family) -> Vec<SocketAddr> {
    let ip = |number: u16| match family {
        Family::V4 => IpAddr::from(Ipv4Addr::from_bits(0xc612_8000 + u32::from(number))),
        Family::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0x100, 0, 0, 0, 1, number).into(),
    };
    (0..ABSENT)
        .map(|number| (ip(number), OPEN).into())
        .collect()
}

fn mentions(frame: &[u8], ip: IpAddr) -> bool {
    let octets = match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    frame.windows(octets.len()).any(|bytes| bytes == octets)
}

#[test]
fn a_new_backend_is_asked_for_before_the_absent_of_its_own_tenant_and_of_another() -> Result<()> {
    let lab = Lab::simulated()?;
    lab.add_tenant(NOISY_VNI)?;
    let new = addresses(&[&lab.backend(2, 12).silent().start()?], OPEN);
    let config = tenant_config("blue", VNI)
        + &tenant_config("red", NOISY_VNI)
        + &pool_config("absent-blue", "blue", &absent(Family::V6))
        + &pool_config("absent-red", "red", &absent(Family::V4));
    let daemon = lab.host(1).start_daemon(&config)?;
    let uplink = tap_uplink(&lab, 1)?;
    for family in Family::BOTH {
        let ip = absent(family)[1000].ip();
        uplink.wait_frame("a backlog", |it| mentions(it, ip).then_some(()))?;
    }

    let file = daemon.config_path().with_extension("applied");
    std::fs::write(&file, pool_config("new", "blue", &new))?;
    daemon.cli(&["apply", &file.to_string_lossy()])?;
    let mut unasked = new.clone();
    let mut all_asked = |frame: &[u8]| {
        unasked.retain(|address| !mentions(frame, address.ip()));
        unasked.is_empty()
    };
    // The frames that left before the write was answered do not count against it.
    if !uplink.frames()?.iter().any(|frame| all_asked(frame)) {
        let mut count = 0;
        uplink.wait_frame("questions for the new backend", |frame| {
            count += 1;
            all_asked(frame).then_some(())
        })?;
        ensure!(
            count < MAX_FRAMES_BEFORE_ITS_TURN,
            "{count} frames went first"
        );
    }
    daemon.wait_backends(&new, "up", "ok")
}

//! Backends whose replies come from another MAC than the one that probes go to.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use evpulse_lab::plan::{SOURCE_IPS, SOURCE_MAC};
use evpulse_lab::{Backend, Lab, Mac, VNI, WAIT_TIMEOUT, tenant_config, wait_for};
use evpulse_tests::{DaemonExt, SEND_MODES, addresses};

use crate::kinds::pool;
use crate::{explanation, with_xdp_mode};

/// The port of each pool, and its check.
const CHECKS: [(u16, &str); 3] = [(80, "tcp"), (53, "udp"), (7, "icmp")];

/// Adds a backend with `mac`, whose route to the source leaves by a second interface.
fn add_backend(lab: &Lab, (host, id): (u8, u8), mac: [u8; 6]) -> Result<Backend> {
    let backend = lab.backend(host, id).mac(Mac(mac)).start()?;
    let mut lines = format!(
        "link add second link {} address 02:aa:00:00:00:{id} type macvlan
        link set second addrgenmode none
        link set second up\n",
        backend.interface()
    );
    for (source, own) in SOURCE_IPS.into_iter().zip(addresses(&[&backend], 53)) {
        lines += &format!("route add {source} dev second\n");
        lines += &format!("neighbour add {source} lladdr {SOURCE_MAC} dev second\n");
        backend.listen_udp(own)?;
    }
    let unchecked =
        ["all", "default", &backend.interface()].map(|it| format!("ipv4/conf/{it}/rp_filter"));
    (backend.netns()).sysctl(&unchecked.each_ref().map(|key| (key.as_str(), "0")))?;
    backend.netns().ip(&lines)?;
    Ok(backend)
}

fn monitors(backends: &[&Backend]) -> Vec<SocketAddr> {
    CHECKS.map(|(port, _)| addresses(backends, port)).concat()
}

fn another_mac_counts_only_where_it_is_allowed(xdp_mode: &str, send: &str) -> Result<()> {
    let lab = Lab::simulated()?;
    let backends = [
        &add_backend(&lab, (1, 11), [0, 0, 0x5e, 0, 1, 7])?,
        &add_backend(&lab, (2, 12), [0, 0, 0x5e, 0, 1, 255])?,
        &add_backend(&lab, (2, 13), [0, 0, 0x5e, 0, 2, 7])?,
        // These two lie just outside VRRP's ranges.
        &add_backend(&lab, (1, 14), [0, 0, 0x5e, 0, 0, 7])?,
        &add_backend(&lab, (2, 15), [0, 0, 0x5e, 0, 3, 7])?,
    ];
    let (vrrp, others) = (monitors(&backends[..3]), monitors(&backends[3..]));
    let config = |keys: &str| {
        let pools = CHECKS.map(|(port, kind)| {
            pool(
                kind,
                &addresses(&backends, port),
                &format!("type = {kind:?}"),
            )
        });
        let tenant = tenant_config("blue", VNI);
        with_xdp_mode(
            xdp_mode,
            &format!("{tenant}{send}\n{keys}\n{}", pools.concat()),
        )
    };

    let mut daemon = lab.host(1).start_daemon(&config(""))?;
    daemon.wait_backends(&vrrp, "up", "ok")?;
    daemon.wait_backends(&others, "down", "timeout")?;
    daemon.wait_growth("/rejected/backend-mac")?;
    // The filter remembers only a tenant's last rejection, so ask about every port of the address.
    for backend in &backends[3..] {
        wait_for("explain to advise any_mac", WAIT_TIMEOUT, || {
            let said = monitors(&[backend])
                .into_iter()
                .map(|it| explanation(&daemon, it));
            let said = said.collect::<Result<String>>()?;
            ensure!(said.contains("set any_mac in the tenant"), "{said}");
            Ok(())
        })?;
    }

    daemon.reload(&config("any_mac = true"))?;
    daemon.wait_all_up()?;
    daemon.reload(&config("any_mac = false"))?;
    daemon.wait_backends(&others, "down", "timeout")?;
    daemon.ensure_always_up(&vrrp)?;

    daemon.stop()?;
    daemon.write_config(&config("any_mac = true"))?;
    daemon.start(&[])?;
    daemon.wait_all_up().map(drop)
}

#[test]
fn another_mac_counts_for_vrrp_or_with_any_mac_from_the_port() -> Result<()> {
    another_mac_counts_only_where_it_is_allowed("native", SEND_MODES[0])
}

#[test]
fn another_mac_counts_for_vrrp_or_with_any_mac_directly() -> Result<()> {
    another_mac_counts_only_where_it_is_allowed("native", SEND_MODES[1])
}

#[test]
fn another_mac_counts_for_vrrp_or_with_any_mac_without_the_filter() -> Result<()> {
    another_mac_counts_only_where_it_is_allowed("off", SEND_MODES[0])
}

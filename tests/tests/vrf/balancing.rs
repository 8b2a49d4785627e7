//! The steps in which hv1 balances connections to backends on other hosts.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use evpulse_lab::routed::{L3VNI, Prefix, Source, Subnet};
use evpulse_lab::{Daemon, Netns};
use evpulse_tests::{DaemonExt, addresses, disable_bridge_netfilter};

use crate::rig::{Rig, frontends, pool, reload, wait_host_routes, wait_serves};

const OUTPUT: &str = "[output.nftables]\n";
const BACKENDS: [&str; 3] = ["b12", "b13", "p1"];

/// A tenant of hv1 with the `snat` addresses of `source`, and its pool behind the VIP.
fn balanced(name: &str, subnet: &Subnet, source: Source, backends: &[SocketAddr]) -> String {
    let tenant = subnet.tenant_config(name, 1) + &source.snat_key();
    let ([ipv4, ipv6], pool) = (frontends(), pool(name, backends));
    format!("{tenant}{pool}frontends = [\"{ipv4}\", \"{ipv6}\"]\n")
}

/// First from addresses in hv1's own subnet, and then from some outside all subnets.
pub fn snat_reaches_other_hosts(rig: &Rig, daemon: &Daemon) -> Result<()> {
    let sources = [rig.near.source(1), rig.vrf.source(1)];
    for source in sources {
        let blue = balanced("blue", &rig.near, source, &rig.addresses());
        reload(daemon, &format!("{OUTPUT}{blue}"))?;
        wait_host_routes(&rig.vrf, source.snat, &[1])?;
        daemon.wait_backends(&rig.addresses(), "up", "ok")?;
        wait_serves(rig.client.netns(), &BACKENDS)?;
    }
    wait_host_routes(&rig.vrf, sources[0].snat, &[])
}

/// hv3 checks the frontends that hv1 balances.
pub fn a_vip_is_a_backend(rig: &Rig, hv3: &Daemon) -> Result<()> {
    // Where the kernel has bridge netfilter, it drops what is balanced back into the same bridge.
    disable_bridge_netfilter(rig.lab.host(1).netns())?;
    let config = rig.vrf.tenant_config("blue", 3) + &pool("blue", &frontends());
    reload(hv3, &config)?;
    hv3.wait_backends(&frontends(), "down", "no-route")?;
    for frontend in frontends() {
        rig.vrf.advertise(1, Prefix::host(frontend.ip()), true)?;
    }
    hv3.wait_backends(&frontends(), "up", "ok")
}

/// The resets reach a client on the balancer's own bridge, and hv3 through the L3VNI.
pub fn an_empty_pool_resets(rig: &Rig, hv1: &Daemon, hv3: &Daemon) -> Result<()> {
    // The backends fall silent, so that only hv1 can send a reset.
    rig.bridged.filter(80)?;
    rig.type2.filter(80)?;
    rig.type5.black_hole(2, true)?;
    hv1.wait_backends(&rig.addresses(), "down", "timeout")?;
    ensure_refused(rig.client.netns())?;
    hv3.wait_backends(&frontends(), "down", "refused")?;
    rig.bridged.unfilter(80)?;
    rig.type2.unfilter(80)?;
    rig.type5.black_hole(2, false)?;
    hv3.wait_backends(&frontends(), "up", "ok")
}

fn ensure_refused(client: &Netns) -> Result<()> {
    frontends().into_iter().try_for_each(|to| {
        let answer = client.request(to);
        let error = answer.as_ref().err().and_then(|it| it.downcast_ref());
        let kind = error.map(io::Error::kind);
        ensure!(
            kind == Some(ErrorKind::ConnectionRefused),
            "{to} gave {answer:?}"
        );
        Ok(())
    })
}

/// A second VRF has the same source, `snat`, frontend, client and backend addresses as the first.
pub fn vrfs_stay_apart(rig: &Rig, daemon: &Daemon) -> Result<()> {
    let vrf = rig.lab.add_vrf(L3VNI + 1, &[1, 2])?;
    let (near, far) = (vrf.add_subnet(0, &[1])?, vrf.add_subnet(1, &[2])?);
    let twin = rig.lab.backend(2, 13).subnet(&far).start()?;
    let client = rig.lab.add_client_in(&near, 1, 101)?;
    let shared = addresses(&[&twin], 80);
    assert_eq!(shared, addresses(&[&rig.type2], 80));

    let blue = balanced("blue", &rig.near, rig.vrf.source(1), &shared);
    let red = balanced("red", &near, vrf.source(1), &shared);
    reload(daemon, &format!("{OUTPUT}{blue}{red}"))?;
    daemon.wait_all_up()?;
    wait_host_routes(&vrf, vrf.source(1).snat, &[1])?;
    wait_serves(client.netns(), &[twin.name()])?;
    wait_serves(rig.client.netns(), &[rig.type2.name()])?;

    shared.iter().try_for_each(|&address| twin.stop(address))?;
    daemon.wait_status("only red's backends to be refused", |status| {
        let all_are = |pool, reason| -> Result<bool> {
            let mut backends = status.pool(pool)?.backends.iter();
            Ok(backends.all(|it| it.reason == reason))
        };
        Ok(all_are("red", "refused")? && all_are("blue", "ok")?)
    })?;
    ensure_refused(client.netns())?;
    wait_serves(rig.client.netns(), &[rig.type2.name()])
}

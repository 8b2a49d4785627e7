//! OVN load balancers with `options:evpulse-check`, which the release does not know.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::etcd::{Etcd, observer_config};
use evpulse_lab::ovn::Central;
use evpulse_lab::{Daemon, Family, Lab, WAIT_TIMEOUT, holds_for, wait_for};

use crate::{install_release, release_binary, reports};

/// Adds a load balancer for `backend`, with the backend's port as its VIP's.
fn add_balancer(ovn: &Central, protocol: &str, backend: SocketAddr, check: &str) -> Result<()> {
    let (ip, port) = (backend.ip(), backend.port());
    let script = format!(
        r#"ovn-nbctl --may-exist lr-add gateway -- set Logical_Router gateway options:chassis=hv1
           ovn-nbctl lb-add lb{port} 203.0.113.9:{port} {backend} {protocol} -- lr-lb-add gateway lb{port}
           ovn-nbctl --wait=sb --id=@check create Load_Balancer_Health_Check vip='"203.0.113.9:{port}"' \
               options:interval=1 'options:evpulse-check={check:?}' -- set Load_Balancer lb{port} \
               health_check=@check ip_port_mappings:{ip}=fabric:198.18.0.250:evpn"#
    );
    ovn.run(&script).map(drop)
}

fn config(host: u8, ovn: &Central) -> String {
    let section = format!(
        "[[ovn]]\nsouthbound = '{}'\nzone = 'evpn'\ntenant = 'blue'\n",
        ovn.unix()
    );
    observer_config(host) + &section
}

fn wait_fleet(
    daemon: &Daemon,
    pointer: &str,
    expected: impl Into<serde_json::Value>,
) -> Result<()> {
    let expected = expected.into();
    wait_for(
        &format!("the fleet's {pointer} to be {expected}"),
        WAIT_TIMEOUT,
        || {
            let fleet = reports::get(daemon, "/v1/fleet")?;
            ensure!(fleet.pointer(pointer) == Some(&expected), "{fleet:#}");
            Ok(())
        },
    )
}

#[test]
#[ignore = "needs the release: make matrix ARGS=mixed-fleet"]
fn a_pool_whose_author_runs_the_release_is_written_by_ovns_own_check() -> Result<()> {
    let lab = Lab::new()?;
    let (ovn, etcd) = (Central::start(lab.spine())?, Etcd::start(&lab)?);
    let backend = lab.add_backend(4, 14)?;
    let address = backend.address(Family::V4, 80);
    let fleet = etcd.config() + "lease = '30s'\n";
    let writer = lab.host(2).start_daemon(&(config(2, &ovn) + &fleet))?;
    wait_fleet(&writer, "/writers/ovn", "hv2")?;
    let mut author = install_release(lab.host(1).netns(), &(config(1, &ovn) + &fleet))?;
    author.start(&[])?;

    writer.freeze()?;
    add_balancer(&ovn, "tcp", address, r#"{"type":"http","port":9}"#)?;
    wait_fleet(&author, "/pools", 1)?;
    writer.resume()?;
    ovn.wait_status(address, "online")?;
    holds_for(
        "the row outlasts its max_age",
        Duration::from_secs(7),
        || ovn.has_status(address, "online"),
    )?;
    wait_fleet(&writer, "/writers/ovn", "hv2")?;
    backend.stop(address)?;
    ovn.wait_status(address, "offline")
}

#[test]
#[ignore = "needs the release: make matrix ARGS=mixed-fleet"]
fn the_release_runs_the_imported_pools_that_it_can_while_the_database_is_away() -> Result<()> {
    let lab = Lab::simulated()?;
    let mut ovn = Central::start(lab.spine())?;
    let backend = lab.add_backend(4, 14)?;
    let [http, tcp, icmp, none] = [81, 82, 83, 84].map(|port| backend.address(Family::V4, port));
    add_balancer(&ovn, "tcp", http, r#"{"type":"http"}"#)?;
    add_balancer(&ovn, "udp", tcp, r#"{"type":"tcp","port":80}"#)?;
    add_balancer(&ovn, "udp", icmp, r#"{"type":"icmp"}"#)?;
    add_balancer(&ovn, "tcp", none, r#"{"type":"none"}"#)?;
    let mut daemon = Daemon::new(lab.host(1).netns(), &config(1, &ovn))?;
    daemon.start(&["--retain"])?;
    daemon.wait_status("four pools", |status| Ok(status.pools.len() == 4))?;
    daemon.stop()?;

    ovn.kill_server(0);
    daemon.set_binary(release_binary()?);
    daemon.start(&[])?;
    daemon.wait_backend(tcp, "up", "ok")?;
    daemon.wait_backend(icmp, "up", "ok")?;
    assert!(daemon.backend(none)?.selected);
    ovn.start_server(0)?;
    daemon.wait_backend(http, "down", "refused").map(drop)
}

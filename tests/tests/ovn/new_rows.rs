//! Rows that start `offline`, as northd makes them after OVN 26.03. The lab's northd is older, so it
//! is paused and the tests insert the rows.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use evpulse_lab::ovn::{Central, Interconnect};
use evpulse_lab::{Daemon, Lab, WAIT_TIMEOUT, wait_for};

use crate::{OFFLINE, ONLINE, config, history, nbctl};

const VIP: &str = "203.0.113.10:80";

fn backend(host: u8) -> SocketAddr {
    ([198, 18, 0, host], 80).into()
}

/// The `ovn-sbctl` command that inserts a row as that northd does. Its `max_age` outlasts the test.
fn insert(host: u8) -> String {
    format!(
        " -- create Service_Monitor type=load-balancer ip=198.18.0.{host} port=80 protocol=tcp \
         logical_port=fabric src_ip=198.18.0.250 remote=true status=offline \
         options:az-name=evpn options:interval=600"
    )
}

/// The one that gives the VIP these backends.
fn list(hosts: &[u8]) -> String {
    let backends = Vec::from_iter(hosts.iter().map(|it| backend(*it).to_string())).join(",");
    format!(r#" -- set Load_Balancer web 'vips:"{VIP}"="{backends}"'"#)
}

/// Starts an evpulse that knows of an unchecked VIP for the backends 1 to 3. It has no source, so
/// no verdict ever comes.
fn start(lab: &Lab, ovn: &Central, keys: &str) -> Result<Daemon> {
    nbctl(
        ovn,
        &format!(
            "lb-add web {VIP} {} tcp -- lr-lb-add gateway web",
            backend(1)
        ),
    )?;
    ovn.run(&format!(
        "ovs-appctl -t $PWD/northd.ctl pause; ovn-sbctl {} {}",
        list(&[1, 2, 3]),
        insert(99)
    ))?;
    let unowned = config(ovn.unix()).replace("vni =", "owner = 'nobody'\nvni =");
    let daemon = lab.host(1).start_daemon(&(unowned + keys))?;
    wait_pooled(&daemon, 99)?;
    Ok(daemon)
}

fn wait_pooled(daemon: &Daemon, host: u8) -> Result<()> {
    wait_for("the row to be in a pool", WAIT_TIMEOUT, || {
        daemon.backend(backend(host)).map(drop)
    })
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn only_a_backend_that_was_in_service_goes_online_before_its_verdict() -> Result<()> {
    let lab = Lab::simulated()?;
    let ovn = Central::start(lab.host(1).netns())?;
    let daemon = start(&lab, &ovn, "")?;
    let sbctl = |commands: String| ovn.run(&format!("ovn-sbctl {commands}"));
    sbctl(insert(1))?;
    ovn.wait_status(backend(1), ONLINE)?;
    wait_pooled(&daemon, 1)?;

    // One new backend comes with its row, and the other gets its mapping later.
    sbctl(list(&[1, 2, 3, 4, 5]) + &insert(4))?;
    wait_pooled(&daemon, 4)?;
    sbctl(insert(5))?;
    sbctl(insert(2))?;
    ovn.wait_status(backend(2), ONLINE)?;

    let find = "$(ovn-sbctl --bare --columns=_uuid find Service_Monitor ip=198.18.0.2)";
    sbctl(format!("set Service_Monitor {find} status=offline"))?;
    sbctl(insert(3))?;
    ovn.wait_status(backend(3), ONLINE)?;
    wait_pooled(&daemon, 3)?;
    assert_eq!(history(&ovn, backend(2))?, [OFFLINE, ONLINE, OFFLINE]);
    for host in [4, 5, 99] {
        assert_eq!(history(&ovn, backend(host))?, [OFFLINE], "backend {host}");
    }
    Ok(())
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn beside_ovn_ic_each_such_row_ends_with_the_same_status() -> Result<()> {
    let lab = Lab::simulated()?;
    let ovn = Central::start(lab.host(1).netns())?;
    let mut interconnect = Interconnect::start(lab.spine())?;
    interconnect.join(&ovn, "west")?;
    ovn.run("ovs-appctl -t $PWD/ic.ctl pause")?;
    let _daemon = start(
        &lab,
        &ovn,
        &format!("ic_southbound = '{}'", interconnect.unix()),
    )?;
    ovn.run(&format!(
        "ovs-appctl -t $PWD/ic.ctl resume; ovn-sbctl {} {} {}",
        list(&[1, 2, 3, 4]),
        insert(1),
        insert(4)
    ))?;
    for (host, status) in [(1, ONLINE), (4, OFFLINE), (99, OFFLINE)] {
        wait_for("the interconnect's status", WAIT_TIMEOUT, || {
            let find = format!("find Service_Monitor ip=198.18.0.{host} status={status}");
            ensure!(
                !interconnect.sbctl(&find)?.is_empty(),
                "backend {host} is not {status}"
            );
            Ok(())
        })?;
        ovn.wait_status(backend(host), status)?;
    }
    assert!(!history(&ovn, backend(4))?.iter().any(|it| it == ONLINE));
    Ok(())
}

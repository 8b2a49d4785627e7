//! docs/octavia-provider.md from top to bottom, by the real client.

use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::servers::Nginx;
use evpulse_lab::{WAIT_TIMEOUT, holds_for, wait_for};
use evpulse_tests::DaemonExt;

use crate::{Setup, wait_statuses};

const VIP: &str = "100.127.0.10:80";
const FLOATING_IP: &str = "203.0.113.10:80";

/// How many checks they have answered.
fn checks(servers: &[Nginx]) -> Result<usize> {
    let requests = servers.iter().map(Nginx::requests);
    let requests = requests.collect::<Result<Vec<_>>>()?.concat();
    Ok(requests.iter().filter(|it| it.uri == "/healthz").count())
}

#[test]
#[ignore = "needs OpenStack and Debian sid's OVN; `make matrix` runs it"]
fn a_load_balancer_follows_its_fabric_members_from_its_creation_to_its_deletion() -> Result<()> {
    let mut setup = Setup::start()?;
    let [create, monitor, float, extend, delete] = [(); 5].map(|()| setup.guide.take("sh"));
    let (cloud, daemon) = (&setup.cloud, &setup.daemon);
    let (client, outside) = (&cloud.client, &cloud.outside);
    let start = |host, id| Ok(setup.add_web_server(host, id, "")?.1);
    let servers = [start(2, 12), start(3, 13), start(4, 14), start(3, 131)];
    let servers = servers.into_iter().collect::<Result<Vec<_>>>()?;
    let [b12, b13, b14, b131] = &servers[..] else {
        unreachable!()
    };
    let statuses = |parents, members| {
        wait_statuses(
            || cloud.show("loadbalancer status show web"),
            parents,
            members,
        )
    };
    let ports = || cloud.run("openstack port list -f value -c ID --sort-column ID");

    cloud.run(&create?)?;
    statuses("ONLINE", "b12=NO_MONITOR b13=NO_MONITOR b14=NO_MONITOR")?;
    setup.wait_answers(client, VIP, "b12 b13 b14")?;
    let addresses = "ovn-nbctl --bare --columns=addresses list Logical_Switch_Port";
    assert!(!cloud.ovn.run(addresses)?.contains("198.18.0.1"));
    assert!(daemon.status()?.pools.is_empty());

    let ports_before = ports()?;
    cloud.run(&monitor?)?;
    daemon.wait_backend("198.18.0.13:80".parse()?, "up", "ok")?;
    statuses("ONLINE", "b12=ONLINE b13=ONLINE b14=ONLINE")?;
    setup.wait_answers(client, VIP, "b12 b13 b14")?;
    assert_eq!(ports()?, ports_before, "the monitor took a port");
    b13.set_failing(true)?;
    statuses("DEGRADED", "b12=ONLINE b13=ERROR b14=ONLINE")?;
    setup.wait_answers(client, VIP, "b12 b14")?;
    let failed = daemon.backend("198.18.0.13:80".parse()?)?;
    assert_eq!(failed.detail.as_deref(), Some("HTTP 503"));
    b12.set_failing(true)?;
    b14.set_failing(true)?;
    statuses("ERROR", "b12=ERROR b13=ERROR b14=ERROR")?;
    cloud.ovn.run("ovn-nbctl --wait=hv sync")?;
    assert!(client.http_request(VIP.parse()?).is_err());
    for server in [b12, b13, b14] {
        server.set_failing(false)?;
    }
    statuses("ONLINE", "b12=ONLINE b13=ONLINE b14=ONLINE")?;
    setup.wait_answers(client, VIP, "b12 b13 b14")?;

    cloud.run(&float?)?;
    setup.wait_answers(outside, FLOATING_IP, "b12 b13 b14")?;
    daemon.wait_status("a pool for each address", |it| Ok(it.pools.len() == 2))?;
    b14.set_failing(true)?;
    statuses("DEGRADED", "b12=ONLINE b13=ONLINE b14=ERROR")?;
    setup.wait_answers(outside, FLOATING_IP, "b12 b13")?;
    setup.wait_answers(client, VIP, "b12 b13")?;
    b14.set_failing(false)?;
    statuses("ONLINE", "b12=ONLINE b13=ONLINE b14=ONLINE")?;
    setup.wait_answers(outside, FLOATING_IP, "b12 b13 b14")?;
    assert_eq!(daemon.metric("evpulse_monitors")?, 3.0);
    assert_eq!(cloud.ovn.monitors()?.len(), 3);

    cloud.run(&extend?)?;
    daemon.wait_backend("198.18.0.131:80".parse()?, "up", "ok")?;
    statuses("ONLINE", "b12=ONLINE b13=ONLINE b131=ONLINE b14=ONLINE")?;
    setup.wait_answers(client, VIP, "b12 b13 b131 b14")?;
    setup.wait_answers(outside, FLOATING_IP, "b12 b13 b131 b14")?;
    b131.set_failing(true)?;
    statuses("DEGRADED", "b12=ONLINE b13=ONLINE b131=ERROR b14=ONLINE")?;
    setup.wait_answers(client, VIP, "b12 b13 b14")?;

    setup.ensure_quiet()?;

    cloud.run(&delete?)?;
    let shown = cloud.run("openstack loadbalancer status show web");
    assert!(format!("{:#}", shown.unwrap_err()).contains("Unable to locate web"));
    wait_for("nothing to be left", WAIT_TIMEOUT, || {
        let left = cloud.ovn.run(
            "ovn-nbctl list Load_Balancer -- list Load_Balancer_Health_Check
             ovn-sbctl list Load_Balancer -- list Service_Monitor
             ovn-nbctl show | grep -F 100.127.0.10 || true",
        )?;
        ensure!(left.trim().is_empty(), "OVN has {left}");
        let status = daemon.status_json()?;
        ensure!(daemon.status()?.pools.is_empty(), "evpulse has {status:#}");
        Ok(())
    })?;
    assert!(client.http_request(VIP.parse()?).is_err());
    assert_eq!(daemon.metric("evpulse_monitors")?, 0.0);
    let total = checks(&servers)?;
    assert!(total > 0);
    holds_for("the probes to have stopped", Duration::from_secs(3), || {
        Ok(checks(&servers)? == total)
    })?;
    setup.ensure_quiet()?;
    setup.guide.finish()
}

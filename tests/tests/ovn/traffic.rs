//! The guide, followed on a host where Open vSwitch carries VXLAN.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::ovn::{Central, Chassis};
use evpulse_lab::{
    Connection, Family, Lab, Netns, SOURCE_IPS, SOURCE_MAC, WAIT_TIMEOUT, evpulse_binary, plan,
    wait_for,
};

use crate::{OFFLINE, ONLINE, balancer, guide_blocks, history, nbctl};

/// One of three backends is missed by all of them once in ten million times.
const REQUESTS: usize = 40;
const UDP_VIP: &str = "203.0.113.10:53";

/// Waits until every datagram to the VIP is answered, by these backends and no others.
fn wait_datagrams(client: &Netns, expected: &str) -> Result<()> {
    let ask = |_| {
        let socket = client.udp_flow(UDP_VIP.parse()?, Duration::from_secs(2))?;
        socket.send(b"who\n")?;
        let mut answer = [0; 64];
        let length = socket.recv(&mut answer)?;
        Ok(String::from_utf8_lossy(&answer[..length]).trim().to_owned())
    };
    wait_for(
        &format!("{expected} to answer datagrams"),
        WAIT_TIMEOUT,
        || {
            let names = (0..REQUESTS).map(ask).collect::<Result<BTreeSet<_>>>()?;
            let names = Vec::from_iter(names).join(" ");
            ensure!(names == expected, "{names} did");
            Ok(())
        },
    )
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn connections_through_a_vip_avoid_a_failed_backend_across_the_fabric_and_return_to_it()
-> Result<()> {
    let lab = Lab::new()?;
    let ovn = Central::start(lab.host(1).netns())?;
    let chassis = Chassis::start(&lab, 1, &ovn)?;
    let [b12, b13, b14] = [2, 3, 4].map(|host| lab.add_backend(host, 10 + host));
    let backends = [b12?, b13?, b14?];
    let addresses = |family| backends.each_ref().map(|it| it.address(family, 80));
    let vip = |family| SocketAddr::new(plan::vip(family, 10), 80);
    let answers = |family| -> Result<String> {
        ovn.run("ovn-nbctl --wait=hv sync")?;
        let names = (0..REQUESTS).map(|_| chassis.client().request(vip(family)));
        Ok(Vec::from_iter(names.collect::<Result<BTreeSet<_>>>()?).join(" "))
    };
    let wait_answers = |family, expected: &str| {
        wait_for(&format!("{expected} to answer"), WAIT_TIMEOUT, || {
            let names = answers(family)?;
            ensure!(names == expected, "{names} did");
            Ok(())
        })
    };

    let ([config], [add_balancer, add_check, look, _run_in_checks]) =
        (&guide_blocks("toml")[..], &guide_blocks("sh")[..])
    else {
        panic!("the guide has commands that this test does not run");
    };
    let config = config.replace("unix:/run/ovn/ovnsb_db.sock", ovn.unix());
    let mut daemon = lab.host(1).start_daemon(&config)?;
    daemon.wait_log("ovn never expires a status")?;
    daemon.wait_log("connected to OVN's Southbound database")?;
    ovn.run(add_balancer)?;
    wait_answers(Family::V4, "b12 b13 b14")?;

    ovn.run(add_check)?;
    let v6 = addresses(Family::V6);
    nbctl(
        &ovn,
        &balancer("web6", "tcp", &vip(Family::V6).to_string(), &v6),
    )?;
    let listed = "ovn-nbctl list Load_Balancer; ovn-sbctl --columns=vips list Load_Balancer";
    let before = ovn.run(listed)?;
    for address in Family::BOTH.into_iter().flat_map(addresses) {
        daemon.wait_backend(address, "up", "ok")?;
        ovn.wait_status(address, ONLINE)?;
    }
    for address in addresses(Family::V4) {
        assert_eq!(
            history(&ovn, address)?,
            [ONLINE],
            "adding a check took it out"
        );
    }
    let (binary, run_dir) = (evpulse_binary()?, daemon.run_dir());
    let alias = format!("evpulse() {{ {binary:?} --run-dir {run_dir:?} \"$@\"; }}");
    let shown = ovn.run(&format!("{alias}\n{look}"))?;
    assert!(
        shown.contains("198.18.0.13:80") && shown.contains(": online"),
        "{shown}"
    );
    assert_eq!(
        ovn.run("ovn-nbctl lsp-list blue")?.lines().count(),
        1,
        "only the router's"
    );

    for family in Family::BOTH {
        wait_answers(family, "b12 b13 b14")?;
        let mut established = wait_for("a connection to b13", WAIT_TIMEOUT, || {
            let mut connection = Connection::open(chassis.client(), vip(family), WAIT_TIMEOUT)?;
            ensure!(connection.request()? == "b13", "another answered");
            Ok(connection)
        })?;
        let failed = addresses(family)[1];
        backends[1].stop(failed)?;
        ovn.wait_status(failed, OFFLINE)?;
        wait_answers(family, "b12 b14")?;
        assert_eq!(answers(family)?, "b12 b14");
        assert_eq!(established.request()?, "b13");

        backends[1].listen(failed)?;
        ovn.wait_status(failed, ONLINE)?;
        wait_answers(family, "b12 b13 b14")?;
    }
    assert_eq!(ovn.run(listed)?, before);

    let datagrams = addresses(Family::V4).map(|it| SocketAddr::new(it.ip(), 53));
    backends[0].listen_udp(datagrams[0])?;
    backends[2].listen_udp(datagrams[2])?;
    nbctl(&ovn, &balancer("dns", "udp", UDP_VIP, &datagrams))?;
    daemon.wait_backend(datagrams[1], "down", "refused")?;
    wait_datagrams(chassis.client(), "b12 b14")?;
    backends[1].listen_udp(datagrams[1])?;
    backends[0].stop_udp(datagrams[0])?;
    wait_datagrams(chassis.client(), "b13 b14")?;

    // With no suppression on its own host, a backend's ARP request must be answered by evpulse.
    let asker = &backends[2];
    let unsuppress = "link set vx10100 type bridge_slave neigh_suppress off";
    asker.host().netns().ip(unsuppress)?;
    (asker.netns()).ip(&format!(
        "neighbour flush dev {} nud all",
        asker.interface()
    ))?;
    for source in SOURCE_IPS {
        wait_for(&format!("b14 to find {source} again"), WAIT_TIMEOUT, || {
            let row = asker.netns().ip(&format!("neighbour show to {source}"))?;
            ensure!(row.contains(&SOURCE_MAC.to_string()), "it has {row:?}");
            Ok(())
        })?;
    }

    daemon.stop()?;
    assert!(ovn.monitors()?.iter().all(|row| row.status == OFFLINE));
    Ok(())
}

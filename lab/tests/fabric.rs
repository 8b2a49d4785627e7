//! The lab is a working EVPN fabric, and its functions have their documented effects.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::Result;
use evpulse_lab::{
    Connection, Family, Lab, Mac, VNI, WAIT_TIMEOUT, holds_for, wait_for, wait_until,
};

/// How long to wait for something that must not succeed.
const FAILURE_TIMEOUT: Duration = Duration::from_millis(300);

fn error_kind<T>(result: Result<T>) -> Option<ErrorKind> {
    Some(result.err()?.downcast_ref::<std::io::Error>()?.kind())
}

#[test]
fn the_released_name_of_the_wait_timeout_keeps_its_value() {
    assert_eq!(evpulse_lab::PATIENCE, Duration::from_secs(60));
}

#[test]
fn backends_on_different_hosts_are_advertised_and_reach_each_other() -> Result<()> {
    let lab = Lab::new()?;
    let (near, far) = (lab.add_backend(1, 11)?, lab.add_backend(2, 12)?);
    let uplink = lab.spine().wire(&lab.host(2).uplinks()[0].spine_port)?;
    for family in Family::BOTH {
        let ip = lab.routing().advertises_ips().then_some(far.ip(family));
        lab.host(3).wait_route(far.mac(), ip)?;
        assert_eq!(near.netns().request(far.address(family, 80))?, "b12");
    }
    assert_eq!(far.accepted(), 2);
    uplink.wait_frame("the answer inside VXLAN", |frame| {
        frame.ends_with(b"b12\n").then_some(())
    })
}

#[test]
fn a_stopped_port_refuses_and_a_filtered_one_times_out() -> Result<()> {
    let lab = Lab::builder()
        .queues(4)
        .mtu(9000)
        .backend_offload(true)
        .build()?;
    let backend = lab.add_backend(2, 11)?;
    lab.host(1).add_svi(VNI)?;
    let client = lab.add_client(1)?;
    for family in Family::BOTH {
        let gateway = evpulse_lab::plan::svi_ip(family, 1);
        backend
            .netns()
            .ip(&format!("route add default via {gateway}"))?;
        let address = backend.address(family, 80);
        let mut established = client.open(address)?;
        assert_eq!(established.request()?, "b11");

        backend.stop(address)?;
        assert_eq!(
            error_kind(client.request(address)),
            Some(ErrorKind::ConnectionRefused)
        );
        assert_eq!(established.request()?, "b11");

        backend.listen(address)?;
        backend.filter(80)?;
        let attempt = Connection::open(client.netns(), address, FAILURE_TIMEOUT);
        assert_eq!(error_kind(attempt), Some(ErrorKind::TimedOut));

        backend.unfilter(80)?;
        assert_eq!(client.requests(address, 5)?, [("b11".to_owned(), 5)].into());
    }
    Ok(())
}

#[test]
fn a_silent_backend_sends_nothing_until_it_is_spoken_to() -> Result<()> {
    let lab = Lab::new()?;
    let silent = lab.backend(2, 12).silent().start()?;
    holds_for("it has sent no frame", Duration::from_millis(1500), || {
        Ok(silent
            .netns()
            .run("cat /sys/class/net/eth0/statistics/tx_packets")?
            == "0\n")
    })?;
    assert!(!lab.host(1).has_route(silent.mac(), None)?);

    let caller = lab.add_backend(1, 11)?;
    for family in Family::BOTH {
        assert_eq!(caller.netns().request(silent.address(family, 80))?, "b12");
    }
    lab.host(1).wait_route(silent.mac(), None)
}

#[test]
fn routes_follow_a_backend_that_moves_changes_its_mac_and_goes() -> Result<()> {
    let lab = Lab::new()?;
    let (caller, backend) = (lab.add_backend(1, 11)?, lab.add_backend(2, 12)?);
    let mut connection = Connection::open(
        caller.netns(),
        backend.address(Family::V6, 80),
        WAIT_TIMEOUT,
    )?;
    let witness = lab.host(4).netns();
    let monitor = witness.spawn(
        "monitor",
        witness.command("bridge").args(["monitor", "fdb"]),
    )?;
    for host in [3, 1, 2] {
        backend.move_to(host)?;
        assert_eq!(
            lab.host(4).vteps_of(VNI, backend.mac())?,
            [lab.host(host).vtep()]
        );
        assert_eq!(connection.request()?, "b12");
    }
    let last_move = format!("{} dev vx{VNI} dst {}", backend.mac(), lab.host(2).vtep());
    wait_until("the last move", WAIT_TIMEOUT, || {
        Ok(monitor.log().contains(&last_move))
    })?;
    let deleted = format!("Deleted {}", backend.mac());
    assert_eq!(
        !monitor.log().contains(&deleted),
        lab.routing().moves_without_a_gap()
    );

    backend.set_mac(Mac([2, 0, 0, 0, 0xaa, 0x12]))?;
    backend.announce()?;
    assert_eq!(
        caller.netns().request(backend.address(Family::V4, 80))?,
        "b12"
    );

    backend.remove()?;
    wait_until("the withdrawal", WAIT_TIMEOUT, || {
        Ok(lab.host(4).vteps_of(VNI, backend.mac())?.is_empty())
    })
}

#[test]
fn tenants_with_the_same_addresses_stay_apart() -> Result<()> {
    let lab = Lab::new()?;
    lab.add_tenant(10200)?;
    lab.add_backend(2, 12)?;
    let red = lab.backend(3, 12).tenant(10200).start()?;
    for (vni, answer) in [(VNI, "b12"), (10200, "b12-10200")] {
        lab.host(1).add_svi_in_table(vni, vni)?;
        let caller = lab.backend(1, 11).tenant(vni).start()?;
        for family in Family::BOTH {
            assert_eq!(caller.netns().request(red.address(family, 80))?, answer);
            let route = lab
                .host(1)
                .netns()
                .ip(&format!("route get {} mark {vni}", red.ip(family)))?;
            assert!(route.contains(&lab.host(1).bridge(vni)), "{route}");
        }
    }
    Ok(())
}

#[test]
fn a_dead_host_keeps_its_routes_without_bfd() -> Result<()> {
    let lab = Lab::new()?;
    let (caller, backend) = (lab.add_backend(1, 11)?, lab.add_backend(2, 12)?);
    let address = backend.address(Family::V4, 80);
    lab.host(2).kill()?;
    assert!(Connection::open(caller.netns(), address, FAILURE_TIMEOUT).is_err());
    holds_for("the route stays", Duration::from_secs(2), || {
        Ok(lab.host(1).vteps_of(VNI, backend.mac())? == [lab.host(2).vtep()])
    })?;
    lab.host(2).revive()?;
    // With MAC-only routes, the caller's ARP may just have failed.
    wait_until("an answer", WAIT_TIMEOUT, || {
        Ok(caller.netns().request(address)? == "b12")
    })
}

#[test]
fn a_dead_host_loses_its_routes_with_bfd() -> Result<()> {
    let lab = Lab::builder().bfd(true).build()?;
    let backend = lab.add_backend(2, 12)?;
    let routed = || Ok(!lab.host(1).vteps_of(VNI, backend.mac())?.is_empty());
    lab.host(2).kill()?;
    wait_until("the route to go", WAIT_TIMEOUT, || {
        routed().map(|routed: bool| !routed)
    })?;
    lab.host(2).revive()?;
    wait_until("the route to return", WAIT_TIMEOUT, routed)
}

#[test]
fn a_new_link_gets_its_address_only_once_a_lagging_frr_knows_the_link() -> Result<()> {
    let lab = Lab::frr()?.build()?;
    let host = lab.host(1);
    let addresses = || host.netns().ip("address show dev client1");
    host.router().pause(true)?;
    let client = std::thread::scope(|scope| {
        let client = scope.spawn(|| lab.add_client(1));
        wait_for("the link", WAIT_TIMEOUT, addresses)?;
        let held = holds_for("it has no address", FAILURE_TIMEOUT, || {
            Ok(!addresses()?.contains("inet "))
        });
        host.router().pause(false)?;
        held.and(client.join().unwrap())
    })?;
    let [own, _] = client.link_ips(Family::V4);
    wait_until("bgpd to know the address as its own", WAIT_TIMEOUT, || {
        let known = host.router().command("show bgp martian next-hop")?;
        Ok(known.contains(&format!("addr: {own},")))
    })
}

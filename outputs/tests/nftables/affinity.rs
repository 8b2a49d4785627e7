//! `balance = "source-ip"` and `"source-ip-port"`, with many client addresses.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evpulse_engine::selection::{Overdue, Target, Targets};
use evpulse_engine::{Balance, Protocol};
use evpulse_lab::{Family, Netns, WAIT_TIMEOUT, plan, wait_until};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::rig::*;
use crate::routed_rig::{RoutedRig, kinds};

const ALL: Members = &[(11, 1), (12, 1), (13, 2)];
const WITHOUT_13: Members = &[(11, 1), (12, 1)];
const CLIENTS: u8 = 40;

fn client_ip(family: Family, number: u8) -> IpAddr {
    match family {
        Family::V4 => [100, 100, 0, number].into(),
        Family::V6 => [0x2001, 0xdb8, 0xc11, 0, 0, 0, 0, number.into()].into(),
    }
}

/// A rig whose client has every [`client_ip`], and whose backends answer UDP too.
fn rig() -> Result<Rig> {
    let rig = Rig::new()?;
    (rig.client.netns()).sysctl(&[("ipv6/ip_nonlocal_bind", "1")])?;
    for (family, length) in Family::BOTH.into_iter().zip([24, 120]) {
        let network = format!("{}/{length}", client_ip(family, 0));
        let [_, via] = rig.client.link_ips(family);
        (rig.client.netns()).ip(&format!("route add local {network} dev lo"))?;
        rig.host().ip(&format!("route add {network} via {via}"))?;
        for backend in &rig.backends {
            backend.listen_udp(backend.address(family, 80))?;
        }
    }
    Ok(rig)
}

/// A pool of each protocol, behind frontends 1 and 2.
fn config(balance: Balance) -> Config {
    let mut config = web();
    let tcp = &mut config.pools[0];
    tcp.balance = balance;
    (tcp.frontends).extend(Family::BOTH.map(|family| frontend(family, 2)));
    let mut udp = tcp.clone();
    (udp.name, udp.protocol) = ("dns".into(), Protocol::Udp);
    config.pools.push(udp);
    config
}

fn ask(protocol: Protocol, from: SocketAddr, to: SocketAddr) -> Result<String> {
    let domain = if from.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let kind = match protocol {
        Protocol::Tcp => SocketType::STREAM,
        Protocol::Udp => SocketType::DGRAM,
    };
    // A child of another test must not keep the port.
    let socket = net::socket_with(domain, kind, SocketFlags::CLOEXEC, None)?;
    for direction in [sockopt::Timeout::Send, sockopt::Timeout::Recv] {
        sockopt::set_socket_timeout(&socket, direction, Some(WAIT_TIMEOUT))?;
    }
    // The port is free again at once.
    sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
    net::bind(&socket, &from)?;
    net::connect(&socket, &to)?;
    let (mut socket, mut answer) = (File::from(socket), [0; 64]);
    socket.write_all(b"who\n")?;
    let length = socket.read(&mut answer)?;
    Ok(String::from_utf8_lossy(&answer[..length]).trim().into())
}

/// The backend of each of the clients that `source` gives, for each protocol and family in turn.
fn homes_from(
    client: &Netns,
    vip: u8,
    source: impl Fn(Family, u8) -> (IpAddr, u16) + Sync,
) -> Result<Vec<String>> {
    let each = kinds().flat_map(|kind| (1..=CLIENTS).map(move |number| (kind, number)));
    let each: Vec<_> = each.collect();
    let home = |&((protocol, family), number): &(_, _)| {
        let (from, to) = (source(family, number).into(), frontend(family, vip));
        ask(protocol, from, to).with_context(|| format!("{protocol} from {from} to {to}"))
    };
    client.enter(|| each.iter().map(home).collect())
}

/// Each client has its own address, and any port.
fn homes(rig: &Rig, vip: u8) -> Result<Vec<String>> {
    // A port that comes round again would find its last flow.
    rig.host().run("conntrack -F")?;
    homes_from(rig.client.netns(), vip, |family, number| {
        (client_ip(family, number), 0)
    })
}

#[track_caller]
fn assert_spread(homes: &[String], names: &[&str]) {
    for of_kind in homes.chunks(CLIENTS.into()) {
        let used: BTreeSet<_> = of_kind.iter().collect();
        assert!(used.iter().eq(&Vec::from_iter(names)), "{of_kind:?}");
    }
}

/// How many clients of backends other than 13 have another backend `after`.
fn moved(before: &[String], after: &[String]) -> usize {
    let pairs = before.iter().zip(after);
    pairs
        .filter(|(old, new)| *old != "b13" && old != new)
        .count()
}

#[test]
fn a_client_has_one_backend_on_every_host_and_frontend_and_after_a_restart() -> Result<()> {
    let (mut one, mut other, config) = (rig()?, rig()?, config(Balance::SourceIp));
    one.reconcile(&serving(&config, ALL))?;
    let first = homes(&one, 1)?;
    assert_spread(&first, &["b11", "b12", "b13"]);
    assert_eq!(homes(&one, 2)?, first);

    // The other host has another history and order, and its frontends are scoped.
    let mut scoped = config.clone();
    scoped.tenants[0].ingress = vec![other.client.host_port().into()];
    other.reconcile(&serving(&scoped, &[(12, 1), (13, 7)]))?;
    other.reconcile(&serving(&scoped, &[(13, 2), (12, 1), (11, 1)]))?;
    assert_eq!(homes(&other, 1)?, first);

    one.reconcile(&serving(&config, WITHOUT_13))?;
    let fewer = homes(&one, 1)?;
    assert_spread(&fewer, &["b11", "b12"]);
    assert_eq!(moved(&first, &fewer), 0);

    one.balancer = Balancer::new();
    one.reconcile(&serving(&config, ALL))?;
    assert_eq!(homes(&one, 1)?, first);

    one.reconcile(&serving(&config, &[(12, 1)]))?;
    assert_spread(&homes(&one, 1)?, &["b12"]);
    one.reconcile(&serving(&config, &[]))?;
    one.refuses()
}

#[test]
fn with_the_port_hashed_too_one_address_is_spread_and_each_port_stays() -> Result<()> {
    let (mut rig, config) = (rig()?, config(Balance::SourceIpPort));
    let by_port = |rig: &Rig| {
        rig.host().run("conntrack -F")?;
        let source = |family, number| (client_ip(family, 1), 4000 + u16::from(number));
        homes_from(rig.client.netns(), 1, source)
    };
    rig.reconcile(&serving(&config, ALL))?;
    let first = by_port(&rig)?;
    assert_spread(&first, &["b11", "b12", "b13"]);
    rig.balancer = Balancer::new();
    rig.reconcile(&serving(&config, WITHOUT_13))?;
    assert_eq!(moved(&first, &by_port(&rig)?), 0);
    Ok(())
}

/// As [`serving`] with [`ALL`], but backend 13 is overdue by `until`.
fn with_13_overdue(config: &Config, until: evpulse_engine::Time) -> Snapshot {
    let mut snapshot = serving(config, ALL);
    for selection in &mut snapshot.pools {
        let choices = [&mut selection.v4, &mut selection.v6];
        for (family, choice) in Family::BOTH.into_iter().zip(choices) {
            let remaining = targets(family, WITHOUT_13);
            choice.overdue = Some(Overdue { until, remaining });
        }
    }
    snapshot
}

#[test]
fn the_kernel_alone_keeps_clients_on_their_backend_in_each_tier() -> Result<()> {
    let (mut rig, config) = (rig()?, config(Balance::SourceIp));
    rig.reconcile(&serving(&config, WITHOUT_13))?;
    let wanted = homes(&rig, 1)?;

    let until = now() + Duration::from_millis(500);
    rig.reconcile(&with_13_overdue(&config, until))?;
    sleep(until.since(now()) + Duration::from_millis(20));
    assert_eq!(homes(&rig, 1)?, wanted);

    rig.reconcile(&snapshot(&config, ALL, Some(Duration::ZERO), WITHOUT_13))?;
    assert_eq!(homes(&rig, 1)?, wanted);
    Ok(())
}

#[test]
fn a_pool_that_grows_splits_buckets_and_leaves_no_client_without_one() -> Result<()> {
    let (mut rig, mut config) = (rig()?, config(Balance::SourceIp));
    let mut with_ports = |rig: &mut Rig, ports: u16| {
        let all = Family::BOTH.map(|family| {
            let of_port = |port| rig.backends.iter().map(move |it| it.address(family, port));
            Vec::from_iter((1000..1000 + ports).flat_map(of_port))
        });
        for pool in &mut config.pools {
            pool.backends = all.concat().into_iter().map(Into::into).collect();
        }
        let mut snapshot = serving(&config, &[]);
        let target = |address| Target { address, weight: 1 };
        let [v4, v6] = all.map(|it| Targets::from_iter(it.into_iter().map(target)));
        for selection in &mut snapshot.pools {
            (selection.v4.serving, selection.v6.serving) = (v4.clone(), v6.clone());
        }
        rig.reconcile(&snapshot)?;
        homes(rig, 1)
    };
    for backend in &rig.backends {
        backend.netns().nft(
            "table inet any_port {
                chain input {
                    type nat hook prerouting priority 0
                    meta l4proto { tcp, udp } th dport 1000-1999 dnat ip to ip daddr : 80
                    meta l4proto { tcp, udp } th dport 1000-1999 dnat ip6 to ip6 daddr : 80
                }
            }",
        )?;
    }
    // 63 backends have 2,048 buckets, and 96 have half of those split.
    for ports in [21, 32] {
        assert_spread(&with_ports(&mut rig, ports)?, &["b11", "b12", "b13"]);
    }
    let map = rig.host().nft("list map inet evpulse tcp4_serving")?;
    let of_frontend = format!("{} . 80 . ", plan::vip(Family::V4, 1));
    assert_eq!(map.matches(&of_frontend).count(), 96 * 32);
    Ok(())
}

#[test]
fn no_commit_refuses_a_client_or_moves_one_whose_backend_stays() -> Result<()> {
    let (mut rig, config) = (rig()?, config(Balance::SourceIp));
    rig.reconcile(&serving(&config, ALL))?;
    rig.finish()?;
    let (first, client, is_done) = (homes(&rig, 1)?, rig.client.clone(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let requests = scope.spawn(|| {
            // A UDP flow would be swept in the middle of its one exchange.
            let clients = Family::BOTH
                .into_iter()
                .flat_map(|it| (1..=CLIENTS).map(move |n| (it, n)));
            let staying = clients.zip(&first).filter(|it| it.1 != "b13").cycle();
            client.netns().enter(|| {
                for ((family, n), home) in staying.take_while(|_| !is_done.load(Ordering::Relaxed))
                {
                    let from = (client_ip(family, n), 0).into();
                    let answer = ask(Protocol::Tcp, from, frontend(family, 1))?;
                    ensure!(answer == *home, "{from} went to {answer}, not {home}");
                }
                Ok(())
            })
        });
        let changes = (0..3).try_for_each(|_| {
            rig.reconcile(&serving(&config, WITHOUT_13))?;
            rig.reconcile(&with_13_overdue(&config, now()))?;
            rig.reconcile(&serving(&config, ALL))
        });
        rig.balancer = Balancer::new();
        let restart = rig.reconcile(&serving(&config, ALL));
        is_done.store(true, Ordering::Relaxed);
        changes
            .and(restart)
            .and(requests.join().expect("the requests do not panic"))
    })
}

#[test]
fn a_pool_may_change_its_way_to_balance_beside_others_and_random_alone_has_no_hash() -> Result<()> {
    let (mut rig, mut config) = (rig()?, config(Balance::Random));
    rig.reconcile(&serving(&config, ALL))?;
    assert!(!rig.rules()?.contains("jhash ip"));
    config.pools.truncate(1);
    let mut hashed = config.pools[0].clone();
    (hashed.name, hashed.frontends) = ("hashed".into(), config.pools[0].frontends.split_off(2));
    config.pools.push(hashed);
    for (balance, backends) in [
        (Balance::SourceIp, 1),
        (Balance::SourceIpPort, 3),
        (Balance::Random, 3),
    ] {
        config.pools[1].balance = balance;
        rig.reconcile(&serving(&config, &[(11, 1), (12, 1), (13, 1)]))?;
        rig.serves(&["b11", "b12", "b13"])?;
        assert_eq!(
            rig.client.requests(frontend(Family::V6, 2), 60)?.len(),
            backends
        );
    }
    Ok(())
}

#[test]
fn a_frontend_that_awaits_its_move_to_the_main_copy_has_its_lease_renewed() -> Result<()> {
    let (mut rig, mut config) = (Rig::new()?, web());
    // Each takes a transaction of its own.
    config.pools[0].balance = Balance::SourceIp;
    config.pools[0].frontends = (1..=4).map(|id| frontend(Family::V4, id)).collect();
    rig.reconcile(&serving(&config, ALL))?;
    let (host, last) = (
        rig.lab.host(1).netns(),
        plan::vip(Family::V4, 4).to_string(),
    );
    let mut restarted = Balancer::new();
    restarted.set(&serving(&config, ALL));
    wait_until("a new main copy", WAIT_TIMEOUT, || {
        host.enter(|| restarted.step())?;
        Ok(!host
            .nft("list set inet evpulse tcp4_frontends")?
            .contains(&last))
    })?;
    restarted.set(&snapshot(&config, ALL, Some(HOUR * 10), &[]));
    host.enter(|| restarted.step())?;
    let leases = host.nft("list set inet evpulse tcp4_leases_staging0")?;
    assert!(
        leases.contains(&format!("{last} . 80 timeout 9h")),
        "{leases}"
    );
    Ok(())
}

#[test]
#[ignore = "needs a kernel with VRFs"]
fn a_frontend_in_a_vrf_is_hashed_too() -> Result<()> {
    let mut rig = RoutedRig::with_vrfs()?;
    for (pool, balance) in rig
        .config
        .pools
        .iter_mut()
        .zip([Balance::SourceIp, Balance::SourceIpPort])
    {
        pool.balance = balance;
    }
    // With two members there is a hash, all of whose buckets are those of the one that exists.
    rig.reconcile(&serving(&rig.config, &[(11, 1), (12, 0)]))?;
    for (protocol, family) in kinds() {
        let side = &rig.sides[0];
        side.accept(side.near_client(protocol, family, 0)?)?;
        side.accept(side.far_client(protocol, family, 0)?)?;
    }
    Ok(())
}

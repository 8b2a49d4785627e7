//! UDP through the balancer: new flows follow the selection, and old ones leave a dead backend.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::{Backend, Family, WAIT_TIMEOUT, holds_for, wait_for};

use crate::independence::{HANGS, apply, start_with_faulty_nft};
use crate::support::*;

/// Enough in each family that two backends both get some.
const FLOWS: usize = 24;

struct Flow(UdpSocket);

impl Flow {
    fn open(rig: &Rig, to: SocketAddr) -> Result<Self> {
        rig.client.netns().udp_flow(to, WAIT_TIMEOUT).map(Self)
    }

    fn ask(&self, timeout: Duration) -> std::io::Result<String> {
        let mut answer = [0; 64];
        self.0.set_nonblocking(true)?;
        while self.0.recv(&mut answer).is_ok() {}
        self.0.set_nonblocking(false)?;
        self.0.set_read_timeout(Some(timeout))?;
        self.0.send(b"who")?;
        let length = self.0.recv(&mut answer)?;
        Ok(String::from_utf8_lossy(&answer[..length]).into())
    }

    /// Keeps sending, which keeps its conntrack entry alive, until a backend answers.
    fn backend(&self) -> Result<String> {
        wait_for("an answer", WAIT_TIMEOUT, || {
            Ok(self.ask(Duration::from_millis(300))?)
        })
    }
}

fn flows(rig: &Rig) -> Result<Vec<Flow>> {
    let frontends = Family::BOTH.map(|family| frontend(family, 1)).repeat(FLOWS);
    frontends
        .into_iter()
        .map(|to| Flow::open(rig, to))
        .collect()
}

fn backends_of(flows: &[Flow]) -> Result<Vec<String>> {
    flows.iter().map(Flow::backend).collect()
}

fn wait_served(rig: &Rig, names: &[&str]) -> Result<Vec<Flow>> {
    wait_for(
        &format!("new flows to reach {names:?}"),
        WAIT_TIMEOUT,
        || {
            let flows = flows(rig)?;
            let answers = backends_of(&flows)?;
            for first in [0, 1] {
                let of_family: BTreeSet<_> = answers.iter().skip(first).step_by(2).collect();
                ensure!(
                    of_family
                        .iter()
                        .map(|it| it.as_str())
                        .eq(names.iter().copied()),
                    "{answers:?}"
                );
            }
            Ok(flows)
        },
    )
}

fn flows_leave_only_a_dead_backend(scoped: bool) -> Result<()> {
    let (rig, [a, b]) = Rig::new([(2, 11), (3, 12)])?;
    let each = |backend: &Backend, act: fn(&Backend, SocketAddr) -> Result<()>| {
        (addresses(&[backend], SERVICE).into_iter()).try_for_each(|address| act(backend, address))
    };
    each(&a, Backend::listen_udp)?;
    each(&b, Backend::listen_udp)?;

    // These begin before the frontend does, and are routed on untranslated.
    let sink = rig.lab.add_client(1)?;
    for family in Family::BOTH {
        let (vip, [_, via]) = (frontend(family, 1).ip(), sink.link_ips(family));
        rig.host()
            .netns()
            .ip(&format!("route add {vip} via {via}"))?;
    }
    rig.host().netns().nft(
        "table inet other {
            chain tracked { type nat hook prerouting priority 0; ct state new udp dport 9 redirect; }
        }",
    )?;
    let early = flows(&rig)?;
    early
        .iter()
        .try_for_each(|flow| flow.0.send(b"who").map(drop))?;

    let keys = match scoped {
        true => format!("ingress = [\"{}\"]\n", rig.client.host_port()),
        false => String::new(),
    };
    // The same frontend has another pool for TCP.
    let third = a.address(Family::V4, HEALTH);
    let backends = [addresses(&[&a, &b], SERVICE), vec![third]].concat();
    let udp = checked("dns", &backends, &format!("type = \"udp\", {QUICK}")) + &frontends(1);
    let daemon = rig.start(&(keys + &udp + &pool("web", 1, &[&a], QUICK)))?;
    wait_health(&daemon, &[&a, &b], "up/ok")?;
    let old = wait_served(&rig, &["b11", "b12"])?;
    let homes = backends_of(&old)?;
    backends_of(&early)?;
    let mut connection = wait_for("a TCP connection", WAIT_TIMEOUT, || {
        rig.client.open(frontend(Family::V4, 1))
    })?;
    assert_eq!(connection.request()?, "b11");

    let to_drain = addresses(&[&a], SERVICE);
    let on_both = |command| {
        to_drain
            .iter()
            .try_for_each(|it| daemon.cli(&[command, &it.to_string()]).map(drop))
    };
    on_both("drain")?;
    wait_served(&rig, &["b12"])?;
    let stay = Duration::from_secs(2);
    holds_for("a drained backend's flows to stay", stay, || {
        Ok(backends_of(&old)? == homes)
    })?;
    on_both("undrain")?;
    wait_served(&rig, &["b11", "b12"])?;

    each(&a, Backend::stop_udp)?;
    wait_health(&daemon, &[&a], "down/refused")?;
    assert!(backends_of(&old)?.iter().all(|name| name == "b12"));
    assert_eq!(connection.request()?, "b11");
    each(&a, Backend::listen_udp)?;
    wait_served(&rig, &["b11", "b12"])?;

    // When a third backend leaves, the flows of the others are not dealt again.
    a.listen_udp(third)?;
    daemon.wait_backend(third, "up", "ok")?;
    a.stop_udp(third)?;
    daemon.wait_backend(third, "down", "refused")?;
    holds_for("the other flows to stay", stay, || {
        Ok(backends_of(&old)?.iter().all(|name| name == "b12"))
    })?;

    for backend in [&a, &b] {
        backend
            .netns()
            .ip(&format!("link set {} down", backend.interface()))?;
    }
    for flow in &old[..2] {
        wait_for("a refusal", WAIT_TIMEOUT, || {
            let answer = flow.ask(Duration::from_millis(300)).map_err(|it| it.kind());
            ensure!(answer == Err(ErrorKind::ConnectionRefused), "{answer:?}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_flow_that_gets_no_answers_leaves_a_drained_backend_and_one_that_does_stays() -> Result<()> {
    let (rig, [a, b]) = Rig::new([(2, 11), (3, 12)])?;
    let backends = addresses(&[&a, &b], SERVICE);
    let (of_a, of_b) = backends.split_at(2);
    of_a.iter().try_for_each(|&it| a.listen_udp(it))?;
    of_b.iter().try_for_each(|&it| b.listen_udp(it))?;
    let daemon = rig.start(&(checked("log", &backends, "type = 'udp'") + &frontends(1)))?;
    let run = |command, backends: &[SocketAddr]| {
        (backends.iter()).try_for_each(|it| daemon.cli(&[command, &it.to_string()]).map(drop))
    };
    run("drain", of_b)?;
    let answered = wait_served(&rig, &["b11"])?;

    // Like a syslog server, it takes these flows and never answers them.
    a.netns().nft(
        "table inet mute {
            chain input { type filter hook input priority 0; udp length 9 counter drop; }
        }",
    )?;
    let one_way = flows(&rig)?;
    let send = || (one_way.iter()).try_for_each(|flow| flow.0.send(b"x").map(drop));
    send()?;
    wait_for("the flows to arrive", WAIT_TIMEOUT, || {
        let table = a.netns().nft("list table inet mute")?;
        ensure!(table.contains(&format!("packets {} ", one_way.len())));
        Ok(())
    })?;
    run("undrain", of_b)?;
    run("drain", of_a)?;
    for flow in &one_way {
        flow.0.set_read_timeout(Some(Duration::from_millis(300)))?;
        let answer = wait_for("the flow to move", WAIT_TIMEOUT, || {
            send()?;
            let mut answer = [0; 3];
            flow.0.recv(&mut answer)?;
            Ok(answer)
        })?;
        assert_eq!(&answer, b"b12");
    }
    assert!(backends_of(&answered)?.iter().all(|name| name == "b11"));
    Ok(())
}

#[test]
fn a_frontend_that_awaits_its_rules_is_swept_after_them_and_holds_up_no_other() -> Result<()> {
    let (rig, [a, b]) = Rig::new([(2, 11), (3, 12)])?;
    let backends = addresses(&[&a, &b], SERVICE);
    let (of_a, of_b) = backends.split_at(2);
    of_a.iter().try_for_each(|&it| a.listen_udp(it))?;
    of_b.iter().try_for_each(|&it| b.listen_udp(it))?;
    // Each family has rules of its own, so its first frontend needs `nft`.
    let [(first, first_backends), (second, second_backends)] = Family::BOTH.map(|family| {
        let backends = [&a, &b].map(|it| it.address(family, SERVICE));
        (frontend(family, 1), backends)
    });
    let udp = |name, backends: &[_], to| {
        checked(name, backends, &format!("type = 'udp', {QUICK}"))
            + &format!("frontends = ['{to}']\n")
    };
    let pools = udp("first", &first_backends, first);
    let (daemon, hold) = start_with_faulty_nft(&rig, &pools, HANGS)?;
    let of_a = wait_for("a flow to b11", WAIT_TIMEOUT, || {
        let flow = Flow::open(&rig, first)?;
        ensure!(flow.ask(Duration::from_millis(300))? == "b11");
        Ok(flow)
    })?;

    let sink = rig.lab.add_client(1)?;
    let (vip, [_, via]) = (second.ip(), sink.link_ips(Family::V6));
    (rig.host().netns()).ip(&format!("route add {vip} via {via}"))?;
    let early = Flow::open(&rig, second)?;
    std::fs::write(&hold, "")?;
    apply(&daemon, &udp("second", &second_backends, second))?;
    a.stop_udp(first_backends[0])?;
    wait_for("the flow to move", WAIT_TIMEOUT / 2, || {
        // It has a fresh untranslated entry after any sweep that comes too soon.
        drop(early.0.send(b"who"));
        ensure!(of_a.ask(Duration::from_millis(300))? == "b12");
        Ok(())
    })?;
    drop(early.0.send(b"who"));
    std::fs::remove_file(&hold)?;
    early.backend().map(drop)
}

#[test]
fn udp_flows_leave_only_a_dead_backend() -> Result<()> {
    flows_leave_only_a_dead_backend(false)
}

#[test]
fn udp_flows_leave_only_a_dead_backend_in_a_tenants_own_zone() -> Result<()> {
    flows_leave_only_a_dead_backend(true)
}

#[test]
fn a_backups_flows_go_back_when_the_primary_returns() -> Result<()> {
    let (rig, [primary, backup]) = Rig::new([(2, 11), (3, 12)])?;
    for backend in [&primary, &backup] {
        (addresses(&[backend], SERVICE).into_iter()).try_for_each(|it| backend.listen_udp(it))?;
    }
    let check = format!("type = \"tcp\", port = {HEALTH}, {QUICK}");
    let dns = pool("dns", 1, &[&primary, &backup], &check) + "protocol = \"udp\"\n";
    let daemon = rig.start(&with_backup(dns, &backup))?;
    wait_health(&daemon, &[&primary, &backup], "up/ok")?;
    let flows = wait_served(&rig, &["b11"])?;
    let wait_all_at = |name: &str| {
        wait_for(&format!("the flows to reach {name}"), WAIT_TIMEOUT, || {
            let homes = backends_of(&flows)?;
            ensure!(homes.iter().all(|it| it == name), "{homes:?}");
            Ok(())
        })
    };
    stop(&primary, HEALTH)?;
    wait_all_at("b12")?;
    listen(&primary, HEALTH)?;
    wait_all_at("b11")
}

//! Conntrack entries that the table has outdated: unanswered SYNs and UDP flows.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_engine::Protocol;
use evpulse_lab::{Family, Netns, WAIT_TIMEOUT, holds_for, plan, wait_for, wait_until};
use evpulse_outputs::Progress;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::rig::*;

/// One `connect`, whose SYN the client's kernel repeats for two minutes.
struct Attempt(TcpStream);

impl Attempt {
    /// One to frontend 1 in each family.
    fn begin(netns: &Netns) -> Result<Vec<Self>> {
        let begin = |(family, domain)| {
            let socket = net::socket_with(domain, SocketType::STREAM, SocketFlags::NONBLOCK, None)?;
            ensure!(net::connect(&socket, &frontend(family, 1)) == Err(Errno::INPROGRESS));
            Ok(Self(socket.into()))
        };
        let families = Family::BOTH.into_iter();
        let families = families.zip([AddressFamily::INET, AddressFamily::INET6]);
        netns.enter(|| families.map(begin).collect())
    }

    fn is_connected(&self) -> Result<bool> {
        match self.0.take_error()? {
            Some(error) => Err(error.into()),
            None => Ok(self.0.peer_addr().is_ok()),
        }
    }

    fn backend(&self) -> Result<String> {
        self.0.set_nonblocking(false)?;
        self.0.set_write_timeout(Some(WAIT_TIMEOUT))?;
        self.0.set_read_timeout(Some(WAIT_TIMEOUT))?;
        (&self.0).write_all(b"who\n")?;
        let mut name = String::new();
        BufReader::new(&self.0).read_line(&mut name)?;
        Ok(name.trim().into())
    }
}

fn all_reach(attempts: &[Attempt], name: &str) -> Result<()> {
    for attempt in attempts {
        assert_eq!(attempt.backend()?, name);
    }
    Ok(())
}

/// Fails if one connects or is refused during the client's first retries.
fn all_stay_unanswered(attempts: &[Attempt]) -> Result<()> {
    holds_for("no answer", Duration::from_secs(4), || {
        (attempts.iter()).try_fold(true, |so_far, it| Ok(so_far && !it.is_connected()?))
    })
}

/// Has a namespace drop SYNs, and nothing else, and note where they came from.
fn drop_syns(netns: &Netns) -> Result<()> {
    let rules = "table inet deaf {
        set v4 { type ipv4_addr; flags dynamic; }
        set v6 { type ipv6_addr; flags dynamic; }
        chain input {
            type filter hook input priority -10
            tcp flags syn add @v4 { ip saddr } drop
            tcp flags syn add @v6 { ip6 saddr } drop
        }
    }";
    netns.nft(rules).map(drop)
}

fn wait_dropped_syns(netns: &Netns) -> Result<()> {
    wait_until("a SYN of each family", WAIT_TIMEOUT, || {
        Ok(netns
            .nft("list table inet deaf")?
            .matches("elements")
            .count()
            == 2)
    })
}

/// Has a backend answer no SYN from a port until `delay` after the first one from there.
fn delay_answers(netns: &Netns, delay: &str) -> Result<()> {
    let rules = format!(
        "table inet slow {{
            set seen {{ type inet_service; flags dynamic; }}
            set waiting {{ type inet_service; flags dynamic, timeout; timeout {delay}; }}
            chain input {{
                type filter hook input priority -10
                tcp flags syn tcp sport != @seen add @seen {{ tcp sport }} add @waiting {{ tcp sport }}
                tcp flags syn tcp sport @waiting drop
            }}
        }}"
    );
    netns.nft(&rules).map(drop)
}

fn retries_leave_a_backend_and_connections_stay(
    config: impl FnOnce(&mut Rig) -> Result<Config>,
    client: fn(&Rig) -> &Netns,
) -> Result<()> {
    let mut rig = Rig::new()?;
    let config = config(&mut rig)?;
    rig.reconcile(&serving(&config, &[(11, 1)]))?;
    rig.finish()?;
    let established = Attempt::begin(client(&rig))?;
    all_reach(&established, "b11")?;

    drop_syns(rig.backends[0].netns())?;
    let attempts = Attempt::begin(client(&rig))?;
    wait_dropped_syns(rig.backends[0].netns())?;
    rig.reconcile(&serving(&config, &[(12, 1)]))?;
    rig.finish()?;
    all_reach(&attempts, "b12")?;
    all_reach(&established, "b11")
}

fn routed_client(rig: &Rig) -> &Netns {
    rig.client.netns()
}

#[test]
fn an_unanswered_syn_leaves_its_backend_and_an_established_connection_stays() -> Result<()> {
    retries_leave_a_backend_and_connections_stay(|_| Ok(web()), routed_client)
}

#[test]
fn an_unanswered_syn_of_the_host_itself_leaves_its_backend() -> Result<()> {
    retries_leave_a_backend_and_connections_stay(|_| Ok(web()), Rig::host)
}

#[test]
fn an_unanswered_syn_leaves_its_backend_in_a_tenants_own_zone() -> Result<()> {
    let scoped = |rig: &mut Rig| {
        let mut config = web();
        config.tenants[0].ingress = vec![rig.client.host_port().into()];
        Ok(config)
    };
    retries_leave_a_backend_and_connections_stay(scoped, routed_client)
}

#[test]
fn slow_backends_are_reached_even_while_their_pool_is_swept() -> Result<()> {
    let mut rig = Rig::new()?;
    delay_answers(rig.backends[0].netns(), "1200ms")?;
    delay_answers(rig.backends[1].netns(), "3s")?;
    drop_syns(rig.backends[2].netns())?;
    rig.reconcile(&serving(&web(), &[(11, 1), (12, 1), (13, 1)]))?;
    rig.finish()?;
    let attempts = (0..40).map(|_| Attempt::begin(rig.client.netns()));
    let attempts = attempts.collect::<Result<Vec<_>>>()?;
    wait_dropped_syns(rig.backends[2].netns())?;
    rig.reconcile(&serving(&web(), &[(11, 1), (12, 1)]))?;
    rig.finish()?;
    for family in 0..Family::BOTH.len() {
        let names = attempts.iter().map(|it| it[family].backend());
        let names = names.collect::<Result<BTreeSet<_>>>()?;
        assert_eq!(Vec::from_iter(names), ["b11", "b12"]);
    }
    Ok(())
}

#[test]
fn an_unanswered_syn_leaves_its_backend_when_there_is_no_room_to_note_its_retries() -> Result<()> {
    let crowded = |rig: &mut Rig| {
        rig.reconcile(&serving(&web(), &[(11, 1)]))?;
        for (family, set) in [(Family::V4, "tcp4_retried"), (Family::V6, "tcp6_retried")] {
            let ip = plan::vip(family, 9);
            let others = (1..=1024).map(|port| format!("{ip} . {port} timeout 1h"));
            let others = others.collect::<Vec<_>>().join(", ");
            (rig.host()).nft(&format!("add element inet evpulse {set} {{ {others} }}"))?;
        }
        Ok(web())
    };
    retries_leave_a_backend_and_connections_stay(crowded, routed_client)
}

#[test]
fn a_syn_from_before_its_frontend_is_not_refused_but_served() -> Result<()> {
    let mut rig = Rig::new()?;
    rig.reconcile(&serving(&web(), &[(11, 1)]))?;
    let with_frontend = rig.host().run("nft list table inet evpulse")?;
    let mut elsewhere = web();
    elsewhere.pools[0].frontends = Family::BOTH.map(|family| frontend(family, 2)).into();
    rig.reconcile(&serving(&elsewhere, &[(11, 1)]))?;
    rig.finish()?;

    // The address's former holder has a connection, and then stops answering SYNs.
    let holder = rig.decoy.netns().clone();
    holder.nft("delete table inet decoy")?;
    let listener =
        holder.enter(|| Ok(std::net::TcpListener::bind((Ipv6Addr::UNSPECIFIED, 80))?))?;
    let established = Attempt::begin(rig.client.netns())?;
    let accepted = [listener.accept()?.0, listener.accept()?.0];
    drop_syns(&holder)?;
    let attempts = Attempt::begin(rig.client.netns())?;
    wait_dropped_syns(&holder)?;

    // Loaded by hand, the frontend is as it is between the commit and the sweep.
    (rig.host()).nft(&format!("delete table inet evpulse\n{with_frontend}"))?;
    all_stay_unanswered(&attempts)?;
    rig.balancer = Balancer::new();
    rig.reconcile(&serving(&web(), &[(11, 1)]))?;
    rig.finish()?;
    all_reach(&attempts, "b11")?;
    for mut stream in &accepted {
        stream.write_all(b"holder\n")?;
    }
    all_reach(&established, "holder")
}

#[test]
fn a_frontend_that_joins_a_running_table_takes_over_earlier_syns() -> Result<()> {
    let mut rig = Rig::new()?;
    let mut config = web();
    let frontends = &mut config.pools[0].frontends;
    *frontends = Family::BOTH.map(|family| frontend(family, 2)).into();
    rig.reconcile(&serving(&config, &[(11, 1)]))?;
    rig.finish()?;
    drop_syns(rig.decoy.netns())?;
    let attempts = Attempt::begin(rig.client.netns())?;
    wait_dropped_syns(rig.decoy.netns())?;

    (config.pools[0].frontends).extend(web().pools[0].frontends.iter());
    rig.reconcile(&serving(&config, &[(11, 1)]))?;
    rig.finish()?;
    all_reach(&attempts, "b11")
}

/// Frontend 1 for UDP, with backends that answer.
fn udp(rig: &Rig) -> Result<Config> {
    for backend in &rig.backends {
        (Family::BOTH.iter()).try_for_each(|&it| backend.listen_udp(backend.address(it, 80)))?;
    }
    let mut config = web();
    config.pools[0].protocol = Protocol::Udp;
    Ok(config)
}

fn flow(rig: &Rig, to: SocketAddr) -> Result<UdpSocket> {
    rig.client.netns().udp_flow(to, Duration::from_millis(200))
}

/// Keeps sending, so that the flow's entry never expires, until that backend answers or, with
/// `None`, the flow is refused.
fn wait_answer(flow: &UdpSocket, wanted: Option<&str>) -> Result<()> {
    wait_for(&format!("{wanted:?} to answer"), WAIT_TIMEOUT, || {
        let mut answer = [0; 8];
        let answer = match flow.send(b"who").and_then(|_| flow.recv(&mut answer)) {
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => None,
            length => Some(std::str::from_utf8(&answer[..length?])?),
        };
        ensure!(answer == wanted, "{answer:?} did");
        Ok(())
    })
}

#[test]
fn a_udp_flow_follows_its_frontend_from_before_its_rules_to_its_removal() -> Result<()> {
    let mut rig = Rig::new()?;
    let config = udp(&rig)?;
    rig.reconcile(&serving(&web(), &[(11, 1)]))?;
    let [v4, v6] = Family::BOTH.map(|family| flow(&rig, frontend(family, 1)));
    let flows = [v4?, v6?];
    // The decoy refuses them.
    let all_get = |name| flows.iter().try_for_each(|it| wait_answer(it, name));
    all_get(None)?;

    // While the rules are late, a sweep would only make room for another untranslated entry.
    rig.balancer.set(&serving(&config, &[(11, 1)]));
    let (host, balancer) = (rig.lab.host(1).netns(), &mut rig.balancer);
    while host.enter(|| balancer.step())? != Progress::Done {
        flows.iter().for_each(|flow| drop(flow.send(b"who")));
    }
    rig.finish()?;
    all_get(Some("b11"))?;

    for (members, answer) in [(&[][..], None), (&[(12, 1)], Some("b12"))] {
        rig.reconcile(&serving(&config, members))?;
        rig.finish()?;
        all_get(answer)?;
    }
    rig.reconcile(&serving(&web(), &[(12, 1)]))?;
    rig.finish()?;
    all_get(None)
}

#[test]
fn a_udp_flow_leaves_the_fallback_that_it_drew_while_evpulse_was_frozen() -> Result<()> {
    let mut rig = Rig::new()?;
    let config = udp(&rig)?;
    let lease = Duration::from_secs(3);
    rig.reconcile(&snapshot(&config, &[(11, 1)], Some(HOUR), &[(12, 1)]))?;
    rig.finish()?;
    rig.reconcile(&snapshot(&config, &[(11, 1)], Some(lease), &[(12, 1)]))?;
    std::thread::sleep(lease + Duration::from_millis(20));
    let [v4, v6] = Family::BOTH.map(|family| flow(&rig, frontend(family, 1)));
    let flows = [v4?, v6?];
    (flows.iter()).try_for_each(|it| wait_answer(it, Some("b12")))?;

    rig.reconcile(&snapshot(&config, &[(11, 1)], Some(HOUR), &[(12, 1)]))?;
    rig.finish()?;
    flows.iter().try_for_each(|it| wait_answer(it, Some("b11")))
}

/// Makes an entry from the client's `port` to `to`, which `backend` has not answered.
fn plant(rig: &Rig, port: u16, [to, backend]: [SocketAddr; 2], options: &str) -> Result<()> {
    let family = if to.is_ipv4() { Family::V4 } else { Family::V6 };
    let [_, client] = rig.client.link_ips(family);
    let (ip, to_port, backend_ip, backend_port) =
        (to.ip(), to.port(), backend.ip(), backend.port());
    let command = format!(
        "conntrack -I {options} -t 600 -s {client} -d {ip} --sport {port} --dport {to_port} \
         -r {backend_ip} -q {client} --reply-port-src {backend_port} --reply-port-dst {port}"
    );
    rig.host().run(&command).map(drop)
}

#[test]
fn a_sweep_is_made_only_when_needed_and_takes_only_its_own_frontends_entries() -> Result<()> {
    const SYN: &str = "-p tcp --state SYN_SENT";
    let mut rig = Rig::new()?;
    let mut config = udp(&rig)?;
    let mut other = config.pools[0].clone();
    other.name = "other".into();
    other.frontends = Family::BOTH.map(|family| frontend(family, 2)).into();
    let mut tcp = web().pools[0].clone();
    tcp.name = "tcp".into();
    config.pools.extend([other, tcp]);
    rig.reconcile(&serving(&config, &[(11, 1), (12, 1)]))?;
    rig.finish()?;

    for family in Family::BOTH {
        let at = |id, port| SocketAddr::new(plan::backend_ip(family, id), port);
        let vip = frontend(family, 1);
        let entries = [
            (1, [vip, at(11, 80)], "-p udp"),
            (2, [vip, at(12, 81)], "-p udp"),
            (3, [vip, at(12, 80)], "-p udp"),
            (4, [(vip.ip(), 81).into(), at(11, 80)], "-p udp"),
            (5, [at(11, 80), at(11, 80)], "-p udp"),
            (6, [vip, at(11, 80)], "-p udp --zone 9"),
            // A sweep of their frontends would take these two.
            (7, [frontend(family, 2), at(13, 80)], "-p udp"),
            (8, [vip, at(11, 80)], SYN),
            (9, [vip, at(11, 80)], "-p tcp --state ESTABLISHED"),
        ];
        (entries.into_iter()).try_for_each(|(port, ends, how)| plant(&rig, port, ends, how))?;
    }
    let left = |rig: &Rig, wanted: &[u16]| {
        for family in Family::BOTH {
            let entries = rig.entries(family, "")?;
            let ports = (1..=9).filter(|port| entries.contains(&format!(" sport={port} ")));
            ensure!(ports.eq(wanted.iter().copied()), "{entries}");
        }
        Ok(())
    };
    let mut snapshot = serving(&config, &[(12, 1)]);
    snapshot.pools[1] = serving(&config, &[(11, 1), (12, 1)]).pools.remove(1);
    rig.reconcile(&snapshot)?;
    rig.finish()?;
    left(&rig, &[3, 4, 5, 6, 7, 8, 9])?;

    // A start makes up for whatever was missed, such as SYNs whose retries no table noted.
    rig.balancer = Balancer::new();
    rig.reconcile(&snapshot)?;
    rig.finish()?;
    left(&rig, &[3, 4, 5, 6, 9])
}

#[test]
fn a_tcp_frontend_is_swept_only_if_a_syn_to_it_has_been_repeated() -> Result<()> {
    let mut rig = Rig::new()?;
    let mut config = web();
    rig.reconcile(&serving(&config, &[(11, 1)]))?;
    rig.finish()?;
    // Nobody repeats these, and any sweep of their frontends would take them.
    for family in Family::BOTH {
        for id in [1, 2] {
            let ends = [frontend(family, id); 2];
            plant(&rig, id.into(), ends, "-p tcp --state SYN_SENT")?;
        }
    }
    drop_syns(rig.backends[0].netns())?;
    let attempts = Attempt::begin(rig.client.netns())?;
    wait_dropped_syns(rig.backends[0].netns())?;

    (config.pools[0].frontends).extend(Family::BOTH.map(|family| frontend(family, 2)));
    for members in [[(11, 1)], [(12, 1)]] {
        rig.reconcile(&serving(&config, &members))?;
        rig.finish()?;
    }
    all_reach(&attempts, "b12")?;
    for family in Family::BOTH {
        let entries = rig.entries(family, "")?;
        let is_left = [1, 2].map(|port| entries.contains(&format!(" sport={port} ")));
        assert_eq!(is_left, [false, true], "{entries}");
    }
    Ok(())
}

#[test]
fn a_sweep_of_many_flows_takes_them_all() -> Result<()> {
    const FLOWS: u16 = 5000;
    let mut rig = Rig::new()?;
    let mut config = udp(&rig)?;
    config.host.outputs.nftables = Some(evpulse_config::Nftables { masquerade: false });
    rig.reconcile(&serving(&config, &[(11, 1)]))?;
    rig.finish()?;
    (rig.host()).sysctl(&[("netfilter/nf_conntrack_udp_timeout", "600")])?;
    let count = |rig: &Rig, family| {
        let entries = rig.entries(family, "-p udp --dport 80");
        entries.map(|it| it.lines().count())
    };
    for family in Family::BOTH {
        wait_until("the flows", WAIT_TIMEOUT, || {
            rig.client.netns().enter(|| {
                (10_000..10_000 + FLOWS).try_for_each(|port| {
                    let socket = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port))?;
                    Ok(socket.send_to(b"", frontend(family, 1)).map(drop)?)
                })
            })?;
            Ok(count(&rig, family)? == usize::from(FLOWS))
        })?;
    }
    rig.reconcile(&serving(&config, &[(12, 1)]))?;
    rig.finish()?;
    assert_eq!([count(&rig, Family::V4)?, count(&rig, Family::V6)?], [0, 0]);
    Ok(())
}

//! What a check says of each kind of backend, and what it puts on the wire.

use std::net::{SocketAddr, TcpStream};

use anyhow::{Result, ensure};
use evpulse_lab::plan::backend_ip;
use evpulse_lab::{
    Backend, Daemon, Family, Lab, SOURCE_IPS, SOURCE_MAC, VNI, WAIT_TIMEOUT, Wire, wait_for,
    wait_until,
};
use evpulse_tests::{
    DaemonExt, Flags, QUICK, SEND_MODES, Tunnelled, addresses, config_with, tap_uplink,
};

use crate::{lab_with_backend, start_healthy, with_xdp_mode};

const OPEN: u16 = 80;
const CLOSED: u16 = 81;
const FILTERED: u16 = 82;

#[test]
fn port_mode_tells_open_closed_filtered_and_absent_apart() -> Result<()> {
    tells_backends_apart(SEND_MODES[0])
}

#[test]
fn direct_mode_tells_open_closed_filtered_and_absent_apart() -> Result<()> {
    tells_backends_apart(SEND_MODES[1])
}

fn tells_backends_apart(send: &str) -> Result<()> {
    let lab = Lab::simulated()?;
    let (local, remote) = (lab.add_backend(1, 11)?, lab.add_backend(2, 12)?);
    let absent = Family::BOTH.map(|family| SocketAddr::new(backend_ip(family, 99), OPEN));
    let config = |backends: &[&Backend]| {
        let ports = [OPEN, CLOSED, FILTERED].map(|port| addresses(backends, port));
        config_with(send, &[&ports.concat(), &absent[..]].concat(), QUICK)
    };
    local.filter(FILTERED)?;
    remote.filter(FILTERED)?;

    let daemon = lab.host(1).start_daemon(&config(&[&remote]))?;
    wait_verdicts(&daemon, &remote)?;
    daemon.wait_backends(&absent, "down", "no-route")?;
    daemon.wait_main_path()?;
    assert_eq!(daemon.count("/replies/port")?, 0);

    daemon.reload(&config(&[&remote, &local]))?;
    wait_verdicts(&daemon, &local)?;
    daemon.wait_growth("/replies/port")?;
    daemon.ensure_always_up(&addresses(&[&local, &remote], OPEN))?;

    let status = daemon.status()?;
    assert_eq!(status.pool("web")?.status, "degraded");
    for backend in status.backends() {
        assert_eq!(backend.selected, backend.state == "up", "{backend:?}");
    }
    for (backend, vteps) in [(&local, vec![]), (&remote, vec![remote.host().vtep()])] {
        for address in addresses(&[backend], OPEN) {
            let seen = status.backend(address)?;
            assert_eq!(seen.mac, Some(backend.mac().to_string()));
            assert_eq!(seen.vteps, vteps);
            assert!(seen.rtt_us.is_some_and(|rtt| rtt > 0), "{seen:?}");
        }
    }

    for backend in [&local, &remote] {
        let ipv6 = backend.address(Family::V6, OPEN);
        backend.stop(ipv6)?;
        daemon.wait_backend(ipv6, "down", "refused")?;
        backend.listen(ipv6)?;
        daemon.wait_backend(ipv6, "up", "ok")?;
        daemon.ensure_always_up(&[backend.address(Family::V4, OPEN)])?;
    }
    Ok(())
}

fn wait_verdicts(daemon: &Daemon, backend: &Backend) -> Result<()> {
    daemon.wait_backends(&addresses(&[backend], OPEN), "up", "ok")?;
    daemon.wait_backends(&addresses(&[backend], CLOSED), "down", "refused")?;
    daemon.wait_backends(&addresses(&[backend], FILTERED), "down", "timeout")
}

#[test]
fn a_firewall_that_wants_a_sane_segment_size_lets_probes_in() -> Result<()> {
    let lab = Lab::simulated()?;
    let backend = lab.add_backend(2, 12)?;
    backend.netns().nft(
        "table inet guard {
            chain input {
                type filter hook input priority 0
                tcp option maxseg size 536-65535 accept
                tcp flags & (syn | ack) == syn drop
            }
        }",
    )?;
    let web = addresses(&[&backend], OPEN);
    start_healthy(&lab, &config_with(SEND_MODES[0], &web, QUICK))?.wait_main_path()?;
    Ok(())
}

#[test]
fn a_backend_that_has_never_sent_a_frame_comes_up() -> Result<()> {
    let lab = Lab::simulated()?;
    let mut ids = 11..;
    for send in SEND_MODES {
        // One family for each backend, so that neither ARP nor ND does the other's work.
        let mut web = Vec::new();
        for (host, family) in [1, 2]
            .into_iter()
            .flat_map(|host| Family::BOTH.map(|f| (host, f)))
        {
            let id = ids.next().unwrap_or_default();
            let backend = lab.backend(host, id).silent().start()?;
            let known = lab.host(host).netns().bridge("fdb show")?;
            assert!(!known.contains(&backend.mac().to_string()), "{known}");
            web.push(backend.address(family, OPEN));
        }
        let mut daemon = start_healthy(&lab, &config_with(send, &web, QUICK))?;
        daemon.wait_main_path()?;
        daemon.stop()?;
    }
    Ok(())
}

#[test]
fn a_backend_comes_up_when_only_the_bridge_answers_for_it() -> Result<()> {
    let lab = Lab::simulated()?;
    let (host, backend) = (lab.host(1), lab.backend(2, 12).silent().start()?);
    let web = addresses(&[&backend], OPEN);
    // This host's kernel learns the backend's addresses, which no route gives. From then on its
    // bridge answers solicitations for them, and floods none.
    host.add_svi(VNI)?;
    for &address in &web {
        wait_for("a connection", WAIT_TIMEOUT, || {
            host.netns().enter(|| Ok(TcpStream::connect(address)?))
        })?;
    }
    wait_until("the backend's route", WAIT_TIMEOUT, || {
        let rows = host.netns().bridge("fdb show")?;
        Ok(rows.contains(&backend.mac().to_string()))
    })?;
    start_healthy(&lab, &config_with(SEND_MODES[0], &web, QUICK))?.wait_main_path()?;
    Ok(())
}

#[test]
fn a_check_is_syn_syn_ack_and_bare_rst_and_the_listener_never_notices() -> Result<()> {
    let lab = Lab::simulated()?;
    let (local, remote) = (lab.add_backend(1, 11)?, lab.add_backend(2, 12)?);
    let web = addresses(&[&local, &remote], OPEN);
    for send in SEND_MODES {
        let mut daemon = start_healthy(&lab, &config_with(send, &web, QUICK))?;
        daemon.wait_main_path()?;
        for (family, source) in Family::BOTH.into_iter().zip(SOURCE_IPS) {
            let address = remote.address(family, OPEN);
            let [syn, syn_ack, rst] = capture_check(&tap_uplink(&lab, 1)?, address)?;
            for sent in [syn, rst] {
                assert_eq!(sent.from_vtep, lab.host(1).vtep());
                assert_eq!(sent.to_vtep, remote.host().vtep());
                assert_eq!(sent.inner.from_mac, SOURCE_MAC);
                assert_eq!(sent.inner.to_mac, remote.mac());
                assert_eq!(sent.inner.from.ip(), source);
            }
            assert_eq!([syn, syn_ack, rst].map(|frame| frame.vni), [VNI; 3]);
            assert_eq!(syn_ack.inner.flags, Flags::SYN_ACK);
            assert_eq!(rst.inner.flags, Flags::RST);
            assert_eq!(rst.inner.sequence, syn_ack.inner.acknowledgement);
        }
        for backend in [&local, &remote] {
            // A half-open connection lasts a minute, so missing RSTs would never leave a gap.
            wait_for("nothing but listeners", WAIT_TIMEOUT, || {
                let sockets = backend
                    .netns()
                    .run("ss --no-header --tcp --all --numeric")?;
                let states = sockets.lines().filter_map(|row| row.split(' ').next());
                ensure!(states.eq(["LISTEN"; 2]), "there are {sockets}");
                Ok(())
            })?;
            assert_eq!(backend.accepted(), 0);
        }
        daemon.stop()?;
    }
    Ok(())
}

/// The next SYN to `backend`, the answer to it, and what follows the answer.
fn capture_check(wire: &Wire, backend: SocketAddr) -> Result<[Tunnelled; 3]> {
    let mut seen: Vec<Tunnelled> = Vec::new();
    wire.wait_frame("a whole check", |frame| {
        let frame = Tunnelled::parse(frame)?;
        let ends = [frame.inner.from, frame.inner.to];
        let belongs = match seen.first() {
            None => frame.inner.flags == Flags::SYN,
            Some(syn) => ends.contains(&syn.inner.from),
        };
        seen.extend((belongs && ends.contains(&backend)).then_some(frame));
        seen[..].try_into().ok()
    })
}

#[test]
fn a_bridge_rule_against_the_source_fails_the_checks_that_cross_the_bridge() -> Result<()> {
    let (lab, remote) = lab_with_backend()?;
    let local = addresses(&[&lab.add_backend(1, 11)?], OPEN);
    let web = [&local[..], &remote].concat();
    let [port, direct] = SEND_MODES.map(|send| config_with(send, &web, QUICK));
    let daemon = start_healthy(&lab, &port)?;

    let host = lab.host(1).netns();
    host.nft(&format!(
        "table bridge tenant {{
            chain forward {{
                type filter hook forward priority 0
                ether saddr {SOURCE_MAC} tcp dport {OPEN} drop
            }}
        }}"
    ))?;
    daemon.wait_backends(&web, "down", "timeout")?;

    daemon.reload(&direct)?;
    daemon.wait_backends(&remote, "up", "ok")?;
    daemon.wait_main_path()?;
    daemon.wait_backends(&local, "down", "timeout")?;

    host.nft("delete table bridge tenant")?;
    daemon.wait_backends(&web, "up", "ok")
}

#[test]
fn checks_work_with_generic_xdp_and_with_none_and_status_says_which() -> Result<()> {
    let lab = Lab::simulated()?;
    let backend = lab.add_backend(2, 12)?;
    let [open, closed] = [OPEN, CLOSED].map(|port| addresses(&[&backend], port));
    let web = [&open[..], &closed].concat();
    let modes = [
        ("generic", "xdp-generic", Some("xdpgeneric"), "xdp", "port"),
        ("off", "port", None, "port", "xdp"),
    ];
    for (mode, receive, attached, used, unused) in modes {
        for send in SEND_MODES {
            let config = with_xdp_mode(mode, &config_with(send, &web, QUICK));
            let mut daemon = lab.host(1).start_daemon(&config)?;
            daemon.wait_backends(&open, "up", "ok")?;
            daemon.wait_backends(&closed, "down", "refused")?;
            daemon.wait_growth(&format!("/replies/{used}"))?;

            let status = daemon.status_json()?;
            assert_eq!(status["tenants"][0]["receive"], receive, "{config}");
            assert_eq!(status["replies"][unused], 0, "{config}");
            let warned = status["warnings"].to_string().contains("monitor port");
            assert_eq!(warned, attached.is_none(), "{status:#}");
            let link = lab.host(1).netns().ip("link show eth0")?;
            assert_eq!(
                link.split(' ').find(|word| word.starts_with("xdp")),
                attached
            );
            daemon.stop()?;
        }
    }
    Ok(())
}

//! UDP and ICMP checks, with real kernels as backends and their ICMP rate limits in force.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::{Backend, Family, Lab, VNI, holds_for, pool_config, tenant_config};
use evpulse_tests::{DaemonExt, SEND_MODES, addresses, config_with};

use crate::with_xdp_mode;

const TIMING: &str = r#"interval = "200ms", max_age = "60s""#;
const SERVICE: u16 = 53;
/// The same service, checked without the echo.
const UNECHOED: u16 = 54;
/// What the backends of the ICMP pool are listed with.
const PINGED: u16 = 7;

const IGNORE_ECHOES: &str = "table inet ignore_echoes {
    chain input {
        type filter hook input priority 0
        icmp type echo-request drop
        icmpv6 type echo-request drop
    }
}";

pub fn pool(name: &str, backends: &[SocketAddr], keys: &str) -> String {
    pool_config(name, "blue", backends) + &format!("check = {{ {keys}, {TIMING} }}\n")
}

fn listen(backends: &[&Backend], port: u16) -> Result<()> {
    backends.iter().try_for_each(|backend| {
        let mut addresses = addresses(&[backend], port).into_iter();
        addresses.try_for_each(|address| backend.listen_udp(address))
    })
}

fn verdicts_follow_the_backends(xdp_mode: &str, tenant_keys: &str) -> Result<()> {
    let lab = Lab::simulated()?;
    let both = [&lab.add_backend(1, 11)?, &lab.add_backend(2, 12)?];
    let [service, unechoed, pinged] = [SERVICE, UNECHOED, PINGED].map(|it| addresses(&both, it));
    listen(&both, SERVICE)?;
    listen(&both, UNECHOED)?;
    let config = format!("{}{tenant_keys}\n", tenant_config("blue", VNI))
        + &pool("udp", &service, r#"type = "udp""#)
        + &pool("unechoed", &unechoed, r#"type = "udp", echo = false"#)
        + &pool("icmp", &pinged, r#"type = "icmp""#);
    let daemon = lab
        .host(1)
        .start_daemon(&with_xdp_mode(xdp_mode, &config))?;
    daemon.wait_all_up()?;
    assert!(daemon.backend(service[2])?.rtt_us.is_some());
    if xdp_mode != "off" {
        daemon.wait_main_path()?;
    }

    let probe = |kind: &str, target: String| {
        daemon.cli(&["probe", "--vni", "10100", "-c", "1", kind, &target])
    };
    let explanation = |address| crate::explanation(&daemon, address);
    assert!(probe("--udp", service[2].to_string())?.contains("accepted 1 of 1"));
    assert!(probe("--icmp", pinged[3].ip().to_string())?.contains("1: ok in"));
    assert!(explanation(service[2])?.contains("UDP port 53 did not refuse"));
    assert!(explanation(pinged[2])?.contains("it answered an echo"));

    for (backend, &address) in both.iter().flat_map(|it| [it, it]).zip(&service) {
        backend.stop_udp(address)?;
    }
    daemon.wait_backends(&service, "down", "refused")?;
    daemon.ensure_always_up(&pinged)?;
    assert!(explanation(service[2])?.contains("UDP port 53 was unreachable"));
    let refusal = probe("--udp", service[3].to_string()).unwrap_err();
    assert!(
        format!("{refusal:#}").contains("accepted none"),
        "{refusal:#}"
    );
    listen(&both, SERVICE)?;
    daemon.wait_backends(&service, "up", "ok")?;

    // An open UDP port may be silent too, so only the echo shows that a host is dead.
    for backend in both {
        backend.netns().nft(IGNORE_ECHOES)?;
    }
    daemon.wait_backends(&[&service[..], &pinged].concat(), "down", "timeout")?;
    assert!(explanation(service[2])?.contains("echo = false"));
    for backend in both {
        backend.netns().nft("delete table inet ignore_echoes")?;
    }
    daemon.wait_all_up()?;
    daemon.ensure_always_up(&unechoed)?;

    // A firewall's refusal has another code.
    both[1].netns().nft(&format!(
        "table inet firewall {{
            chain input {{
                type filter hook input priority 0
                udp dport {UNECHOED} reject with icmpx admin-prohibited
            }}
        }}"
    ))?;
    daemon.wait_backends(&unechoed[2..], "down", "refused")?;

    // The services answered every datagram, which is nothing to reject.
    for reason in [
        "malformed",
        "acknowledgement",
        "unknown-backend",
        "checksum",
    ] {
        assert_eq!(daemon.count(&format!("/rejected/{reason}"))?, 0, "{reason}");
    }
    Ok(())
}

#[test]
fn udp_and_icmp_checks_work_from_the_port() -> Result<()> {
    verdicts_follow_the_backends("native", SEND_MODES[0])
}

#[test]
fn udp_and_icmp_checks_work_directly() -> Result<()> {
    verdicts_follow_the_backends("native", SEND_MODES[1])
}

#[test]
fn udp_and_icmp_checks_work_without_the_filter() -> Result<()> {
    verdicts_follow_the_backends("off", SEND_MODES[0])
}

#[test]
fn closed_ports_beyond_a_hosts_icmp_rate_limit_never_come_up() -> Result<()> {
    let lab = Lab::simulated()?;
    let backend = lab.add_backend(2, 12)?;
    // One error a second in each family, whatever this kernel has by default.
    (backend.netns()).sysctl(&[
        ("ipv4/icmp_ratelimit", "1000"),
        ("ipv6/icmp/ratelimit", "1000"),
    ])?;
    let closed: Vec<_> = (1000..1008)
        .flat_map(|port| addresses(&[&backend], port))
        .collect();
    let open = addresses(&[&backend], SERVICE);
    listen(&[&backend], SERVICE)?;
    let check = format!(r#"{{ type = "udp", {TIMING} }}"#);
    let config = config_with("", &[&closed[..], &open].concat(), &check);
    let daemon = lab.host(1).start_daemon(&config)?;
    let never_up = |closed: &[SocketAddr]| {
        let status = daemon.status()?;
        closed.iter().try_for_each(|&address| {
            let it = status.backend(address)?;
            ensure!(it.state == "down" && it.transitions == 1, "{it:#?}");
            Ok(())
        })
    };

    daemon.wait_backends(&open, "up", "ok")?;
    daemon.wait_backends(&closed, "down", "refused")?;
    holds_for("closed ports to stay down", Duration::from_secs(5), || {
        never_up(&closed).map(|()| true)
    })?;
    listen(&[&backend], 1000)?;
    daemon.wait_backends(&closed[..2], "up", "ok")?;
    daemon.ensure_always_up(&open)?;
    backend.stop_udp(backend.address(Family::V4, SERVICE))?;
    daemon.wait_backend(open[0], "down", "refused")?;
    never_up(&closed[2..])?;

    // The limit did hold errors back: fewer left than datagrams found no port.
    let counter = |name: &str| -> Result<u64> {
        let script = format!("nstat -asz {name} | awk 'NR == 2 {{ print $2 }}'");
        Ok(backend.netns().run(&script)?.trim().parse()?)
    };
    assert!(counter("IcmpOutDestUnreachs")? + 10 < counter("UdpNoPorts")?);
    assert!(counter("Icmp6OutDestUnreachs")? + 10 < counter("Udp6NoPorts")?);
    Ok(())
}

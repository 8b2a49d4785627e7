//! Firewalls that reject probes with ICMP errors, with real kernels and their rate limits.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::plan::backend_ip;
use evpulse_lab::{
    Daemon, Family, Lab, SOURCE_IPS, VNI, WAIT_TIMEOUT, holds_for, pool_config, tenant_config,
    wait_for,
};
use evpulse_tests::{DaemonExt, SEND_MODES, addresses};

use crate::kinds::pool;
use crate::{PORT, explanation, lab_with_backend, quick, start_healthy, with_xdp_mode};

const PROHIBITED: &str = "ICMP administratively prohibited";

/// A table that rejects all that a check sends, at `hook`. It lets neighbour discovery through.
fn firewall(family: &str, hook: &str) -> String {
    let [ipv4, ipv6] = SOURCE_IPS;
    format!(
        "table {family} firewall {{
            chain probes {{
                type filter hook {hook} priority 0
                icmpv6 type {{ nd-neighbor-solicit, nd-neighbor-advert }} accept
                ip saddr {ipv4} reject with icmp type admin-prohibited
                ip6 saddr {ipv6} reject with icmpv6 type admin-prohibited
            }}
        }}"
    )
}

fn are_refused(daemon: &Daemon, backends: &[SocketAddr], detail: &str) -> Result<()> {
    let status = daemon.status()?;
    backends.iter().try_for_each(|&address| {
        let it = status.backend(address)?;
        let is_named = it.detail.as_ref().is_some_and(|it| it.starts_with(detail));
        ensure!(it.reason == "refused" && is_named, "there is {it:#?}");
        Ok(())
    })
}

fn wait_refused(daemon: &Daemon, backends: &[SocketAddr], detail: &str) -> Result<()> {
    wait_for(detail, WAIT_TIMEOUT, || {
        are_refused(daemon, backends, detail)
    })
}

fn a_firewalls_rejection_is_a_steady_refusal(xdp_mode: &str, send: &str) -> Result<()> {
    let lab = Lab::simulated()?;
    let mut config = format!("{}{send}\n", tenant_config("blue", VNI));
    let (mut backends, mut all) = (Vec::new(), Vec::new());
    // Each kind has its own backends, so that none takes all the errors that a host may send.
    for (id, kind) in [(10, "tcp"), (20, "udp"), (30, "icmp")] {
        let both = [lab.add_backend(1, id + 1)?, lab.add_backend(2, id + 2)?];
        for backend in &both {
            let limits = ["ipv4/icmp_ratelimit", "ipv6/icmp/ratelimit"];
            backend.netns().sysctl(&limits.map(|key| (key, "1000")))?;
            for address in addresses(&[backend], 80) {
                backend.listen_udp(address)?;
            }
        }
        let listed = addresses(&both.each_ref(), 80);
        config += &pool(kind, &listed, &format!("type = {kind:?}"));
        backends.extend(both);
        all.extend(listed);
    }
    let daemon = start_healthy(&lab, &with_xdp_mode(xdp_mode, &config))?;

    for backend in &backends {
        backend.netns().nft(&firewall("inet", "input"))?;
    }
    wait_refused(&daemon, &all, PROHIBITED)?;
    // Five checks a second soon use up the burst of six errors.
    holds_for("the refusals to last", Duration::from_secs(5), || {
        are_refused(&daemon, &all, PROHIBITED).map(|()| true)
    })?;
    for reason in [
        "malformed",
        "acknowledgement",
        "unknown-backend",
        "bypassed",
    ] {
        assert_eq!(daemon.count(&format!("/rejected/{reason}"))?, 0, "{reason}");
    }
    let (tcp, udp) = (all[2], all[6]);
    assert!(explanation(&daemon, tcp)?.contains("let the source through its firewall"));
    wait_refused(&daemon, &[udp], &format!("{PROHIBITED} for the echo"))?;
    assert!(explanation(&daemon, udp)?.contains("echo = false"));

    for backend in &backends {
        backend.netns().nft("delete table inet firewall")?;
    }
    let status = daemon.wait_all_up()?;
    assert!(status.backends().all(|it| it.detail.is_none()));
    Ok(())
}

#[test]
fn a_firewalls_rejection_is_a_steady_refusal_from_the_port() -> Result<()> {
    a_firewalls_rejection_is_a_steady_refusal("native", SEND_MODES[0])
}

#[test]
fn a_firewalls_rejection_is_a_steady_refusal_directly() -> Result<()> {
    a_firewalls_rejection_is_a_steady_refusal("native", SEND_MODES[1])
}

#[test]
fn a_firewalls_rejection_is_a_steady_refusal_without_the_filter() -> Result<()> {
    a_firewalls_rejection_is_a_steady_refusal("off", SEND_MODES[0])
}

#[test]
fn every_report_names_the_error() -> Result<()> {
    let lab = Lab::simulated()?;
    let backend = lab.add_backend(2, 12)?;
    let address = backend.address(Family::V4, 80);
    // Otherwise the monitor could take every error from `probe`.
    backend.netns().sysctl(&[("ipv4/icmp_ratemask", "0")])?;
    let daemon = start_healthy(&lab, &quick(&[address]))?;
    let events = (lab.host(1).netns()).spawn("events", &mut daemon.command(&["events"]))?;
    let events_say = |text: &str| {
        wait_for(text, WAIT_TIMEOUT, || {
            let log = events.log();
            ensure!(log.contains(text), "{log}");
            Ok(())
        })
    };
    events_say("snapshot")?;

    backend.netns().nft(&firewall("inet", "input"))?;
    let named = format!("refused ({PROHIBITED})");
    events_say(&named)?;
    daemon.wait_log(PROHIBITED)?;
    assert!(daemon.cli(&["status"])?.contains(&named));
    assert!(explanation(&daemon, address)?.contains(&named));
    let mut probe = daemon.command(&["probe", "--vni", "10100", "-c", "1", &address.to_string()]);
    assert!(String::from_utf8(probe.output()?.stdout)?.contains(&named));

    // Another error is an event, though the reason stays.
    (backend.netns()).nft("insert rule inet firewall probes tcp dport 80 reject")?;
    events_say("refused (ICMP port unreachable)")
}

#[test]
fn a_router_in_front_of_a_backend_can_refuse_for_it() -> Result<()> {
    let lab = Lab::simulated()?;
    let router = lab.add_backend(2, 12)?;
    let behind = Family::BOTH.map(|family| SocketAddr::new(backend_ip(family, 99), 80));
    let forwarding = ["ipv4/ip_forward", "ipv6/conf/all/forwarding"];
    router.netns().sysctl(&forwarding.map(|key| (key, "1")))?;
    for address in behind {
        (router.netns()).ip(&format!("route add prohibit {}", address.ip()))?;
    }
    let listed = behind.map(|it| format!(r#"{{ address = "{it}", mac = "{}" }}"#, router.mac()));
    let pool = pool_config("web", "blue", &[]).replace("[\n]", &format!("[{}]", listed.join(", ")));
    let daemon = (lab.host(1)).start_daemon(&(tenant_config("blue", VNI) + &pool))?;
    wait_refused(
        &daemon,
        &behind,
        &format!("{PROHIBITED} from another address"),
    )
}

#[test]
fn a_rule_of_this_host_refuses_a_probe_from_the_port() -> Result<()> {
    let (lab, web) = lab_with_backend()?;
    let daemon = start_healthy(&lab, &quick(&web))?;
    daemon.wait_main_path()?;
    let hook = format!("ingress device {PORT}");
    lab.host(1).netns().nft(&firewall("netdev", &hook))?;
    wait_refused(&daemon, &web, PROHIBITED)?;
    assert_eq!(daemon.count("/rejected/bypassed")?, 0);
    Ok(())
}

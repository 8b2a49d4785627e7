//! Backends that answer oddly, and what they see of their probes.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use evpulse_lab::{Backend, Family, WAIT_TIMEOUT, wait_for, wait_until};

use crate::support::*;

/// A firewall rule on one of a backend's ports, which counts what it matches.
struct Rule<'a> {
    backend: &'a Backend,
    port: u16,
}

impl<'a> Rule<'a> {
    fn new(backend: &'a Backend, port: u16, matches: &str, verdict: &str) -> Result<Self> {
        backend.netns().nft(&format!(
            "table ip rule{port} {{
                 chain input {{
                     type filter hook input priority 0
                     tcp dport {port} {matches} counter {verdict}
                 }}
             }}"
        ))?;
        Ok(Self { backend, port })
    }

    fn hits(&self) -> Result<u64> {
        let table = (self.backend.netns()).nft(&format!("list table ip rule{}", self.port))?;
        let mut words = table.split_whitespace().skip_while(|&it| it != "packets");
        Ok(words.nth(1).context("the rule has no counter")?.parse()?)
    }

    fn wait_hits(&self, count: u64) -> Result<()> {
        wait_until("the rule to match", WAIT_TIMEOUT, || {
            Ok(self.hits()? >= count)
        })
    }
}

#[test]
fn a_backend_stays_up_if_it_fails_every_other_check_or_never_gets_an_rst() -> Result<()> {
    let (rig, [backend]) = Rig::new([(2, 11)])?;
    let ports = [SERVICE, HEALTH, 82];
    listen(&backend, ports[2])?;
    let addresses = ports.map(|port| backend.address(Family::V4, port));
    let check = r#"interval = "500ms", retry = "10ms", fall = 3, max_age = "1m""#;
    let daemon = rig.start(&checked("web", &addresses, check))?;
    daemon.wait_all_up()?;

    let every_other = "tcp flags == syn numgen inc mod 2 == 0";
    let rules = [
        Rule::new(&backend, ports[0], every_other, "drop")?,
        Rule::new(&backend, ports[1], every_other, "reject with tcp reset")?,
        Rule::new(&backend, ports[2], "tcp flags & rst == rst", "drop")?,
    ];
    // Twice `fall`, and time enough for the SYN-ACKs that got no RST to be sent again.
    rules.iter().try_for_each(|rule| rule.wait_hits(6))?;
    for backend in wait_checks(&daemon, &addresses, 2)?.backends() {
        assert!(
            backend.state == "up" && backend.transitions == 1,
            "{backend:?}"
        );
    }
    assert!(!half_open(&backend)?.is_empty(), "the RSTs got through");
    assert_eq!(backend.accepted(), 0);
    replies_came_by_xdp(&daemon)
}

#[test]
fn a_backend_in_a_hundred_pools_gets_one_probe_stream() -> Result<()> {
    const INTERVAL: Duration = Duration::from_millis(200);
    let (rig, [backend]) = Rig::new([(2, 11)])?;
    let address = backend.address(Family::V4, SERVICE);
    let pools = (1..=100).map(|vip| pool(&format!("pool{vip}"), vip, &[&backend], QUICK));
    let started = Instant::now();
    let syns = Rule::new(&backend, SERVICE, "tcp flags == syn", "accept")?;
    let daemon = rig.start(&pools.collect::<String>())?;
    wait_checks(&daemon, &[address], 10)?;

    let sent = syns.hits()?;
    let most = started.elapsed().div_duration_f64(INTERVAL) as u64 + 2;
    assert!((10..=most).contains(&sent), "{sent} SYNs in {most} turns");
    // Every pool follows that one stream.
    rig.vip(100).wait_serves(&[&backend])?;
    stop(&backend, SERVICE)?;
    daemon.wait_status("every pool to fail", |status| {
        Ok(status
            .pools
            .iter()
            .filter(|it| it.status == "error")
            .count()
            == 100)
    })?;
    replies_came_by_xdp(&daemon)
}

/// The peers of the backend's half-open connections.
fn half_open(backend: &Backend) -> Result<BTreeSet<String>> {
    let sockets = backend.netns().run("ss -Htn state syn-recv")?;
    let peers = sockets
        .lines()
        .filter_map(|it| it.split_whitespace().last());
    Ok(peers.map(str::to_owned).collect())
}

#[test]
fn late_replies_are_timeouts_and_leave_nothing_half_open() -> Result<()> {
    const PROBE_TIMEOUT: Duration = Duration::from_millis(400);
    /// Left to itself, Linux keeps a half-open connection for a minute.
    const RESET_TIMEOUT: Duration = Duration::from_secs(20);
    let (rig, [backend]) = Rig::new([(2, 11)])?;
    let address = backend.address(Family::V4, SERVICE);
    let replies = HeldReplies::new(&backend)?;
    let delay = || {
        let held = replies.take()?;
        sleep(PROBE_TIMEOUT * 3 / 2);
        replies.deliver(&held)
    };

    // Direct mode sends no RST when a probe times out, so there the late reply must cause one.
    for send in ["port", "direct"] {
        let check = format!(
            r#"interval = "{}ms", max_age = "1m""#,
            PROBE_TIMEOUT.as_millis()
        );
        let pools = format!("send = \"{send}\"\n") + &checked("web", &[address], &check);
        let mut daemon = rig.start(&pools)?;
        daemon.wait_status("prompt replies to count", |status| {
            replies.release()?;
            Ok(status.backend(address)?.state == "up")
        })?;
        replies_came_by_xdp(&daemon)?;

        let late = counter(&daemon, "/rejected/late")?;
        wait_until("late replies to be timeouts", WAIT_TIMEOUT, || {
            delay()?;
            let timed_out = daemon.backend(address)?.reason == "timeout";
            Ok(timed_out && counter(&daemon, "/rejected/late")? >= late + 3)
        })?;
        let opened = wait_for("a half-open connection", WAIT_TIMEOUT, || {
            let opened = half_open(&backend)?;
            ensure!(!opened.is_empty(), "there is none");
            Ok(opened)
        })?;
        wait_until("those connections to be reset", RESET_TIMEOUT, || {
            delay()?;
            Ok(half_open(&backend)?.is_disjoint(&opened))
        })?;
        let after = daemon.backend(address)?;
        assert!(after.reason == "timeout" && !after.selected, "{after:?}");
        daemon.stop()?;
        // What the next daemon did not cause, it cannot reset.
        stop(&backend, SERVICE)?;
        listen(&backend, SERVICE)?;
    }
    Ok(())
}

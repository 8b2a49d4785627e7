//! docs/vips.md: three hosts run a web tier, a DNS pair and a database from one config file.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use evpulse_lab::vips::{Fault, Mode, VipLab};
use evpulse_lab::{Backend, Client, Family, WAIT_TIMEOUT, wait_for};
use evpulse_tests::Guide;

use crate::dns::{self, Transport};
use crate::rig::{wait_all_ready, wait_served_among, with_etcd, with_vips};

/// Each service's VIP and port.
const WEB: (u8, u16) = (1, 80);
const DNS: (u8, u16) = (2, 53);
const DB: (u8, u16) = (3, 5432);

fn frontends(lab: &VipLab, (id, port): (u8, u16)) -> [SocketAddr; 2] {
    lab.frontends(id, port)
}

fn follow_the_guide(mode: Mode) -> Result<()> {
    let builder = VipLab::builder(mode).balancers(3).etcd(true);
    let mut lab = builder.backends(5).clients(3).build()?;
    let mut resolvers = [dns::serve(&lab.backends[0])?, dns::serve(&lab.backends[1])?];
    let [primary, standby] = [3, 4].map(|place| lab.backends[place].clone());
    set_database(&primary, true)?;
    set_database(&standby, true)?;

    let mut guide = Guide::read("vips.md", &[])?;
    let (head, bridged) = (guide.take("toml")?, guide.take("toml")?);
    let (pools, look) = (guide.take("toml")?, guide.take("sh")?);
    let routed = guide.take("toml")?;
    let tenant = if mode == Mode::Routed {
        routed
    } else {
        bridged
    };
    lab.start(&with_etcd(
        &lab,
        &(head + &tenant + &with_vips(&lab, &pools)),
    )?)?;
    for &host in &lab.balancers {
        lab.daemon(host).wait_all_up()?;
    }
    let answering = [frontends(&lab, WEB), frontends(&lab, DB)].concat();
    let web_host = wait_all_ready(&lab, &answering)?[0][0];
    if mode == Mode::Bridged {
        ensure_spread(&lab)?;
    }
    let daemon = lab.daemon(web_host);
    let shown = Guide::run_script(&with_vips(&lab, &look), lab.host(web_host).netns(), daemon)?;
    ensure!(shown.contains("announce"), "{shown}");

    let choices = web_backends(&lab)?;
    let chosen: BTreeSet<_> = choices.iter().collect();
    ensure!(chosen.len() > 1, "every client has {chosen:?}");
    wait_resolvers(&lab, &["b11", "b12"])?;
    wait_database(&lab, &primary)?;

    lab.inflict(web_host, Fault::Kill)?;
    let others = lab.balancers_but(web_host);
    wait_served_among(&lab, &answering, &others)?;
    assert_eq!(web_backends(&lab)?, choices);
    wait_resolvers(&lab, &["b11", "b12"])?;
    assert_eq!(standby.accepted(), 0);

    resolvers[0].stop()?;
    set_database(&primary, false)?;
    wait_resolvers(&lab, &["b12"])?;
    wait_database(&lab, &standby)?;
    set_database(&primary, true)?;
    wait_database(&lab, &primary)?;

    let [drained, last] = [others[0], others[1]];
    guide.run(lab.host(drained).netns(), lab.daemon(drained))?;
    wait_served_among(&lab, &answering, &[last])?;
    assert_eq!(web_backends(&lab)?, choices);
    guide.run(lab.host(drained).netns(), lab.daemon(drained))?;
    wait_served_among(&lab, &answering, &others)?;
    guide.finish()
}

fn set_database(backend: &Backend, on: bool) -> Result<()> {
    let change = if on { Backend::listen } else { Backend::stop };
    (Family::BOTH.iter()).try_for_each(|&family| change(backend, backend.address(family, DB.1)))
}

/// Six addresses, and three hosts.
fn ensure_spread(lab: &VipLab) -> Result<()> {
    wait_for("each host to hold two VIPs", WAIT_TIMEOUT, || {
        let all = [WEB, DNS, DB].into_iter().flat_map(|it| frontends(lab, it));
        let holders = all.map(|to| lab.holders(to.ip()));
        let mut holders = holders.collect::<Result<Vec<_>>>()?;
        holders.sort();
        ensure!(holders == [[1], [1], [2], [2], [3], [3]], "{holders:?}");
        Ok(())
    })
}

/// The backend of each client in each family. Fails unless all of its connections go to that one.
fn web_backends(lab: &VipLab) -> Result<Vec<String>> {
    let backend = |(client, to): (&Client, SocketAddr)| {
        let answers = (0..20).map(|_| Ok(lab.ask(client, to)?.backend));
        let mut answers = answers.collect::<Result<BTreeSet<_>>>()?;
        let client = client.netns().role();
        ensure!(answers.len() == 1, "{client} has {answers:?} at {to}");
        answers.pop_first().context("no answer")
    };
    let both = |client| frontends(lab, WEB).map(|to| (client, to));
    lab.clients.iter().flat_map(both).map(backend).collect()
}

/// Waits until all of `names`, and no other, answer over each transport in each family.
fn wait_resolvers(lab: &VipLab, names: &[&str]) -> Result<()> {
    for to in frontends(lab, DNS) {
        for transport in [Transport::Udp, Transport::Tcp] {
            let what = format!("{names:?} to answer at {to} over {transport:?}");
            wait_answers(&what, names, || dns::ask(&lab.clients[0], to, transport))?;
        }
    }
    Ok(())
}

fn wait_database(lab: &VipLab, backend: &Backend) -> Result<()> {
    frontends(lab, DB).into_iter().try_for_each(|to| {
        let what = format!("{} to serve {to}", backend.name());
        let ask = || Ok(lab.ask(&lab.clients[0], to)?.backend);
        wait_answers(&what, &[backend.name()], ask)
    })
}

fn wait_answers(what: &str, names: &[&str], ask: impl Fn() -> Result<String>) -> Result<()> {
    wait_for(what, WAIT_TIMEOUT, || {
        let answers = (0..20).map(|_| ask()).collect::<Result<BTreeSet<_>>>()?;
        ensure!(answers.iter().eq(names), "{answers:?} do");
        Ok(())
    })
}

#[test]
fn a_web_tier_a_dns_pair_and_a_database_outlast_a_host_when_bridged() -> Result<()> {
    follow_the_guide(Mode::Bridged)
}

#[test]
fn a_web_tier_a_dns_pair_and_a_database_outlast_a_host_when_routed() -> Result<()> {
    follow_the_guide(Mode::Routed)
}

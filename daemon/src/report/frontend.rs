//! Following one frontend from its pool to the fabric, to find what keeps clients from it.

use std::net::SocketAddr;

use evpulse_engine::node::RunningPool;
use evpulse_engine::vip::VipId;
use evpulse_engine::{Balance, Family, Origin, Pool};
use evpulse_outputs::sysctl;

use super::explain::{Finding, first_broken, link};
use super::outputs_link::local_outputs_link;
use super::reporter::Reporter;
use super::supply::{FamilySupply, Supply};
use super::{vip_links, vips};
use crate::schema::{FrontendExplanation, ShortageCause, Verdict, VipSummary};
use crate::words::counted;

pub(super) fn explain(
    daemon: &Reporter<'_>,
    running: &RunningPool,
    frontend: SocketAddr,
) -> Option<FrontendExplanation> {
    let (pool, supply) = (&running.pool, daemon.supply(running)?);
    let id = VipId {
        tenant: pool.tenant.clone(),
        address: frontend.ip(),
    };
    let vip = (daemon.node.vip(&id, daemon.now)).map(|view| vips::summary(&id, view));
    let mut chain = vec![
        link("pool", pool_link(running, &supply, frontend)),
        link("selection", selection_link(pool, &supply, frontend)),
        link("outputs", output_link(daemon, running, frontend)),
    ];
    match &vip {
        Some(vip) => chain.push(link("announce", vip_links::announcement(vip))),
        None => chain.push(link("announce", unannounced_link(frontend))),
    }
    let findings = host_links(daemon, running, frontend, vip.as_ref());
    chain.extend(findings.into_iter().map(|it| link("host", it)));
    if let Some((vip, tenant)) = vip.as_ref().zip(running.tenant.as_ref()) {
        let fleet = vip_links::fleet(vip, daemon.node.fleet(), daemon.now);
        chain.push(link("fleet", fleet));
        chain.push(link("frr", vip_links::frr(vip, tenant, daemon.fabric)));
    }
    Some(FrontendExplanation {
        frontend,
        protocol: pool.protocol,
        pool: pool.name.to_string(),
        tenant: pool.tenant.to_string(),
        serving: supply.serving(frontend.ip()),
        status: vip.map(|it| it.status),
        broken: first_broken(&chain),
        chain,
    })
}

fn pool_link(running: &RunningPool, supply: &Supply, frontend: SocketAddr) -> Finding {
    let origin = match running.listing.origin {
        Origin::File => "the config file",
        Origin::Api => "the API",
        Origin::Ovn => "OVN",
        Origin::Fleet => "the fleet",
    };
    let (name, family) = (&running.pool.name, Family::of(frontend.ip()));
    let sum = |count: fn(&FamilySupply) -> usize| supply.behind(frontend.ip()).map(count).sum();
    match (sum(|it| it.listed), sum(|it| it.backups)) {
        (0, _) => (
            Verdict::Broken,
            format!("{name}, from {origin}, lists no {family} backend; add one to its `backends`"),
        ),
        (listed, backups) => {
            let listed = counted(listed - backups, "backend");
            let backups = match backups {
                0 => String::new(),
                _ => format!(" and {}", counted(backups, "backup")),
            };
            let detail = format!("{name}, from {origin}, has {listed}{backups} for it");
            (Verdict::Ok, detail)
        }
    }
}

fn selection_link(pool: &Pool, supply: &Supply, frontend: SocketAddr) -> Finding {
    let families = supply.behind(frontend.ip()).map(|family| {
        let Some(shortage) = supply.shortage(family) else {
            return describe_served(family);
        };
        format!(
            "{}; {}",
            shortage.problem,
            remedy(shortage.cause, family, pool)
        )
    });
    let detail = Vec::from_iter(families).join(". Also, ");
    if supply.serving(frontend.ip()) == 0 {
        return (Verdict::Broken, detail);
    }
    let chosen = match pool.balance {
        Balance::Random => "a new connection goes to any",
        Balance::SourceIp => "a client's address keeps its backend",
        Balance::SourceIpPort => "a client's address and port keep their backend",
    };
    let detail = format!("{detail}; balance is {}, so {chosen}", pool.balance);
    (Verdict::Ok, detail)
}

fn describe_served(it: &FamilySupply) -> String {
    let verb = if it.served == 1 { "serves" } else { "serve" };
    let backups = match (it.backups, it.served_backups) {
        (0, _) => String::new(),
        (_, 0) => ", and no backup is needed".to_owned(),
        (_, served) => format!(", including {}", counted(served, "backup")),
    };
    format!(
        "{} of {} {verb}{backups}; min_healthy asks for {}",
        it.served, it.listed, it.needed
    )
}

pub(super) fn remedy(cause: ShortageCause, family: &FamilySupply, pool: &Pool) -> String {
    let status = format!("`evpulse status {}`", pool.name);
    match cause {
        ShortageCause::Down => format!("{status} gives each backend's reason"),
        ShortageCause::TooFew => format!(
            "mend the backends that {status} shows to be out, lower `min_healthy`, or add a `backup`"
        ),
        ShortageCause::Drained => "`evpulse undrain ADDRESS` puts one back".to_owned(),
        ShortageCause::Disabled => "`enabled = true` puts one back".to_owned(),
        ShortageCause::NoBackend => "add one to `backends`".to_owned(),
        ShortageCause::Stale if family.split > 0 => format!(
            "{status} gives each observer's vote, and `evpulse explain ADDRESS` on one that says down gives its cause"
        ),
        ShortageCause::Stale => "run `evpulse doctor`".to_owned(),
        ShortageCause::Pending => "try again shortly".to_owned(),
    }
}

fn output_link(daemon: &Reporter<'_>, running: &RunningPool, frontend: SocketAddr) -> Finding {
    let (pool, outputs) = (&running.pool, &daemon.run.host.outputs);
    if outputs.nftables.is_none() && outputs.haproxy.is_none() {
        let detail = "nothing balances on this host; add [output.nftables] or [output.haproxy]";
        return (Verdict::Broken, detail.to_owned());
    }
    if !running.roles.balance {
        let detail = "another host has defined the pool, and this host does not balance it";
        return (Verdict::Unused, detail.to_owned());
    }
    let (verdict, detail) = local_outputs_link(daemon, pool, frontend.ip());
    let is_lacking = pool.announce && !daemon.is_in_force(pool, frontend);
    match (is_lacking, &outputs.nftables) {
        (false, _) => (verdict, detail),
        (true, Some(_)) => (
            Verdict::Broken,
            format!("the table does not have this frontend yet. {detail}"),
        ),
        (true, None) => (
            Verdict::Broken,
            format!(
                "HAProxy does not serve this frontend; give it a backend named {} with the \
                 pool's servers. {detail}",
                pool.name
            ),
        ),
    }
}

fn unannounced_link(frontend: SocketAddr) -> Finding {
    let detail = format!(
        "evpulse does not announce {}, so something else must route it to this host; or set \
         `announce = true` in the pool",
        frontend.ip()
    );
    (Verdict::Unused, detail)
}

/// What is missing on this host. The output's own warnings are in its link.
fn host_links(
    daemon: &Reporter<'_>,
    running: &RunningPool,
    frontend: SocketAddr,
    vip: Option<&VipSummary>,
) -> Vec<Finding> {
    let missing = vip.iter().flat_map(|it| &it.missing);
    let mut findings = Vec::from_iter(missing.map(|it| (Verdict::Broken, it.clone())));
    // In a routed tenant the output warns of it. In a bridged one, routed clients are not affected.
    let is_bridged = running.tenant.as_ref().is_some_and(|it| it.l3vni.is_none());
    let setting = sysctl::bridge_netfilter(Family::of(frontend.ip()));
    if is_bridged
        && daemon.run.host.outputs.nftables.is_some()
        && !findings.iter().any(|it| it.1.contains(setting))
        && sysctl::read(setting).is_some_and(|it| it != 0)
    {
        let detail = format!(
            "bridge netfilter is on, so clients inside the tenant may not reach it; unless a \
             firewall needs that, run `sysctl {setting}=0`"
        );
        findings.push((Verdict::Unused, detail));
    }
    findings
}

//! Checks the operator's side: that this host can forward to each tenant's backends.

use std::collections::HashSet;
use std::net::IpAddr;
use std::{fs, io};

use evpulse_engine::Family;
use evpulse_netlink::{HostRoutes, Reachability};

use crate::config::Config;

/// At most one warning for each tenant and family, and one for each family's forwarding.
pub fn warnings(config: &Config) -> io::Result<Vec<String>> {
    let mut routes = HostRoutes::read()?;
    let mut warnings = Vec::new();
    for family in Family::BOTH {
        let in_family = |ip: IpAddr| Family::of(ip) == family;
        let mut pools = (config.pools.iter())
            .filter(|pool| pool.frontends.iter().any(|it| in_family(it.ip())))
            .peekable();
        if pools.peek().is_none() {
            continue;
        }
        warnings.extend(forwarding(family));
        let (mut asked, mut warned) = (HashSet::new(), HashSet::new());
        for pool in pools {
            let Some(tenant) = config.tenants.get(pool.tenant) else {
                continue;
            };
            for ip in pool.backends.iter().map(|backend| backend.address.ip()) {
                if in_family(ip)
                    && asked.insert((pool.tenant, subnet(ip)))
                    && !warned.contains(&pool.tenant)
                    && let Some(fault) = fault(routes.reachability(ip, tenant.mark))
                {
                    warned.insert(pool.tenant);
                    let mark = tenant.mark.map(|mark| format!(" with mark {mark:#x}"));
                    warnings.push(format!(
                        "tenant {}: this host has {fault} {ip} (pool {}){}; give it an {family} \
                         address and a route on the tenant's bridge (an SVI)",
                        tenant.name,
                        pool.name,
                        mark.unwrap_or_default(),
                    ));
                }
            }
        }
    }
    Ok(warnings)
}

fn forwarding(family: Family) -> Option<String> {
    let setting = match family {
        Family::V4 => "net.ipv4.ip_forward",
        Family::V6 => "net.ipv6.conf.all.forwarding",
    };
    let value = fs::read_to_string(format!("/proc/sys/{}", setting.replace('.', "/"))).ok()?;
    (value.trim() == "0").then(|| {
        format!(
            "{family} forwarding is off, so only this host can use the frontends; set {setting}=1"
        )
    })
}

/// One backend stands for its /24 or /64, which keeps the check cheap with thousands of them.
fn subnet(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => (ip.to_bits() >> 8).into(),
        IpAddr::V6(ip) => ip.to_bits() >> 64,
    }
}

/// Words what is wrong with a route, to go between "this host has" and the address.
fn fault(reachability: Reachability) -> Option<&'static str> {
    match reachability {
        Reachability::Reachable => None,
        Reachability::NoRoute => Some("no route to"),
        Reachability::OnlyDefaultRoute => Some("only a default route to"),
        Reachability::NoSourceAddress => Some("no address on the interface that leads to"),
    }
}

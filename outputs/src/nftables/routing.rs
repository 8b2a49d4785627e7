//! Checks the operator's side: that this host can forward to each tenant's backends.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::{fs, io};

use evpulse_engine::{Family, Pool, PoolName, Tenant, TenantName};
use evpulse_netlink::{HostRoutes, Reachability};

/// A tenant's backends in one subnet, as the host routes to them.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Destination {
    family: Family,
    tenant: TenantName,
    mark: Option<u32>,
    subnet: u128,
}

/// The subnets that balanced traffic goes to, each with a backend of every pool that has one there.
#[derive(Default)]
pub struct Destinations(BTreeMap<Destination, BTreeMap<PoolName, IpAddr>>);

fn destinations(pool: &Pool, tenant: &Tenant) -> impl Iterator<Item = (Destination, IpAddr)> {
    let families: BTreeSet<_> = pool
        .frontends
        .iter()
        .map(|it| Family::of(it.ip()))
        .collect();
    let ips = pool.backends.iter().rev().map(|it| it.address.ip());
    let first_in_subnet: BTreeMap<_, _> =
        ips.map(|ip| ((Family::of(ip), subnet(ip)), ip)).collect();
    let balanced = first_in_subnet
        .into_iter()
        .filter(move |it| families.contains(&it.0.0));
    balanced.map(|((family, subnet), ip)| {
        let (tenant, mark) = (tenant.name.clone(), tenant.mark);
        (
            Destination {
                family,
                tenant,
                mark,
                subnet,
            },
            ip,
        )
    })
}

impl Destinations {
    /// True if the pool is the first in some subnet.
    pub fn add(&mut self, pool: &Pool, tenant: &Tenant) -> bool {
        let before = self.0.len();
        for (destination, ip) in destinations(pool, tenant) {
            self.0
                .entry(destination)
                .or_default()
                .insert(pool.name.clone(), ip);
        }
        self.0.len() > before
    }

    pub fn remove(&mut self, pool: &Pool, tenant: &Tenant) {
        for (destination, _) in destinations(pool, tenant) {
            let pools = self.0.entry(destination.clone()).or_default();
            pools.remove(&pool.name);
            if pools.is_empty() {
                self.0.remove(&destination);
            }
        }
    }

    /// The check, to be run where it may wait for the kernel. It gives at most one warning for each
    /// tenant and family, and one for each family's forwarding.
    pub fn check(&self) -> impl FnOnce() -> io::Result<Vec<String>> + use<> {
        let samples = self.0.iter().filter_map(|(destination, pools)| {
            let (pool, &ip) = pools.first_key_value()?;
            Some((destination.clone(), pool.clone(), ip))
        });
        let samples: Vec<_> = samples.collect();
        move || {
            let (mut routes, mut warnings) = (HostRoutes::read()?, Vec::new());
            for of_family in samples.chunk_by(|a, b| a.0.family == b.0.family) {
                warnings.extend(forwarding(of_family[0].0.family));
                for of_tenant in of_family.chunk_by(|a, b| a.0.tenant == b.0.tenant) {
                    warnings.extend(of_tenant.iter().find_map(|it| warning(&mut routes, it)));
                }
            }
            Ok(warnings)
        }
    }
}

fn warning(
    routes: &mut HostRoutes,
    (to, pool, ip): &(Destination, PoolName, IpAddr),
) -> Option<String> {
    let fault = fault(routes.reachability(*ip, to.mark))?;
    let mark = to.mark.map(|mark| format!(" with mark {mark:#x}"));
    let (tenant, family, mark) = (&to.tenant, to.family, mark.unwrap_or_default());
    Some(format!(
        "tenant {tenant}: this host has {fault} {ip} (pool {pool}){mark}; give it an {family} address \
         and a route on the tenant's bridge (an SVI)"
    ))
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

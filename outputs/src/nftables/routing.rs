//! Checks the operator's side: that this host can forward to each tenant's backends.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use evpulse_engine::{Family, Pool, PoolName, Tenant, TenantName};
use evpulse_netlink::{Domains, HostDevices, HostRoutes, Reachability, RoutingDomain};

use crate::sysctl;
use crate::warning::{Scope, Warning};

/// A tenant's backends in one subnet, as the host routes to them.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Destination {
    family: Family,
    tenant: TenantName,
    subnet: u128,
}

/// The subnets that balanced traffic goes to, each with a backend of every pool that has one there.
#[derive(Default)]
pub struct Destinations(BTreeMap<Destination, BTreeMap<PoolName, (Arc<Tenant>, IpAddr)>>);

/// The backend that stands for a subnet.
struct Sample {
    tenant: Arc<Tenant>,
    pool: PoolName,
    ip: IpAddr,
}

fn destinations(pool: &Pool, tenant: &Tenant) -> impl Iterator<Item = (Destination, IpAddr)> {
    let families: BTreeSet<_> = pool
        .frontends
        .iter()
        .map(|it| Family::of(it.ip()))
        .collect();
    let ips = pool.backends.iter().rev().map(|it| it.address().ip());
    let first_in_subnet: BTreeMap<_, _> =
        ips.map(|ip| ((Family::of(ip), subnet(ip)), ip)).collect();
    let balanced = first_in_subnet
        .into_iter()
        .filter(move |it| families.contains(&it.0.0));
    balanced.map(|((family, subnet), ip)| {
        let tenant = tenant.name.clone();
        (
            Destination {
                family,
                tenant,
                subnet,
            },
            ip,
        )
    })
}

impl Destinations {
    /// True if the pool is the first in some subnet.
    pub fn add(&mut self, pool: &Pool, tenant: &Arc<Tenant>) -> bool {
        let before = self.0.len();
        for (destination, ip) in destinations(pool, tenant) {
            self.0
                .entry(destination)
                .or_default()
                .insert(pool.name.clone(), (tenant.clone(), ip));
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

    /// The check, to be run where it may wait for the kernel. Its warnings grow with the number of
    /// tenants, and not with that of their subnets.
    pub fn check(&self, masquerade: bool) -> impl FnOnce() -> Result<Vec<Warning>> + use<> {
        let samples = self.0.values().filter_map(|pools| {
            let (pool, (tenant, ip)) = pools.first_key_value()?;
            Some(Sample {
                tenant: tenant.clone(),
                pool: pool.clone(),
                ip: *ip,
            })
        });
        let samples: Vec<_> = samples.collect();
        move || {
            let devices = HostDevices::read()?;
            let mut check = Check {
                routes: HostRoutes::open(&devices)?,
                domains: devices.domains(),
                masquerade,
                warnings: Vec::new(),
            };
            for of_family in samples.chunk_by(|a, b| a.ip.is_ipv4() == b.ip.is_ipv4()) {
                (check.warnings).extend(forwarding(Family::of(of_family[0].ip)));
                for of_tenant in of_family.chunk_by(|a, b| a.tenant.name == b.tenant.name) {
                    check.tenant(of_tenant, &devices)?;
                }
            }
            Ok(check.warnings)
        }
    }
}

struct Check<'a> {
    routes: HostRoutes<'a>,
    domains: Domains<'a>,
    masquerade: bool,
    warnings: Vec<Warning>,
}

impl Check<'_> {
    /// `samples` are those of one tenant in one family.
    fn tenant(&mut self, samples: &[Sample], devices: &HostDevices) -> Result<()> {
        let (tenant, family) = (&*samples[0].tenant, Family::of(samples[0].ip));
        let domain = self.domains.of(tenant).ok();
        let has_snat = tenant.snat.iter().any(|&it| Family::of(it) == family);
        let is_masqueraded = self.masquerade && !has_snat;
        if tenant.l3vni.is_some() && is_masqueraded {
            self.warnings.push(anycast_warning(tenant, family));
        }
        // Without an L3VNI, a mark's rule chooses the table.
        let domain =
            domain.filter(|it| tenant.l3vni.is_some() || it.vrf.is_some() && tenant.mark.is_none());
        let names_vrf = |name: &String| devices.vrf_members(name).is_some();
        if let Some(vrf) = domain.as_ref().and_then(|it| it.vrf.as_ref())
            && tenant.l3vni.is_none()
            && !tenant.ingress.iter().any(names_vrf)
            && let warning = reset_warning(tenant, &vrf.name)
            && !self.warnings.contains(&warning)
        {
            self.warnings.push(warning);
        }
        let is_in_vrf = domain.as_ref().is_some_and(|it| it.vrf.is_some());
        if (is_in_vrf || tenant.l3vni.is_some())
            && let Some(warning) = bridge_netfilter(family)
            && !self.warnings.contains(&warning)
        {
            self.warnings.push(warning);
        }
        // Nothing says which table has its routes.
        if tenant.l3vni.is_some() && domain.is_none() {
            return Ok(());
        }
        let needs_address = is_masqueraded || tenant.l3vni.is_none() && !has_snat;
        for sample in samples {
            let reachability = match &domain {
                Some(domain) => self.routes.reachability_in(domain, sample.ip)?,
                None => self.routes.reachability(sample.ip, tenant.mark),
            };
            if (needs_address || reachability != Reachability::NoSourceAddress)
                && let Some(warning) = route_warning(sample, reachability, domain.as_ref())
            {
                self.warnings.push(warning);
                break;
            }
        }
        Ok(())
    }
}

fn anycast_warning(tenant: &Tenant, family: Family) -> Warning {
    let text = format!(
        "tenant {}: masquerading gives {family} connections a gateway's address, which in a routed \
         fabric is an anycast address, so a backend's own host would take its replies; set `snat` \
         to an {family} address that only this host has",
        tenant.name
    );
    Warning::stopping(Scope::Tenant(tenant.name.clone()), Some(family), text)
}

fn reset_warning(tenant: &Tenant, vrf: &str) -> Warning {
    let text = format!(
        "tenant {}: its bridge is in VRF {vrf}, but its resets would leave by the main table; set \
         `l3vni`, or `ingress = [\"{vrf}\"]`",
        tenant.name
    );
    Warning::stopping(Scope::Tenant(tenant.name.clone()), None, text)
}

fn route_warning(
    Sample { tenant, pool, ip }: &Sample,
    reachability: Reachability,
    domain: Option<&RoutingDomain>,
) -> Option<Warning> {
    let (fault, family) = (fault(reachability)?, Family::of(*ip));
    let table = match domain {
        Some(domain) => domain.vrf.as_ref().map(|it| format!(" in VRF {}", it.name)),
        None => tenant.mark.map(|mark| format!(" with mark {mark:#x}")),
    };
    let remedy = match (tenant.l3vni, reachability) {
        (None, _) => {
            format!("give it an {family} address and a route on the tenant's bridge (an SVI)")
        }
        (Some(_), Reachability::NoSourceAddress) => {
            format!("set `snat` to an {family} address that only this host has")
        }
        (Some(l3vni), _) => format!("have the backend's host advertise it in L3VNI {l3vni}"),
    };
    let text = format!(
        "tenant {}: this host has {fault} {ip} (pool {pool}){}; {remedy}",
        tenant.name,
        table.unwrap_or_default()
    );
    Some(Warning::stopping(
        Scope::Pool(pool.clone()),
        Some(family),
        text,
    ))
}

/// It matters for clients behind a bridge, and in a VRF or an L3VNI that is nearly all of them.
fn bridge_netfilter(family: Family) -> Option<Warning> {
    let setting = sysctl::bridge_netfilter(family);
    (sysctl::read(setting)? != 0).then(|| {
        let text = format!(
            "bridge netfilter is on, so an {family} client in a VRF or an L3VNI cannot reach a \
             backend behind the VXLAN device that it came by; set {setting}=0"
        );
        Warning::stopping(Scope::RoutedTenants, Some(family), text)
    })
}

fn forwarding(family: Family) -> Option<Warning> {
    let setting = sysctl::forwarding(family);
    (sysctl::read(setting)? == 0).then(|| {
        let text = format!(
            "{family} forwarding is off, so only this host can use the frontends; set {setting}=1"
        );
        Warning::stopping(Scope::Host, Some(family), text)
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

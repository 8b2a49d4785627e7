//! Checking tenants and pools against each other and the limits, and making the config of them.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use evpulse_engine::Family;

use crate::error::{Fault, Problems, place};
use crate::limits::MAX_TENANTS;
use crate::model::Config;
use crate::pool::PoolSpec;
use crate::settings::Settings;
use crate::table::Located;
use crate::tenant::TenantSpec;
use crate::{announced, overlap, quota, reserved, tls};

pub(crate) fn assemble(
    settings: &Settings,
    tenants: &[TenantSpec],
    pools: &[PoolSpec],
    problems: &Problems,
) -> Option<Config> {
    if let Some(excess) = tenants.get(MAX_TENANTS) {
        let count = tenants.len();
        excess.report(problems, excess.name.span, || {
            Fault::new(format!(
                "there are {count} tenants, and the limit is {MAX_TENANTS}"
            ))
        });
        return None;
    }
    let places = index_tenants(tenants, problems);
    check_l3vnis(tenants, problems);
    let placed = place_pools(tenants, pools, &places, problems);

    let mut members = vec![Vec::new(); tenants.len()];
    for (pool, tenant) in &placed {
        members[*tenant].push(*pool);
    }
    reserved::check(tenants, &members, problems);
    announced::check_clashes(tenants, &placed, problems);
    for (tenant, pools) in tenants.iter().zip(&members) {
        check_families(tenant, pools, problems);
        check_macs(pools, problems);
        check_frontends(pools, problems);
    }
    tls::check_names(&settings.tls, pools, problems);
    quota::check(settings, tenants, &members, problems);
    if settings.output.nftables.is_some() {
        overlap::check(tenants, &placed, problems);
    }
    if problems.count() > 0 {
        return None;
    }

    let host = settings.on_host(|name| Some(&tenants[*places.get(name)?]));
    let tenants = tenants
        .iter()
        .map(|it| it.on_host(&settings.name).map(Arc::new));
    let tenants: Vec<_> = tenants.collect::<Option<_>>()?;
    let pools = placed
        .iter()
        .map(|(pool, tenant)| pool.in_tenant(tenants[*tenant].name.clone()));
    Some(Config {
        host: Arc::new(host),
        pools: pools.map(Arc::new).collect(),
        tenants,
    })
}

/// Each tenant's place, by its name.
fn index_tenants<'a>(tenants: &'a [TenantSpec], problems: &Problems) -> HashMap<&'a str, usize> {
    let mut names = HashMap::new();
    let mut vnis = HashMap::new();
    for (index, tenant) in tenants.iter().enumerate() {
        let first = *names.entry(tenant.name()).or_insert(index);
        if first != index {
            let first = &tenants[first];
            tenant.report(problems, tenant.name.span, || {
                name_taken(&place(&first.document, first.name.span))
            });
        }
        if let Some(vni) = &tenant.vni
            && let Some(other) = vnis.insert(vni.value, tenant.name())
        {
            tenant.report(problems, vni.span, || {
                Fault::new(format!(
                    "VNI {} already belongs to tenant {other:?}",
                    vni.value
                ))
                .help("a VNI has one tenant; put the pools of both in it")
            });
        }
    }
    names
}

/// Tenants may share an L3VNI, but only one of them can do without an L2VNI, since it has its
/// monitor port in the L3VNI's bridge.
fn check_l3vnis(tenants: &[TenantSpec], problems: &Problems) {
    let l2vnis = tenants
        .iter()
        .filter_map(|it| Some((it.vni.as_ref()?.value, it)));
    let l2vnis: HashMap<_, _> = l2vnis.collect();
    let mut without_l2vni = HashMap::new();
    for tenant in tenants {
        let Some(Located { value: l3vni, span }) = tenant.l3vni else {
            continue;
        };
        if let Some(other) = l2vnis.get(&l3vni) {
            tenant.report(problems, span, || {
                let other = other.name();
                Fault::new(format!("l3vni: {l3vni} is the vni of tenant {other:?}"))
                    .help("a VNI is either an L2VNI, in vni, or an L3VNI, in l3vni")
            });
        } else if tenant.lacks_l2vni
            && let Some(other) = without_l2vni.insert(l3vni, tenant.name())
        {
            tenant.report(problems, span, || {
                Fault::new(format!("tenant {other:?} also has only L3VNI {l3vni}"))
                    .help("put the pools of both in one tenant, or give one of them a vni")
            });
        }
    }
}

fn name_taken(first: &str) -> Fault {
    Fault::new("the name is used twice").help(format!("rename this one or the first, at {first}"))
}

/// The pools whose tenant exists, each with that tenant's place.
fn place_pools<'a>(
    tenants: &[TenantSpec],
    pools: &'a [PoolSpec],
    places: &HashMap<&str, usize>,
    problems: &Problems,
) -> Vec<(&'a PoolSpec, usize)> {
    let mut names = HashMap::new();
    let mut placed = Vec::new();
    for pool in pools {
        if let Some(first) = names.insert(pool.name(), pool) {
            pool.report(problems, pool.name.span, || {
                name_taken(&place(&first.document, first.name.span))
            });
        }
        let wanted = pool.tenant.value.as_str();
        match places.get(wanted) {
            Some(tenant) => placed.push((pool, *tenant)),
            None => pool.report(problems, pool.tenant.span, || {
                let known: Vec<&str> = tenants.iter().map(TenantSpec::name).collect();
                Fault::new(format!("there is no tenant {wanted:?}"))
                    .help("add a [[tenant]] of that name")
                    .guess(wanted, &known)
            }),
        }
    }
    placed
}

/// Holds the pools to the sources of all hosts, so that a shared file is right on all or none.
fn check_families(tenant: &TenantSpec, pools: &[&PoolSpec], problems: &Problems) {
    for family in Family::BOTH {
        let in_family = |ip: &IpAddr| Family::of(*ip) == family;
        let lacks =
            |ips: &[Located<IpAddr>]| !ips.is_empty() && !ips.iter().any(|ip| in_family(&ip.value));
        let Some((host, ..)) = tenant.sources().find(|(_, _, ips)| lacks(ips)) else {
            continue;
        };
        let key = host.map_or("source_ips".to_owned(), |host| {
            format!("sources.{host}.ips")
        });
        for pool in pools.iter().filter(|pool| !pool.check.list.is_empty()) {
            // One remedy serves all of a pool's backends, so only the first is reported.
            let mut backends = pool.backends.iter();
            if let Some(backend) = backends.find(|it| in_family(&it.value.address().ip())) {
                let (address, tenant) = (backend.value.address(), tenant.name());
                pool.report(problems, backend.span, || {
                    let cause = format!("tenant {tenant:?} has no {family} source");
                    Fault::new(format!("{address} cannot be checked: {cause}"))
                        .help(format!("add an {family} address to the tenant's {key}"))
                });
            }
        }
    }
}

fn check_macs(pools: &[&PoolSpec], problems: &Problems) {
    let mut macs = HashMap::new();
    for pool in pools {
        for backend in &pool.backends {
            let Some(mac) = backend.value.mac else {
                continue;
            };
            let ip = backend.value.address().ip();
            let (first, other, span) = *macs.entry(ip).or_insert((mac, pool, backend.span));
            if first != mac {
                pool.report(problems, backend.span, || {
                    let place = place(&other.document, span);
                    Fault::new(format!("{ip} has MAC {mac} here, and {first} at {place}"))
                        .help("an address has one MAC in a tenant; correct or remove one")
                });
            }
        }
    }
}

fn check_frontends(pools: &[&PoolSpec], problems: &Problems) {
    let mut served = HashMap::new();
    for pool in pools {
        for frontend in &pool.frontends {
            if let Some(other) = served.insert((pool.protocol, frontend.value), pool.name()) {
                pool.report(problems, frontend.span, || {
                    let frontend = frontend.value;
                    Fault::new(format!(
                        "frontend {frontend} already belongs to pool {other:?}"
                    ))
                    .help("in a tenant, a frontend leads to one pool of each protocol")
                });
            }
        }
    }
}

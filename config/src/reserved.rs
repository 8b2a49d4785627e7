//! A source or `snat` address is used for nothing else in its tenant, or in its L3VNI if it has one.
//!
//! The addresses of all hosts count, so that a shared file is right on all of them or on none.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use evpulse_engine::{Mac, Vni};

use crate::error::{Fault, Problems};
use crate::pool::PoolSpec;
use crate::source::{AddressUse, OwnAddress, shared_by_hosts};
use crate::tenant::TenantSpec;

const RESERVE_SOURCE: &str = "reserve a MAC and addresses for the source that nothing else uses";
const RESERVE_SNAT: &str = "reserve addresses for snat that nothing else uses";

/// Where an address means one machine.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum AddressSpace {
    /// By the tenant's place.
    Tenant(usize),
    L3vni(Vni),
}

impl AddressSpace {
    /// That of the tenant at `place`.
    pub fn of(tenants: &[TenantSpec], place: usize) -> Self {
        let l3vni = tenants[place].l3vni();
        l3vni.map_or(Self::Tenant(place), Self::L3vni)
    }
}

/// `members` has the pools of each of `tenants`.
pub(crate) fn check(tenants: &[TenantSpec], members: &[Vec<&PoolSpec>], problems: &Problems) {
    let space = |place| AddressSpace::of(tenants, place);
    let mut holders = HashMap::new();
    for (place, tenant) in tenants.iter().enumerate() {
        for address in tenant.own_addresses() {
            match holders.entry((space(place), address.ip)) {
                Entry::Vacant(entry) => drop(entry.insert(address)),
                Entry::Occupied(first) => tenant.report(problems, address.span, || {
                    used_twice(first.get(), &address, tenant.l3vni())
                }),
            }
        }
    }
    for (place, pools) in members.iter().enumerate() {
        let holder = |ip| holders.get(&(space(place), ip));
        check_pools(&tenants[place], pools, holder, problems);
    }
}

fn used_twice(first: &OwnAddress<'_>, second: &OwnAddress<'_>, l3vni: Option<Vni>) -> Fault {
    let ip = second.ip;
    let taken = Fault::new(format!("{ip} already belongs to {first}"));
    match (first.host, second.host, l3vni) {
        (.., Some(l3vni)) if first.tenant != second.tenant => taken.help(format!(
            "both tenants are in L3VNI {l3vni}, so each needs addresses of its own"
        )),
        (Some(one), Some(other), _) if first.used_as == second.used_as => {
            shared_by_hosts(one, other, &ip.to_string())
        }
        _ => taken.help(RESERVE_SNAT),
    }
}

fn check_pools<'a>(
    tenant: &TenantSpec,
    pools: &[&PoolSpec],
    holder: impl Fn(IpAddr) -> Option<&'a OwnAddress<'a>>,
    problems: &Problems,
) {
    let macs: HashSet<Mac> = tenant.sources().filter_map(|(_, mac, _)| mac).collect();
    for pool in pools {
        let backends = (pool.backends.iter()).map(|it| ("backend", it.value.address(), it.span));
        let frontends = pool
            .frontends
            .iter()
            .map(|it| ("frontend", it.value, it.span));
        for (kind, address, span) in backends.chain(frontends) {
            if let Some(holder) = holder(address.ip()) {
                pool.report(problems, span, || {
                    let help = match holder.used_as {
                        AddressUse::Source => RESERVE_SOURCE,
                        AddressUse::Snat => RESERVE_SNAT,
                    };
                    let ip = holder.ip;
                    Fault::new(format!("{kind} address {ip} belongs to {holder}")).help(help)
                });
            }
        }
        for backend in &pool.backends {
            if let Some(mac) = backend.value.mac.filter(|mac| macs.contains(mac)) {
                pool.report(problems, backend.span, || {
                    let name = tenant.name();
                    Fault::new(format!(
                        "backend MAC {mac} belongs to the source of tenant {name:?}"
                    ))
                    .help(RESERVE_SOURCE)
                });
            }
        }
    }
}

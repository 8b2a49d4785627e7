//! Tenants with the same addresses share the host's nftables, which must be able to tell them apart.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use super::error::{Fault, Problems};
use super::pool::PoolSpec;
use super::tenant::TenantSpec;

/// `pools` gives each pool with its tenant's place in `tenants`. Two tenants are reported once.
pub(super) fn check(tenants: &[TenantSpec], pools: &[(&PoolSpec, usize)], problems: &Problems) {
    let mut frontends = Claims::default();
    let mut backends = Claims::default();
    for &(pool, place) in pools.iter().filter(|(pool, _)| !pool.frontends.is_empty()) {
        let tenant = &tenants[place];
        let overlap = |what: String, other: usize| {
            let (ours, theirs) = (tenant.name(), tenants[other].name());
            Fault::new(format!(
                "tenants {theirs:?} and {ours:?} both have {what}, and cannot be told apart"
            ))
        };
        for frontend in &pool.frontends {
            let address = (pool.protocol, frontend.value);
            if let Some(other) = frontends.claim(address, &tenant.ingress, place) {
                pool.report(problems, frontend.span, || {
                    overlap(format!("frontend {}", frontend.value), other).help(
                        "give each an ingress list, with no interface in both: \
                         ingress = [\"br-blue\"]",
                    )
                });
            }
        }
        for backend in &pool.backends {
            let ip = backend.value.address.ip();
            if let Some(other) = backends.claim(ip, tenant.mark.as_slice(), place) {
                pool.report(problems, backend.span, || {
                    overlap(format!("backend address {ip}"), other).help(
                        "give each a mark of its own, and route by it: \
                         mark = 100, ip rule add fwmark 100 table 100",
                    )
                });
            }
        }
    }
}

/// Which tenant uses an address within which scopes. No scope means every scope.
struct Claims<'a, A, S> {
    /// The first tenant to use each address, and whether it does so in every scope.
    first: HashMap<A, (usize, bool)>,
    scoped: HashMap<(A, &'a S), usize>,
    reported: HashSet<(usize, usize)>,
}

impl<A, S> Default for Claims<'_, A, S> {
    fn default() -> Self {
        Self {
            first: HashMap::new(),
            scoped: HashMap::new(),
            reported: HashSet::new(),
        }
    }
}

impl<'a, A: Copy + Hash + Eq, S: Hash + Eq> Claims<'a, A, S> {
    /// The other tenant that this claim collides with, if the two have not collided before.
    fn claim(&mut self, address: A, scopes: &'a [S], tenant: usize) -> Option<usize> {
        let everywhere = scopes.is_empty();
        let (first, first_everywhere) = *self.first.entry(address).or_insert((tenant, everywhere));
        let other = if everywhere || first_everywhere {
            Some(first).filter(|first| *first != tenant)
        } else {
            let holder = |scope| *self.scoped.entry((address, scope)).or_insert(tenant);
            scopes.iter().map(holder).find(|holder| *holder != tenant)
        }?;
        let pair = (other.min(tenant), other.max(tenant));
        self.reported.insert(pair).then_some(other)
    }
}

//! Tenants with the same addresses share the host's nftables, which must be able to tell them apart.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::Hash;

use super::error::{Fault, Problems};
use super::pool::PoolSpec;
use super::tenant::TenantSpec;

/// `pools` gives each pool with its tenant's place in `tenants`. Two tenants are reported once.
pub(super) fn check(tenants: &[TenantSpec], pools: &[(&PoolSpec, usize)], problems: &Problems) {
    let mut frontends = Claims::new(tenants.iter().map(|it| it.ingress.as_slice()));
    let mut backends = Claims::new(tenants.iter().map(|it| it.mark.as_slice()));
    for &(pool, place) in pools.iter().filter(|(pool, _)| !pool.frontends.is_empty()) {
        let overlap = |what: String, other: usize| {
            let (ours, theirs) = (tenants[place].name(), tenants[other].name());
            Fault::new(format!(
                "tenants {theirs:?} and {ours:?} both have {what}, and cannot be told apart"
            ))
        };
        for frontend in &pool.frontends {
            let address = (pool.protocol, frontend.value);
            if let Some(other) = frontends.claim(address, place) {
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
            if let Some(other) = backends.claim(ip, place) {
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

/// Which tenant uses an address within which scopes.
///
/// Only an address and a scope that are both shared can collide. Leaving the others out keeps the
/// cost from being that of every address in every scope.
struct Claims<'a, A, S> {
    /// Each tenant's scopes that another has too; `None` if it names none, which means all.
    scopes: Vec<Option<BTreeSet<&'a S>>>,
    /// The first tenant to use each address.
    first: HashMap<A, usize>,
    /// The claims of later tenants.
    scoped: HashMap<(A, &'a S), usize>,
    reported: HashSet<(usize, usize)>,
}

impl<'a, A: Copy + Hash + Eq, S: Hash + Ord> Claims<'a, A, S> {
    fn new(scopes: impl Iterator<Item = &'a [S]> + Clone) -> Self {
        let mut users = HashMap::<_, usize>::new();
        for scope in scopes.clone().flatten() {
            *users.entry(scope).or_default() += 1;
        }
        let shared = |own: &'a [S]| {
            (!own.is_empty()).then(|| own.iter().filter(|scope| users[scope] > 1).collect())
        };
        Self {
            scopes: scopes.map(shared).collect(),
            first: HashMap::new(),
            scoped: HashMap::new(),
            reported: HashSet::new(),
        }
    }

    /// The other tenant that this claim collides with, if the two have not collided before.
    fn claim(&mut self, address: A, tenant: usize) -> Option<usize> {
        let first = *self.first.entry(address).or_insert(tenant);
        let other = match (&self.scopes[first], &self.scopes[tenant]) {
            _ if first == tenant => return None,
            (Some(firsts), Some(own)) => {
                let holder = |&scope| match firsts.contains(scope) {
                    true => first,
                    false => *self.scoped.entry((address, scope)).or_insert(tenant),
                };
                own.iter().map(holder).find(|holder| *holder != tenant)?
            }
            _ => first,
        };
        let pair = (other.min(tenant), other.max(tenant));
        self.reported.insert(pair).then_some(other)
    }
}

//! Tenants with the same addresses share the host's nftables, which must be able to tell them apart.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use smallvec::SmallVec;

use crate::error::{Fault, Problems};
use crate::pool::PoolSpec;
use crate::tenant::TenantSpec;

const OWN_INGRESS: &str =
    "give each an ingress list, with no interface in both: ingress = [\"br-blue\"]";
const OWN_MARK: &str =
    "give each a mark of its own, and route by it: mark = 100, ip rule add fwmark 100 table 100";

/// `pools` gives each pool with its tenant's place in `tenants`. Two tenants are reported once for
/// their frontends and once for their backends, but every pool at fault is blamed.
pub(crate) fn check(tenants: &[TenantSpec], pools: &[(&PoolSpec, usize)], problems: &Problems) {
    let mut frontends = Claims::new(tenants.iter().map(|it| it.ingress.as_slice()));
    let mut backends = Claims::new(tenants.iter().map(|it| it.mark.as_slice()));
    let mut reported = HashSet::new();
    for &(pool, place) in pools.iter().filter(|(pool, _)| !pool.frontends.is_empty()) {
        let mut fits = true;
        let mut collide = |other: usize, span, what: &dyn Fn() -> String, help: &'static str| {
            fits = false;
            if !reported.insert((other.min(place), other.max(place), help)) {
                return pool.blame(problems);
            }
            pool.report(problems, span, || {
                let (ours, theirs, what) = (tenants[place].name(), tenants[other].name(), what());
                let cause = format!("tenants {theirs:?} and {ours:?} both have {what}");
                Fault::new(format!("{cause}, and cannot be told apart")).help(help)
            });
        };
        for frontend in &pool.frontends {
            if let Some(other) = frontends.other_tenant(&(pool.protocol, frontend.value), place) {
                let what = || format!("frontend {}", frontend.value);
                collide(other, frontend.span, &what, OWN_INGRESS);
            }
        }
        for backend in &pool.backends {
            let ip = backend.value.address.ip();
            if let Some(other) = backends.other_tenant(&ip, place) {
                let what = || format!("backend address {ip}");
                collide(other, backend.span, &what, OWN_MARK);
            }
        }
        // An import that is left out must not take others with it.
        if fits {
            for frontend in &pool.frontends {
                frontends.claim((pool.protocol, frontend.value), place);
            }
            for backend in &pool.backends {
                backends.claim(backend.value.address.ip(), place);
            }
        }
    }
}

/// Which tenants use an address. Each uses it within its scopes: its interfaces, or its mark.
///
/// Scopes are compared once, beforehand, so the cost is not that of every address in every scope.
struct Claims<A> {
    /// Whether it shares a scope with each tenant, for each tenant; empty if it does with none.
    /// `None` if it names no scope, which means all.
    sharing: Vec<Option<Vec<bool>>>,
    /// The first tenant to use each address, and the later ones that share a scope with any.
    holders: HashMap<A, SmallVec<[usize; 1]>>,
}

impl<A: Hash + Eq> Claims<A> {
    fn new<'a, S: Hash + Eq + 'a>(scopes: impl Iterator<Item = &'a [S]>) -> Self {
        let (mut sharing, mut users) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        for (tenant, own) in scopes.enumerate() {
            sharing.push((!own.is_empty()).then(Vec::new));
            for scope in own {
                users.entry(scope).or_default().push(tenant);
            }
        }
        let groups: HashSet<_> = users.into_values().filter(|it| it.len() > 1).collect();
        let count = sharing.len();
        for group in &groups {
            for &tenant in group {
                let shares = sharing[tenant].get_or_insert_default();
                shares.resize(count, false);
                group.iter().for_each(|&other| shares[other] = true);
            }
        }
        let holders = HashMap::new();
        Self { sharing, holders }
    }

    /// Another tenant that uses `address` in a scope of `tenant`.
    fn other_tenant(&self, address: &A, tenant: usize) -> Option<usize> {
        let collides = |&other: &usize| match (&self.sharing[tenant], &self.sharing[other]) {
            _ if other == tenant => false,
            (Some(shares), Some(_)) => shares.get(other) == Some(&true),
            _ => true,
        };
        self.holders.get(address)?.iter().copied().find(collides)
    }

    fn claim(&mut self, address: A, tenant: usize) {
        let holders = self.holders.entry(address).or_default();
        let shares = self.sharing[tenant]
            .as_ref()
            .is_some_and(|it| !it.is_empty());
        if holders.is_empty() || (shares && !holders.contains(&tenant)) {
            holders.push(tenant);
        }
    }
}

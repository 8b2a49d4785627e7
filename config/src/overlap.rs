//! Tenants with the same addresses share the host's nftables, which must be able to tell them apart.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use evpulse_engine::Vni;
use smallvec::SmallVec;

use crate::error::{Fault, Problems};
use crate::pool::PoolSpec;
use crate::tenant::TenantSpec;

const OWN_INGRESS: &str =
    "give each an ingress list, with no interface in both: ingress = [\"br-blue\"]";
const ONE_VRF: &str = "they have the same l3vni, and so one VRF; give each a frontend of its own, \
    or an ingress list with no interface in both";
const OWN_MARK: &str =
    "give each a mark of its own, and route by it: mark = 100, ip rule add fwmark 100 table 100";

/// `pools` gives each pool with its tenant's place in `tenants`. Two tenants are reported once for
/// their frontends and once for their backends, but every pool at fault is blamed.
pub(crate) fn check(tenants: &[TenantSpec], pools: &[(&PoolSpec, usize)], problems: &Problems) {
    let mut frontends = Claims::new(tenants, |it| it.ingress.as_slice());
    frontends.share_within_each_l3vni(tenants);
    // Within one L3VNI, two backends with the same address are the same machine.
    let mut backends = Claims::new(tenants, |it| it.mark.as_slice());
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
                let l3vni = tenants[place].l3vni();
                let help = match l3vni.is_some() && l3vni == tenants[other].l3vni() {
                    true => ONE_VRF,
                    false => OWN_INGRESS,
                };
                collide(other, frontend.span, &what, help);
            }
        }
        for backend in &pool.backends {
            let ip = backend.value.address().ip();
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
                backends.claim(backend.value.address().ip(), place);
            }
        }
    }
}

/// Which tenants use an address. Each uses it within its scopes: its interfaces, or its mark. A
/// tenant with an L3VNI that names none uses it within its VRF.
///
/// Scopes are compared once, beforehand, so the cost is not that of every address in every scope.
struct Claims<A> {
    /// Whether it shares a scope with each tenant, for each tenant; empty if it does with none.
    /// `None` if it names no scope and has no L3VNI, which means all.
    sharing: Vec<Option<Vec<bool>>>,
    /// The first tenant to use each address, and the later ones that share a scope with any.
    holders: HashMap<A, SmallVec<[usize; 1]>>,
}

impl<A: Hash + Eq> Claims<A> {
    fn new<S: Hash + Eq>(tenants: &[TenantSpec], scopes: impl Fn(&TenantSpec) -> &[S]) -> Self {
        let (mut sharing, mut users) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        for (tenant, spec) in tenants.iter().enumerate() {
            let own = scopes(spec);
            sharing.push((!own.is_empty() || spec.l3vni.is_some()).then(Vec::new));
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

    /// A tenant with no `ingress` has every interface of its VRF, and so those of the L3VNI's others.
    fn share_within_each_l3vni(&mut self, tenants: &[TenantSpec]) {
        let mut groups = HashMap::<Vni, Vec<usize>>::new();
        for (tenant, spec) in tenants.iter().enumerate() {
            if let Some(l3vni) = spec.l3vni() {
                groups.entry(l3vni).or_default().push(tenant);
            }
        }
        for group in groups.values().filter(|it| it.len() > 1) {
            for &whole in group.iter().filter(|&&it| tenants[it].ingress.is_empty()) {
                for (one, other) in group.iter().flat_map(|&it| [(whole, it), (it, whole)]) {
                    let shares = self.sharing[one].get_or_insert_default();
                    shares.resize(tenants.len(), false);
                    shares[other] = true;
                }
            }
        }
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

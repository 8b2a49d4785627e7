//! What the pools ask of the table: its frontends, how each is keyed, and who may reach it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;

use evpulse_engine::output::PoolState;
use evpulse_engine::selection::buckets;
use evpulse_engine::vip::VipMode;
use evpulse_engine::{Balance, Family, Pool, PoolName, Protocol, Tenant, Vni};

use super::sets::Frontend;
use super::shape::{Feature, Shape};
use super::site::{Site, quotable};
use super::slots::{self, Arrangement};

/// What a pool's frontends have in common, apart from its selection.
#[derive(Debug, PartialEq, Eq)]
pub struct Service {
    pub pool: PoolName,
    pub site: Arc<Site>,
    pub mark: Option<u32>,
    pub is_announced: bool,
    is_bridged_vip: bool,
    /// Names the pool and tenant, in characters that are safe between nft's quotes.
    pub comment: String,
    balance: Balance,
    /// The deepest tree of slots that it can need, in each of [`Family::BOTH`].
    depths: [u32; 2],
}

impl Service {
    /// The deepest tree that it draws from at random.
    pub fn depth(&self, frontend: Frontend) -> u32 {
        match self.bucket_depth(frontend) {
            Some(_) => 0,
            None => self.depths[frontend.group().family as usize],
        }
    }

    fn bucket_depth(&self, frontend: Frontend) -> Option<u32> {
        (self.balance != Balance::Random).then(|| self.depths[frontend.group().family as usize])
    }

    /// For rules that have its features, and can draw from a tree of `drawn_depth`.
    pub fn arrangement(&self, frontend: Frontend, drawn_depth: u32) -> Arrangement {
        Arrangement {
            balance: self.balance,
            max_depth: self.bucket_depth(frontend).unwrap_or(drawn_depth),
        }
    }

    pub fn features(&self, frontend: Frontend) -> Vec<Feature> {
        let snat = self.site.snat_of(frontend.group().family);
        let features = [
            self.is_announced.then_some(Feature::Announced),
            self.is_bridged_vip.then_some(Feature::BridgedVip),
            self.mark.map(|_| Feature::Mark),
            snat.map(|_| Feature::Snat),
            self.site.vrf.as_ref().map(|_| Feature::Vrf),
        ];
        let depths = buckets::LEAST_DEPTH..=self.bucket_depth(frontend).unwrap_or(0);
        let buckets = depths.map(|depth| Feature::Buckets(self.balance, depth));
        features.into_iter().flatten().chain(buckets).collect()
    }
}

/// A pool that has frontends, as it was laid out.
pub struct LaidOutPool {
    pub pool: Arc<Pool>,
    pub tenant: Arc<Tenant>,
    pub site: Arc<Site>,
    pub frontends: Vec<Frontend>,
}

#[derive(Default)]
pub struct Layout {
    pools: HashMap<PoolName, LaidOutPool>,
    services: HashMap<Frontend, Arc<Service>>,
    /// The tenant that has each scoped frontend's zone.
    zones: BTreeMap<(Protocol, SocketAddr, u16), Vni>,
    /// It only grows, until [`Self::shrink`].
    pub shape: Shape,
    /// The pools whose last definition cannot be written, and why. They stay as they were.
    refused: BTreeMap<PoolName, String>,
    /// The pools that lack a frontend because another tenant has it in the same place, and which.
    clashes: BTreeMap<PoolName, String>,
}

impl Layout {
    pub fn pool(&self, name: &str) -> Option<&LaidOutPool> {
        self.pools.get(name)
    }

    pub fn service(&self, frontend: Frontend) -> Option<&Arc<Service>> {
        self.services.get(&frontend)
    }

    pub fn frontends(&self) -> impl Iterator<Item = Frontend> {
        self.services.keys().copied()
    }

    pub fn refusal(&self) -> Option<&String> {
        self.refused.values().chain(self.clashes.values()).next()
    }

    /// These must be placed again after any other pool has been, since it may have made room.
    pub fn clashing(&self) -> BTreeSet<PoolName> {
        self.clashes.keys().cloned().collect()
    }

    /// Whether the pool is laid out as `state` defines it.
    pub fn has(&self, name: &str, state: Option<&PoolState>) -> bool {
        match (self.pools.get(name), balanced(state)) {
            (Some(placed), Some((pool, tenant))) => {
                Arc::ptr_eq(&placed.pool, pool) && Arc::ptr_eq(&placed.tenant, tenant)
            }
            (placed, wanted) => {
                placed.is_none() && wanted.is_none() && !self.refused.contains_key(name)
            }
        }
    }

    /// Lays out the pool, or with `None` takes it away, and gives the frontends that it has given up.
    pub fn place(
        &mut self,
        name: &PoolName,
        wanted: Option<(&Arc<Pool>, &Arc<Tenant>, Arc<Site>)>,
    ) -> Vec<Frontend> {
        self.refused.remove(name);
        self.clashes.remove(name);
        if let Some(cause) = wanted.as_ref().and_then(|it| unusable_ingress(it.1)) {
            self.refused.insert(name.clone(), cause);
            return Vec::new();
        }
        let mut left = self
            .pools
            .remove(name)
            .map_or_else(Vec::new, |it| it.frontends);
        // Another pool may have taken one of them in the same change.
        left.retain(|it| self.services.get(it).is_some_and(|it| it.pool == *name));
        left.iter().for_each(|it| drop(self.services.remove(it)));
        if let Some((pool, tenant, site)) = wanted {
            let mut placed = LaidOutPool {
                pool: pool.clone(),
                tenant: tenant.clone(),
                site,
                frontends: Vec::new(),
            };
            let service = Arc::new(service(&placed));
            for &address in &pool.frontends {
                if let Some(clash) = self.clash(&placed, address) {
                    self.clashes.insert(name.clone(), clash);
                    continue;
                }
                let frontend = self.frontend(&placed, address);
                let (depth, features) = (service.depth(frontend), service.features(frontend));
                self.shape.include(frontend.group(), depth, &features);
                self.services.insert(frontend, service.clone());
                placed.frontends.push(frontend);
            }
            self.pools.insert(name.clone(), placed);
        }
        left.retain(|it| !self.services.contains_key(it));
        for frontend in &left {
            if let Some(zone) = frontend.zone {
                (self.zones).remove(&(frontend.protocol, frontend.address, zone));
            }
        }
        left
    }

    /// The config keeps tenants apart by the names in `ingress` and by their L3VNIs. Only the host
    /// shows whether those are different places.
    fn clash(&self, new: &LaidOutPool, address: SocketAddr) -> Option<String> {
        let protocol = new.pool.protocol;
        let in_zones = (protocol, address, 0)..=(protocol, address, u16::MAX);
        let zones = self.zones.range(in_zones).map(|(key, _)| Some(key.2));
        zones.chain([None]).find_map(|zone| {
            let service = self.services.get(&Frontend {
                protocol,
                zone,
                address,
            })?;
            let old = self.pools.get(&service.pool)?;
            let is_found_on_host =
                |it: &LaidOutPool| it.tenant.l3vni.is_some() || it.site.vrf.is_some();
            if old.tenant.name == new.tenant.name || ![old, new].into_iter().any(is_found_on_host) {
                return None;
            }
            let place = match (&old.site.ingress, &new.site.ingress) {
                _ if !old.site.is_scoped() && !new.site.is_scoped() => "in the main table".into(),
                (old, new) => format!("on {}", old.intersection(new).next()?),
            };
            Some(format!(
                "tenant {} cannot have the frontend {address}, since tenant {} has it {place}; put \
                 them in different VRFs, or give them distinct `ingress`",
                new.tenant.name, old.tenant.name
            ))
        })
    }

    /// A scoped frontend's zone must outlive restarts, as connections do. So it is the VNI, folded
    /// into 16 bits, and moves on from there only if another tenant has it for the same frontend.
    fn frontend(&mut self, placed: &LaidOutPool, address: SocketAddr) -> Frontend {
        let (protocol, vni) = (placed.pool.protocol, placed.tenant.vni);
        let zone = placed.site.is_scoped().then(|| {
            let first = usual_zone(vni);
            let mut zones = (first..=u16::MAX).chain(1..first);
            let is_free =
                |&it: &u16| *self.zones.entry((protocol, address, it)).or_insert(vni) == vni;
            zones.find(is_free).unwrap_or(first)
        });
        Frontend {
            protocol,
            zone,
            address,
        }
    }

    /// Takes from the shape what no frontend needs any more.
    pub fn shrink(&mut self) {
        (self.shape.depths, self.shape.features) = Default::default();
        for (&frontend, service) in &self.services {
            let (depth, features) = (service.depth(frontend), service.features(frontend));
            self.shape.include(frontend.group(), depth, &features);
        }
    }
}

pub fn usual_zone(vni: Vni) -> u16 {
    ((vni.get() - 1) % u32::from(u16::MAX) + 1) as u16
}

/// The pool and its tenant, if it has frontends.
pub fn balanced(state: Option<&PoolState>) -> Option<(&Arc<Pool>, &Arc<Tenant>)> {
    let state = state.filter(|it| !it.pool.frontends.is_empty())?;
    Some((&state.pool, state.tenant.as_ref()?))
}

fn service(placed: &LaidOutPool) -> Service {
    let (pool, tenant) = (&placed.pool, &placed.tenant);
    Service {
        pool: pool.name.clone(),
        site: placed.site.clone(),
        mark: tenant.mark,
        is_announced: pool.announce,
        is_bridged_vip: pool.announce && VipMode::of(tenant) == VipMode::Bridged,
        comment: format!("pool {}, tenant {}", label(&pool.name), label(&tenant.name)),
        balance: pool.balance,
        depths: Family::BOTH.map(|family| {
            let backends = pool
                .backends
                .iter()
                .filter(|it| Family::of(it.address().ip()) == family);
            match pool.balance {
                Balance::Random => slots::needed_depth(backends.map(|it| it.weight)),
                _ => buckets::needed_depth(backends.count()),
            }
        }),
    }
}

/// A table with such a name in it could not be listed and loaded again.
fn unusable_ingress(tenant: &Tenant) -> Option<String> {
    let name = tenant
        .ingress
        .iter()
        .find(|name| !name.chars().all(quotable))?;
    Some(format!(
        "tenant {}: nft cannot match the ingress interface {name:?}; rename the interface",
        tenant.name
    ))
}

/// A name cut down so that two fit in the 128 bytes of a comment.
fn label(name: &str) -> String {
    name[..name.floor_char_boundary(56)].replace(|character| !quotable(character), "?")
}

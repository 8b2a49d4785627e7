//! What the pools ask of the table: its frontends, how each is keyed, and who may reach it.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;

use evpulse_engine::output::PoolState;
use evpulse_engine::{Family, Pool, PoolName, Protocol, Tenant, Vni};

use super::sets::Frontend;
use super::shape::Shape;
use super::slots;

/// What a pool's frontends have in common, apart from its selection.
#[derive(Debug, PartialEq, Eq)]
pub struct Service {
    pub pool: PoolName,
    pub ingress: Vec<String>,
    pub mark: Option<u32>,
    /// Names the pool and tenant, in characters that are safe between nft's quotes.
    pub comment: String,
    /// The deepest tree of slots that it can need, in each of [`Family::BOTH`].
    depths: [u32; 2],
}

impl Service {
    pub fn depth(&self, frontend: Frontend) -> u32 {
        self.depths[frontend.group().family as usize]
    }
}

/// A pool that has frontends, as it was laid out.
pub struct LaidOutPool {
    pub pool: Arc<Pool>,
    pub tenant: Arc<Tenant>,
    pub frontends: Vec<Frontend>,
}

#[derive(Default)]
pub struct Layout {
    pools: HashMap<PoolName, LaidOutPool>,
    services: HashMap<Frontend, Arc<Service>>,
    /// The tenant that has each scoped frontend's zone.
    zones: HashMap<Frontend, Vni>,
    /// It only grows, until [`Self::shrink`].
    pub shape: Shape,
    /// The pools whose last definition cannot be written, and why. They stay as they were.
    refused: BTreeMap<PoolName, String>,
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
        self.refused.values().next()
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

    /// Lays out the pool as `state` defines it, and gives the frontends that it has given up.
    pub fn place(&mut self, name: &PoolName, state: Option<&PoolState>) -> Vec<Frontend> {
        let wanted = balanced(state);
        self.refused.remove(name);
        if let Some(cause) = wanted.and_then(|(_, tenant)| unusable_ingress(tenant)) {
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
        if let Some((pool, tenant)) = wanted {
            let service = Arc::new(service(pool, tenant));
            let frontends = pool
                .frontends
                .iter()
                .map(|&it| self.frontend(tenant, pool.protocol, it));
            let frontends: Vec<_> = frontends.collect();
            for &frontend in &frontends {
                (self.shape).include(
                    frontend.group(),
                    service.depth(frontend),
                    service.mark.is_some(),
                );
                self.services.insert(frontend, service.clone());
            }
            let (pool, tenant) = (pool.clone(), tenant.clone());
            self.pools.insert(
                name.clone(),
                LaidOutPool {
                    pool,
                    tenant,
                    frontends,
                },
            );
        }
        left.retain(|it| !self.services.contains_key(it));
        for frontend in &left {
            self.zones.remove(frontend);
        }
        left
    }

    /// A scoped frontend's zone must outlive restarts, as connections do. So it is the VNI, folded
    /// into 16 bits, and moves on from there only if another tenant has it for the same frontend.
    fn frontend(&mut self, tenant: &Tenant, protocol: Protocol, address: SocketAddr) -> Frontend {
        let in_zone = |zone| Frontend {
            protocol,
            zone,
            address,
        };
        if tenant.ingress.is_empty() {
            return in_zone(None);
        }
        let first = ((tenant.vni.get() - 1) % u32::from(u16::MAX) + 1) as u16;
        let mut frontends = (first..=u16::MAX).chain(1..first).map(Some).map(in_zone);
        let free = frontends.find(|&it| *self.zones.entry(it).or_insert(tenant.vni) == tenant.vni);
        free.unwrap_or(in_zone(Some(first)))
    }

    /// Takes from the shape what no frontend needs any more.
    pub fn shrink(&mut self) {
        (self.shape.depths, self.shape.marked) = Default::default();
        for (&frontend, service) in &self.services {
            (self.shape).include(
                frontend.group(),
                service.depth(frontend),
                service.mark.is_some(),
            );
        }
    }
}

fn balanced(state: Option<&PoolState>) -> Option<(&Arc<Pool>, &Arc<Tenant>)> {
    let state = state.filter(|it| !it.pool.frontends.is_empty())?;
    Some((&state.pool, state.tenant.as_ref()?))
}

fn service(pool: &Pool, tenant: &Tenant) -> Service {
    Service {
        pool: pool.name.clone(),
        ingress: tenant.ingress.clone(),
        mark: tenant.mark,
        comment: format!("pool {}, tenant {}", label(&pool.name), label(&tenant.name)),
        depths: Family::BOTH.map(|family| {
            let backends = pool
                .backends
                .iter()
                .filter(|it| Family::of(it.address.ip()) == family);
            slots::needed_depth(backends.map(|it| it.weight))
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

/// nft's strings have no escapes, and a star in one is a wildcard.
fn quotable(character: char) -> bool {
    !character.is_control() && !"\"\\*".contains(character)
}

/// A name cut down so that two fit in the 128 bytes of a comment.
fn label(name: &str) -> String {
    name[..name.floor_char_boundary(56)].replace(|character| !quotable(character), "?")
}

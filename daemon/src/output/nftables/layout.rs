//! What the config asks of the table: its frontends, how each is keyed, and who may reach it.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use evpulse_engine::selection::Choice;
use evpulse_engine::{Family, Vni};

use super::netlink::octets;
use super::slots;
use crate::config::{Pool, Protocol, Tenant};
use crate::output::Snapshot;

/// Frontends whose keys have one shape, and which so share sets and chains. The protocol is here
/// rather than in each key because nft 1.0 lists keys of more than four fields wrongly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Group {
    /// Whether the key starts with a conntrack zone.
    pub scoped: bool,
    pub protocol: Protocol,
    pub family: Family,
}

impl Group {
    /// The name of one of the group's sets or chains.
    pub fn name(self, part: &str) -> String {
        let version = match self.family {
            Family::V4 => 4,
            Family::V6 => 6,
        };
        let scoped = if self.scoped { "_scoped" } else { "" };
        format!("{}{version}{scoped}_{part}", self.protocol.name())
    }
}

/// An address and port as a key, or as what a map gives. It prints as nft writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub zone: Option<u16>,
    pub address: SocketAddr,
}

impl Endpoint {
    pub fn plain(address: SocketAddr) -> Self {
        let zone = None;
        Self { zone, address }
    }

    /// As the kernel holds it: each field padded to four bytes.
    pub fn bytes(&self) -> Vec<u8> {
        let padded = |[a, b]: [u8; 2]| [a, b, 0, 0];
        let mut bytes = Vec::with_capacity(32);
        bytes.extend(self.zone.iter().flat_map(|zone| padded(zone.to_ne_bytes())));
        bytes.extend(octets(self.address.ip()));
        bytes.extend(padded(self.address.port().to_be_bytes()));
        bytes
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(zone) = self.zone {
            write!(f, "{zone} . ")?;
        }
        write!(f, "{} . {}", self.address.ip(), self.address.port())
    }
}

/// The frontends of one pool in one family.
#[derive(Debug, PartialEq, Eq)]
pub struct Service {
    pub pool: usize,
    pub group: Group,
    pub frontends: Vec<Endpoint>,
    pub ingress: Vec<String>,
    pub mark: Option<u32>,
    /// Names the pool and tenant, in characters that are safe between nft's quotes.
    pub comment: String,
}

impl Service {
    pub fn choice<'a>(&self, snapshot: &'a Snapshot) -> &'a Choice {
        snapshot.pools[self.pool].of(self.group.family)
    }
}

pub struct Layout {
    pub services: Vec<Service>,
    pub masquerade: bool,
    /// For each group, a power of two that no frontend's count of slots exceeds.
    pub capacity: BTreeMap<Group, usize>,
}

impl Layout {
    pub fn new(snapshot: &Snapshot) -> Result<Self> {
        let config = &snapshot.config;
        let mut pools = Vec::new();
        for (index, pool) in config.pools.iter().enumerate() {
            let tenant = (config.tenants.get(pool.tenant))
                .with_context(|| format!("pool {} has no tenant", pool.name))?;
            pools.push((index, pool, tenant));
        }
        // Zones must not depend on the order of the config.
        pools.sort_by_key(|(_, _, tenant)| tenant.vni);

        let mut layout = Self {
            services: Vec::new(),
            masquerade: (config.outputs.nftables.as_ref()).is_some_and(|output| output.masquerade),
            capacity: BTreeMap::new(),
        };
        let mut zones = Zones::default();
        for (index, pool, tenant) in pools {
            for family in Family::BOTH {
                let Some(service) = service(index, pool, tenant, family, &mut zones)? else {
                    continue;
                };
                let weights = (pool.backends.iter())
                    .filter(|backend| Family::of(backend.address.ip()) == family)
                    .map(|backend| backend.weight);
                // A selection may hold backends that the config no longer does.
                let choice = service.choice(snapshot);
                let needed = [&choice.serving, &choice.fallback]
                    .map(|targets| slots::arrange(&[], targets, family).len())
                    .into_iter()
                    .fold(slots::most(weights), usize::max);
                let capacity = layout.capacity.entry(service.group).or_default();
                *capacity = needed.next_power_of_two().max(*capacity);
                layout.services.push(service);
            }
        }
        Ok(layout)
    }

    /// Whether the rules for this layout will do for `other`.
    pub fn covers(&self, other: &Self) -> bool {
        let fits = |(group, needed)| self.capacity.get(group) >= Some(needed);
        self.services == other.services
            && self.masquerade == other.masquerade
            && other.capacity.iter().all(fits)
    }
}

fn service(
    index: usize,
    pool: &Pool,
    tenant: &Tenant,
    family: Family,
    zones: &mut Zones,
) -> Result<Option<Service>> {
    let group = Group {
        scoped: !tenant.ingress.is_empty(),
        protocol: pool.protocol,
        family,
    };
    let frontends: Vec<_> = (pool.frontends.iter())
        .filter(|address| Family::of(address.ip()) == family)
        .map(|&address| Endpoint {
            zone: (group.scoped).then(|| zones.take(tenant.vni, group.protocol, address)),
            address,
        })
        .collect();
    if frontends.is_empty() {
        return Ok(None);
    }
    for name in &tenant.ingress {
        ensure!(
            name.chars().all(quotable),
            "tenant {}: nft cannot match the ingress interface {name:?}; rename the interface",
            tenant.name
        );
    }
    Ok(Some(Service {
        pool: index,
        group,
        frontends,
        ingress: tenant.ingress.clone(),
        mark: tenant.mark,
        comment: format!("pool {}, tenant {}", label(&pool.name), label(&tenant.name)),
    }))
}

/// The conntrack zones in use for each frontend address.
#[derive(Default)]
struct Zones(HashSet<(Protocol, SocketAddr, u16)>);

impl Zones {
    /// A zone that outlives restarts, as connections do: the VNI, folded into 16 bits. It moves
    /// on from there only if another tenant has the same zone for the same frontend.
    fn take(&mut self, vni: Vni, protocol: Protocol, address: SocketAddr) -> u16 {
        let first = ((vni.get() - 1) % u32::from(u16::MAX) + 1) as u16;
        (first..=u16::MAX)
            .chain(1..first)
            .find(|&zone| self.0.insert((protocol, address, zone)))
            .unwrap_or(first)
    }
}

/// nft's strings have no escapes, and a star in one is a wildcard.
fn quotable(character: char) -> bool {
    !character.is_control() && !"\"\\*".contains(character)
}

/// A name cut down so that two fit in the 128 bytes of a comment.
fn label(name: &str) -> String {
    name[..name.floor_char_boundary(56)].replace(|character| !quotable(character), "?")
}

//! A zone's rows as pools: one for each VIP, so that `when_empty` means what it does elsewhere.
//! Names follow from the database alone, and so are the same on every host.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use evpulse_config::Ovn;
use evpulse_config::limits::MAX_MONITORS;
use evpulse_engine::{self as engine, MinHealthy, Policy, Pool, PoolName};

use super::balancers::BalancerName;
use super::checks::{CheckReader, Checks};
use super::replica::Replica;
use super::row::{Protocol, Uuid};
use super::row_faults::RowFaults;

/// Rows that no load balancer lists go into this many pools, for each family and protocol.
const SPARE_POOLS: u8 = 32;
/// Of a zone. Few rows can make many of both, since a row is in a pool for each of its VIPs.
const MAX_POOLS: usize = 262_144;
const MAX_BACKENDS: usize = MAX_MONITORS as usize;
pub const SECTION_LABEL: &str = "ovn";

/// The rows that make one pool.
#[derive(Debug, PartialEq)]
pub struct RowGroup {
    pub name: PoolName,
    protocol: Protocol,
    pub checks: Checks,
    /// It has all of a VIP's rows, so that the VIP is empty when it is.
    whole: bool,
    /// In order. Rows that differ only in their logical port share an address.
    pub rows: Vec<(SocketAddr, Uuid)>,
}

impl RowGroup {
    pub fn to_pool(&self, section: &Ovn) -> Pool {
        let mut backends: Vec<_> = self.rows.iter().map(|row| row.0).collect();
        backends.dedup();
        let min_healthy = match section.min_healthy {
            _ if !self.whole => MinHealthy::default(),
            MinHealthy::Count(count) => MinHealthy::Count(count.min(backends.len() as u32)),
            share => share,
        };
        let mut pool = Pool {
            protocol: match self.protocol {
                Protocol::Udp => engine::Protocol::Udp,
                Protocol::Tcp | Protocol::Icmp | Protocol::Other => engine::Protocol::Tcp,
            },
            min_healthy,
            when_empty: if self.whole {
                section.when_empty
            } else {
                Policy::Reject
            },
            when_stale: section.when_stale,
            checks: self.checks.to_vec(),
            labels: [(SECTION_LABEL.to_owned(), section.name.clone())].into(),
            ..Pool::new(self.name.clone(), section.tenant.clone(), backends)
        };
        for backend in &mut pool.backends {
            backend.backup = section.is_backup(backend.address());
            // A part of a VIP cannot tell whether the primaries in its other parts have failed.
            backend.enabled = self.whole || !backend.backup;
        }
        pool
    }
}

/// Why a row is in a pool.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Membership {
    Vip(SocketAddr),
    Spare { ipv6: bool, number: u8 },
}

impl Membership {
    fn spare(ip: IpAddr) -> Self {
        let last = match ip {
            IpAddr::V4(ip) => ip.octets()[3],
            IpAddr::V6(ip) => ip.octets()[15],
        };
        let (ipv6, number) = (ip.is_ipv6(), last % SPARE_POOLS);
        Self::Spare { ipv6, number }
    }

    fn name(&self) -> String {
        match self {
            Self::Vip(vip) => vip.to_string(),
            Self::Spare { ipv6, number } => format!("v{}.{number}", if *ipv6 { 6 } else { 4 }),
        }
    }
}

/// The rows of one VIP that have the same checks and the same owner.
#[derive(Default)]
struct Part {
    rows: Vec<(SocketAddr, Uuid)>,
    /// Some have no option of ours.
    plain: bool,
}

/// The parts of a VIP, by the load balancer that their rows name.
type Parts<'a> = HashMap<Option<&'a BalancerName>, HashMap<Checks, Part>>;

/// The zone's pools, and warnings of the rows that can be in none or have a bad option.
pub fn group(
    replica: &Replica,
    section: &Ovn,
    reader: &mut CheckReader,
) -> Result<(Vec<RowGroup>, Vec<String>)> {
    reader.sweep();
    group_within(replica, section, reader, [MAX_POOLS, MAX_BACKENDS])
}

fn group_within(
    replica: &Replica,
    section: &Ovn,
    reader: &mut CheckReader,
    [most_pools, most_backends]: [usize; 2],
) -> Result<(Vec<RowGroup>, Vec<String>)> {
    let mut homes: BTreeMap<_, Parts<'_>> = BTreeMap::new();
    let mut faults = RowFaults::default();
    let (mut pool_count, mut backend_count) = (0, 0);
    for (uuid, row) in replica.rows.iter().filter(|it| it.1.is_in(&section.zone)) {
        let service @ (protocol, address) = match row.service() {
            // Its pool would be refused, with all the other rows.
            Ok((_, address)) if section.reserved.contains(&address.ip()) => {
                faults.unfit(uuid, format!("{} belongs to a source", address.ip()));
                continue;
            }
            Ok(service) => service,
            Err(cause) => {
                faults.unfit(uuid, cause);
                continue;
            }
        };
        let owner = replica.listings.owner(row, service);
        let mut vips = Vec::from_iter(replica.listings.of_row(row, service).map(|it| it.vip));
        vips.dedup();
        let (checks, bad_options) = reader.read(row, address, section);
        faults.ignored(bad_options, vips.first().copied(), uuid);
        let spare = vips.is_empty().then(|| Membership::spare(address.ip()));
        for home in vips.into_iter().map(Membership::Vip).chain(spare) {
            let parts = homes.entry((protocol, home)).or_default();
            let part = parts
                .entry(owner)
                .or_default()
                .entry(checks.clone())
                .or_default();
            pool_count += usize::from(part.rows.is_empty());
            backend_count += 1;
            ensure!(pool_count <= most_pools, "it has over {most_pools} pools");
            ensure!(
                backend_count <= most_backends,
                "its pools have over {most_backends} backends"
            );
            part.rows.push((address, uuid.clone()));
            part.plain |= !row.has_option_of_ours();
        }
    }
    let pools = homes
        .into_iter()
        .flat_map(|(home, parts)| named(section, home, parts));
    Ok((pools.collect(), faults.warnings(&section.zone)))
}

/// The pools of one VIP, or of one share of the rows that have none.
fn named(
    section: &Ovn,
    (protocol, home): (Protocol, Membership),
    parts: Parts<'_>,
) -> impl Iterator<Item = RowGroup> {
    let mut ranked = Vec::new();
    for (owner, parts) in parts {
        let whole = parts.len() == 1 && matches!(home, Membership::Vip(_));
        for (checks, Part { mut rows, plain }) in parts {
            rows.sort_unstable();
            // A row that two VIPs share has the options of one, so the other's rows can differ. Most
            // of them keep the plain name, and with it their history, when the options change.
            let timing = checks
                .first()
                .map(|it| (it.interval, it.timeout, it.rise, it.fall));
            let rank = (!plain, owner, Reverse(rows.len()), timing, rows[0].clone());
            ranked.push((rank, checks, whole, rows));
        }
    }
    ranked.sort_unstable_by(|one, other| one.0.cmp(&other.0));
    let name = format!("ovn-{}-{}-{}", section.name, protocol.word(), home.name());
    (1..)
        .zip(ranked)
        .map(move |(number, (_, checks, whole, rows))| RowGroup {
            name: match number {
                1 => name.as_str().into(),
                _ => format!("{name}-{number}").into(),
            },
            protocol,
            checks,
            whole,
            rows,
        })
}

#[cfg(test)]
mod tests;

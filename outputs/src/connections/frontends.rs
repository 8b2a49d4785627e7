//! Which pool a conntrack entry belongs to. Connections outlast their frontend, so a frontend that a
//! pool has lost is remembered until a count finds none through it.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use evpulse_engine::{Pool, PoolName, Time};

use super::Counts;
use crate::nftables::Frontend;

/// The table may go on translating for a frontend this long after its removal, while rules load.
const REMOVAL_DELAY: Duration = Duration::from_secs(30);
/// After this many removals there is a count even if nobody asks, so that they can be forgotten.
const REMOVALS_BETWEEN_COUNTS: usize = 4096;

/// A pool with the frontends that the table has for it.
#[derive(Debug)]
pub(crate) struct PlacedPool {
    pub pool: Arc<Pool>,
    pub frontends: Vec<Frontend>,
}

#[derive(Default)]
pub(super) struct Frontends {
    pools: HashMap<PoolName, PlacedPool>,
    /// The pools that each frontend has been taken from, and when.
    former: HashMap<Frontend, Vec<(PoolName, Time)>>,
    removals: usize,
}

impl Frontends {
    pub fn place(&mut self, name: PoolName, placed: Option<PlacedPool>, now: Time) {
        let kept: HashSet<_> = placed.iter().flat_map(|it| &it.frontends).collect();
        let old = self.pools.remove(&name).map(|it| it.frontends);
        for lost in old.into_iter().flatten().filter(|it| !kept.contains(it)) {
            let pools = self.former.entry(lost).or_default();
            pools.retain(|it| it.0 != name);
            pools.push((name.clone(), now));
            self.removals += 1;
        }
        self.pools.extend(placed.map(|it| (name, it)));
    }

    pub fn wants_count(&self) -> bool {
        self.removals >= REMOVALS_BETWEEN_COUNTS
    }

    /// Whether conntrack may have connections of the pool.
    pub fn has(&self, name: &PoolName) -> bool {
        self.pools.contains_key(name) || self.former.values().flatten().any(|it| it.0 == *name)
    }

    /// Counts the connections that `list` gives, each as its frontend and its backend.
    pub fn count(
        &mut self,
        now: Time,
        list: impl FnOnce(&mut dyn FnMut(Frontend, SocketAddr)) -> io::Result<()>,
    ) -> io::Result<Counts> {
        self.removals = 0;
        let placed = self.pools.values();
        let current: HashMap<_, _> = placed
            .flat_map(|it| it.frontends.iter().map(|&frontend| (frontend, &it.pool)))
            .collect();
        let mut found = HashMap::<_, u64>::new();
        if !current.is_empty() || !self.former.is_empty() {
            list(&mut |frontend, backend| {
                if current.contains_key(&frontend) || self.former.contains_key(&frontend) {
                    *found.entry((frontend, backend)).or_default() += 1;
                }
            })?;
        }

        let former_names = self.former.values().flatten().map(|it| &it.0);
        let names = self.pools.keys().chain(former_names);
        let mut counts: Counts = names.map(|it| (it.clone(), HashMap::new())).collect();
        let mut in_use = HashSet::new();
        for ((frontend, backend), connections) in found {
            let former = self.former.get(&frontend).map_or(&[][..], Vec::as_slice);
            let lists = |pool: &Pool| pool.backends.iter().any(|it| it.address() == backend);
            let owners: Vec<_> = match current.get(&frontend) {
                Some(pool) if former.is_empty() || lists(pool) => vec![&pool.name],
                _ => former.iter().map(|it| &it.0).collect(),
            };
            for name in owners {
                let pool = counts.entry(name.clone()).or_default();
                *pool.entry(backend).or_default() += connections;
                in_use.insert((frontend, name.clone()));
            }
        }
        self.former.retain(|&frontend, pools| {
            pools.retain(|(name, removed_at)| {
                now < *removed_at + REMOVAL_DELAY || in_use.contains(&(frontend, name.clone()))
            });
            !pools.is_empty()
        });
        Ok(counts)
    }
}

#[cfg(test)]
mod tests {
    use evpulse_engine::Protocol;

    use super::*;
    use crate::testing::at;

    fn frontend(zone: Option<u16>) -> Frontend {
        Frontend {
            protocol: Protocol::Tcp,
            zone,
            address: ([203, 0, 113, 10], 80).into(),
        }
    }

    fn backend(host: u8) -> SocketAddr {
        ([198, 18, 0, host], 80).into()
    }

    fn place(frontends: &mut Frontends, name: &str, host: u8, zone: Option<u16>) {
        let placed = PlacedPool {
            pool: Arc::new(Pool::new(name.into(), "blue".into(), [backend(host)])),
            frontends: vec![frontend(zone)],
        };
        frontends.place(name.into(), Some(placed), at(0));
    }

    /// Each pool's total, given the zone and the backend of each connection.
    fn totals(frontends: &mut Frontends, now: Time, open: &[(Option<u16>, u8)]) -> Vec<String> {
        let counts = frontends.count(now, |each| {
            (open.iter()).for_each(|&(zone, host)| each(frontend(zone), backend(host)));
            Ok(())
        });
        let counts = counts.unwrap().into_iter();
        let totals = counts.map(|(name, it)| format!("{name} {}", it.values().sum::<u64>()));
        let mut totals: Vec<_> = totals.collect();
        totals.sort();
        totals
    }

    #[test]
    fn zones_keep_tenants_with_the_same_addresses_apart() {
        let mut frontends = Frontends::default();
        place(&mut frontends, "blue", 1, Some(1));
        place(&mut frontends, "red", 1, Some(2));
        let open = [(Some(1), 1), (Some(2), 1), (Some(2), 1), (None, 1)];
        assert_eq!(totals(&mut frontends, at(0), &open), ["blue 1", "red 2"]);
    }

    #[test]
    fn a_frontend_that_moves_leaves_its_connections_with_the_old_pool_until_they_end() {
        let mut frontends = Frontends::default();
        place(&mut frontends, "old", 1, None);
        place(&mut frontends, "new", 2, None);
        frontends.place("old".into(), None, at(0));
        assert_eq!(totals(&mut frontends, at(1), &[]), ["new 0", "old 0"]);
        for _ in 0..2 {
            let totals = totals(&mut frontends, at(100), &[(None, 1), (None, 2)]);
            assert_eq!(totals, ["new 1", "old 1"]);
        }
        assert_eq!(totals(&mut frontends, at(100), &[]), ["new 0", "old 0"]);
        assert!(!frontends.has(&"old".into()));
    }

    #[test]
    fn conntrack_is_not_read_without_frontends() {
        let counts = Frontends::default().count(at(0), |_| Err(io::Error::other("it was read")));
        assert!(counts.unwrap().is_empty());
    }
}

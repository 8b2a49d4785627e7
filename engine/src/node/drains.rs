//! Who holds a drain, which hosts it reaches, and what it leaves of its pool.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::{Node, publisher};
use crate::drains::{DrainHolder, DrainReach, DrainScope, DrainsByPool, Fate, Vacancy};
use crate::fleet::{HostRecord, PoolVerdict};
use crate::selection::Selection;
use crate::vip::VipId;
use crate::{Balancing, Drained, Family, Origin, Pool, Time};

/// Whether a selection has taken a change that was made here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DrainUptake {
    pub local: bool,
    pub fleet: bool,
}

impl Node {
    /// The backends that this host's own selection leaves out.
    pub(super) fn all_drains(&self, pool: &Pool) -> Drained {
        let own = self.desired.drains(&pool.name).into_iter();
        let drained = own.chain(self.fleet_drains_of(pool)).flatten();
        drained.copied().collect()
    }

    fn fleet_drains_of(&self, pool: &Pool) -> Option<&Drained> {
        // The same addresses in another tenant are other machines.
        let fleets = self.verdict(&pool.name).map(|it| &it.record.pool);
        let is_same_pool = fleets.is_none_or(|it| it.tenant == pool.tenant);
        self.fleet_drains().get(&pool.name).filter(|_| is_same_pool)
    }

    fn verdict(&self, pool: &str) -> Option<&Arc<PoolVerdict>> {
        self.fleet()?.verdicts().get(pool)
    }

    /// Those of `evpulse drain --fleet`. It is the same allocation until they change.
    pub fn fleet_drains(&self) -> &Arc<DrainsByPool> {
        self.desired.fleet_drains.in_force()
    }

    /// This host's own pools, and then the fleet's. A name may come twice.
    pub fn drainable_pools(&self) -> impl Iterator<Item = &Arc<Pool>> {
        let own = self.pools(None);
        let own = own.filter(|it| it.listing.origin != Origin::Fleet);
        let verdicts = self.fleet().into_iter();
        let verdicts = verdicts.flat_map(|it| it.verdicts().values());
        (own.map(|it| &it.pool)).chain(verdicts.map(|it| &it.record.pool))
    }

    /// Whether this host has drained the backend by itself.
    pub fn holds_drain(&self, pool: &str, backend: SocketAddr) -> bool {
        (self.desired.drains(pool)).is_some_and(|it| it.contains(&backend))
    }

    /// Everyone who has drained the backend, this host included.
    pub fn drain_holders(&self, pool: &str, backend: SocketAddr) -> Vec<DrainHolder> {
        let is_everywhere = (self.fleet_drains().get(pool)).is_some_and(|it| it.contains(&backend));
        let this_host = DrainHolder::Host(self.settings.host.clone());
        // What this host knows of these two is newer than the verdict.
        let told = self.verdict(pool).into_iter();
        let told = told.flat_map(|it| it.drain_holders(backend));
        let others = told.filter(|it| ![&DrainHolder::Fleet, &this_host].contains(it));
        let mut holders: Vec<_> = others.cloned().collect();
        holders.extend(is_everywhere.then_some(DrainHolder::Fleet));
        holders.extend(self.holds_drain(pool, backend).then_some(this_host));
        holders.sort();
        holders
    }

    /// Whether the selections have taken a drain, or with `false` an undrain, that this host has
    /// made. What goes through etcd comes back a moment later.
    pub fn drain_uptake(
        &self,
        (pool, backend): (&str, SocketAddr),
        (scope, is_drain): (DrainScope, bool),
        now: Time,
    ) -> DrainUptake {
        match scope {
            DrainScope::Fleet => {
                let drained = self.fleet_drains().get(pool);
                let local = drained.is_some_and(|it| it.contains(&backend)) == is_drain;
                DrainUptake {
                    local,
                    fleet: local,
                }
            }
            DrainScope::Host => {
                let this_host = DrainHolder::Host(self.settings.host.clone());
                let is_member = self.fleet().is_some_and(|it| it.status().is_member(now));
                let fleet = self.verdict(pool).is_none_or(|verdict| {
                    verdict.drain_holders(backend).any(|it| *it == this_host) == is_drain
                });
                DrainUptake {
                    local: fleet || !self.follows_fleet(pool),
                    fleet: fleet || !is_member,
                }
            }
        }
    }

    /// Whether the local outputs are told that the backend is drained. `None` if they lack it.
    pub fn is_drained_locally(&self, pool: &str, backend: SocketAddr, now: Time) -> Option<bool> {
        let running = self.pool(pool)?;
        let state = publisher::local_state(running, &self.health_table, self.fleet(), now)?;
        let found = state.members(now).find(|it| it.0.address() == backend);
        found.map(|(_, member)| member.drained)
    }

    /// What the drain of `backend` leaves in this host's selection, and in the fleet's if anything
    /// follows that and it differs.
    pub fn vacancies(&self, pool: &str, backend: SocketAddr, now: Time) -> [Option<Vacancy>; 2] {
        let of = |pool: &Pool, selection: &Selection| {
            let drained = pool.backends.iter().find(|it| it.address() == backend)?;
            Vacancy::after(drained, pool, selection, now)
        };
        let own = self.pool(pool).and_then(|running| {
            let local = publisher::local_state(running, &self.health_table, self.fleet(), now);
            let selection = local.map(|it| it.selection);
            of(
                &running.pool,
                &selection.or_else(|| self.health_table.selection(pool))?,
            )
        });
        let is_followed =
            |host: &HostRecord| !host.outputs.is_empty() || host.follows_fleet == Some(true);
        let is_followed = self.fleet_hosts().any(|(_, host)| is_followed(host));
        let is_checked_here = self.pool(pool).is_some_and(|it| it.roles.probe);
        let verdict = self.verdict(pool);
        let verdict = verdict.filter(|_| is_followed || !is_checked_here);
        let fleets = verdict.and_then(|it| of(&it.record.pool, &it.selection));
        let fleets = fleets.filter(|it| Some(it) != own.as_ref());
        let family = Family::of(backend.ip());
        [
            own.map(|it| self.on_this_host(it, pool, family, now)),
            fleets,
        ]
    }

    /// Puts what this host's outputs and announcements do in place of a refusal.
    fn on_this_host(&self, mut vacancy: Vacancy, pool: &str, family: Family, now: Time) -> Vacancy {
        let Some(running) = self.pool(pool).filter(|_| vacancy.fate == Fate::Refused) else {
            return vacancy;
        };
        let pool = &running.pool;
        let crosses = self.settings.crosses_families
            || (self.settings.balancing == Balancing::AllPools && pool.frontends.is_empty());
        let served_family = |running, wanted: Family| {
            let state = publisher::local_state(running, &self.health_table, self.fleet(), now)?;
            let mut families = (Family::BOTH.into_iter()).filter(|&it| crosses || it == wanted);
            families.find(|&it| !state.selection.of(it).at(now).is_empty())
        };
        if let Some(other) = served_family(running, family) {
            vacancy.fate = Fate::Crossed(other);
            return vacancy;
        }
        let is_withdrawn = |&address: &IpAddr| {
            let tenant = pool.tenant.clone();
            let mut sharing = self.pools(None).filter(|it| {
                it.pool.tenant == pool.tenant
                    && it.pool.frontends.iter().any(|it| it.ip() == address)
            });
            self.vip(&VipId { tenant, address }, now).is_some()
                && sharing.all(|it| served_family(it, Family::of(address)).is_none())
        };
        let addresses = pool.frontends.iter().map(SocketAddr::ip);
        let addresses =
            BTreeSet::from_iter(addresses.filter(|&it| crosses || Family::of(it) == family));
        vacancy.withdrawn = addresses.iter().copied().filter(is_withdrawn).collect();
        vacancy.is_all_withdrawn = vacancy.withdrawn == addresses;
        vacancy.follows_fleet = self.follows_fleet(&pool.name);
        vacancy
    }

    fn fleet_hosts(&self) -> impl Iterator<Item = (&String, &Arc<HostRecord>)> {
        let fleet = self.fleet().into_iter();
        fleet.flat_map(|it| it.status().hosts.iter())
    }

    /// The other hosts that have a local output, and so may have connections to any backend.
    pub fn balancing_peers(&self) -> impl Iterator<Item = (&String, &Arc<HostRecord>)> {
        self.fleet_hosts().filter(|(name, host)| {
            **name != self.settings.host && host.balancing != Some(Balancing::None)
        })
    }

    /// The hosts that have lately left the fleet, and may still have connections of the pool.
    pub fn absent_balancers(&self, pool: &str, now: Time) -> Vec<String> {
        let own = self.pool(pool).map(|it| &it.pool);
        let pool = own.or_else(|| Some(&self.verdict(pool)?.record.pool));
        let absent = self.fleet().into_iter().flat_map(|it| it.absent_hosts(now));
        let absent = absent.filter(|(name, host)| {
            **name != self.settings.host && pool.is_some_and(|it| host.may_balance(it))
        });
        absent.map(|it| it.0.clone()).collect()
    }

    /// Whom a drain in `pools` reaches, beyond this host's local outputs.
    pub fn drain_reach(&self, pools: &BTreeSet<&str>, scope: DrainScope) -> DrainReach {
        let mut reach = DrainReach::default();
        let verdicts = pools.iter().filter_map(|pool| self.verdict(pool));
        let pools: Vec<_> = verdicts.map(|it| &it.record.pool).collect();
        for (_, host) in self.fleet_hosts().filter(|_| !pools.is_empty()) {
            reach.shared_outputs.extend(host.outputs.iter().cloned());
        }
        let peers = self.balancing_peers();
        for (name, host) in peers.filter(|it| pools.iter().any(|pool| it.1.may_balance(pool))) {
            let list = match (host.follows_fleet, scope) {
                (Some(true), _) | (Some(false), DrainScope::Fleet) => &mut reach.hosts,
                (Some(false), DrainScope::Host) => &mut reach.own_view_hosts,
                (None, _) => &mut reach.older_hosts,
            };
            list.push(name.clone());
        }
        reach
    }
}

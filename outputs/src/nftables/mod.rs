//! A layer-4 balancer in the nftables table `inet evpulse`.
//!
//! The rules depend only on the table's `shape`, and `nft` loads them in the background (`rules`,
//! `script`, `loader`). Frontends, backends and leases are set elements, which change over netlink
//! (`layout`, `slots`, `lease`, `contents`). `table` puts the two in order. Conntrack entries that
//! the table has outdated are deleted (`flows`, `retries`, `sweep`). What depends on the host's
//! devices, a tenant's VRF and its `snat` addresses, is worked out on another thread (`site`, `sites`,
//! `site_thread`, `snat`).

mod audit;
mod background;
mod conntrack;
mod contents;
mod elements;
mod flows;
mod in_force;
pub(crate) mod kernel;
mod layout;
mod lease;
mod loader;
pub(crate) mod netlink;
pub mod nft;
mod retries;
pub mod routing;
mod rules;
pub(crate) mod ruleset;
mod script;
mod sets;
mod shape;
mod site;
mod site_thread;
mod sites;
mod slots;
mod snat;
mod sweep;
mod table;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use evpulse_config::HostSettings;
use evpulse_engine::vip::FrontendsInForce;
use evpulse_engine::{PoolName, Protocol, Time};
use evpulse_netlink::SnatRows;

use self::background::Background;
pub(crate) use self::conntrack::list_translated;
pub use self::conntrack::{ConnectionCounts, count_connections};
use self::flows::Flows;
use self::in_force::TableInForce;
use self::kernel::{Kernel, TABLE};
use self::layout::{Layout, balanced};
use self::routing::Destinations;
pub(crate) use self::sets::Frontend;
use self::sites::{Lookup, Sites};
use self::table::Table;
use crate::connections::{ConnectionCounter, PlacedPool};
use crate::output::{Clock, Desired, Output, Progress};
use crate::pools::Pools;
use crate::warning::Warning;

pub const NAME: &str = "nftables";

const ROUTING_CHECK_INTERVAL: Duration = Duration::from_secs(3);
/// How often a job in the background is looked at: a load, and one that nothing waits for.
const LOAD_POLL: Duration = Duration::from_millis(4);
const BACKGROUND_POLL: Duration = Duration::from_millis(50);

/// The nftables output. It works in the network namespace of the thread that calls it.
pub struct Nftables {
    clock: Clock,
    host: Option<Arc<HostSettings>>,
    sites: Sites,
    layout: Layout,
    table: Table,
    flows: Flows,
    in_force: TableInForce,
    counter: Option<ConnectionCounter>,
    destinations: Destinations,
    routing_check: Background<Vec<Warning>>,
    next_routing_check: Time,
    warnings: Vec<Warning>,
}

impl Nftables {
    pub fn new(clock: Clock) -> Self {
        Self {
            clock,
            host: None,
            sites: Sites::default(),
            layout: Layout::default(),
            table: Table::new(clock),
            flows: Flows::default(),
            in_force: TableInForce::default(),
            counter: None,
            destinations: Destinations::default(),
            routing_check: Background::default(),
            next_routing_check: Time::ZERO,
            warnings: Vec::new(),
        }
    }

    /// `counter` is told each pool's frontends, with their zones.
    pub(crate) fn counted_by(self, counter: Option<ConnectionCounter>) -> Self {
        Self { counter, ..self }
    }

    fn take_changes(
        &mut self,
        Desired {
            host,
            pools,
            changes,
            ..
        }: Desired<'_>,
    ) {
        if (self.host.replace(host.clone())).is_none_or(|known| !Arc::ptr_eq(&known, host)) {
            self.layout.shape.masquerade = host
                .outputs
                .nftables
                .as_ref()
                .is_some_and(|it| it.masquerade);
            self.next_routing_check = Time::ZERO;
        }
        for name in &changes.changed {
            let tenant = balanced(pools.get(name)).map(|(_, tenant)| tenant);
            let placed_in = self.layout.pool(name).map(|it| it.tenant.vni);
            self.sites.follow(name, tenant, placed_in);
        }
        let mut placed = self.sites.step();
        let is_redefined = |name: &&PoolName| !self.layout.has(name, pools.get(name));
        placed.extend(changes.changed.iter().filter(is_redefined).cloned());
        if !placed.is_empty() {
            self.place(&placed, pools);
            let clashing = self.layout.clashing();
            self.place(&clashing, pools);
            placed.extend(clashing);
        }
        let frontends = |name| self.layout.pool(name).map_or(&[][..], |it| &it.frontends);
        for name in changes.changed.union(&placed) {
            self.table.change(frontends(name));
            self.flows.change(name);
        }
        for name in &changes.renewed {
            self.table.renew(frontends(name));
            if let Some(state) = pools.get(name) {
                self.flows.renew(state, (self.clock)());
            }
        }
    }

    /// A pool whose tenant's site is being looked up stays as it is, and is placed afterwards.
    fn place(&mut self, names: &BTreeSet<PoolName>, pools: &Pools) {
        let wanted = names.iter().map(|name| (name, balanced(pools.get(name))));
        let mut wanted: Vec<_> = wanted.collect();
        // Zones must not depend on the names of the pools.
        wanted.sort_by_key(|(_, wanted)| wanted.map(|(_, tenant)| tenant.vni));
        for (name, wanted) in wanted {
            let wanted = match wanted.map(|(pool, tenant)| (pool, tenant, self.sites.of(tenant))) {
                Some((_, _, Lookup::Pending)) => continue,
                Some((pool, tenant, Lookup::Found(site))) => Some((pool, tenant, site)),
                Some((_, _, Lookup::Missing)) | None => None,
            };
            self.in_force.note_placed(name);
            let old = self.layout.pool(name);
            let old_site = old.map(|it| it.site.clone());
            if let Some(old) = old {
                self.destinations.remove(&old.pool, &old.tenant);
            }
            self.table.remove(&self.layout.place(name, wanted));
            if let Some(counter) = &self.counter {
                let placed = self.layout.pool(name).map(|it| PlacedPool {
                    pool: it.pool.clone(),
                    frontends: it.frontends.clone(),
                });
                counter.place(name, placed);
            }
            if let Some(new) = self.layout.pool(name)
                && (self.destinations.add(&new.pool, &new.tenant)
                    || old_site.is_some_and(|it| it != new.site))
            {
                self.next_routing_check = Time::ZERO;
            }
        }
    }

    /// The table of an earlier run serves until this one knows what all its frontends need.
    fn awaits_first_sites(&self) -> bool {
        !self.table.has_begun() && self.sites.has_pending_lookups()
    }

    fn update_in_force(&mut self, is_failing: bool) {
        (self.in_force).update(&self.table, &self.layout, is_failing, (self.clock)());
    }

    fn check_routing(&mut self) {
        if let Some(warnings) = self.routing_check.finished() {
            let unread = |error| vec![format!("cannot read the host's routes: {error}").into()];
            self.warnings = warnings.unwrap_or_else(unread);
        }
        let now = (self.clock)();
        if !self.routing_check.is_running() && now >= self.next_routing_check {
            self.next_routing_check = now + ROUTING_CHECK_INTERVAL;
            let check = self.destinations.check(self.layout.shape.masquerade);
            self.routing_check.start("routing-check", check);
        }
    }
}

impl Output for Nftables {
    fn reconcile(&mut self, desired: Desired<'_>) -> Result<Progress> {
        self.in_force.follow(desired);
        self.take_changes(desired);
        let replacements = self.table.replacements;
        if self.awaits_first_sites() {
            self.update_in_force(self.sites.error().is_some());
            return (self.sites.error()).map_or(Ok(Progress::Working), |cause| bail!("{cause}"));
        }
        self.table.step(&mut self.layout, desired.pools);
        self.update_in_force(self.table.failure().is_some());
        if self.table.replacements != replacements {
            self.flows.sweep_all();
        }
        if self.table.is_written() {
            (self.flows).step(&self.table, &self.layout, desired.pools, self.clock);
        }
        let is_settled = self.table.is_settled(&self.layout);
        if is_settled {
            self.sites.confirm_translation();
        }
        self.check_routing();

        let failure = self.layout.refusal().or(self.table.failure());
        let other_failure = self.flows.failure(Protocol::Udp).or(self.sites.error());
        match (failure, other_failure) {
            _ if self.table.has_writes() || self.table.is_loading() => Ok(Progress::Working),
            _ if self.sites.is_working() => Ok(Progress::Working),
            (Some(cause), _) => bail!("table inet {TABLE}: {cause}"),
            (None, Some(cause)) => bail!("{cause}"),
            (None, None) if !is_settled => Ok(Progress::Working),
            (None, None) if self.sites.is_any_missing() => Ok(Progress::Incomplete),
            (None, None) => Ok(Progress::Done),
        }
    }

    fn next_call(&self) -> Option<Duration> {
        let (table, now) = (&self.table, (self.clock)());
        let in_background =
            table.is_auditing() || self.flows.is_sweeping() || self.routing_check.is_running();
        let sweep = self
            .flows
            .next_step()
            .filter(|_| table.is_written() && !in_background);
        let load = (table.load_due(&self.layout)).filter(|_| !self.awaits_first_sites());
        let calls = [
            table.has_writes().then_some(Duration::ZERO),
            (table.is_loading() || self.sites.is_working()).then_some(LOAD_POLL),
            in_background.then_some(BACKGROUND_POLL),
            load.map(|due| due.since(now)),
            sweep.map(|due| due.since(now)),
        ];
        calls.into_iter().flatten().min()
    }

    fn remove(&mut self) -> Result<()> {
        self.table.stop();
        *self = Self::new(self.clock).counted_by(self.counter.take());
        remove()
    }

    fn in_force(&self) -> Option<Arc<FrontendsInForce>> {
        self.in_force.frontends()
    }

    fn warnings(&self) -> Vec<Warning> {
        let mut warnings = [self.sites.warnings(), &self.warnings].concat();
        // TCP is balanced well enough without sweeps, so for it their failure is no error.
        warnings.extend(
            self.flows
                .failure(Protocol::Tcp)
                .cloned()
                .map(Warning::from),
        );
        warnings
    }
}

/// Withdraws the `snat` addresses and deletes the table, if there is one. It tries both.
pub fn remove() -> Result<()> {
    let withdrawn = SnatRows::open().and_then(|mut rows| rows.remove_all());
    Kernel::open()
        .and_then(|mut kernel| kernel.delete_table())
        .with_context(|| format!("cannot delete the nftables table inet {TABLE}"))?;
    Ok(withdrawn?)
}

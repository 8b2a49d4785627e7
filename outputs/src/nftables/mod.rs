//! A layer-4 balancer in the nftables table `inet evpulse`.
//!
//! The rules depend only on the table's `shape`, and `nft` loads them in the background (`rules`,
//! `script`, `loader`). Frontends, backends and leases are set elements, which change over netlink
//! (`layout`, `slots`, `lease`, `contents`). `table` puts the two in order. Conntrack entries that
//! the table has outdated are deleted (`flows`, `retries`, `sweep`).

mod audit;
mod background;
mod conntrack;
mod contents;
mod elements;
mod flows;
mod kernel;
mod layout;
mod lease;
mod loader;
mod netlink;
pub mod nft;
mod retries;
pub mod routing;
mod rules;
mod script;
mod sets;
mod shape;
mod slots;
mod sweep;
mod table;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use evpulse_config::HostSettings;
use evpulse_engine::{Protocol, Time};

use self::background::Background;
use self::flows::Flows;
use self::kernel::{Kernel, TABLE};
use self::layout::Layout;
use self::routing::Destinations;
use self::table::Table;
use crate::output::{Clock, Desired, Output, Progress};

pub const NAME: &str = "nftables";

const ROUTING_CHECK_INTERVAL: Duration = Duration::from_secs(3);
/// How often a job in the background is looked at: a load, and one that nothing waits for.
const LOAD_POLL: Duration = Duration::from_millis(4);
const BACKGROUND_POLL: Duration = Duration::from_millis(50);

/// The nftables output. It works in the network namespace of the thread that calls it.
pub struct Nftables {
    clock: Clock,
    host: Option<Arc<HostSettings>>,
    layout: Layout,
    table: Table,
    flows: Flows,
    destinations: Destinations,
    routing_check: Background<Vec<String>>,
    next_routing_check: Time,
    warnings: Vec<String>,
}

impl Nftables {
    pub fn new(clock: Clock) -> Self {
        Self {
            clock,
            host: None,
            layout: Layout::default(),
            table: Table::new(clock),
            flows: Flows::default(),
            destinations: Destinations::default(),
            routing_check: Background::default(),
            next_routing_check: Time::ZERO,
            warnings: Vec::new(),
        }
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
        let redefined = changes.changed.iter().map(|name| (name, pools.get(name)));
        let mut redefined: Vec<_> = redefined
            .filter(|&(name, state)| !self.layout.has(name, state))
            .collect();
        // Zones must not depend on the names of the pools.
        redefined.sort_by_key(|(_, state)| state.and_then(|it| Some(it.tenant.as_ref()?.vni)));
        for (name, state) in redefined {
            if let Some(old) = self.layout.pool(name) {
                self.destinations.remove(&old.pool, &old.tenant);
            }
            self.table.remove(&self.layout.place(name, state));
            if (self.layout.pool(name))
                .is_some_and(|new| self.destinations.add(&new.pool, &new.tenant))
            {
                self.next_routing_check = Time::ZERO;
            }
        }
        let frontends = |name| self.layout.pool(name).map_or(&[][..], |it| &it.frontends);
        for name in &changes.changed {
            self.table.change(frontends(name));
            self.flows.change(name);
        }
        for name in &changes.renewed {
            self.table.renew(frontends(name));
        }
    }

    fn check_routing(&mut self) {
        if let Some(warnings) = self.routing_check.finished() {
            let unread = |error| vec![format!("cannot read the host's routes: {error}")];
            self.warnings = warnings.unwrap_or_else(unread);
        }
        let now = (self.clock)();
        if !self.routing_check.is_running() && now >= self.next_routing_check {
            self.next_routing_check = now + ROUTING_CHECK_INTERVAL;
            let check = self.destinations.check();
            self.routing_check.start("routing-check", || Ok(check()?));
        }
    }
}

impl Output for Nftables {
    fn reconcile(&mut self, desired: Desired<'_>) -> Result<Progress> {
        self.take_changes(desired);
        let replacements = self.table.replacements;
        self.table.step(&mut self.layout, desired.pools);
        if self.table.replacements != replacements {
            self.flows.sweep_all();
        }
        if self.table.is_written() {
            (self.flows).step(&self.table, &self.layout, desired.pools, self.clock);
        }
        self.check_routing();

        let failure = self.layout.refusal().or(self.table.failure());
        match (failure, self.flows.failure(Protocol::Udp)) {
            _ if self.table.has_writes() || self.table.is_loading() => Ok(Progress::Working),
            (Some(cause), _) => bail!("table inet {TABLE}: {cause}"),
            (None, Some(cause)) => bail!("{cause}"),
            (None, None) if self.table.is_settled(&self.layout) => Ok(Progress::Done),
            (None, None) => Ok(Progress::Working),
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
        let calls = [
            table.has_writes().then_some(Duration::ZERO),
            table.is_loading().then_some(LOAD_POLL),
            in_background.then_some(BACKGROUND_POLL),
            table.load_due(&self.layout).map(|due| due.since(now)),
            sweep.map(|due| due.since(now)),
        ];
        calls.into_iter().flatten().min()
    }

    fn remove(&mut self) -> Result<()> {
        self.table.stop();
        *self = Self::new(self.clock);
        remove()
    }

    fn warnings(&self) -> Vec<String> {
        let mut warnings = self.warnings.clone();
        // TCP is balanced well enough without sweeps, so for it their failure is no error.
        warnings.extend(self.flows.failure(Protocol::Tcp).cloned());
        warnings
    }
}

/// Deletes the table, if there is one.
pub fn remove() -> Result<()> {
    Kernel::open()
        .and_then(|mut kernel| kernel.delete_table())
        .with_context(|| format!("cannot delete the nftables table inet {TABLE}"))
}

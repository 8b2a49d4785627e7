//! Health checks for OVN's load balancers: the zone's `Service_Monitor` rows become pools, and the
//! selection goes back as their `status`.
//!
//! Each database has a `link`, a thread that keeps a `session` with its leader. The session holds
//! a `replica`, groups the rows of each `zone` into `pools` by their `checks`, and finds each row's
//! `verdict`. Its `zone_writer` gives those to the `interconnect`, and has a `writer` write the ones
//! that differ, behind a `fence` and with a `backoff`. A `survey` of the rows that are not ours lets
//! it warn of `mistakes`.

mod arrivals;
mod backoff;
mod balancers;
mod checks;
pub mod exchange;
mod fence;
mod interconnect;
mod json;
mod link;
mod mistakes;
mod pools;
mod replica;
mod row;
mod row_faults;
mod rpc;
mod server;
pub mod session;
mod survey;
#[cfg(test)]
mod testing;
mod transport;
mod verdict;
mod writer;
mod zone;
pub mod zone_pools;
mod zone_writer;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evpulse_config::{self as config, HostSettings};
use evpulse_engine::Pool;

use self::link::DatabaseLink;
use self::zone_pools::ZonePools;
use crate::output::{Clock, Desired, Importer, Output, Progress};
use crate::warning::Warning;

pub const NAME: &str = "ovn";

/// A slow database keeps changes from the others no longer than this.
const WRITE_WAIT: Duration = Duration::from_millis(500);
/// For the last selections, within the time that a stopping daemon gives its outputs.
const LAST_WRITE_WAIT: Duration = Duration::from_secs(8);

pub struct Ovn {
    clock: Clock,
    zone_pools: Arc<ZonePools>,
    /// What `links` were made for.
    host: Option<Arc<HostSettings>>,
    links: Vec<DatabaseLink>,
}

impl Ovn {
    /// `imported` are the pools of the last run, which stay until their database answers.
    pub fn new(clock: Clock, importer: Importer, imported: Vec<Arc<Pool>>) -> Self {
        Self {
            clock,
            zone_pools: Arc::new(ZonePools::new(importer, imported)),
            host: None,
            links: Vec::new(),
        }
    }

    /// Gives each database one link, for all its zones.
    fn follow_config(&mut self, desired: Desired<'_>) -> Result<()> {
        let mut groups: Vec<Vec<config::Ovn>> = Vec::new();
        for section in &desired.host.ovn {
            match (groups.iter_mut()).find(|group| group[0].database == section.database) {
                Some(group) => group.push(section.clone()),
                None => groups.push(vec![section.clone()]),
            }
        }
        (self.links).retain(|link| groups.iter().any(|group| link.sections() == group));
        self.zone_pools.follow_config(&desired.host.ovn);
        for group in groups {
            if self.links.iter().all(|link| link.sections() != group) {
                let zone_pools = self.zone_pools.clone();
                (self.links).push(DatabaseLink::start(group, zone_pools, desired, self.clock)?);
            }
        }
        self.host = Some(desired.host.clone());
        Ok(())
    }

    /// What is wrong with the links, once each has applied its last changes or `wait` is over.
    fn settle(&self, wait: Duration) -> Vec<String> {
        let deadline = Instant::now() + wait;
        let links = self.links.iter();
        links.filter_map(|link| link.settle(deadline)).collect()
    }
}

impl Output for Ovn {
    fn reconcile(&mut self, desired: Desired<'_>) -> Result<Progress> {
        self.links.iter().for_each(|link| link.post(desired));
        if (self.host.as_ref()).is_none_or(|known| !Arc::ptr_eq(known, desired.host)) {
            self.follow_config(desired)?;
        }
        let errors = self.settle(WRITE_WAIT);
        ensure!(errors.is_empty(), "{}", errors.join("; "));
        Ok(Progress::Done)
    }

    /// Statuses stay: the zone may have moved to another host, and OVN takes none as healthy.
    fn remove(&mut self) -> Result<()> {
        (self.host, self.links) = (None, Vec::new());
        self.zone_pools.follow_config(&[]);
        Ok(())
    }

    fn warnings(&self) -> Vec<Warning> {
        let warnings = self.links.iter().flat_map(DatabaseLink::warnings);
        warnings.map(Warning::from).collect()
    }
}

impl Drop for Ovn {
    fn drop(&mut self) {
        let deadline = Instant::now() + LAST_WRITE_WAIT;
        for error in self.settle(LAST_WRITE_WAIT) {
            tracing::warn!(output = NAME, "statuses are left as they were: {error}");
        }
        for link in &self.links {
            if !link.settle_interconnect(deadline) {
                tracing::warn!(
                    output = NAME,
                    zone = link.sections()[0].zone,
                    "ovn-ic may undo the last statuses, since the interconnect has not confirmed them"
                );
            }
        }
    }
}

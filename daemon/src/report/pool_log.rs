//! Which pools have begun or ceased to refuse connections, for the log.

use std::collections::HashMap;

use evpulse_config::HostSettings;
use evpulse_engine::node::Node;
use evpulse_engine::{PoolName, Time};

use super::supply::Supply;
use crate::schema::Shortage;

#[derive(Clone, Copy, PartialEq)]
enum Logged {
    Serves,
    /// In this many families.
    Refuses(usize),
}

pub(super) enum PoolNews {
    Refuses(Vec<Shortage>),
    ServesAgain,
}

/// A pool that awaits its first verdicts has no entry.
#[derive(Default)]
pub(super) struct RefusingPools(HashMap<PoolName, Logged>);

impl RefusingPools {
    pub fn update(
        &mut self,
        name: &PoolName,
        (node, host): (&Node, &HostSettings),
        now: Time,
    ) -> Option<PoolNews> {
        let (running, before) = (node.pool(name), self.0.get(name).copied());
        let is_whole = running.is_some_and(|it| Supply::is_whole(node, host, it, now));
        if is_whole && before == Some(Logged::Serves) {
            return None;
        }
        let Some(supply) = running.and_then(|it| Supply::of(node, host, it, now)) else {
            self.0.remove(name);
            return None;
        };
        let mut refusals = supply.shortages();
        refusals.retain(|it| it.refuses);
        let after = match refusals.len() {
            0 => Logged::Serves,
            _ if before.is_none() && supply.is_starting() => return None,
            families => Logged::Refuses(families),
        };
        if before == Some(after) {
            return None;
        }
        self.0.insert(name.clone(), after);
        match after {
            Logged::Refuses(_) => Some(PoolNews::Refuses(refusals)),
            Logged::Serves => before.map(|_| PoolNews::ServesAgain),
        }
    }
}

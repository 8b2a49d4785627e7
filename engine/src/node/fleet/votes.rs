//! This host's ballots.

use std::collections::BTreeSet;

use crate::fleet::{Ballot, FleetCommand};
use crate::health_table::HealthTable;
use crate::node::pools::RunningPools;
use crate::{Map, PoolName, Reason};

#[derive(Default)]
pub struct Votes {
    /// For each pool of the fleet that this host votes on, the running pool whose results count.
    sources: Map<PoolName, PoolName>,
    cast: Map<PoolName, Ballot>,
    /// The fleet's pools whose ballot may have changed.
    due: BTreeSet<PoolName>,
}

impl Votes {
    /// Says whether the running pool `from` now gives the votes on the fleet's pool `name`.
    pub fn assign(&mut self, name: &PoolName, from: &PoolName, votes: bool) {
        if votes {
            self.sources.insert(name.clone(), from.clone());
        } else if self.sources.get(name) == Some(from) {
            self.sources.remove(name);
        }
        self.due.insert(name.clone());
    }

    pub fn results_changed(&mut self, name: &PoolName) {
        self.due.insert(name.clone());
    }

    pub fn are_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn cast(&mut self, pools: &RunningPools, table: &HealthTable) -> Vec<FleetCommand> {
        let mut commands = Vec::new();
        for name in std::mem::take(&mut self.due) {
            let ballot = self.sources.get(&name).and_then(|from| {
                let stamp = &pools.get(from)?.verdict.as_ref()?.record.stamp;
                let members = table.selection(from)?.members;
                let reasons: Vec<_> = members.iter().map(|member| member.reason).collect();
                let blank = reasons.iter().all(|&it| it == Reason::Pending);
                (!blank || self.cast.contains_key(&name)).then(|| Ballot::new(stamp, &reasons))
            });
            if self.cast.get(&name) != ballot.as_ref() {
                match &ballot {
                    Some(ballot) => self.cast.insert(name.clone(), ballot.clone()),
                    None => self.cast.remove(&name),
                };
                commands.push(FleetCommand::Vote(name, ballot));
            }
        }
        commands
    }
}

//! The filter's entries for sources. Without a filter there is nothing to enter.

use super::Uplinks;
use crate::Vni;
use crate::dataplane::{Command, Commands, FilterChange, SourceEntry};
use crate::health_table::HealthTable;

impl Uplinks {
    /// Has the filter make room for this many backends at once, rather than grow step by step.
    pub(in crate::dataplane) fn reserve(&mut self, backends: usize, commands: &mut Commands) {
        self.backends = backends;
        if self.loaded && backends > self.reserved {
            self.reserved = backends;
            commands.push_back(Command::Filter(FilterChange::Reserve(backends)));
        }
    }

    /// Adds or updates a source, and says whether that changed the filter.
    pub(in crate::dataplane) fn put_source(
        &mut self,
        vni: Vni,
        entry: SourceEntry,
        table: &HealthTable,
        commands: &mut Commands,
    ) -> bool {
        if !self.loaded || self.outdated {
            return false;
        }
        let backends = match self.entries.insert(vni, entry) {
            Some(known) if known == entry => return false,
            Some(_) => Vec::new(),
            None => (table.backends(vni))
                .filter_map(|(address, from)| Some((address, from?)))
                .collect(),
        };
        commands.push_back(Command::Filter(FilterChange::PutSource(
            vni, entry, backends,
        )));
        true
    }

    /// Has the filter take the source's segments at once. The tenant's new checks may start before
    /// the source's next step, which waits for its job and for other sources.
    pub(in crate::dataplane) fn admit_data(&mut self, vni: Vni, commands: &mut Commands) {
        if let Some(entry) = self.entries.get_mut(&vni).filter(|it| !it.carries_data) {
            entry.carries_data = true;
            let change = FilterChange::PutSource(vni, *entry, Vec::new());
            commands.push_back(Command::Filter(change));
        }
    }

    pub(in crate::dataplane) fn remove_source(
        &mut self,
        vni: Vni,
        table: &HealthTable,
        commands: &mut Commands,
    ) {
        if self.entries.remove(&vni).is_some() {
            let backends = table.backends(vni).map(|(address, _)| address).collect();
            commands.push_back(Command::Filter(FilterChange::RemoveSource(vni, backends)));
        }
    }
}

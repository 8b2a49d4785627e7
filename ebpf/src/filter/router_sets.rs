//! The router MACs of routes with several next hops. Backends that have the same ones share a set.

use std::collections::BTreeMap;
use std::sync::Arc;

use evpulse_engine::Mac;

use super::growing::{GrowingTable, Holder};
use super::layout::{RouterKey, RouterSetId};
use crate::error::Result;

struct RouterSet {
    macs: Arc<[Mac]>,
    backends: usize,
}

pub struct RouterSets {
    /// An entry for each member of each set. Its value means nothing.
    members: GrowingTable<RouterKey, u8>,
    sets: BTreeMap<RouterSetId, RouterSet>,
    ids: BTreeMap<Arc<[Mac]>, RouterSetId>,
    /// No id is used twice, so a reply that is being checked cannot meet another set under it.
    created: u64,
}

impl RouterSets {
    pub fn new(holder: Holder<RouterKey, u8>) -> Result<Self> {
        Ok(Self {
            members: GrowingTable::new("router MACs", holder)?,
            sets: BTreeMap::new(),
            ids: BTreeMap::new(),
            created: 0,
        })
    }

    /// Gives one more backend the set of `macs`, which are sorted and distinct.
    pub fn acquire(&mut self, macs: &[Mac]) -> Result<RouterSetId> {
        if let Some(&id) = self.ids.get(macs)
            && let Some(set) = self.sets.get_mut(&id)
        {
            set.backends += 1;
            return Ok(id);
        }
        self.created += 1;
        let [_, _, id @ ..] = self.created.to_be_bytes();
        let written = macs.iter().try_for_each(|mac| {
            let key = RouterKey {
                set: id,
                mac: mac.0,
            };
            (self.members.set(key, 0, || format!("router MAC {mac}"))).map(drop)
        });
        if let Err(error) = written {
            self.remove_members(id, macs)?;
            return Err(error);
        }
        let macs = Arc::<[Mac]>::from(macs);
        self.ids.insert(Arc::clone(&macs), id);
        self.sets.insert(id, RouterSet { macs, backends: 1 });
        Ok(id)
    }

    /// Takes a set from one backend. It is removed with the last.
    pub fn release(&mut self, id: RouterSetId) -> Result<()> {
        let Some(set) = self.sets.get_mut(&id) else {
            return Ok(());
        };
        set.backends -= 1;
        if set.backends > 0 {
            return Ok(());
        }
        let macs = Arc::clone(&set.macs);
        self.sets.remove(&id);
        self.ids.remove(&macs);
        self.remove_members(id, &macs)
    }

    fn remove_members(&mut self, set: RouterSetId, macs: &[Mac]) -> Result<()> {
        let mut keys = macs.iter().map(|&Mac(mac)| RouterKey { set, mac });
        keys.try_for_each(|key| self.members.remove(&key).map(drop))
    }
}

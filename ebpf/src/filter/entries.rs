//! The filter's sources and their backends.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use evpulse_engine::{Mac, Source, Vni};

use super::backends::Backends;
use super::counters::{Counters, Rejected};
use super::layout::{BackendKey, MAX_SOURCES, SourceEntry, SourceKey};
use super::shared::{Intake, Shared};
use super::table::{self, Table};
use crate::error::{Error, Result};

const NANOS_PER_SECOND: u64 = 1_000_000_000;
const MIN_BURST: u64 = 1024;

/// A source that has an index.
#[derive(Clone, Copy)]
pub struct Installed {
    key: SourceKey,
    entry: SourceEntry,
    backends: usize,
}

impl Installed {
    /// Its own key, then those of the groups in which it is asked for and defended: everyone, its
    /// solicited-node group and all nodes (RFC 2464 7, RFC 4291 2.7.1).
    fn keys(&self) -> impl Iterator<Item = SourceKey> + use<> {
        let (
            key,
            SourceEntry {
                ipv4,
                ipv6,
                discovery,
                ..
            },
        ) = (self.key, self.entry);
        let [.., a, b, c] = ipv6;
        let groups = [
            (ipv4 != [0; 4]).then_some(Mac::BROADCAST.0),
            (ipv6 != [0; 16]).then_some([0x33, 0x33, 0xff, a, b, c]),
            (ipv6 != [0; 16]).then_some([0x33, 0x33, 0, 0, 0, 1]),
        ];
        let groups = groups.into_iter().flatten().filter(move |_| discovery != 0);
        std::iter::once(key).chain(groups.map(move |mac| SourceKey { mac, ..key }))
    }
}

impl SourceKey {
    /// The source's bit in the filter's pre-check.
    fn mac_ending(&self) -> usize {
        u16::from_be_bytes([self.mac[4], self.mac[5]]).into()
    }
}

/// No change waits for the kernel's network lock.
pub struct Entries {
    pub(super) installed: BTreeMap<Vni, Installed>,
    pub(super) sources: Table<SourceKey, SourceEntry>,
    pub(super) backends: Backends,
    pub(super) shared: Arc<Shared>,
    /// What the sources that are gone had counted.
    pub(super) retired: Counters,
}

impl Entries {
    /// Adds the source of `vni`, or changes it and keeps its backends and counters.
    ///
    /// Its replies may come in a burst of one second's worth, or of 1,024 if that is more.
    pub fn set_source(
        &mut self,
        vni: Vni,
        udp_port: u16,
        source: &Source,
        replies_per_second: u32,
    ) -> Result<()> {
        let key = SourceKey {
            vni: vni.get(),
            udp_port: udp_port.to_be_bytes(),
            mac: source.mac.0,
        };
        let old = self.installed.get(&vni);
        let (what, limit) = ("sources", MAX_SOURCES);
        let index = old
            .map(|old| old.entry.index)
            .or_else(|| self.shared.claim(vni))
            .ok_or(Error::TooMany { what, limit })?;
        let rate = u64::from(replies_per_second).clamp(1, NANOS_PER_SECOND);
        let cost = NANOS_PER_SECOND / rate;
        let entry = SourceEntry {
            cost,
            burst: cost * rate.max(MIN_BURST),
            ipv6: source.ipv6.map_or([0; 16], |ip| ip.octets()),
            ipv4: source.ipv4.map_or([0; 4], |ip| ip.octets()),
            index,
            discovery: old.map_or(0, |old| old.entry.discovery),
            carries_data: old.map_or(0, |old| old.entry.carries_data),
        };
        let is_new = old.is_none();
        let written = self.install(vni, key, entry);
        if written.is_err() && is_new && !self.has_source(vni) {
            self.shared.vacate(index);
        }
        written
    }

    /// Says whether ARP and neighbour discovery for the source of `vni` go to the sockets too.
    pub fn set_discovery(&mut self, vni: Vni, wanted: bool) -> Result<()> {
        self.change(vni, |entry| entry.discovery = wanted.into())
    }

    /// Says whether the source of `vni` has checks that carry data. Its backends' TCP segments, UDP
    /// datagrams and long frames then go to the sockets too, or to the kernel if they do not fit.
    pub fn set_carries_data(&mut self, vni: Vni, carries_data: bool) -> Result<()> {
        self.change(vni, |entry| entry.carries_data = carries_data.into())
    }

    fn change(&mut self, vni: Vni, edit: impl FnOnce(&mut SourceEntry)) -> Result<()> {
        let old = *self.installed.get(&vni).ok_or(Error::NoSource(vni))?;
        let mut entry = old.entry;
        edit(&mut entry);
        match entry == old.entry {
            true => Ok(()),
            false => self.install(vni, old.key, entry),
        }
    }

    fn install(&mut self, vni: Vni, key: SourceKey, entry: SourceEntry) -> Result<()> {
        let name = || format!("the source of VNI {vni}");
        table::write(&mut self.sources, key, entry, name)?;
        let backends = self.installed.get(&vni).map_or(0, |old| old.backends);
        let new = Installed {
            key,
            entry,
            backends,
        };
        let old = self.installed.insert(vni, new);
        // What is owed at one rate means nothing at another.
        if old.is_none_or(|old| old.entry.cost != entry.cost) {
            let state = self.shared.state(entry.index);
            state.full_at.store(0, Relaxed);
            state.discovery_full_at.store(0, Relaxed);
        }
        self.mark_ending(key.mac_ending(), true);
        for left in old.iter().flat_map(Installed::keys) {
            if !new.keys().any(|kept| kept == left) {
                table::remove(&mut self.sources, &left)?;
                self.review_ending(left.mac_ending());
            }
        }
        for group in new.keys().skip(1) {
            table::write(&mut self.sources, group, entry, name)?;
            self.mark_ending(group.mac_ending(), true);
        }
        Ok(())
    }

    pub fn has_source(&self, vni: Vni) -> bool {
        self.installed.contains_key(&vni)
    }

    /// Removes the source of `vni`, if there is one, with its backends.
    pub fn remove_source(&mut self, vni: Vni) -> Result<()> {
        let Some(&source) = self.installed.get(&vni) else {
            return Ok(());
        };
        for key in source.keys() {
            table::remove(&mut self.sources, &key)?;
        }
        if source.backends > 0 {
            self.backends.remove_all_of(source.entry.index)?;
        }
        self.installed.remove(&vni);
        self.retired = self.retired + self.shared.vacate(source.entry.index);
        for key in source.keys() {
            self.review_ending(key.mac_ending());
        }
        Ok(())
    }

    /// Clears a bit of the pre-check unless another source needs it.
    fn review_ending(&self, ending: usize) {
        let mut keys = self.installed.values().flat_map(Installed::keys);
        self.mark_ending(ending, keys.any(|key| key.mac_ending() == ending));
    }

    fn mark_ending(&self, ending: usize, used: bool) {
        let (word, bit) = (
            &self.shared.globals().mac_endings[ending / 64],
            1 << (ending % 64),
        );
        match used {
            true => word.fetch_or(bit, Relaxed),
            false => word.fetch_and(!bit, Relaxed),
        };
    }

    /// Makes room for this many backends in all, so that `set_backend` need not do it in steps.
    pub fn reserve(&mut self, backends: usize) -> Result<()> {
        self.backends.reserve(backends)
    }

    /// Lets replies from `backend` through if they come from `mac`, which may be [`Mac::ANY`].
    pub fn set_backend(&mut self, vni: Vni, backend: SocketAddr, mac: Mac) -> Result<()> {
        let source = self.installed.get_mut(&vni).ok_or(Error::NoSource(vni))?;
        let is_new = self
            .backends
            .set(BackendKey::new(source.entry.index, backend), mac.0)?;
        source.backends += usize::from(is_new);
        Ok(())
    }

    /// Removes a backend, if it is there.
    pub fn remove_backend(&mut self, vni: Vni, backend: SocketAddr) -> Result<()> {
        if let Some(source) = self.installed.get_mut(&vni) {
            let removed = self
                .backends
                .remove(&BackendKey::new(source.entry.index, backend))?;
            source.backends = source.backends.saturating_sub(removed.into());
        }
        Ok(())
    }

    /// The counts of all sources, removed ones included.
    pub fn counters(&self) -> Counters {
        self.installed
            .values()
            .map(|source| self.shared.state(source.entry.index).counters())
            .fold(self.retired, |total, counters| total + counters)
    }

    pub fn source_counters(&self, vni: Vni) -> Option<Counters> {
        Some(
            self.shared
                .state(self.installed.get(&vni)?.entry.index)
                .counters(),
        )
    }

    pub fn last_rejected(&self, vni: Vni) -> Option<Rejected> {
        self.shared
            .state(self.installed.get(&vni)?.entry.index)
            .last_rejected()
    }

    pub fn intake(&self) -> Intake {
        Intake(Arc::clone(&self.shared))
    }
}

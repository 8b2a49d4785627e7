//! The filter's sources and their backends.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use evpulse_engine::{Mac, Source, Vni};

use super::layout::{BackendKey, MAX_SOURCES, SourceEntry, SourceKey};
use super::{Counters, FaultReader, Filter, Rejected, table};
use crate::error::{Error, Result};

const NANOS_PER_SECOND: u64 = 1_000_000_000;
const MIN_BURST: u64 = 1024;

/// A source that has an index.
pub struct Installed {
    key: SourceKey,
    index: u32,
    cost: u64,
    backends: usize,
}

impl SourceKey {
    /// The source's bit in the filter's pre-check.
    fn mac_ending(&self) -> usize {
        u16::from_be_bytes([self.mac[4], self.mac[5]]).into()
    }
}

impl Filter {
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
            .map(|old| old.index)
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
        };
        let written = table::write(&mut self.sources, key, entry, || {
            format!("the source of VNI {vni}")
        });
        if written.is_err() && old.is_none() {
            self.shared.vacate(index);
        }
        written?;

        // What is owed at one rate means nothing at another.
        if old.is_none_or(|old| old.cost != cost) {
            self.shared.state(index).full_at.store(0, Relaxed);
        }
        let backends = old.map_or(0, |old| old.backends);
        let old = self.installed.insert(
            vni,
            Installed {
                key,
                index,
                cost,
                backends,
            },
        );
        self.mark_ending(key.mac_ending(), true);
        if let Some(old) = old.filter(|old| old.key != key) {
            table::remove(&mut self.sources, &old.key)?;
            self.review_ending(old.key.mac_ending());
        }
        Ok(())
    }

    pub fn has_source(&self, vni: Vni) -> bool {
        self.installed.contains_key(&vni)
    }

    /// Removes the source of `vni`, if there is one, with its backends.
    pub fn remove_source(&mut self, vni: Vni) -> Result<()> {
        let Some(&Installed {
            key,
            index,
            backends,
            ..
        }) = self.installed.get(&vni)
        else {
            return Ok(());
        };
        table::remove(&mut self.sources, &key)?;
        if backends > 0 {
            self.backends.remove_all_of(index)?;
        }
        self.installed.remove(&vni);
        self.retired = self.retired + self.shared.vacate(index);
        self.review_ending(key.mac_ending());
        Ok(())
    }

    /// Clears a bit of the pre-check unless another source needs it.
    fn review_ending(&self, ending: usize) {
        let mut sources = self.installed.values();
        self.mark_ending(
            ending,
            sources.any(|source| source.key.mac_ending() == ending),
        );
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

    /// Lets replies from `backend` through if they come from `mac`.
    pub fn set_backend(&mut self, vni: Vni, backend: SocketAddr, mac: Mac) -> Result<()> {
        let source = self.installed.get_mut(&vni).ok_or(Error::NoSource(vni))?;
        let is_new = self
            .backends
            .set(BackendKey::new(source.index, backend), mac.0)?;
        source.backends += usize::from(is_new);
        Ok(())
    }

    /// Removes a backend, if it is there.
    pub fn remove_backend(&mut self, vni: Vni, backend: SocketAddr) -> Result<()> {
        if let Some(source) = self.installed.get_mut(&vni) {
            let removed = self
                .backends
                .remove(&BackendKey::new(source.index, backend))?;
            source.backends = source.backends.saturating_sub(removed.into());
        }
        Ok(())
    }

    /// The counts of all sources, removed ones included.
    pub fn counters(&self) -> Counters {
        self.installed
            .values()
            .map(|source| self.shared.state(source.index).counters())
            .fold(self.retired, |total, counters| total + counters)
    }

    pub fn source_counters(&self, vni: Vni) -> Option<Counters> {
        Some(
            self.shared
                .state(self.installed.get(&vni)?.index)
                .counters(),
        )
    }

    pub fn last_rejected(&self, vni: Vni) -> Option<Rejected> {
        self.shared
            .state(self.installed.get(&vni)?.index)
            .last_rejected()
    }

    pub fn faults(&self) -> FaultReader {
        FaultReader(Arc::clone(&self.shared))
    }
}

//! The filter's sources and their backends.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use evpulse_engine::{L3vni, Mac, ReplyFrom, Source, Vni};

use super::backends::Backends;
use super::counters::{Counters, Rejected};
use super::layout::{BackendKey, MAX_SOURCES, SourceEntry, SourceKey};
use super::shared::{Intake, Shared};
use super::sources::Sources;
use crate::error::{Error, Result};

const NANOS_PER_SECOND: u64 = 1_000_000_000;
const MIN_BURST: u64 = 1024;

/// A source that has an index.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Installed {
    /// Of the bridged frames to its own MAC.
    key: SourceKey,
    entry: SourceEntry,
    routed: Option<L3vni>,
    backends: usize,
}

impl Installed {
    /// All that it has in the table of sources.
    fn rows(&self) -> Vec<(SourceKey, SourceEntry)> {
        let routed_entry = SourceEntry {
            discovery: 0,
            routed: 1,
            ..self.entry
        };
        let bridged = self.bridged_keys().into_iter().map(|key| (key, self.entry));
        let routed = self.routed_keys().map(|key| (key, routed_entry));
        bridged.chain(routed).collect()
    }

    /// Its own key, then those of the groups in which it is asked for and defended: everyone, its
    /// solicited-node group and all nodes (RFC 2464 7, RFC 4291 2.7.1).
    fn bridged_keys(&self) -> Vec<SourceKey> {
        if self.routed.is_some_and(|it| it.vni.get() == self.key.vni) {
            return Vec::new();
        }
        let SourceEntry { ipv4, ipv6, .. } = self.entry;
        let [.., a, b, c] = ipv6;
        let groups = [
            (ipv4 != [0; 4]).then_some(Mac::BROADCAST.0),
            (ipv6 != [0; 16]).then_some([0x33, 0x33, 0xff, a, b, c]),
            (ipv6 != [0; 16]).then_some([0x33, 0x33, 0, 0, 0, 1]),
        ];
        let groups = groups.into_iter().flatten();
        let groups = groups.filter(|_| self.entry.discovery != 0);
        let macs = std::iter::once(self.key.mac).chain(groups);
        macs.map(|mac| SourceKey { mac, ..self.key }).collect()
    }

    /// One for each of its addresses, if it has an L3VNI.
    fn routed_keys(&self) -> impl Iterator<Item = SourceKey> {
        let addresses: [IpAddr; 2] = [self.entry.ipv4.into(), self.entry.ipv6.into()];
        let addresses = addresses.into_iter().filter(|ip| !ip.is_unspecified());
        addresses.filter_map(|ip| {
            let it = self.routed?;
            Some(SourceKey::routed(it.vni, it.udp_port, it.router_mac, ip))
        })
    }
}

/// No change waits for the kernel's network lock.
pub struct Entries {
    pub(super) installed: BTreeMap<Vni, Installed>,
    pub(super) sources: Sources,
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
        let old = self.installed.get(&vni).copied();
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
            routed: 0,
        };
        let new = Installed {
            key: SourceKey::bridged(vni, udp_port, source.mac),
            entry,
            routed: old.and_then(|old| old.routed),
            backends: old.map_or(0, |old| old.backends),
        };
        let written = self.install(vni, new);
        if written.is_err() && old.is_none() {
            self.remove_source(vni)?;
        }
        written
    }

    /// Says how routed replies reach the source of `vni`, if they do. With `vni` itself as its
    /// L3VNI, it takes no bridged ones.
    pub fn set_routed(&mut self, vni: Vni, routed: Option<L3vni>) -> Result<()> {
        self.change(vni, |source| source.routed = routed)
    }

    /// Says whether ARP and neighbour discovery for the source of `vni` go to the sockets too.
    pub fn set_discovery(&mut self, vni: Vni, wanted: bool) -> Result<()> {
        self.change(vni, |source| source.entry.discovery = wanted.into())
    }

    /// Says whether the source of `vni` has checks that carry data. Its backends' TCP segments, UDP
    /// datagrams and long frames then go to the sockets too, or to the kernel if they do not fit.
    pub fn set_carries_data(&mut self, vni: Vni, carries_data: bool) -> Result<()> {
        self.change(vni, |source| {
            source.entry.carries_data = carries_data.into()
        })
    }

    fn change(&mut self, vni: Vni, edit: impl FnOnce(&mut Installed)) -> Result<()> {
        let old = *self.installed.get(&vni).ok_or(Error::NoSource(vni))?;
        let mut new = old;
        edit(&mut new);
        match new == old {
            true => Ok(()),
            false => self.install(vni, new),
        }
    }

    fn install(&mut self, vni: Vni, new: Installed) -> Result<()> {
        self.check_addresses_are_free(&new)?;
        let (old, rows) = (self.installed.get(&vni).copied(), new.rows());
        for (left, _) in old.iter().flat_map(Installed::rows) {
            if !rows.iter().any(|&(kept, _)| kept == left) {
                self.sources.remove(&left)?;
            }
        }
        // Before the writes, so that all of them can be undone if one fails.
        self.installed.insert(vni, new);
        for (key, entry) in rows {
            (self.sources).set(key, entry, || format!("the source of VNI {vni}"))?;
        }
        // What is owed at one rate means nothing at another.
        if old.is_none_or(|old| old.entry.cost != new.entry.cost) {
            let state = self.shared.state(new.entry.index);
            state.full_at.store(0, Relaxed);
            state.discovery_full_at.store(0, Relaxed);
        }
        Ok(())
    }

    /// A reload can give a tenant an address that another one of its L3VNI has yet to give up.
    fn check_addresses_are_free(&self, source: &Installed) -> Result<()> {
        let is_another = |holder: SourceEntry| holder.index != source.entry.index;
        let mut keys = source.routed_keys();
        let taken = keys.find(|key| self.sources.get(key).is_some_and(is_another));
        match taken
            .and_then(|key| key.routed_address())
            .zip(source.routed)
        {
            Some((address, L3vni { vni: l3vni, .. })) => {
                Err(Error::AddressTaken { address, l3vni })
            }
            None => Ok(()),
        }
    }

    pub fn has_source(&self, vni: Vni) -> bool {
        self.installed.contains_key(&vni)
    }

    /// Removes the source of `vni`, if there is one, with its backends.
    pub fn remove_source(&mut self, vni: Vni) -> Result<()> {
        let Some(&source) = self.installed.get(&vni) else {
            return Ok(());
        };
        for (key, _) in source.rows() {
            self.sources.remove(&key)?;
        }
        if source.backends > 0 {
            self.backends.remove_all_of(source.entry.index)?;
        }
        self.installed.remove(&vni);
        self.retired = self.retired + self.shared.vacate(source.entry.index);
        Ok(())
    }

    /// Makes room for this many backends in all, so that `set_backend` need not do it in steps.
    pub fn reserve(&mut self, backends: usize) -> Result<()> {
        self.backends.reserve(backends)
    }

    /// Lets replies from `backend` through if they come as `from` says.
    pub fn set_backend(&mut self, vni: Vni, backend: SocketAddr, from: &ReplyFrom) -> Result<()> {
        let source = self.installed.get_mut(&vni).ok_or(Error::NoSource(vni))?;
        let is_new = self
            .backends
            .set(BackendKey::new(source.entry.index, backend), from)?;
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

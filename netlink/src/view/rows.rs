//! One VNI's FDB rows and neighbours.
//!
//! They are kept in B-trees, which grow without the pause of a rehash and shrink again. Each row
//! has a `suspect` mark: a dump sets it, an event or a dumped row clears it, and the rest are removed.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;
use std::num::NonZeroU32;

use evpulse_engine::{Mac, Vteps};

use super::nexthops::{Nexthops, is_vtep};
use super::targets::{TargetId, Targets};
use crate::wire::Entry;

/// Names a row within its VNI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    /// The bridge's (`master`) row.
    Bridged(Mac),
    /// The VXLAN device's (`self`) row.
    Tunnelled(Mac),
    Flood(IpAddr),
    Neighbour(IpAddr),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Binding {
    #[default]
    Learnt,
    /// Static and sticky, as a source's row is.
    Pinned,
    /// The address of the bridge or of a port, whose frames go to this host.
    Own,
}

impl Binding {
    pub fn of(row: &Entry) -> Self {
        match () {
            () if row.is_permanent() && !row.is_external() => Self::Own,
            () if row.is_static() && row.is_sticky() => Self::Pinned,
            () => Self::Learnt,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct MacRows {
    pub port: Option<NonZeroU32>,
    pub binding: Binding,
    pub target: Option<TargetId>,
    /// The `self` row came after the `master` row, so it is no leftover of a move to this host.
    pub contested: bool,
    bridged_suspect: bool,
    tunnelled_suspect: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The kernel's own ARP or ND.
    Learnt,
    /// A routing daemon, or `nud noarp`.
    Installed,
    Permanent,
    /// Permanent, with our mark.
    Marked,
}

impl Origin {
    pub fn of(entry: &Entry) -> Self {
        match () {
            () if entry.is_marked() => Self::Marked,
            () if entry.is_external() || entry.is_static() => Self::Installed,
            () if entry.is_permanent() => Self::Permanent,
            () => Self::Learnt,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Neighbour {
    pub mac: Mac,
    pub origin: Origin,
    suspect: bool,
}

impl Neighbour {
    fn after(known: Option<&Self>, entry: &Entry) -> Option<Self> {
        let mac = entry.resolved()?;
        // We never change the MAC of an entry. Whoever did has taken it over, mark and all.
        let taken_over = known.is_some_and(|known| match known.origin {
            Origin::Marked => known.mac != mac,
            Origin::Permanent => true,
            Origin::Learnt | Origin::Installed => false,
        });
        let origin = match Origin::of(entry) {
            Origin::Marked if taken_over => Origin::Permanent,
            origin => origin,
        };
        Some(Self {
            mac,
            origin,
            suspect: false,
        })
    }
}

#[derive(Default)]
pub(super) struct Rows {
    pub macs: BTreeMap<Mac, MacRows>,
    pub neighbours: BTreeMap<IpAddr, Neighbour>,
    pub targets: Targets,
    /// Each VTEP with its `suspect` mark.
    flood: BTreeMap<IpAddr, bool>,
    /// Whether the rows of a deleted nexthop are still to be removed.
    has_retired: bool,
}

impl Rows {
    /// Stores a row, or with `None` removes it. Returns whether that changed anything.
    pub fn put(&mut self, key: Key, entry: Option<&Entry>, nexthops: &Nexthops) -> bool {
        match key {
            Key::Bridged(mac) => self.edit_mac(mac, |rows, _| {
                let port = entry.and_then(|row| NonZeroU32::new(row.device));
                let binding = entry.map(Binding::of).unwrap_or_default();
                let changed = (rows.port, rows.binding) != (port, binding);
                (rows.port, rows.binding, rows.bridged_suspect) = (port, binding, false);
                rows.contested &= !changed;
                changed
            }),
            Key::Tunnelled(mac) => self.edit_mac(mac, |rows, targets| {
                let new = entry.and_then(Entry::target);
                let new = new.map(|target| targets.acquire(target, nexthops));
                let old = mem::replace(&mut rows.target, new);
                old.into_iter().for_each(|old| targets.release(old));
                rows.tunnelled_suspect = false;
                old != new
            }),
            Key::Flood(vtep) => match entry.filter(|_| is_vtep(&vtep)) {
                Some(_) => self.flood.insert(vtep, false).is_none(),
                None => self.flood.remove(&vtep).is_some(),
            },
            Key::Neighbour(ip) => {
                let known = self.neighbours.get(&ip);
                let new = entry.and_then(|entry| Neighbour::after(known, entry));
                let old = match new {
                    Some(new) => self.neighbours.insert(ip, new),
                    None => self.neighbours.remove(&ip),
                };
                let content = |row: Neighbour| (row.mac, row.origin);
                old.map(content) != new.map(content)
            }
        }
    }

    fn edit_mac(
        &mut self,
        mac: Mac,
        edit: impl FnOnce(&mut MacRows, &mut Targets) -> bool,
    ) -> bool {
        let rows = self.macs.entry(mac).or_default();
        let changed = edit(rows, &mut self.targets);
        if rows.port.is_none() && rows.target.is_none() {
            self.macs.remove(&mac);
        }
        changed
    }

    pub fn contest(&mut self, mac: Mac) {
        if let Some(rows) = self.macs.get_mut(&mac) {
            rows.contested = true;
        }
    }

    /// `None` if there is no such row.
    pub fn is_suspect(&self, key: Key) -> Option<bool> {
        match key {
            Key::Bridged(mac) => {
                let rows = self.macs.get(&mac)?;
                rows.port.map(|_| rows.bridged_suspect)
            }
            Key::Tunnelled(mac) => {
                let rows = self.macs.get(&mac)?;
                rows.target.map(|_| rows.tunnelled_suspect)
            }
            Key::Flood(vtep) => self.flood.get(&vtep).copied(),
            Key::Neighbour(ip) => Some(self.neighbours.get(&ip)?.suspect),
        }
    }

    pub fn suspect_all(&mut self) {
        for rows in self.macs.values_mut() {
            rows.bridged_suspect = rows.port.is_some();
            rows.tunnelled_suspect = rows.target.is_some();
        }
        let neighbours = self.neighbours.values_mut().map(|row| &mut row.suspect);
        for suspect in neighbours.chain(self.flood.values_mut()) {
            *suspect = true;
        }
    }

    pub fn suspects(&self, mut each: impl FnMut(Key)) {
        for (&mac, rows) in &self.macs {
            if rows.bridged_suspect {
                each(Key::Bridged(mac));
            }
            if rows.tunnelled_suspect {
                each(Key::Tunnelled(mac));
            }
        }
        let neighbours = self.neighbours.iter().filter(|(_, row)| row.suspect);
        neighbours.for_each(|(&ip, _)| each(Key::Neighbour(ip)));
        let flood = self.flood.iter().filter(|(_, suspect)| **suspect);
        flood.for_each(|(&vtep, _)| each(Key::Flood(vtep)));
    }

    /// Deleting a nexthop deletes the rows that name it, and the kernel announces none of them.
    pub fn retire(&mut self, nexthop: u32) {
        self.has_retired |= self.targets.retire(nexthop).is_some();
    }

    /// Catches up with the nexthops in one scan, however many changed. Returns the MACs affected.
    pub fn follow(&mut self, nexthops: &Nexthops) -> Vec<Mac> {
        let changed: BTreeSet<TargetId> = self.targets.refresh(nexthops);
        let has_retired = mem::take(&mut self.has_retired);
        if changed.is_empty() && !has_retired {
            return Vec::new();
        }
        let (mut affected, mut gone) = (Vec::new(), Vec::new());
        for (&mac, rows) in &self.macs {
            match rows.target {
                Some(id) if has_retired && self.targets.is_retired(id) => gone.push(mac),
                Some(id) if changed.contains(&id) => affected.push(mac),
                _ => {}
            }
        }
        for &mac in &gone {
            self.put(Key::Tunnelled(mac), None, nexthops);
        }
        affected.append(&mut gone);
        affected
    }

    pub fn flood_list(&self) -> Vteps {
        self.flood.keys().copied().collect()
    }

    pub fn known_vteps(&self) -> Vteps {
        let flood = self.flood.keys().copied();
        flood.chain(self.targets.vteps()).collect()
    }
}

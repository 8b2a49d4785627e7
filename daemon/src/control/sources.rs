//! Every tenant's source, and which of them needs attention next.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use evpulse_engine::{FabricChange, Mac, Time, Vni};
use evpulse_netlink::View;

use super::desired::Wanted;
use super::source::{Parts, Source};
use crate::clock;
use crate::status::SourceState;

#[derive(Default)]
pub struct Sources {
    sources: BTreeMap<Vni, Source>,
    /// When each wants its next step. Without it, a step for every source would cost their square.
    agenda: BTreeSet<(Time, Vni)>,
    /// Netlink events were lost, so what the view lacks may not be missing.
    suspect: bool,
}

impl Sources {
    /// A port of ours that is not wanted was left by an earlier run, and is removed like any other.
    pub fn configure(&mut self, mut wanted: BTreeMap<Vni, Wanted>, view: &View) {
        for vni in wanted.keys().copied().chain(view.ports()) {
            self.sources.entry(vni).or_insert_with(|| Source::new(vni));
        }
        for vni in self.vnis() {
            self.change(vni, |source| source.want(wanted.remove(&vni)));
        }
    }

    /// Changes the tenant's source, if it has one, and keeps the agenda true to it.
    fn change(&mut self, vni: Vni, change: impl FnOnce(&mut Source)) {
        if let Some(source) = self.sources.get_mut(&vni) {
            if let Some(wake) = source.wake() {
                self.agenda.remove(&(wake, vni));
            }
            change(source);
            self.agenda.extend(source.wake().map(|wake| (wake, vni)));
        }
    }

    pub fn vnis(&self) -> Vec<Vni> {
        self.sources.keys().copied().collect()
    }

    pub fn state(&self, vni: Vni) -> Option<(SourceState, Option<String>)> {
        self.sources.get(&vni)?.state()
    }

    pub fn notice(&mut self, change: &FabricChange) {
        let (vni, mac, ip) = match *change {
            FabricChange::Devices(vni) | FabricChange::Vteps(vni) => (vni, None, None),
            FabricChange::Mac(vni, mac) => (vni, Some(mac), None),
            FabricChange::Neighbour(vni, ip) => (vni, None, Some(ip)),
            FabricChange::Lost | FabricChange::Resynced => {
                self.suspect = *change == FabricChange::Lost;
                return self.touch_all();
            }
            FabricChange::Underlay => return,
        };
        self.change(vni, |source| {
            let ours = source.wanted().is_some_and(|Wanted { source, .. }| {
                mac.is_none_or(|mac| mac == source.mac) && ip.is_none_or(|ip| source.has(ip))
            });
            if ours {
                source.touch();
            }
        });
    }

    pub fn touch_all(&mut self) {
        for vni in self.vnis() {
            self.change(vni, Source::touch);
        }
    }

    /// The prober heard `mac` claim the source's address `ip`, or speak with the source's MAC.
    pub fn rival(&mut self, vni: Vni, ip: Option<IpAddr>, mac: Mac) {
        let holder = match ip {
            Some(ip) => format!("{ip} belongs to {mac}, which claims it"),
            None => format!("another host is using {mac}"),
        };
        self.change(vni, |source| source.rival(holder));
    }

    /// The filter could not take one of the tenant's backends.
    pub fn fail(&mut self, vni: Vni, error: &anyhow::Error, parts: &mut Parts<'_>) {
        self.change(vni, |source| source.fail(error, parts));
    }

    /// Stops probing at once, in one tenant or in all, and withdraws nothing.
    pub fn pause(&mut self, only: Option<Vni>, parts: &mut Parts<'_>) {
        for vni in only.map_or_else(|| self.vnis(), |only| vec![only]) {
            self.change(vni, |source| {
                source.stand_down(parts);
                source.touch();
            });
        }
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.agenda.first().map(|&(wake, _)| wake)
    }

    /// Advances the source that has waited longest, if any is due.
    pub async fn step(&mut self, parts: &mut Parts<'_>) -> bool {
        let Some(&(wake, vni)) = self.agenda.first().filter(|it| it.0 <= clock::now()) else {
            return false;
        };
        self.agenda.remove(&(wake, vni));
        if let Some(source) = self.sources.get_mut(&vni) {
            source.step(self.suspect, parts).await;
            self.agenda.extend(source.wake().map(|wake| (wake, vni)));
            if source.is_gone() {
                self.sources.remove(&vni);
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_is_on_the_agenda_once_however_often_it_is_touched() {
        let mut sources = Sources::default();
        let vnis = [2, 1].map(|vni| Vni::new(vni).unwrap());
        sources
            .sources
            .extend(vnis.map(|vni| (vni, Source::new(vni))));
        assert_eq!(sources.next_wake(), None);
        sources.change(vnis[0], Source::touch);
        let first = sources.sources[&vnis[0]].wake();
        sources.touch_all();
        sources.touch_all();
        assert_eq!((sources.next_wake(), sources.agenda.len()), (first, 2));
    }
}

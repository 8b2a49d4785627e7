//! Every tenant's source, and which of them needs attention next.

use std::collections::BTreeMap;
use std::net::IpAddr;

use evpulse_engine::{Mac, Time, Vni};
use evpulse_netlink::{Change, View};

use super::desired::Wanted;
use super::source::{Parts, Source};
use crate::clock;
use crate::status::SourceState;

#[derive(Default)]
pub struct Sources {
    sources: BTreeMap<Vni, Source>,
    /// Netlink events were lost, so what the view lacks may not be missing.
    suspect: bool,
}

impl Sources {
    /// A port of ours that is not wanted was left by an earlier run, and is removed like any other.
    pub fn configure(&mut self, mut wanted: BTreeMap<Vni, Wanted>, view: &View) {
        for vni in wanted.keys().copied().chain(view.ports()) {
            self.sources.entry(vni).or_insert_with(|| Source::new(vni));
        }
        for (vni, source) in &mut self.sources {
            source.want(wanted.remove(vni));
        }
    }

    pub fn vnis(&self) -> Vec<Vni> {
        self.sources.keys().copied().collect()
    }

    pub fn state(&self, vni: Vni) -> Option<(SourceState, Option<String>)> {
        self.sources.get(&vni)?.state()
    }

    pub fn notice(&mut self, change: &Change) {
        let (vni, mac, ip) = match *change {
            Change::Segment(vni) | Change::Vteps(vni) => (vni, None, None),
            Change::Mac(vni, mac) => (vni, Some(mac), None),
            Change::Neighbour(vni, ip) => (vni, None, Some(ip)),
            Change::Lost | Change::Resynced => {
                self.suspect = *change == Change::Lost;
                return self.touch_all();
            }
            Change::Underlay => return,
        };
        if let Some(source) = self.sources.get_mut(&vni) {
            let ours = source.wanted().is_some_and(|Wanted { source, .. }| {
                mac.is_none_or(|mac| mac == source.mac) && ip.is_none_or(|ip| source.has(ip))
            });
            if ours {
                source.touch();
            }
        }
    }

    pub fn touch_all(&mut self) {
        self.sources.values_mut().for_each(Source::touch);
    }

    /// The prober heard `mac` speak from the source's address `ip`, or with the source's MAC.
    pub fn rival(&mut self, vni: Vni, ip: Option<IpAddr>, mac: Mac) {
        if let Some(source) = self.sources.get_mut(&vni) {
            source.rival(match ip {
                Some(ip) => format!("{ip} belongs to {mac}, which answers for it"),
                None => format!("another host is using {mac}"),
            });
        }
    }

    /// The filter could not take one of the tenant's backends.
    pub fn fail(&mut self, vni: Vni, error: &anyhow::Error, parts: &mut Parts<'_>) {
        if let Some(source) = self.sources.get_mut(&vni) {
            source.fail(error, parts);
        }
    }

    /// Stops probing at once, in one tenant or in all, and withdraws nothing.
    pub fn pause(&mut self, only: Option<Vni>, parts: &mut Parts<'_>) {
        let sources = self.sources.iter_mut();
        for (_, source) in sources.filter(|(vni, _)| only.is_none_or(|only| only == **vni)) {
            source.stand_down(parts);
            source.touch();
        }
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.sources.values().filter_map(Source::wake).min()
    }

    /// Advances the source that has waited longest, if any is due.
    pub async fn step(&mut self, parts: &mut Parts<'_>) -> bool {
        let now = clock::now();
        let due = self.sources.iter();
        let due = due.filter_map(|(&vni, source)| Some((source.wake()?, vni)));
        let Some((_, vni)) = due.min().filter(|&(wake, _)| wake <= now) else {
            return false;
        };
        if let Some(source) = self.sources.get_mut(&vni) {
            source.step(self.suspect, parts).await;
            if source.is_gone() {
                self.sources.remove(&vni);
            }
        }
        true
    }
}

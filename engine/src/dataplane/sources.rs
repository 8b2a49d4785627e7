//! Every tenant's source, and which of them takes a step next.

use std::collections::{BTreeMap, BTreeSet};

use super::WantedSource;
use super::source::{Context, TenantSource};
use crate::{FabricChange, FabricView, Prefix, Time, Vni};

/// Sources that step in one turn, so that thousands starting at once delay no result.
const STEPS_PER_TURN: usize = 64;

pub(super) struct Sources {
    sources: BTreeMap<Vni, TenantSource>,
    /// When each wants its next step. Without it, a step for every source would cost their square.
    schedule: BTreeSet<(Time, Vni)>,
    /// Netlink events were lost, so what the view lacks may not be missing.
    suspect: bool,
}

impl Sources {
    pub fn new(inherited: Vec<Vni>, now: Time) -> Self {
        let mut sources = Self {
            sources: BTreeMap::new(),
            schedule: BTreeSet::new(),
            suspect: false,
        };
        for vni in inherited {
            sources.sources.insert(vni, TenantSource::new(vni));
        }
        sources.wake_all(now);
        sources
    }

    pub fn want(&mut self, vni: Vni, wanted: Option<WantedSource>, now: Time) {
        if wanted.is_some() {
            (self.sources.entry(vni)).or_insert_with(|| TenantSource::new(vni));
        }
        self.update(vni, |source| source.want(wanted, now));
    }

    /// Changes the VNI's source, if it has one, and keeps the schedule true to it.
    pub fn update(&mut self, vni: Vni, change: impl FnOnce(&mut TenantSource)) {
        let Some(source) = self.sources.get_mut(&vni) else {
            return;
        };
        if let Some(wake) = source.next_wake() {
            self.schedule.remove(&(wake, vni));
        }
        change(source);
        (self.schedule).extend(source.next_wake().map(|wake| (wake, vni)));
        if source.is_gone() {
            self.sources.remove(&vni);
        }
    }

    pub fn vnis(&self) -> Vec<Vni> {
        self.sources.keys().copied().collect()
    }

    pub fn get(&self, vni: Vni) -> Option<&TenantSource> {
        self.sources.get(&vni)
    }

    pub fn fabric_changed(&mut self, change: FabricChange, now: Time) {
        let (vni, mac, prefix) = match change {
            FabricChange::Devices(vni) | FabricChange::Vteps(vni) => (vni, None, None),
            FabricChange::Mac(vni, mac) => (vni, Some(mac), None),
            FabricChange::Neighbour(vni, ip) => (vni, None, Some(Prefix::host(ip))),
            FabricChange::Route(vni, prefix) => (vni, None, Some(prefix)),
            FabricChange::Lost | FabricChange::Resynced => {
                self.suspect = change == FabricChange::Lost;
                return self.wake_all(now);
            }
            FabricChange::Underlay => return,
        };
        let wanted = self.get(vni).and_then(TenantSource::wanted);
        if wanted.is_some_and(|WantedSource { source, .. }| {
            mac.is_none_or(|mac| mac == source.mac)
                && prefix.is_none_or(|prefix| source.ips().any(|ip| prefix.contains(ip)))
        }) {
            self.update(vni, |source| source.wake(now));
        }
    }

    pub fn wake_all(&mut self, now: Time) {
        for vni in self.vnis() {
            self.update(vni, |source| source.wake(now));
        }
    }

    /// Stops the tenant's probes at once, and withdraws nothing.
    pub fn pause(&mut self, vni: Vni, context: &mut Context<'_>) {
        self.update(vni, |source| {
            source.stand_down(context);
            source.wake(context.now);
        });
    }

    pub fn pause_all(&mut self, context: &mut Context<'_>) {
        for vni in self.vnis() {
            self.pause(vni, context);
        }
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.schedule.first().map(|&(wake, _)| wake)
    }

    /// Gives one step to each of the sources that have been due longest. True if there were any.
    pub fn step(&mut self, fabric: &impl FabricView, context: &mut Context<'_>) -> bool {
        let due = self.schedule.iter().take_while(|it| it.0 <= context.now);
        let due: Vec<_> = due.take(STEPS_PER_TURN).map(|it| it.1).collect();
        let suspect = self.suspect;
        for &vni in &due {
            self.update(vni, |source| source.step(suspect, fabric, context));
        }
        !due.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_source_is_scheduled_once_however_often_it_is_woken() {
        let vnis = [2, 1].map(|vni| Vni::new(vni).unwrap());
        let mut sources = Sources::new(vnis.into(), Time::ZERO);
        sources.wake_all(Time::ZERO + Duration::from_secs(1));
        sources.wake_all(Time::ZERO + Duration::from_secs(2));
        let schedule = (sources.next_wake(), sources.schedule.len());
        assert_eq!(schedule, (Some(Time::ZERO), 2));
    }
}

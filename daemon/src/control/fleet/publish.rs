//! What outputs are given in a fleet.

use evpulse_engine::selection::Selection;
use evpulse_engine::{Reason, Time};

use super::{Control, Member};
use crate::clock;
use crate::config::fleet::Follow;
use crate::fleet::Ruling;
use crate::output::{Mandate, Snapshot};

impl Member {
    /// The fleet's ruling on the running pool at `place`.
    pub(super) fn ruling(&self, place: usize) -> Option<&Ruling> {
        let name = self.plan.names.get(place)?.as_ref()?;
        self.view.rulings.get(name).map(|ruling| &**ruling)
    }
}

fn with_lease(mut selection: Selection, lease: Option<Time>) -> Selection {
    (selection.v4.lease, selection.v6.lease) = (lease, lease);
    selection
}

impl Control {
    pub(super) fn follows_fleet(&self) -> bool {
        let fleet = self.config.fleet.as_ref();
        fleet.is_some_and(|fleet| fleet.local_outputs == Follow::Fleet)
    }

    /// The ruling that local outputs take for the running pool at `place`, in place of this host's
    /// own view. They fall back to that wherever the fleet has nothing to say.
    pub(super) fn followed(&self, place: usize, now: Time) -> Option<&Ruling> {
        let member = self.member.as_ref().filter(|it| !it.stopping)?;
        let ruling = member.ruling(place)?;
        let (ours, theirs) = (&self.config.pools[place], &ruling.entry.definition.pool);
        let mut members = ruling.selection.members.iter();
        let followed = self.follows_fleet()
            && member.view.is_member(now)
            && (&ours.backends, ours.when_empty) == (&theirs.backends, theirs.when_empty)
            && ours.when_stale == theirs.when_stale
            && members.all(|it| it.reason != Reason::Pending);
        followed.then_some(ruling)
    }

    /// For local outputs, from the health table's selection for each running pool.
    pub(in crate::control) fn local_snapshot(&self, own: &[Selection]) -> Option<Snapshot> {
        let (config, places) = self.member.as_ref()?.plan.local.as_ref()?;
        let now = clock::now();
        let pools = places.iter().map(|&place| match self.followed(place, now) {
            Some(ruling) => {
                // Each renewal of the fleet's lease renews this one, so it must outlast those.
                let life = self.config.fleet.as_ref().map(|fleet| now + fleet.lease);
                let checked = ruling.entry.definition.pool.check.is_some();
                with_lease(ruling.selection.clone(), life.filter(|_| checked))
            }
            None => own[place].clone(),
        });
        Some(Snapshot {
            config: config.clone(),
            pools: pools.collect(),
            mandate: Mandate::Alone,
        })
    }

    /// With `lapsing`, an output that no other host can take over is handed to `when_stale`.
    pub(in crate::control) fn publish_shared(&self, lapsing: bool) {
        let Some(member) = &self.member else {
            return;
        };
        let (Some(config), view) = (&member.plan.shared, &member.view) else {
            return;
        };
        self.publisher.publish_shared(|output| {
            let mut others = view.hosts.iter().filter(|it| *it.0 != config.name);
            let lapsing = lapsing && !others.any(|it| it.1.outputs.contains(output));
            let pools = view.rulings.values().map(|ruling| {
                let checked = ruling.entry.definition.pool.check.is_some();
                let lease = (lapsing && checked).then_some(Time::ZERO);
                with_lease(ruling.selection.clone(), lease)
            });
            let mandate = match member.stopping && !lapsing {
                true => Mandate::Standby,
                false => view.mandate(&config.name, output),
            };
            Snapshot {
                config: config.clone(),
                pools: pools.collect(),
                mandate,
            }
        });
    }

    /// From now on, local outputs have this host's own view, and shared ones their last word.
    pub(in crate::control) fn stand_down(&mut self, retain: bool) {
        if let Some(member) = &mut self.member {
            member.stopping = true;
        }
        self.publish_shared(!retain);
    }
}

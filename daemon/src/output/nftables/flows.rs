//! Ending the UDP flows whose backend is gone.
//!
//! A TCP connection to a dead backend fails, and its client makes another. A UDP flow lasts for as
//! long as its client keeps sending, so it would stay with that backend for ever.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use evpulse_engine::selection::{Standing, Target};
use evpulse_engine::{Family, Reason, State, Time};

use super::conntrack;
use super::layout::{Endpoint, Layout, Service};
use crate::clock;
use crate::config::{Config, Protocol};
use crate::output::Snapshot;

/// A sweep reads every UDP flow of the host, and sweeps take about 1 part in this of our time.
const SWEEP_SHARE: u32 = 10;
/// A flow that began during a commit may be entered after the sweep, so a second one follows.
const SECOND_SWEEP: Duration = Duration::from_millis(500);

/// The backends that may keep a service's flows, and what that follows from.
struct Keepers {
    backends: HashSet<SocketAddr>,
    config: Arc<Config>,
    members: Arc<[Standing]>,
    serving: Arc<[Target]>,
}

impl Keepers {
    /// Those that are served, and those that may be well: drained, or without a verdict.
    fn of(service: &Service, snapshot: &Snapshot, now: Time) -> Self {
        let members = snapshot.pools[service.pool].members.clone();
        let serving = service.choice(snapshot).at(now).clone();
        let gone =
            |it: &Standing| it.reason.state() == State::Down || it.reason == Reason::Disabled;
        let listed = snapshot.config.pools[service.pool]
            .backends
            .iter()
            .enumerate();
        let listed = listed.filter(|&(place, _)| !members.get(place).is_some_and(gone));
        let served = serving.iter().map(|target| target.address);
        Self {
            backends: listed.map(|(_, it)| it.address).chain(served).collect(),
            config: snapshot.config.clone(),
            members,
            serving,
        }
    }

    fn is_current(&self, service: &Service, snapshot: &Snapshot, now: Time) -> bool {
        Arc::ptr_eq(&self.config, &snapshot.config)
            && Arc::ptr_eq(&self.members, &snapshot.pools[service.pool].members)
            && self.serving == *service.choice(snapshot).at(now)
    }
}

#[derive(Default)]
pub struct Flows {
    /// By the service's place in the layout.
    keepers: HashMap<usize, Keepers>,
    /// How many sweeps are owed.
    owed: u8,
    last_sweep: Time,
    rests_until: Time,
}

impl Flows {
    /// Call it when the kernel has `snapshot`, so that a flow which starts again goes elsewhere.
    pub fn follow(&mut self, layout: &Layout, snapshot: &Snapshot) -> Result<()> {
        let now = clock::now();
        let services = layout.services.iter().enumerate();
        for (place, service) in services.filter(|(_, it)| it.group.protocol == Protocol::Udp) {
            let old = self.keepers.get(&place);
            if old.is_some_and(|old| old.is_current(service, snapshot, now)) {
                continue;
            }
            let new = Keepers::of(service, snapshot, now);
            if old.is_none_or(|old| !old.backends.is_subset(&new.backends)) {
                self.owed = 2;
            }
            self.keepers.insert(place, new);
        }
        let too_soon = self.owed == 1 && now < self.last_sweep + SECOND_SWEEP;
        if self.owed == 0 || too_soon || now < self.rests_until {
            return Ok(());
        }
        self.sweep(layout)
            .context("cannot end the UDP flows of backends that have left")?;
        (self.owed, self.last_sweep) = (self.owed - 1, now);
        self.rests_until = now + clock::now().since(now) * SWEEP_SHARE;
        Ok(())
    }

    /// This also ends flows that began before their frontend did, and so were never translated.
    fn sweep(&self, layout: &Layout) -> std::io::Result<()> {
        for family in Family::BOTH {
            let mut frontends = HashMap::<Endpoint, &Keepers>::new();
            for (&place, keepers) in &self.keepers {
                let service = &layout.services[place];
                if service.group.family == family {
                    frontends.extend(service.frontends.iter().map(|&it| (it, keepers)));
                }
            }
            if frontends.is_empty() {
                continue;
            }
            let flows = conntrack::delete_udp(family, |frontend, backend| {
                (frontends.get(&frontend)).is_some_and(|it| !it.backends.contains(&backend))
            })?;
            if flows > 0 {
                tracing::info!(flows, %family, "ended UDP flows whose backend has left");
            }
        }
        Ok(())
    }
}

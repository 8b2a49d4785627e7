//! What a host does about the drains of its whole fleet, beside obeying them: it has the editor store
//! them, and tells the fleet, once for each, that its last connection to the backend has gone.

use std::sync::Arc;
use std::time::Duration;

use evpulse_engine::Time;
use evpulse_engine::drains::DrainsByPool;
use evpulse_engine::fleet::FleetCommand;
use evpulse_engine::node::Node;
use evpulse_outputs::{Connections, Outputs};
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::fleet::FleetSession;
use crate::message::{Importer, Job, OUTPUT_TIMEOUT};

/// Between counts, while a drained backend has connections.
const RECOUNT_INTERVAL: Duration = Duration::from_secs(1);
/// A host's record must stay small enough for etcd, so it names no more than this many.
const MAX_IDLE_BACKENDS: usize = 2048;

#[derive(Default)]
pub struct FleetDrainWatch {
    /// `None` before the first step.
    known: Option<Arc<DrainsByPool>>,
    is_stored: bool,
    idle: DrainsByPool,
    /// The session that has been told of `idle`.
    told: Option<u64>,
    /// Some drain is not in `idle`.
    is_busy: bool,
    /// It is dropped unanswered if the outputs do not have the drains.
    count: Option<oneshot::Receiver<Arc<Connections>>>,
    next_count: Time,
}

impl FleetDrainWatch {
    /// Call it when the outputs have been given what the node has for them.
    pub fn step(
        &mut self,
        (node, outputs): (&Node, &Outputs),
        (fleet, importer): (&FleetSession, Option<&Importer>),
        now: Time,
    ) {
        let drains = node.fleet_drains();
        if !self
            .known
            .as_ref()
            .is_some_and(|it| Arc::ptr_eq(it, drains))
        {
            self.follow(drains);
        }
        if let Some(importer) = importer.filter(|_| !self.is_stored) {
            let job = Job::StoreFleetDrains(drains.clone());
            self.is_stored = importer.editor.try_send(job).is_ok();
        }
        match self.count.as_mut().map(oneshot::Receiver::try_recv) {
            Some(Err(TryRecvError::Empty)) => {}
            Some(outcome) => {
                (self.count, self.next_count) = (None, now + RECOUNT_INTERVAL);
                outcome.into_iter().for_each(|it| self.read(&it, node, now));
            }
            None if self.is_busy && self.next_count <= now => self.start_count(outputs),
            None => {}
        }
        if self.told.replace(fleet.number()) != Some(fleet.number()) {
            fleet.send(vec![FleetCommand::SetIdle(self.idle.clone())]);
        }
    }

    fn follow(&mut self, drains: &Arc<DrainsByPool>) {
        self.idle.retain(|pool, idle| {
            idle.retain(|it| drains.get(pool).is_some_and(|drained| drained.contains(it)));
            !idle.is_empty()
        });
        // A count that is under way began before the newest of these drains.
        *self = Self {
            known: Some(drains.clone()),
            is_busy: self.idle != **drains,
            idle: std::mem::take(&mut self.idle),
            ..Self::default()
        };
    }

    fn start_count(&mut self, outputs: &Outputs) {
        let Some(counter) = outputs.counter().cloned() else {
            return;
        };
        let (receipt, (reply, count)) = (outputs.receipt(), oneshot::channel());
        self.count = Some(count);
        tokio::spawn(async move {
            if receipt.pending(OUTPUT_TIMEOUT).await.is_empty() {
                let _ = reply.send(counter.after_change().await);
            }
        });
    }

    fn read(&mut self, count: &Connections, node: &Node, now: Time) {
        let is_whole = count.failures().next().is_none();
        let mut room = MAX_IDLE_BACKENDS - self.idle.values().map(|it| it.len()).sum::<usize>();
        for (pool, drained) in node.fleet_drains().iter() {
            for &backend in drained {
                // With no failure, a pool that has no figure is in no output of this host.
                let is_idle = count.of(pool, backend).map_or(is_whole, |it| it == 0)
                    && node.is_drained_locally(pool, backend, now) != Some(false);
                if is_idle && room > 0 && self.idle.entry(pool.clone()).or_default().insert(backend)
                {
                    (room, self.told) = (room - 1, None);
                }
            }
        }
        self.is_busy = room > 0 && self.idle != **node.fleet_drains();
    }
}

//! Steering HAProxy's servers through its runtime API.
//!
//! HAProxy is asked what it has before anything is changed, so a reload, a restart and a server
//! that leaves maintenance need no handling of their own.

pub mod runtime;
pub mod steering;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use evpulse_engine::Time;
use evpulse_engine::health_table::SavedSelection;

use self::steering::Steering;
use super::farewell::Farewell;
use super::inputs::Inputs;
use super::{Kind, Output, Snapshot};
use crate::clock;

pub(super) const KIND: Kind = Kind {
    name: "haproxy",
    shared: false,
    configured: |config| config.outputs.haproxy.is_some(),
    balances: |_| true,
    make: |_| Box::<Haproxy>::default(),
};

/// While the selection stays the same, HAProxy is surveyed no more often than this.
const REST: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Haproxy {
    socket: Option<PathBuf>,
    inputs: Option<Inputs>,
    steering: Steering,
    next_survey: Time,
    /// Why the last survey, or what followed from it, failed.
    failure: Option<String>,
    warnings: Vec<String>,
    farewell: Farewell,
}

impl Haproxy {
    fn steer(&mut self, socket: &Path) -> Result<()> {
        let survey = runtime::survey(socket)?;
        let plan = (self.steering).plan(&runtime::servers(&survey)?, clock::now());
        let refusals = runtime::apply(socket, &plan.changes)?;
        self.steering.settle();
        self.warnings = plan.warnings;
        self.warnings.extend(refusals);
        Ok(())
    }
}

impl Output for Haproxy {
    fn reconcile(&mut self, snapshot: &Snapshot) -> Result<()> {
        let settings = snapshot.config.outputs.haproxy.as_ref();
        let socket = &settings
            .context("the config has no [output.haproxy]")?
            .socket;
        let now = clock::now();
        let inputs = Some(Inputs::of(snapshot, now)?);
        if self.inputs != inputs {
            self.steering.follow(snapshot, now);
            (self.inputs, self.next_survey) = (inputs, now);
            (self.socket, self.farewell) = (Some(socket.clone()), Farewell::default());
        }
        if now >= self.next_survey {
            self.failure = self.steer(socket).err().map(|error| format!("{error:#}"));
            self.next_survey = now + REST;
        }
        match &self.failure {
            Some(failure) => bail!("{}: {failure}", socket.display()),
            None => Ok(()),
        }
    }

    fn inherit(&mut self, pools: &[SavedSelection]) {
        (self.steering).inherit(pools.iter().map(|memory| memory.pool.clone()));
    }

    fn remove(&mut self) -> Result<()> {
        self.inputs = None;
        self.steering.leave();
        if let Some(socket) = self.socket.clone() {
            let outcome = self.steer(&socket);
            self.farewell.tried(KIND.name, outcome, clock::now())?;
        }
        *self = Self::default();
        Ok(())
    }

    fn warnings(&self) -> Vec<String> {
        self.warnings.clone()
    }
}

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
use evpulse_engine::board::Memory;

use self::steering::Steering;
use super::inputs::Inputs;
use super::{Kind, Output, Snapshot};
use crate::clock;

pub(super) const KIND: Kind = Kind {
    name: "haproxy",
    shared: false,
    configured: |config| config.outputs.haproxy.is_some(),
    make: |_| Box::<Haproxy>::default(),
};

/// While the selection stays the same, HAProxy is surveyed no more often than this.
const REST: Duration = Duration::from_millis(500);
/// An output is often removed because its HAProxy has gone, so that is tried only this long.
const FAREWELL: Duration = Duration::from_secs(60);
const SHOWN_REFUSALS: usize = 10;

#[derive(Default)]
struct Haproxy {
    socket: Option<PathBuf>,
    inputs: Option<Inputs>,
    steering: Steering,
    next_survey: Time,
    /// Why the last survey, or what followed from it, failed.
    failure: Option<String>,
    warnings: Vec<String>,
    removing_until: Option<Time>,
}

impl Haproxy {
    fn steer(&mut self, socket: &Path) -> Result<()> {
        let survey = runtime::survey(socket)?;
        let plan = (self.steering).plan(&runtime::servers(&survey)?, clock::now());
        let refusals = runtime::apply(socket, &plan.changes)?;
        self.steering.settle();
        self.warnings = plan.warnings;
        (self.warnings).extend(refusals.into_iter().take(SHOWN_REFUSALS));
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
            (self.socket, self.removing_until) = (Some(socket.clone()), None);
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

    fn inherit(&mut self, pools: &[Memory]) {
        (self.steering).inherit(pools.iter().map(|memory| memory.pool.clone()));
    }

    fn remove(&mut self) -> Result<()> {
        let until = *self.removing_until.get_or_insert(clock::now() + FAREWELL);
        self.inputs = None;
        self.steering.leave();
        match self.socket.clone().map(|socket| self.steer(&socket)) {
            Some(Err(error)) if clock::now() < until => return Err(error),
            Some(Err(error)) => tracing::warn!("HAProxy's servers stay as they are: {error:#}"),
            Some(Ok(())) | None => {}
        }
        *self = Self::default();
        Ok(())
    }

    fn warnings(&self) -> Vec<String> {
        self.warnings.clone()
    }
}

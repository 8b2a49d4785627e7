//! Steering HAProxy's servers through its runtime API.
//!
//! HAProxy is asked what it has before anything is changed, so a reload, a restart and a server
//! that leaves maintenance need no handling of their own.

pub mod runtime;
pub mod sessions;
pub mod steering;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use evpulse_engine::vip::FrontendsInForce;
use evpulse_engine::{PoolName, Time};

use self::steering::Steering;
use crate::in_force::InForce;
use crate::output::{Clock, Desired, Output, Progress};
use crate::removal::CleanupRetry;
use crate::warning::Warning;

pub const NAME: &str = "haproxy";

/// All servers are surveyed no more often than this, unless many pools change at once.
const SURVEY_INTERVAL: Duration = Duration::from_millis(500);
/// Up to this many pools that have changed are surveyed one by one.
const MAX_SINGLE_SURVEYS: usize = 16;
/// HAProxy's socket may not answer for this long, as in a reload, before its frontends count as gone.
const RELOAD_TIME: Duration = Duration::from_secs(1);

pub struct Haproxy {
    clock: Clock,
    socket: Option<PathBuf>,
    steering: Steering,
    next_survey: Time,
    /// Why the last survey, or what followed from it, failed.
    failure: Option<String>,
    failing_since: Option<Time>,
    /// The pools with `announce` for which the last survey found servers.
    backends: BTreeSet<String>,
    in_force: InForce,
    has_refusals: bool,
    warnings: Vec<String>,
    cleanup: CleanupRetry,
}

impl Haproxy {
    /// `inherited` are the pools that an earlier run steered.
    pub fn new(clock: Clock, inherited: Vec<PoolName>) -> Self {
        Self {
            clock,
            socket: None,
            steering: Steering::inheriting(inherited),
            next_survey: Time::ZERO,
            failure: None,
            failing_since: None,
            backends: BTreeSet::new(),
            in_force: InForce::default(),
            has_refusals: false,
            warnings: Vec::new(),
            cleanup: CleanupRetry::default(),
        }
    }

    fn steer_all(&mut self, socket: &Path) -> Result<()> {
        let survey = runtime::survey(socket)?;
        let servers = runtime::servers(&survey)?;
        let backends = servers
            .chunk_by(|a, b| a.backend == b.backend)
            .map(|it| it[0].backend);
        self.backends = backends
            .filter(|it| self.in_force.announces(it))
            .map(String::from)
            .collect();
        let plan = self.steering.plan(&servers);
        let refusals = runtime::apply(socket, &plan.changes)?;
        self.steering.forget_removed();
        (self.has_refusals, self.warnings) = (!refusals.is_empty(), plan.warnings);
        self.warnings.extend(refusals);
        Ok(())
    }

    fn update_in_force(&mut self, now: Time) {
        self.failing_since = (self.failure.as_ref()).map(|_| self.failing_since.unwrap_or(now));
        match self.failing_since {
            None => (self.in_force).update(|pool, _, _| self.backends.contains(&**pool)),
            Some(since) if now.since(since) < RELOAD_TIME => {}
            Some(_) => self.in_force.update(|_, _, _| false),
        }
    }

    /// The next survey of all servers gives the warnings.
    fn steer(&self, socket: &Path, pools: &BTreeSet<PoolName>) -> Result<()> {
        for pool in pools {
            if let Some(survey) = runtime::survey_backend(socket, pool)? {
                let plan = self.steering.plan(&runtime::servers(&survey)?);
                let refusals = runtime::apply(socket, &plan.changes)?;
                ensure!(refusals.is_empty(), "HAProxy refused a change");
            }
        }
        Ok(())
    }
}

impl Output for Haproxy {
    fn reconcile(&mut self, desired: Desired<'_>) -> Result<Progress> {
        let settings = desired.host.outputs.haproxy.as_ref();
        let socket = &settings
            .context("the config has no [output.haproxy]")?
            .socket;
        let (changed, now) = (&desired.changes.changed, (self.clock)());
        for name in changed {
            self.steering.follow(name, desired.pools.get(name), now);
        }
        self.cleanup = CleanupRetry::default();
        let moved = self.socket.replace(socket.clone()).as_ref() != Some(socket);
        let one_by_one = changed.len() <= MAX_SINGLE_SURVEYS && self.failure.is_none();
        let steered =
            changed.is_empty() || (one_by_one && !moved && self.steer(socket, changed).is_ok());
        if self.in_force.follow(desired) || moved || !steered || now >= self.next_survey {
            self.failure = self
                .steer_all(socket)
                .err()
                .map(|error| format!("{error:#}"));
            self.next_survey = now + SURVEY_INTERVAL;
            self.update_in_force(now);
        }
        match &self.failure {
            Some(failure) => bail!("{}: {failure}", socket.display()),
            None if self.has_refusals => Ok(Progress::Incomplete),
            None => Ok(Progress::Done),
        }
    }

    fn remove(&mut self) -> Result<()> {
        self.steering.remove_all();
        if let Some(socket) = self.socket.clone() {
            let outcome = self.steer_all(&socket);
            self.cleanup.tried(NAME, outcome, (self.clock)())?;
        }
        *self = Self::new(self.clock, Vec::new());
        Ok(())
    }

    fn next_call(&self) -> Option<Duration> {
        let is_awaited = |&since: &Time| (self.clock)().since(since) < RELOAD_TIME;
        self.failing_since
            .filter(is_awaited)
            .map(|_| SURVEY_INTERVAL)
    }

    fn in_force(&self) -> Option<Arc<FrontendsInForce>> {
        self.in_force.frontends()
    }

    fn warnings(&self) -> Vec<Warning> {
        self.warnings.iter().cloned().map(Warning::from).collect()
    }
}

//! Operating statuses for Octavia, sent to its driver agent.
//!
//! `statuses` decides what each labelled object should show, `sent` knows what is left to send,
//! and `agent` sends it.

pub mod agent;
mod sent;
mod status;
mod statuses;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use evpulse_config as config;
use evpulse_engine::output::WriterRole;
use evpulse_engine::{PoolName, Time};

use self::agent::AgentAnswer;
use self::sent::{Batch, SentStatuses};
use self::statuses::Statuses;
use crate::output::{Clock, Desired, Output, Progress, SHOWN_WARNINGS};
use crate::pools::Pools;
use crate::removal::CleanupRetry;
use crate::unix;
use crate::warning::Warning;

pub const NAME: &str = "octavia";

/// After this long, sending yields to newer selections. A stopping daemon waits a little longer.
const TURN: Duration = Duration::from_secs(8);
/// Each request costs the agent a process, so one that failed is not repeated for every lease.
const RETRY: Duration = Duration::from_millis(900);

pub struct Octavia {
    clock: Clock,
    label_warnings: BTreeMap<PoolName, Vec<String>>,
    /// `None` while another host writes.
    writer: Option<Writer>,
    cleanup: CleanupRetry,
}

/// All that holds for one socket in one term.
struct Writer {
    clock: Clock,
    settings: config::Octavia,
    role: WriterRole,
    term: u64,
    statuses: Statuses,
    sent: SentStatuses,
    /// Why the last request failed, and when to try again.
    failure: Option<(String, Time)>,
}

impl Writer {
    fn follow(&mut self, changed: &BTreeSet<PoolName>, pools: &Pools) {
        if !changed.is_empty() {
            (self.sent).want(self.statuses.update(changed, pools, (self.clock)()));
            // It may be the last change, so it gets a try of its own.
            self.failure = None;
        }
    }

    fn flush(&mut self) -> Result<()> {
        if let Some((error, retry)) = &self.failure
            && (self.clock)() < *retry
        {
            bail!("{error}");
        }
        let outcome = self.take_turn();
        let error = outcome.as_ref().err();
        self.failure = error.map(|error| (format!("{error:#}"), (self.clock)() + RETRY));
        outcome
    }

    /// Sends what is unsent, and then one batch of repeats, so that those hold up no change for long.
    fn take_turn(&mut self) -> Result<()> {
        let end = (self.clock)() + TURN;
        while (self.clock)() < end {
            let unsent = self.sent.next_unsent();
            if unsent.is_empty() {
                let repeats = self.sent.next_repeats(self.settings.resend, (self.clock)());
                return self.send(&repeats, end).map(drop);
            }
            if !self.send(&unsent, end)? {
                break;
            }
        }
        Ok(())
    }

    /// False if the term or the turn has ended first.
    fn send(&mut self, batch: &Batch, end: Time) -> Result<bool> {
        let (role, clock, mut rest) = (self.role, self.clock, &batch[..]);
        let allowed = || role.term(clock()).is_some();
        while !rest.is_empty() && allowed() && (self.clock)() < end {
            let outcome = agent::send(&self.settings.socket, rest, allowed);
            let (applied, missing) = match outcome.inspect_err(|_| self.sent.failed(rest))? {
                AgentAnswer::Applied => (rest.len(), 0),
                AgentAnswer::NotFound(place) => (place, 1),
                AgentAnswer::Withheld => break,
            };
            let (done, later) = rest.split_at(applied + missing);
            let (applied, missing) = done.split_at(applied);
            self.sent.acknowledged(applied, true, (self.clock)());
            self.sent.acknowledged(missing, false, (self.clock)());
            rest = later;
        }
        Ok(rest.is_empty())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // In a fleet, the next writer sends them.
        let unsent = self.sent.unsent();
        if unsent > 0 && self.role == WriterRole::Alone {
            tracing::warn!(unsent, "Octavia is left with statuses that are out of date");
        }
    }
}

impl Octavia {
    pub fn new(clock: Clock) -> Self {
        Self {
            clock,
            label_warnings: BTreeMap::new(),
            writer: None,
            cleanup: CleanupRetry::default(),
        }
    }

    fn write(&mut self, desired: Desired<'_>, settings: &config::Octavia) -> Result<()> {
        let term = match desired.role {
            WriterRole::Alone => Some(0),
            WriterRole::Standby => None,
            // If its renewal is only late, the term goes on and nobody else has written.
            WriterRole::Writer { term, .. } => Some(term),
        };
        self.writer
            .take_if(|it| Some(it.term) != term || it.settings.socket != settings.socket);
        if let Some(term) = term {
            let all = self
                .writer
                .is_none()
                .then(|| desired.pools.iter().map(|it| it.pool.name.clone()));
            let all = all.map(BTreeSet::from_iter);
            let writer = self.writer.get_or_insert_with(|| Writer {
                clock: self.clock,
                settings: settings.clone(),
                role: desired.role,
                term,
                statuses: Statuses::default(),
                sent: SentStatuses::new(desired.role != WriterRole::Alone),
                failure: None,
            });
            (writer.role, writer.settings.resend) = (desired.role, settings.resend);
            writer.follow(
                all.as_ref().unwrap_or(&desired.changes.changed),
                desired.pools,
            );
            writer.flush()?;
        }
        // A wrong path or mode should show before there is something to send, on a standby too.
        rustix::fs::access(&settings.socket, rustix::fs::Access::WRITE_OK)
            .map_err(|error| unix::unreachable(&error.into(), agent::NAME))
    }
}

impl Output for Octavia {
    fn reconcile(&mut self, desired: Desired<'_>) -> Result<Progress> {
        let settings = desired.host.outputs.octavia.as_ref();
        let settings = settings.context("the config has no [output.octavia]")?;
        self.cleanup = CleanupRetry::default();
        for name in &desired.changes.changed {
            let state = desired.pools.get(name).into_iter();
            let unusable = state.flat_map(|it| status::unusable_labels(&it.pool));
            match Vec::from_iter(unusable.take(SHOWN_WARNINGS)) {
                none if none.is_empty() => self.label_warnings.remove(name),
                warnings => self.label_warnings.insert(name.clone(), warnings),
            };
        }
        (self.write(desired, settings)).with_context(|| settings.socket.display().to_string())?;
        Ok(Progress::Done)
    }

    fn remove(&mut self) -> Result<()> {
        // In a fleet, another host goes on where this one stops.
        if let Some(writer) = &mut self.writer
            && writer.role == WriterRole::Alone
        {
            writer.sent.want(writer.statuses.release_all());
            let outcome = writer.flush().and_then(|()| {
                ensure!(writer.sent.unsent() == 0, "some statuses are not yet reset");
                Ok(())
            });
            self.cleanup.tried(NAME, outcome, (self.clock)())?;
        }
        *self = Self::new(self.clock);
        Ok(())
    }

    fn warnings(&self) -> Vec<Warning> {
        let labels = self.label_warnings.values().flatten();
        let mut warnings: Vec<_> = labels.take(SHOWN_WARNINGS).cloned().collect();
        if let Some(writer) = &self.writer {
            let missing = writer.sent.not_found().take(SHOWN_WARNINGS);
            warnings.extend(missing.map(|listener| {
                let id = &listener.id;
                format!("Octavia has no listener {id}; correct or remove that octavia_listener")
            }));
            if writer.failure.is_none() && writer.sent.unsent() > sent::BATCH {
                warnings.push("Octavia is behind: its agent is still taking statuses".into());
            }
        }
        warnings.into_iter().map(Warning::from).collect()
    }
}

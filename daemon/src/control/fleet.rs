//! The session with etcd, which follows the config.

use evpulse_config::{Fleet, HostSettings, Kind};
use evpulse_engine::fleet::{FleetCommand, FleetUpdate};
use evpulse_engine::node::FleetSettings;
use evpulse_fleet::{Applied, FleetLink, PoolAction, Refusal, Request};

use crate::clock;
use crate::failure::{Cause, Failure};
use crate::message::Reply;
use crate::schema::{Action, Change, Outcome};

pub struct FleetSession {
    installation: String,
    /// With the host's name and the settings that it was started with.
    link: Option<(FleetLink, String, Fleet)>,
    started: u64,
}

impl FleetSession {
    pub fn new(installation: String) -> Self {
        Self {
            installation,
            link: None,
            started: 0,
        }
    }

    /// Joins, leaves or changes fleets as `host` says, and gives the node's settings.
    pub fn configure(&mut self, host: &HostSettings) -> Option<FleetSettings> {
        self.link.take_if(|(_, name, old)| {
            // The link has no use for these two, so a change of them does not end it.
            let (observers, local_outputs) = (old.observers, old.local_outputs);
            let new = host.fleet.clone().map(|it| Fleet {
                observers,
                local_outputs,
                ..it
            });
            *name != host.name || new.as_ref() != Some(old)
        });
        let fleet = host.fleet.as_ref()?;
        if self.link.is_none() {
            let link = FleetLink::start(fleet, &host.name, self.installation.clone(), clock::now);
            let link = link
                .inspect_err(|error| tracing::error!("{error:#}"))
                .ok()?;
            self.link = Some((link, host.name.clone(), fleet.clone()));
            self.started += 1;
        }
        Some(FleetSettings {
            session: self.started,
            observers: fleet.observers,
            local_outputs: fleet.local_outputs,
            lease: fleet.lease,
        })
    }

    /// Changes with each new session.
    pub fn number(&self) -> u64 {
        self.started
    }

    pub fn send(&self, commands: Vec<FleetCommand>) {
        if let Some((link, ..)) = self.link.as_ref().filter(|_| !commands.is_empty()) {
            link.send(commands);
        }
    }

    /// It is safe to cancel.
    pub async fn update(&self) -> FleetUpdate {
        match &self.link {
            Some((link, ..)) => link.update().await,
            None => std::future::pending().await,
        }
    }

    /// Replies when etcd has answered, which is before `local_outputs` have the change.
    pub fn change(&self, request: Request, local_outputs: Vec<String>, mut reply: Reply<Outcome>) {
        let Some((link, ..)) = &self.link else {
            return drop(reply.send(Err(Failure::no_fleet())));
        };
        let answer = link.request(request);
        tokio::spawn(async move {
            tokio::select! {
                answer = answer => if let Ok(answer) = answer {
                    let answer = answer.map(|it| outcome(it, local_outputs));
                    let _ = reply.send(answer.map_err(failure));
                },
                () = reply.closed() => {}
            }
        });
    }

    pub async fn leave(self) {
        if let Some((link, ..)) = self.link {
            link.leave().await;
        }
    }
}

fn outcome(applied: Applied, local_outputs: Vec<String>) -> Outcome {
    let mut actions = applied.changes.iter().map(|it| &it.action);
    let pending = match actions.all(|it| matches!(it, PoolAction::Unchanged)) {
        true => Vec::new(),
        false => local_outputs,
    };
    let changes = applied.changes.into_iter().map(|change| {
        let action = match change.action {
            PoolAction::Created => Action::Created,
            PoolAction::Updated => Action::Updated,
            PoolAction::Unchanged => Action::Unchanged,
            PoolAction::Deleted => Action::Deleted,
            PoolAction::Drained => Action::Drained,
            PoolAction::Undrained => Action::Undrained,
        };
        if action != Action::Unchanged {
            let backend = change.backend.map(tracing::field::display);
            tracing::info!(name = &*change.name, backend, "pool {action} in the fleet");
        }
        Change {
            generation: change.generation,
            backend: change.backend,
            ..Change::new(Kind::Pool, &change.name, action)
        }
    });
    Outcome {
        pending,
        ..Outcome::new(applied.revision, changes.collect())
    }
}

fn failure(refusal: Refusal) -> Failure {
    let cause = match refusal {
        Refusal::Unavailable(_) => Cause::Unavailable,
        Refusal::TooLarge => Cause::TooLarge,
        Refusal::Missing(_) => Cause::NotFound,
        Refusal::FromHost(..) => Cause::ReadOnly,
        Refusal::Conflict(_) => Cause::Conflict,
    };
    Failure::new(cause, refusal.to_string())
}

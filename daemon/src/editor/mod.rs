//! The editor: the thread that keeps the config. It reads the config file, takes the API's writes
//! and the imported pools, and waits for the disk, so that control does none of these.

mod objects;
mod reload;
mod writes;

use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::thread;

use anyhow::Context;
use evpulse_config::{Document, Kind, Secrets};
use serde_json::value::RawValue;
use tokio::sync::mpsc;

pub use self::objects::Objects;
use crate::api::Listener;
use crate::failure::Failure;
use crate::message::{Edit, Job, Offers, Request};
use crate::notify;
use crate::schema::{Action, Change, HostOutcome, Object, Outcome};

/// Of one write, this many changes get a line in the log.
const LOGGED_CHANGES: usize = 10;

pub struct Editor {
    pub config_path: PathBuf,
    pub objects: Objects,
    pub listener: Listener,
    pub offers: Receiver<Offers>,
    pub control: mpsc::Sender<Request>,
}

impl Editor {
    pub fn start(mut self, mut jobs: mpsc::Receiver<Job>) -> anyhow::Result<()> {
        let work = move || {
            while let Some(job) = jobs.blocking_recv() {
                if let Job::Stop(done) = job {
                    self.objects.close();
                    return drop(done);
                }
                self.carry_out(job);
                self.objects
                    .import(self.offers.try_iter().flatten().collect());
                self.tell_control();
                self.objects.compact();
            }
        };
        let thread = thread::Builder::new().name("editor".into()).spawn(work);
        thread.map(drop).context("cannot start the editor's thread")
    }

    fn carry_out(&mut self, job: Job) {
        // A client that has gone needs no answer.
        match job {
            Job::Import | Job::Stop(_) => {}
            Job::List(kind, reply) => drop(reply.send(Ok(self.list(kind)))),
            Job::Get(kind, name, secrets, reply) => {
                drop(reply.send(self.get(kind, &name, secrets)));
            }
            // Its client has given up, and may since have asked for the opposite. A reload says
            // nothing of its own, and may be a signal's.
            Job::Edit(edit, reply) if reply.is_closed() && !matches!(edit, Edit::Reload) => {
                tracing::warn!("a write was skipped, since its client had gone");
            }
            Job::Edit(edit, reply) => {
                let changes = self.edit(edit);
                let _ = reply.send(changes.map(|it| Outcome::new(self.objects.generation(), it)));
            }
            Job::DrainHost(_, reply) if reply.is_closed() => {
                tracing::warn!("a write was skipped, since its client had gone");
            }
            Job::DrainHost(is_drain, reply) => drop(reply.send(self.drain_host(is_drain))),
            Job::StoreFleetDrains(drains) => self.objects.store_fleet_drains(drains),
        }
    }

    fn drain_host(&mut self, is_drain: bool) -> Result<HostOutcome, Failure> {
        let action = match self.objects.set_host_drained(is_drain)? {
            false => Action::Unchanged,
            true if is_drain => Action::Drained,
            true => Action::Undrained,
        };
        self.tell_control();
        let generation = self.objects.generation();
        if action != Action::Unchanged {
            tracing::info!(generation, "this host was {action} through the API");
        }
        Ok(HostOutcome {
            generation,
            host: self.objects.catalog().host().name.clone(),
            action,
        })
    }

    fn edit(&mut self, edit: Edit) -> Result<Vec<Change>, Failure> {
        let (objects, path) = (&mut self.objects, &self.config_path);
        let changes = match edit {
            Edit::Reload => return self.reload(),
            Edit::Put(named, body) => writes::put(objects, path, &named, body),
            Edit::Delete(named) => writes::delete(objects, path, &named),
            Edit::Apply(file, body) => {
                let incoming = objects.catalog().read(None, &Document::new(file, body)?)?;
                writes::apply(objects, path, incoming)
            }
            Edit::Drain(selector, drained) => writes::drain(objects, &selector, drained),
        }?;
        self.tell_control();
        log(&changes, self.objects.generation());
        Ok(changes)
    }

    fn reload(&mut self) -> Result<Vec<Change>, Failure> {
        notify::reloading();
        let outcome = reload::reload(&mut self.objects, &self.config_path, &mut self.listener);
        let refusal = outcome.as_ref().err().and_then(reload::log_refusal);
        let _ = self.control.blocking_send(Request::ReloadRefusal(refusal));
        self.tell_control();
        if outcome.is_ok() {
            tracing::info!(generation = self.objects.generation(), "config reloaded");
        }
        notify::ready();
        outcome
    }

    fn tell_control(&mut self) {
        if let Some(configuration) = self.objects.take_configuration() {
            // It fails only when the daemon is stopping.
            let _ = self
                .control
                .blocking_send(Request::Configure(configuration));
        }
    }

    fn object(&self, kind: Kind, name: &str) -> Option<Object> {
        Some(Object {
            name: name.to_owned(),
            origin: self.objects.catalog().origin(kind, name)?,
            generation: self.objects.generation_of(kind, name),
            spec: None,
        })
    }

    fn list(&self, kind: Kind) -> Vec<Object> {
        let names = self.objects.catalog().names(kind).into_iter();
        names.filter_map(|name| self.object(kind, name)).collect()
    }

    fn get(&self, kind: Kind, name: &str, secrets: Secrets) -> Result<Object, Failure> {
        let found = self
            .object(kind, name)
            .zip(self.objects.catalog().spec(kind, name));
        let (object, spec) = found.ok_or_else(|| Failure::missing(kind, name))?;
        let spec = RawValue::from_string(spec.with_secrets(secrets).json()).ok();
        Ok(Object { spec, ..object })
    }
}

fn log(changes: &[Change], generation: u64) {
    let mut changes = changes.iter().filter(|it| it.action != Action::Unchanged);
    for it in changes.by_ref().take(LOGGED_CHANGES) {
        let backend = it.backend.map(tracing::field::display);
        let (kind, action) = (it.kind, it.action);
        tracing::info!(%kind, name = it.name, backend, generation, "{action} through the API");
    }
    if let more @ 1.. = changes.count() {
        tracing::info!(more, generation, "the same request made more changes");
    }
}

//! The one task that talks to etcd. It keeps the lease too, so a host whose votes no longer reach
//! etcd, or whose mirror no longer follows it, drops out of the fleet.

#[cfg(test)]
mod tests;
mod watch;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use etcd_client::{EventType, WatchResponse};
use evpulse_config::Fleet;
use evpulse_engine::Time;
use evpulse_engine::fleet::{Key, Lease, Membership, Mirror, Overfull, Write, assign};
use tokio::sync::mpsc::{self, error::TryRecvError};
use tokio::time::{Instant, sleep, timeout_at};

use self::watch::Watch;
use crate::etcd::{Cursor, Etcd, stored};
use crate::message::{Message, Reply, Updates};
use crate::record::encoded_length;
use crate::requests::{Refusal, Request};

const TICK: Duration = Duration::from_millis(250);
/// Changes that follow one another this closely are counted together.
const BATCH_WINDOW: Duration = Duration::from_millis(10);
/// A lease is renewed this many times in its life.
const RENEWALS: u32 = 5;
/// The wait before records that were too many are read again.
const OVERFULL_RETRY: Duration = Duration::from_secs(5);

pub struct Session {
    settings: Fleet,
    clock: fn() -> Time,
    state: Membership,
    inbox: mpsc::UnboundedReceiver<Message>,
    updates: Arc<Updates>,
    requests: VecDeque<(Request, Reply)>,
    renew_at: Time,
    /// The last write or reading failed, so etcd may hold votes that this host has changed.
    behind: bool,
    leaving: bool,
}

impl Session {
    pub fn new(
        settings: &Fleet,
        (host, installation): (&str, String),
        (inbox, updates): (mpsc::UnboundedReceiver<Message>, Arc<Updates>),
        clock: fn() -> Time,
    ) -> Self {
        let identity = (installation, env!("CARGO_PKG_VERSION"));
        Self {
            state: Membership::new(host, identity, settings.lease, encoded_length, clock()),
            settings: settings.clone(),
            clock,
            inbox,
            updates,
            requests: VecDeque::new(),
            renew_at: Time::ZERO,
            behind: false,
            leaving: false,
        }
    }

    pub async fn run(mut self) {
        // Without the config, it would take this host's drains from the fleet.
        let first = self.inbox.recv().await;
        self.receive(first);
        let endpoints = self.settings.etcd.clone();
        let first = assign::hash(self.state.name()) as usize % endpoints.len().max(1);
        for endpoint in endpoints.iter().cycle().skip(first) {
            let Err(error) = self.use_member(endpoint).await else {
                return;
            };
            let problem = format!("etcd at {endpoint}: {error:#}");
            self.read_inbox();
            for (_, reply) in self.requests.drain(..) {
                let _ = reply.send(Err(Refusal::Unavailable(problem.clone())));
            }
            self.state.fail(endpoint, problem, endpoints.len());
            self.publish();
            if self.leaving {
                return;
            }
            if error.is::<Overfull>() {
                sleep(OVERFULL_RETRY).await;
            }
            // Many hosts must not return all at once.
            sleep(TICK.mul_f32(0.2 + fastrand::f32())).await;
        }
    }

    /// Reads everything anew. That needs no history, so no compaction can stand in its way.
    async fn load(&mut self, etcd: &mut Etcd, epoch: u64) -> Result<Watch> {
        let (mut mirror, mut cursor) = (Mirror::default(), Cursor::default());
        while let Some(page) = etcd.page(&mut cursor).await? {
            for pair in &page {
                if let Some(key) = etcd.key(pair).filter(|key| *key != Key::Epoch) {
                    mirror.apply(key.clone(), Some(stored(&key, pair)));
                    mirror.check_size()?;
                }
            }
            self.read_inbox();
            self.keep_lease(etcd).await?;
        }
        let watch = Watch::start(etcd, cursor.revision).await?;
        self.state.load(mirror, epoch);
        Ok(watch)
    }

    /// Works through one member until that fails, or this host leaves.
    async fn use_member(&mut self, endpoint: &str) -> Result<()> {
        let etcd = &mut Etcd::connect(endpoint, &self.settings).await?;
        let epoch = etcd.epoch().await?;
        let loaded = self.load(etcd, epoch).await;
        let mut watch = loaded.inspect_err(|_| self.behind = true)?;
        loop {
            self.read_inbox();
            if self.leaving {
                return self.leave(etcd).await;
            }
            self.work(etcd).await?;
            watch.check_if_quiet(etcd).await?;
            tokio::select! {
                changes = watch.changes() => self.take(etcd, &changes?)?,
                message = self.inbox.recv() => self.receive(message),
                () = sleep(TICK) => continue,
            }
            let end = Instant::now() + BATCH_WINDOW;
            while let Ok(changes) = timeout_at(end, watch.changes()).await {
                self.take(etcd, &changes?)?;
                if Instant::now() >= end {
                    break;
                }
            }
        }
    }

    async fn leave(&mut self, etcd: &mut Etcd) -> Result<()> {
        let Some(Lease { id, .. }) = self.state.lease else {
            return Ok(());
        };
        if let Some(write) = self.state.retain_announcements() {
            let lease = etcd.grant(self.settings.lease).await?;
            let write = Write { lease, ..write };
            etcd.commit_each(vec![vec![write]]).await?;
        }
        if let Some(write) = self.state.forget_routes() {
            etcd.commit_each(vec![vec![write]]).await?;
        }
        self.state.lease = None;
        etcd.revoke(id).await
    }

    async fn work(&mut self, etcd: &mut Etcd) -> Result<()> {
        self.keep_lease(etcd).await?;
        if let Some(lease) = self.state.predecessor() {
            if let Some(write) = self.state.adopt_announcements() {
                etcd.commit_each(vec![vec![write]]).await?;
            }
            etcd.revoke(lease).await?;
        }
        self.state.count_votes((self.clock)());
        let transactions = self.state.writes((self.clock)());
        self.publish();
        if !transactions.is_empty() {
            self.behind = true;
            etcd.commit_each(transactions).await?;
        }
        self.behind = false;
        if let Some((request, reply)) = self.requests.pop_front().filter(|it| !it.1.is_closed()) {
            let (mirror, observers) = (self.state.mirror(), self.state.observers());
            let _ = reply.send(request.carry_out(etcd, mirror, observers).await);
        }
        Ok(())
    }

    async fn keep_lease(&mut self, etcd: &mut Etcd) -> Result<()> {
        let now = (self.clock)();
        if self.state.is_stalled(now) {
            return Ok(());
        }
        let lease_time = self.settings.lease;
        let held = self.state.lease.filter(|it| !self.behind || now < it.until);
        if held.is_some() && (self.behind || now < self.renew_at) {
            return Ok(());
        }
        // A member passes renewals on even if it has stopped applying changes. It then fails this,
        // so a writer does not outlast the observers on old votes.
        etcd.get(&[Key::Epoch]).await?;
        let id = match held {
            Some(lease) if etcd.renew(lease.id).await? => lease.id,
            _ => etcd.grant(lease_time).await?,
        };
        self.renew_at = now + lease_time / RENEWALS;
        // etcd began to count later than `now`, so it ends the lease no sooner than this.
        let until = now + lease_time;
        self.state.hold(Lease { id, until }, (self.clock)());
        Ok(())
    }

    fn take(&mut self, etcd: &Etcd, changes: &WatchResponse) -> Result<()> {
        for event in changes.events() {
            let Some((pair, Some(key))) = event.kv().map(|pair| (pair, etcd.key(pair))) else {
                continue;
            };
            ensure!(key != Key::Epoch, "the fleet's records were replaced");
            let put = event.event_type() == EventType::Put;
            let change = put.then(|| stored(&key, pair));
            self.state.take(key, change)?;
        }
        Ok(())
    }

    fn read_inbox(&mut self) {
        while !self.leaving {
            match self.inbox.try_recv() {
                Err(TryRecvError::Empty) => return,
                message => self.receive(message.ok()),
            }
        }
    }

    /// `None` says that the daemon's end has gone.
    fn receive(&mut self, message: Option<Message>) {
        match message {
            Some(Message::Commands(commands)) => {
                let now = (self.clock)();
                commands
                    .into_iter()
                    .for_each(|it| self.state.command(it, now));
            }
            Some(Message::Request(request, reply)) => self.requests.push_back((request, reply)),
            None => self.leaving = true,
        }
    }

    fn publish(&mut self) {
        if let Some(update) = self.state.take_update() {
            self.updates.post(update);
        }
    }
}

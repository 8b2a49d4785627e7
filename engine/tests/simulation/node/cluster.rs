//! Hosts in a fleet, and an etcd that applies writes at once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use evpulse_engine::PoolName;
use evpulse_engine::fleet::{Key, Lease, Membership, Meta, Mirror, Stored, Transaction, Write};
use evpulse_engine::node::{Action, FleetSettings, Follow, Input, NodeSettings};
use evpulse_engine::output::WriterRole;
use evpulse_engine::{ConfigChange, Listing, Mac, Origin, PoolOffer, Source, Tenant, Time};

use super::host::*;
use crate::network::{Network, SOURCE, VNI};
use crate::world::ms;

pub const LEASE: Duration = Duration::from_secs(5);
const OUTPUT: &str = "ovn";
const TICK_MS: u64 = 50;

pub struct Member {
    pub host: Host,
    session: Membership,
    pub alive: bool,
    pub reaches_etcd: bool,
    pub role: WriterRole,
    /// Of what an earlier run imported, these may go on running.
    pub kept_imports: BTreeSet<PoolName>,
    /// How far it has read etcd's history.
    seen: usize,
}

#[derive(Default)]
struct Etcd {
    rows: BTreeMap<Key, Stored>,
    history: Vec<(Key, Option<Stored>)>,
    leases: BTreeMap<i64, Time>,
}

impl Etcd {
    fn set(&mut self, key: Key, stored: Option<Stored>) {
        self.history.push((key.clone(), stored.clone()));
        self.rows.remove(&key);
        self.rows.extend(stored.map(|it| (key, it)));
    }

    fn commit(&mut self, transaction: Transaction) {
        let revision = |key| self.rows.get(key).map_or(0, |it: &Stored| it.meta.revision);
        if transaction
            .iter()
            .any(|write| revision(&write.key) != write.over)
        {
            return;
        }
        for write in transaction {
            let meta = Meta {
                revision: self.history.len() as i64 + 1,
                lease: write.lease,
            };
            let stored = write.record.map(|it| Stored {
                meta,
                record: Some(it),
                bytes: 100,
                warning: None,
            });
            self.set(write.key, stored);
        }
    }

    fn grant(&mut self, now: Time) -> i64 {
        let id = self.leases.len() as i64 + 1;
        self.leases.insert(id, now + LEASE);
        id
    }

    fn revoke(&mut self, lease: i64, now: Time) {
        self.leases.insert(lease, now);
        self.expire(now);
    }

    fn expire(&mut self, now: Time) {
        let ended = |lease| self.leases.get(&lease).is_some_and(|&until| until <= now);
        let keys = self
            .rows
            .iter()
            .filter(|it| ended(it.1.meta.lease))
            .map(|it| it.0.clone());
        for key in Vec::from_iter(keys) {
            self.set(key, None);
        }
    }
}

fn session(number: usize, now: Time) -> Membership {
    let (name, identity) = (format!("hv{number}"), (number.to_string(), "test"));
    let mut session = Membership::new(&name, identity, LEASE, |_, _| 100, now);
    session.load(Mirror::default(), 1);
    session
}

pub struct Cluster {
    pub members: Vec<Member>,
    etcd: Etcd,
}

impl Cluster {
    /// Every host can write the shared output. Only the first has `pools` in its config.
    pub fn new(seed: u64, hosts: u8, backend_count: u16, pools: &[ConfigChange]) -> Self {
        let members = (1..=hosts).map(|number| {
            let fleet = FleetSettings {
                session: 1,
                observers: 3,
                local_outputs: Follow::Host,
                lease: LEASE,
            };
            let settings = NodeSettings {
                host: format!("hv{number}"),
                shared_outputs: vec![OUTPUT],
                fleet: Some(fleet),
                ..NodeSettings::default()
            };
            let source = Source {
                mac: Mac([2, 0x65, 0x76, 0, 0, number]),
                ipv4: Some([198, 19, 0, number].into()),
                ipv6: SOURCE
                    .ipv6
                    .map(|it| (it.to_bits() + u128::from(number)).into()),
            };
            let blue = Tenant {
                source: Some(source),
                ..tenant("blue", VNI)
            };
            let mut changes = vec![ConfigChange::PutTenant(blue.into(), LISTING)];
            changes.extend(pools.iter().filter(|_| number == 1).cloned());
            let network = Network::new(seed + u64::from(number), backends(backend_count));
            let session = session(number.into(), network.now);
            let mut host = Host::new(network, settings, changes);
            host.handle(Input::SharedOutputs([(OUTPUT, true)].into()));
            Member {
                host,
                session,
                alive: true,
                reaches_etcd: true,
                role: WriterRole::Standby,
                kept_imports: BTreeSet::new(),
                seen: 0,
            }
        });
        let mut cluster = Self {
            members: members.collect(),
            etcd: Etcd::default(),
        };
        cluster.run_checking(seconds(20), |_| {});
        cluster
    }

    pub fn hosts(&mut self) -> impl Iterator<Item = &mut Host> {
        self.members.iter_mut().map(|member| &mut member.host)
    }

    /// Every write that etcd has taken.
    pub fn history(&self) -> impl Iterator<Item = &Key> {
        self.etcd.history.iter().map(|it| &it.0)
    }

    /// Writes a key, or deletes it, as a host of another release would.
    pub fn set(&mut self, key: Key, stored: Option<Stored>) {
        self.etcd.set(key, stored);
    }

    /// Ends the session of a host whose node has stopped.
    pub fn leave(&mut self, index: usize) {
        let (now, member) = (self.now(), &mut self.members[index]);
        member.pass_on_actions();
        member.alive = false;
        if let Some(write) = member.session.retain_announcements() {
            let lease = self.etcd.grant(now);
            self.etcd.commit(vec![Write { lease, ..write }]);
        }
        if let Some(write) = member.session.forget_routes() {
            self.etcd.commit(vec![write]);
        }
        (self.etcd).revoke(member.session.lease.expect("it has joined").id, now);
    }

    /// Starts another daemon on a host, with a session of its own.
    pub fn restart(&mut self, index: usize) {
        let member = &mut self.members[index];
        member.host.actions.clear();
        member.host.restart();
        member.session = session(index + 1, member.host.now());
        (member.alive, member.seen) = (true, 0);
    }

    pub fn now(&self) -> Time {
        self.members[0].host.now()
    }

    /// The host that may write the shared output. There is never more than one.
    pub fn writer(&self) -> Option<usize> {
        let writes = |&index: &usize| self.members[index].role.term(self.now()).is_some();
        let writers = Vec::from_iter((0..self.members.len()).filter(writes));
        assert!(writers.len() <= 1, "{writers:?} all write");
        writers.first().copied()
    }

    /// What the writer gives the shared output.
    pub fn written(&self, pool: &str) -> Option<Vec<u16>> {
        Some(served(
            self.members[self.writer()?].host.shared.get(pool)?,
            self.now(),
        ))
    }

    pub fn run_checking(&mut self, span: Duration, mut check: impl FnMut(&Self)) {
        for _ in 0..span.as_millis() as u64 / TICK_MS {
            for member in &mut self.members {
                match member.alive {
                    true => member.tick(&mut self.etcd),
                    false => member.host.kernel.network.now = member.host.now() + ms(TICK_MS),
                }
            }
            self.etcd.expire(self.now());
            check(self);
        }
    }
}

impl Member {
    fn pass_on_actions(&mut self) {
        let now = self.host.now();
        let imported = Listing {
            origin: Origin::Fleet,
            rank: 0,
        };
        for action in std::mem::take(&mut self.host.actions) {
            match action {
                Action::Fleet(command) => self.session.command(command, now),
                Action::Role(_, role) => self.role = role,
                Action::Offer(PoolOffer::Put(pool)) => {
                    self.host.configure([ConfigChange::PutPool(pool, imported)])
                }
                Action::Offer(PoolOffer::Withdraw(name)) => {
                    self.host.configure([ConfigChange::RemovePool(name)])
                }
                Action::Offer(PoolOffer::KeepOnly(names)) => self.kept_imports = names,
                _ => {}
            }
        }
    }

    fn tick(&mut self, etcd: &mut Etcd) {
        self.host.run(ms(TICK_MS));
        self.pass_on_actions();
        if !self.reaches_etcd {
            return;
        }
        let (now, held) = (self.host.now(), self.session.lease);
        if held.is_none_or(|it| it.until + seconds(1) <= now + LEASE) {
            let held = held.filter(|it| now < etcd.leases[&it.id]);
            let (id, until) = (
                held.map_or_else(|| etcd.grant(now), |it| it.id),
                now + LEASE,
            );
            etcd.leases.insert(id, until);
            self.session.hold(Lease { id, until }, now);
        }
        for (key, stored) in &etcd.history[self.seen..] {
            self.session
                .take(key.clone(), stored.clone())
                .expect("there is room");
        }
        self.seen = etcd.history.len();
        if let Some(lease) = self.session.predecessor() {
            etcd.commit(Vec::from_iter(self.session.adopt_announcements()));
            etcd.revoke(lease, now);
        }
        self.session.count_votes(now);
        self.session
            .writes(now)
            .into_iter()
            .for_each(|it| etcd.commit(it));
        if let Some(update) = self.session.take_update() {
            self.host.handle(Input::Fleet(update));
        }
    }
}

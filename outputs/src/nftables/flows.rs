//! When conntrack is swept, and for which frontends.
//!
//! A packet follows its conntrack entry and not the table. So a UDP flow would stay with a dead
//! backend for as long as its client keeps sending, and so would all the retries of a SYN. One that
//! was sent before its frontend existed, or was routed on to another host, would stay untranslated.
//!
//! A short conntrack timeout for SYNs would need no sweep, but it cannot tell a dead backend from a
//! slow one, whose answers would then never find their entry.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use evpulse_engine::output::PoolState;
use evpulse_engine::{Family, PoolName, Protocol, Time};

use super::background::Background;
use super::layout::Layout;
use super::retries::{Change, Watch};
use super::sets::Frontend;
use super::sweep::{self, Backends, Swept, UDP_ANSWER_TIMEOUT};
use super::table::Table;
use crate::output::Clock;
use crate::pools::Pools;

/// A sweep walks the kernel's whole table, and sweeps take about 1 part in this of a core.
const SWEEP_SHARE: u32 = 10;
/// A flow that began during a commit may be entered after it, so one sweep comes this late. Such
/// sweeps are put on a grid of this step, so that many changes share one.
const LATE_SWEEP: Duration = Duration::from_millis(250);
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(5);

/// A pool as it was when the table last had its selection.
#[derive(Default)]
struct SweptPool {
    frontends: Vec<Frontend>,
    backends: Arc<Backends>,
    /// What [`announced_until`] gave at the last renewal.
    announced_until: Option<Time>,
}

/// The sweeps to come, each with the backends to go by if its frontend has been removed by then.
#[derive(Default)]
struct Schedule(BTreeMap<(Time, Frontend), Arc<Backends>>);

impl Schedule {
    fn add(&mut self, frontend: Frontend, backends: &Arc<Backends>, at: Time) {
        (self.0).insert((at.rounded_up(LATE_SWEEP), frontend), backends.clone());
    }

    fn add_after_change(&mut self, frontend: Frontend, backends: &Arc<Backends>, at: Time) {
        // A SYN is repeated only after a second, so for TCP the late sweep is soon enough.
        if frontend.protocol == Protocol::Udp {
            self.add(frontend, backends, Time::ZERO);
        }
        self.add(frontend, backends, at + LATE_SWEEP);
    }
}

#[derive(Default)]
pub struct Flows {
    pools: HashMap<PoolName, SweptPool>,
    changed: BTreeSet<PoolName>,
    is_all_stale: bool,
    watch: Watch,
    due: Schedule,
    not_before: Time,
    /// It gives how long it took.
    sweep: Background<Duration>,
    sweeping: Arc<HashMap<Frontend, Swept>>,
    failure: Option<String>,
}

impl Flows {
    pub fn change(&mut self, pool: &PoolName) {
        self.changed.insert(pool.clone());
    }

    /// An announced pool whose lease has lapsed is swept as if it had changed.
    pub fn renew(&mut self, state: &PoolState, now: Time) {
        if state.pool.announce
            && let Some(pool) = self.pools.get_mut(&state.pool.name)
        {
            match pool.announced_until.is_some_and(|it| it <= now) {
                true => self.change(&state.pool.name),
                false => pool.announced_until = announced_until(state, now),
            }
        }
    }

    /// Flows may have begun while the table was not translating them, nor noting retries.
    pub fn sweep_all(&mut self) {
        self.is_all_stale = true;
    }

    pub fn is_sweeping(&self) -> bool {
        self.sweep.is_running()
    }

    pub fn next_step(&self) -> Option<Time> {
        let steps = [self.next_sweep(), self.watch.next_read()];
        steps.into_iter().flatten().min()
    }

    fn next_sweep(&self) -> Option<Time> {
        let (&(due, _), _) = self.due.0.first_key_value()?;
        Some(due.max(self.not_before))
    }

    /// Why the last sweep failed, if it was for a frontend of `protocol`.
    pub fn failure(&self, protocol: Protocol) -> Option<&String> {
        (self.failure.as_ref()).filter(|_| self.sweeping.keys().any(|it| it.protocol == protocol))
    }

    /// Call it when `table` is written, so that a flow which starts again goes elsewhere. A pool that
    /// the table holds back waits, and the others do not wait for it.
    pub fn step(&mut self, table: &Table, layout: &Layout, pools: &Pools, clock: Clock) {
        let now = clock();
        for name in std::mem::take(&mut self.changed) {
            let frontends = layout.pool(&name).map_or(&[][..], |it| &it.frontends);
            match frontends.iter().any(|&it| table.holds_back(it)) {
                true => self.change(&name),
                false => self.compare(name, layout, pools, now),
            }
        }
        if std::mem::take(&mut self.is_all_stale) {
            for pool in self.pools.values() {
                for &frontend in &pool.frontends {
                    self.watch.forget(frontend);
                    self.due.add_after_change(frontend, &pool.backends, now);
                }
            }
        }
        for (frontend, Change { at, backends }) in self.watch.take_retried(now) {
            self.due.add_after_change(frontend, &backends, at);
        }
        match self.sweep.finished() {
            Some(Ok(time)) => {
                (self.not_before, self.failure) = (now + time * SWEEP_SHARE, None);
                self.sweeping = Arc::default();
            }
            Some(Err(error)) => {
                self.not_before = now + RETRY_AFTER_FAILURE;
                self.failure = Some(format!("{error:#}"));
                for (&frontend, swept) in self.sweeping.iter() {
                    self.due.add(frontend, swept.backends(), now);
                }
            }
            None => {}
        }
        if !self.is_sweeping() && self.next_sweep().is_some_and(|due| due <= now) {
            self.start_sweep(layout, clock, now);
        }
    }

    /// Schedules the sweeps that the change to one pool calls for.
    fn compare(&mut self, name: PoolName, layout: &Layout, pools: &Pools, now: Time) {
        let old = self.pools.remove(&name).unwrap_or_default();
        let removed = old.frontends.iter().copied();
        let removed = removed.filter(|&it| layout.service(it).is_none());
        self.outdate(removed, &old.backends, now);
        let Some((placed, state)) = layout.pool(&name).zip(pools.get(&name)) else {
            return;
        };
        let new = SweptPool {
            frontends: placed.frontends.clone(),
            backends: Arc::new(Backends::of(state, &placed.site.snat, &old.backends, now)),
            announced_until: announced_until(state, now),
        };
        // What was routed on meanwhile would end at this host once it has the address again.
        let serves_again = old.announced_until.is_some_and(|it| it <= now)
            || (Family::BOTH.into_iter())
                .any(|it| old.backends.routes_on(it) && !new.backends.routes_on(it));
        let frontends = new.frontends.iter().copied();
        if serves_again
            || has_lost_a_backend(&old.backends, &new.backends, state)
            || old.backends.snat != new.backends.snat
        {
            self.outdate(frontends.clone(), &new.backends, now);
        } else if old.frontends != new.frontends {
            let known: BTreeSet<_> = old.frontends.iter().collect();
            let added = frontends.clone().filter(|it| !known.contains(it));
            self.outdate(added, &new.backends, now);
        }
        if new.backends.unserved.values().any(|&since| since == now) {
            frontends.for_each(|it| self.due.add(it, &new.backends, now + UDP_ANSWER_TIMEOUT));
        }
        self.pools.insert(name, new);
    }

    /// The entries of these frontends may no longer agree with the table.
    fn outdate(
        &mut self,
        frontends: impl Iterator<Item = Frontend>,
        backends: &Arc<Backends>,
        at: Time,
    ) {
        for frontend in frontends {
            let backends = backends.clone();
            match frontend.protocol {
                Protocol::Tcp => self.watch.add(frontend, Change { at, backends }),
                Protocol::Udp => self.due.add_after_change(frontend, &backends, at),
            }
        }
    }

    fn start_sweep(&mut self, layout: &Layout, clock: Clock, now: Time) {
        let mut frontends = HashMap::new();
        while let Some(due) = self.due.0.first_entry().filter(|it| it.key().0 <= now) {
            let ((_, frontend), last) = due.remove_entry();
            let pool = (layout.service(frontend)).and_then(|it| self.pools.get(&it.pool));
            let swept = pool.map(|it| Swept::InService(it.backends.clone()));
            frontends.insert(frontend, swept.unwrap_or(Swept::Removed(last)));
        }
        self.sweeping = Arc::new(frontends);
        let frontends = self.sweeping.clone();
        self.sweep.start("conntrack", move || {
            sweep::run(&frontends, now).context(
                "cannot delete stale conntrack entries, which takes the kernel's nf_conntrack_netlink",
            )?;
            Ok(clock().since(now))
        });
    }
}

/// Whether an entry may lead to a backend that should no longer have it.
fn has_lost_a_backend(old: &Backends, new: &Backends, state: &PoolState) -> bool {
    let served = new.served();
    let is_kept = |it| served.contains(&it) || new.unserved.contains_key(&it);
    // The kernel serves the fallback by itself while this thread is frozen.
    let fallbacks = Family::BOTH.map(|family| state.selection.of(family).fallback.iter());
    let fallbacks = fallbacks.into_iter().flatten().map(|it| it.address);
    let mut known = (old.served().into_iter())
        .chain(old.unserved.keys().copied())
        .chain(fallbacks);
    !known.all(is_kept)
}

/// When the kernel may begin to route an announced pool's connections on, unless a lease is renewed.
fn announced_until(state: &PoolState, now: Time) -> Option<Time> {
    let choices = Family::BOTH.map(|family| state.selection.of(family));
    let leases = choices.into_iter().filter_map(|it| it.lease);
    leases.filter(|&it| state.pool.announce && it > now).min()
}

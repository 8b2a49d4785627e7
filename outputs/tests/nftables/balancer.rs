//! The output by itself, given whole configs and selections.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evpulse_config::HostSettings;
use evpulse_engine::output::{PoolState, PoolUpdate, WriterRole};
use evpulse_engine::selection::Selection;
use evpulse_engine::{Pool, Tenant, Time};
use evpulse_outputs::nftables::Nftables;
use evpulse_outputs::{Changes, Desired, Output, Pools, Progress};

const SETTLE_TIMEOUT: Duration = Duration::from_secs(60);

pub fn now() -> Time {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    Time::ZERO + START.elapsed()
}

#[derive(Clone)]
pub struct Config {
    pub host: HostSettings,
    pub tenants: Vec<Tenant>,
    pub pools: Vec<Pool>,
}

pub struct Snapshot {
    pub config: Config,
    /// One for each of the config's pools.
    pub pools: Vec<Selection>,
}

/// It works in the network namespace of the thread that calls it.
pub struct Balancer {
    pub output: Nftables,
    host: Option<Arc<HostSettings>>,
    pools: Pools,
    changes: Changes,
}

/// The old allocation, if nothing has changed.
fn shared<T: Clone + PartialEq>(old: Option<&Arc<T>>, new: &T) -> Arc<T> {
    let old = old.filter(|old| ***old == *new).cloned();
    old.unwrap_or_else(|| Arc::new(new.clone()))
}

impl Balancer {
    pub fn new() -> Self {
        Self {
            output: Nftables::new(now),
            host: None,
            pools: Pools::default(),
            changes: Changes::default(),
        }
    }

    /// Tells the output what differs from the last snapshot, as the node would.
    pub fn set(&mut self, Snapshot { config, pools }: &Snapshot) {
        self.host = Some(shared(self.host.as_ref(), &config.host));
        let names = self.pools.iter().map(|it| it.pool.name.clone());
        let gone = names.filter(|name| config.pools.iter().all(|it| it.name != *name));
        let mut updates: Vec<_> = gone.map(PoolUpdate::Remove).collect();
        for (pool, selection) in config.pools.iter().zip(pools) {
            let old = self.pools.get(&pool.name);
            let tenant = config.tenants.iter().find(|it| it.name == pool.tenant);
            let new = PoolState {
                pool: shared(old.map(|it| &it.pool), pool),
                tenant: tenant.map(|it| shared(old.and_then(|old| old.tenant.as_ref()), it)),
                selection: selection.clone(),
            };
            let mut renewed = old.cloned();
            renewed
                .iter_mut()
                .for_each(|it| it.selection.renew(selection.leases()));
            updates.push(match renewed.as_ref() == Some(&new) {
                true => PoolUpdate::Renew(pool.name.clone(), selection.leases()),
                false => PoolUpdate::Put(new),
            });
        }
        for update in updates {
            self.pools.apply(update, &mut self.changes, now());
        }
    }

    pub fn step(&mut self) -> Result<Progress> {
        self.output.reconcile(Desired {
            host: self.host.as_ref().expect("a snapshot has been set"),
            pools: &self.pools,
            changes: &std::mem::take(&mut self.changes),
            role: WriterRole::Alone,
        })
    }

    /// Returns when the kernel has the snapshot.
    pub fn reconcile(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.set(snapshot);
        self.step_until(|_, progress| progress == Progress::Done)
    }

    /// Returns when the output has nothing left to do in the background either.
    pub fn finish(&mut self) -> Result<()> {
        self.step_until(|output, _| output.next_call().is_none())
    }

    /// The output's warnings, one a line.
    pub fn warnings(&self) -> String {
        Vec::from_iter(self.output.warnings().iter().map(ToString::to_string)).join("\n")
    }

    fn step_until(&mut self, is_done: impl Fn(&Nftables, Progress) -> bool) -> Result<()> {
        let start = Instant::now();
        while let progress = self.step()?
            && !is_done(&self.output, progress)
        {
            ensure!(
                start.elapsed() < SETTLE_TIMEOUT,
                "the table does not settle"
            );
            std::thread::sleep(self.output.next_call().unwrap_or_default());
        }
        Ok(())
    }
}

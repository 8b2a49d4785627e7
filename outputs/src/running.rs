//! The set of running outputs, kept in step with the config.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use evpulse_config::HostSettings;
use evpulse_engine::output::{Audience, PoolState, PoolUpdate, WriterRole};
use evpulse_engine::vip::FrontendsInForce;
use evpulse_engine::{Pool, PoolName};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout_at};

use crate::connections::{ConnectionCounter, Connections};
use crate::kinds::{KINDS, Kind, Setup};
use crate::output::{Clock, Importer};
use crate::runner::{Condition, Delivery, Runner};
use crate::{haproxy, nftables, ovn};

/// How long a stopping daemon waits for its outputs to take their last selections.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

struct Running {
    kind: &'static Kind,
    runner: Runner,
    /// `None` once it is no longer configured. It keeps its thread, so that it cannot race with its
    /// own removal if it is configured again.
    audience: Option<Audience>,
    /// What the next [`Outputs::flush`] delivers.
    delivery: Delivery,
}

pub struct Outputs {
    clock: Clock,
    importer: Importer,
    /// What an earlier run left: the outputs that it wrote, its pools, and those that OVN gave it.
    inherited_outputs: Vec<String>,
    inherited_pools: Vec<PoolName>,
    imported: Vec<Arc<Pool>>,
    running: BTreeMap<&'static str, Running>,
    counter: Option<ConnectionCounter>,
    in_force_changed: Arc<Notify>,
}

impl Outputs {
    pub fn new(clock: Clock, importer: Importer) -> Self {
        Self {
            clock,
            importer,
            inherited_outputs: Vec::new(),
            inherited_pools: Vec::new(),
            imported: Vec::new(),
            running: BTreeMap::new(),
            counter: None,
            in_force_changed: Arc::default(),
        }
    }

    /// Takes over from an earlier run. Its outputs are removed if they are no longer configured.
    pub fn inherit(
        &mut self,
        outputs: Vec<String>,
        pools: Vec<PoolName>,
        imported: Vec<Arc<Pool>>,
    ) {
        (self.inherited_outputs, self.inherited_pools, self.imported) = (outputs, pools, imported);
    }

    /// Starts and removes outputs to match `host`. An output that starts gets `all_pools`.
    pub fn configure(
        &mut self,
        host: &Arc<HostSettings>,
        all_pools: impl Fn(Audience) -> Vec<PoolState>,
    ) -> anyhow::Result<()> {
        ConnectionCounter::configure(&mut self.counter, host, self.clock)?;
        let inherited = std::mem::take(&mut self.inherited_outputs);
        let inherited_pools = std::mem::take(&mut self.inherited_pools);
        let mut imported = std::mem::take(&mut self.imported);
        for kind in KINDS {
            let audience = (kind.configured)(host).then(|| kind.audience(host));
            let is_inherited = inherited.iter().any(|name| name == kind.name);
            if (audience.is_some() || is_inherited) && !self.running.contains_key(kind.name) {
                let output = (kind.make)(Setup {
                    clock: self.clock,
                    importer: self.importer.clone(),
                    counter: self.counter.clone(),
                    inherited: inherited_pools
                        .iter()
                        .filter(|_| is_inherited)
                        .cloned()
                        .collect(),
                    imported: imported
                        .extract_if(.., |_| kind.name == ovn::NAME)
                        .collect(),
                });
                let running = Running {
                    runner: Runner::start(kind.name, output, self.clock)?
                        .notifying(self.in_force_changed.clone()),
                    audience: None,
                    delivery: Delivery::default(),
                    kind,
                };
                self.running.insert(kind.name, running);
            }
            let Some(running) = self.running.get_mut(kind.name) else {
                continue;
            };
            let before = std::mem::replace(&mut running.audience, audience);
            match audience {
                Some(audience) if before != Some(audience) => {
                    kind.unattended(host).inspect(|it| tracing::warn!("{it}"));
                    running.delivery = Delivery {
                        host: Some(host.clone()),
                        role: Some(match audience {
                            Audience::Local => WriterRole::Alone,
                            Audience::Shared => WriterRole::Standby,
                        }),
                        all_pools: Some(all_pools(audience)),
                        updates: Vec::new(),
                    };
                }
                Some(_) => running.delivery.host = Some(host.clone()),
                None if before.is_some() || is_inherited => {
                    running.delivery = Delivery::default();
                    running.runner.remove();
                }
                None => {}
            }
        }
        Ok(())
    }

    pub fn update(&mut self, audience: Audience, update: &PoolUpdate) {
        let running = self.running.values_mut();
        for running in running.filter(|it| it.audience == Some(audience)) {
            running.delivery.updates.push(update.clone());
        }
    }

    pub fn set_role(&mut self, output: &str, role: WriterRole) {
        if let Some(running) = self.running.get_mut(output) {
            running.delivery.role = Some(role);
        }
    }

    /// Hands each output what has been gathered for it. It never waits for one.
    pub fn flush(&mut self) {
        for running in self
            .running
            .values_mut()
            .filter(|it| !it.delivery.is_empty())
        {
            (running.runner).deliver(std::mem::take(&mut running.delivery));
        }
    }

    /// For all that has been flushed to the outputs that balance on this host.
    pub fn receipt(&self) -> Receipt {
        let local = self.present().filter(|it| !it.kind.shared);
        Receipt(
            local
                .map(|it| (it.kind.name, it.runner.receipt()))
                .collect(),
        )
    }

    /// The announced frontends that nftables has, or without that output HAProxy. It is `None` until
    /// that one has first tried, and empty while its thread is stuck.
    pub fn in_force(&self) -> Option<Arc<FrontendsInForce>> {
        let mut balancers = [nftables::NAME, haproxy::NAME].into_iter();
        let balancer =
            balancers.find_map(|it| self.running.get(it).filter(|it| it.audience.is_some()));
        balancer.map_or_else(|| Some(Arc::default()), |it| it.runner.in_force())
    }

    /// Resolves when an output has given other frontends in force. It is safe to cancel. A thread that
    /// is stuck cannot say so, so also look about once a second.
    pub async fn in_force_changed(&self) {
        self.in_force_changed.notified().await;
    }

    /// The outputs whose load balancer may hold something of ours.
    fn present(&self) -> impl Iterator<Item = &Running> {
        (self.running.values()).filter(|it| it.audience.is_some() || it.runner.is_removing())
    }

    pub fn names(&self) -> Vec<String> {
        self.present().map(|it| it.kind.name.to_owned()).collect()
    }

    pub fn local_names(&self) -> Vec<String> {
        let local = self.present().filter(|it| !it.kind.shared);
        local.map(|it| it.kind.name.to_owned()).collect()
    }

    /// The outputs that the fleet decides for, and whether each works.
    pub fn shared(&self) -> BTreeMap<&'static str, bool> {
        let shared = self
            .present()
            .filter(|it| it.audience == Some(Audience::Shared));
        shared.map(|it| (it.kind.name, it.runner.works())).collect()
    }

    pub fn conditions(&self) -> impl Iterator<Item = (&'static str, Condition)> {
        let count = self.counter().and_then(ConnectionCounter::last);
        self.present().map(move |it| {
            let mut condition = it.runner.condition();
            // An output's own error has the same cause.
            let failures = count.iter().flat_map(|count| count.failures());
            let failures = failures.filter(|(of, _)| *of == it.kind.name);
            let failures = failures.filter(|_| condition.error.is_none());
            (condition.warnings).extend(failures.map(|(_, text)| text.to_owned().into()));
            (it.kind.name, condition)
        })
    }

    /// `None` if no output balances on this host.
    pub fn counter(&self) -> Option<&ConnectionCounter> {
        let mut local = self.running.values().filter(|it| !it.kind.shared);
        (self.counter.as_ref()).filter(|_| local.any(|it| it.audience.is_some()))
    }

    /// The last count of connections. It never waits, and has an old one followed by another.
    pub fn connections(&self) -> Option<Arc<Connections>> {
        self.counter().map(ConnectionCounter::last_and_ask)
    }

    /// Ends every output once it has applied what was last flushed.
    pub async fn stop(self) {
        let running = self.running.into_iter();
        let stopping: Vec<_> = running.map(|(name, it)| (name, it.runner.stop())).collect();
        let deadline = Instant::now() + STOP_TIMEOUT;
        for (output, stopped) in stopping {
            if timeout_at(deadline, stopped).await.is_err() {
                tracing::warn!(output, "output did not take its last selection in time");
            }
        }
    }
}

/// Tells whether the local outputs have applied a change.
#[derive(Debug, Default)]
pub struct Receipt(Vec<(&'static str, oneshot::Receiver<bool>)>);

impl Receipt {
    /// For a change that has yet to reach the outputs: all of them are pending.
    pub fn void(mut self) -> Self {
        self.0.iter_mut().for_each(|it| it.1 = oneshot::channel().1);
        self
    }

    /// The outputs that have failed to apply it, or have not done so within `timeout`.
    pub async fn pending(self, timeout: Duration) -> Vec<&'static str> {
        let (deadline, mut pending) = (Instant::now() + timeout, Vec::new());
        for (output, receipt) in self.0 {
            let applied = matches!(timeout_at(deadline, receipt).await, Ok(Ok(true)));
            pending.extend((!applied).then_some(output));
        }
        pending
    }
}

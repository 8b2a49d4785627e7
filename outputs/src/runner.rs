//! Running one output on a thread of its own, so that a slow one delays nothing else.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Context;
use evpulse_config::HostSettings;
use evpulse_engine::Time;
use evpulse_engine::output::{PoolState, PoolUpdate, WriterRole};
use evpulse_engine::vip::FrontendsInForce;
use tokio::sync::{Notify, oneshot};

use crate::mailbox::Mailbox;
use crate::output::{Clock, Desired, Output, Progress};
use crate::pools::{Changes, PendingUpdates, Pools};
use crate::warning::Warning;

const RECONCILE_EVERY: Duration = Duration::from_secs(1);
/// An output whose call has lasted this long steers nothing.
const STUCK_AFTER: Duration = Duration::from_secs(5);

/// How an output is doing.
#[derive(Clone, Debug, Default)]
pub struct Condition {
    pub error: Option<String>,
    pub warnings: Vec<Warning>,
    /// How long the last selection took to apply, or one has been waiting, whichever is longer.
    pub lag: Duration,
}

impl Condition {
    /// The warnings for the status and the log, which have only so many of one kind.
    pub fn listed_warnings(&self) -> impl Iterator<Item = &Warning> {
        self.warnings.iter().filter(|it| it.is_listed)
    }
}

/// What the output is to do next. It is posted as a whole, so that the output sees a change of
/// settings, role and pools together.
#[derive(Default)]
pub(crate) struct Delivery {
    pub host: Option<Arc<HostSettings>>,
    pub role: Option<WriterRole>,
    /// Every pool, in place of those that it has. The updates come after that.
    pub all_pools: Option<Vec<PoolState>>,
    pub updates: Vec<PoolUpdate>,
}

impl Delivery {
    pub fn is_empty(&self) -> bool {
        self.host.is_none()
            && self.role.is_none()
            && self.all_pools.is_none()
            && self.updates.is_empty()
    }
}

#[derive(Default)]
struct Inbox {
    /// `None` once the output is no longer configured.
    host: Option<Arc<HostSettings>>,
    role: Option<WriterRole>,
    /// The pools that it has go, unless `updates` puts them.
    replaces_all: bool,
    updates: PendingUpdates,
    /// Each is told whether all that was posted before it is in force.
    receipts: Vec<oneshot::Sender<bool>>,
    /// When the oldest change came that the thread has not taken, and that it has not applied.
    posted_at: Option<Time>,
    unapplied_since: Option<Time>,
    /// What the output wrote is still to be undone.
    removing: bool,
    stopping: bool,
    unread: bool,
    condition: Condition,
    /// When the call began that the output is in.
    busy_since: Option<Time>,
    in_force: Option<Arc<FrontendsInForce>>,
    in_force_changed: Arc<Notify>,
}

pub(crate) struct Runner {
    inbox: Arc<Mailbox<Inbox>>,
    clock: Clock,
    ended: oneshot::Receiver<()>,
}

impl Runner {
    pub fn start(
        name: &'static str,
        output: Box<dyn Output>,
        clock: Clock,
    ) -> anyhow::Result<Self> {
        let inbox = Arc::new(Mailbox::default());
        let (end, ended) = oneshot::channel();
        let theirs = inbox.clone();
        thread::Builder::new()
            .name(name.into())
            .spawn(move || {
                run(name, output, &theirs, clock);
                drop(end);
            })
            .with_context(|| format!("cannot start the thread of the {name} output"))?;
        Ok(Self {
            inbox,
            clock,
            ended,
        })
    }

    fn post(&self, change: impl FnOnce(&mut Inbox)) {
        self.inbox.post(|inbox| {
            change(inbox);
            inbox.unread = true;
        });
    }

    pub fn deliver(&self, delivery: Delivery) {
        self.post(|inbox| {
            if let Some(host) = delivery.host {
                (inbox.host, inbox.removing) = (Some(host), false);
            }
            inbox.role = delivery.role.or(inbox.role);
            if delivery.all_pools.is_some() {
                (inbox.replaces_all, inbox.updates) = (true, PendingUpdates::default());
            }
            let all = delivery
                .all_pools
                .into_iter()
                .flatten()
                .map(PoolUpdate::Put);
            all.chain(delivery.updates)
                .for_each(|it| inbox.updates.push(it));
            inbox.posted_at.get_or_insert_with(self.clock);
        });
    }

    /// Resolves to whether all that has been delivered is in force, once the output has tried.
    pub fn receipt(&self) -> oneshot::Receiver<bool> {
        let (sender, receipt) = oneshot::channel();
        self.post(|inbox| inbox.receipts.push(sender));
        receipt
    }

    /// Has the output undo what it wrote, and try until it succeeds or is configured again.
    pub fn remove(&self) {
        self.post(|inbox| (inbox.host, inbox.removing) = (None, true));
    }

    pub fn is_removing(&self) -> bool {
        self.inbox.lock().removing
    }

    pub fn works(&self) -> bool {
        self.inbox.lock().condition.error.is_none()
    }

    pub fn in_force(&self) -> Option<Arc<FrontendsInForce>> {
        let inbox = self.inbox.lock();
        match inbox.busy_since {
            Some(since) if (self.clock)().since(since) >= STUCK_AFTER => Some(Arc::default()),
            _ => inbox.in_force.clone(),
        }
    }

    /// Has `changed` told whenever the output gives other frontends in force.
    pub fn notifying(self, changed: Arc<Notify>) -> Self {
        self.inbox.lock().in_force_changed = changed;
        self
    }

    pub fn condition(&self) -> Condition {
        let inbox = self.inbox.lock();
        let mut condition = inbox.condition.clone();
        if let Some(since) = inbox.unapplied_since.or(inbox.posted_at) {
            condition.lag = condition.lag.max((self.clock)().since(since));
        }
        condition
    }

    /// The result resolves when the thread has done what was delivered, and ended.
    pub fn stop(self) -> oneshot::Receiver<()> {
        self.post(|inbox| inbox.stopping = true);
        self.ended
    }
}

fn run(name: &str, mut output: Box<dyn Output>, mailbox: &Mailbox<Inbox>, clock: Clock) {
    let (mut pools, mut receipts) = (Pools::default(), Vec::new());
    let (mut condition, mut wait) = (Condition::default(), RECONCILE_EVERY);
    loop {
        let mut inbox = mailbox.wait(wait, |inbox| inbox.unread);
        (inbox.unread, inbox.busy_since) = (false, Some(clock()));
        let posted_at = inbox.posted_at.take();
        inbox.unapplied_since = inbox.unapplied_since.or(posted_at);
        receipts.append(&mut inbox.receipts);
        let (host, role) = (
            inbox.host.clone(),
            inbox.role.unwrap_or(WriterRole::Standby),
        );
        let (updates, replaces_all) = (
            inbox.updates.take(),
            std::mem::take(&mut inbox.replaces_all),
        );
        let (unapplied_since, removing, stopping) =
            (inbox.unapplied_since, inbox.removing, inbox.stopping);
        drop(inbox);

        let (mut changes, now) = (Changes::default(), clock());
        if replaces_all || host.is_none() {
            let old = std::mem::take(&mut pools);
            changes
                .changed
                .extend(old.iter().map(|it| it.pool.name.clone()));
        }
        updates.for_each(|update| pools.apply(update, &mut changes, now));
        pools.expire(&mut changes, now);
        let (pools, changes) = (&pools, &changes);
        let outcome = match &host {
            Some(host) => output.reconcile(Desired {
                host,
                pools,
                changes,
                role,
            }),
            None if removing => output.remove().map(|()| Progress::Done),
            None => Ok(Progress::Done),
        };

        let in_force = matches!(outcome, Ok(Progress::Done));
        let (done, now) = (
            in_force || matches!(outcome, Ok(Progress::Incomplete)),
            clock(),
        );
        let is_working = matches!(outcome, Ok(Progress::Working));
        let next = Condition {
            error: match outcome {
                Ok(Progress::Done | Progress::Incomplete) => None,
                Ok(Progress::Working) => condition.error.clone(),
                Err(error) => Some(format!("{error:#}")),
            },
            warnings: output.warnings(),
            lag: unapplied_since.map_or(condition.lag, |since| now.since(since)),
        };
        log_changes(name, &condition, &next);
        condition = next;
        let frontends = output.in_force();
        let mut inbox = mailbox.lock();
        let was_stuck = (inbox.busy_since.take()).is_some_and(|it| now.since(it) >= STUCK_AFTER);
        if was_stuck
            || frontends.as_ref().map(Arc::as_ptr) != inbox.in_force.as_ref().map(Arc::as_ptr)
        {
            inbox.in_force = frontends;
            inbox.in_force_changed.notify_one();
        }
        inbox.unapplied_since = unapplied_since.filter(|_| !done);
        inbox.condition = condition.clone();
        inbox.removing &= !(removing && done);
        drop(inbox);
        for receipt in receipts.extract_if(.., |it| !is_working || it.is_closed()) {
            let _ = receipt.send(in_force);
        }
        if stopping && !is_working {
            return;
        }
        let expiry = pools.next_expiry().map(|at| at.since(now));
        wait = expiry
            .into_iter()
            .chain(output.next_call())
            .fold(RECONCILE_EVERY, Duration::min);
    }
}

fn log_changes(output: &str, old: &Condition, new: &Condition) {
    match &new.error {
        _ if new.error == old.error => {}
        Some(error) => tracing::error!(output, "{error}"),
        None => tracing::info!(output, "output works again"),
    }
    for warning in new
        .listed_warnings()
        .filter(|&new| old.listed_warnings().all(|old| old != new))
    {
        tracing::warn!(output, "{warning}");
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::SeqCst;
    use std::sync::mpsc;
    use std::time::Instant;

    use super::*;
    use crate::testing::{at, host, real_clock};

    /// Fails its first removal, and tells of each.
    struct FailsOnce(mpsc::Sender<()>, usize);

    impl Output for FailsOnce {
        fn reconcile(&mut self, _: Desired<'_>) -> anyhow::Result<Progress> {
            Ok(Progress::Done)
        }

        fn remove(&mut self) -> anyhow::Result<()> {
            self.0.send(())?;
            self.1 += 1;
            anyhow::ensure!(self.1 > 1, "busy");
            Ok(())
        }
    }

    #[test]
    fn a_removal_is_repeated_until_it_succeeds() {
        let (tell, tries) = mpsc::channel();
        let runner = Runner::start("test", Box::new(FailsOnce(tell, 0)), real_clock).unwrap();
        runner.remove();
        for _ in 0..2 {
            tries.recv_timeout(Duration::from_secs(30)).unwrap();
        }
        let _ = runner.stop().blocking_recv();
        assert_eq!(tries.iter().count(), 0);
    }

    /// Has one frontend in force, and ends a call only when it is told to.
    struct Gated(mpsc::Receiver<()>, Arc<FrontendsInForce>);

    impl Output for Gated {
        fn reconcile(&mut self, _: Desired<'_>) -> anyhow::Result<Progress> {
            self.0.recv()?;
            Ok(Progress::Done)
        }

        fn remove(&mut self) -> anyhow::Result<()> {
            Ok(())
        }

        fn in_force(&self) -> Option<Arc<FrontendsInForce>> {
            Some(self.1.clone())
        }
    }

    #[test]
    fn an_output_has_nothing_in_force_while_it_is_stuck() {
        static SECONDS: AtomicU64 = AtomicU64::new(0);
        let frontends = Arc::new([("web".into(), ([203, 0, 113, 1], 80).into())].into());
        let (go_on, gate) = mpsc::channel();
        let output = Box::new(Gated(gate, Arc::clone(&frontends)));
        let runner = Runner::start("test", output, || at(SECONDS.load(SeqCst))).unwrap();
        runner.deliver(Delivery {
            host: Some(host("version = 1")),
            ..Delivery::default()
        });
        let wait_for = |wanted: Arc<FrontendsInForce>, step| {
            let start = Instant::now();
            while runner.in_force().as_ref() != Some(&wanted) {
                assert!(start.elapsed() < Duration::from_secs(30));
                SECONDS.fetch_add(step, SeqCst);
                thread::sleep(Duration::from_millis(1));
            }
        };
        for _ in 0..2 {
            go_on.send(()).unwrap();
            wait_for(Arc::clone(&frontends), 0);
            wait_for(Arc::default(), 1);
        }
        drop(go_on);
        let _ = runner.stop().blocking_recv();
    }

    /// Gives these outcomes in turn, one for each call, and then stays with the last.
    struct Scripted(Vec<Option<Progress>>);

    impl Output for Scripted {
        fn reconcile(&mut self, _: Desired<'_>) -> anyhow::Result<Progress> {
            let outcome = self.0[0];
            self.0.drain(..usize::from(self.0.len() > 1));
            outcome.context("unreachable")
        }

        fn next_call(&self) -> Option<Duration> {
            Some(Duration::from_millis(1))
        }

        fn remove(&mut self) -> anyhow::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn a_receipt_waits_while_the_output_works_and_tells_of_a_failure() {
        for (last, in_force) in [
            (Some(Progress::Done), true),
            (Some(Progress::Incomplete), false),
            (None, false),
        ] {
            let outcomes = [vec![Some(Progress::Working); 50], vec![last]].concat();
            let runner = Runner::start("test", Box::new(Scripted(outcomes)), real_clock).unwrap();
            runner.deliver(Delivery {
                host: Some(host("version = 1")),
                ..Delivery::default()
            });
            assert_eq!(runner.receipt().blocking_recv(), Ok(in_force));
            let _ = runner.stop().blocking_recv();
        }
    }
}

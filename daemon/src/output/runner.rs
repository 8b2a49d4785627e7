//! Running each output on a thread of its own, so that a slow one delays nothing else.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::Context;
use evpulse_engine::Time;
use tokio::sync::oneshot;

use super::{Output, Snapshot};
use crate::clock;

const RECONCILE_EVERY: Duration = Duration::from_secs(1);

/// How an output is doing.
#[derive(Clone, Debug, Default)]
pub struct Condition {
    pub error: Option<String>,
    pub warnings: Vec<String>,
    /// How long the last selection took to apply, or one has been waiting, whichever is longer.
    pub lag: Duration,
}

#[derive(Default)]
struct Mailbox {
    /// Only the newest matters.
    snapshot: Option<Arc<Snapshot>>,
    /// When the oldest snapshot came that the thread has not taken, and that it has not applied.
    posted_at: Option<Time>,
    owed_since: Option<Time>,
    /// The output is no longer configured, and what it wrote is still there.
    removing: bool,
    stopping: bool,
    /// There is something new in here.
    unread: bool,
    condition: Condition,
}

#[derive(Default)]
struct Shared {
    mailbox: Mutex<Mailbox>,
    posted: Condvar,
}

impl Shared {
    fn mailbox(&self) -> MutexGuard<'_, Mailbox> {
        self.mailbox.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Runner {
    shared: Arc<Shared>,
    ended: oneshot::Receiver<()>,
}

impl Runner {
    pub fn start(name: &'static str, output: Box<dyn Output>) -> anyhow::Result<Self> {
        let shared = Arc::new(Shared::default());
        let (end, ended) = oneshot::channel();
        let theirs = shared.clone();
        thread::Builder::new()
            .name(name.into())
            .spawn(move || {
                run(name, output, &theirs);
                drop(end);
            })
            .with_context(|| format!("cannot start the thread of the {name} output"))?;
        Ok(Self { shared, ended })
    }

    fn post(&self, change: impl FnOnce(&mut Mailbox)) {
        let mut mailbox = self.shared.mailbox();
        change(&mut mailbox);
        mailbox.unread = true;
        self.shared.posted.notify_one();
    }

    pub fn publish(&self, snapshot: Arc<Snapshot>) {
        self.post(|mailbox| {
            (mailbox.snapshot, mailbox.removing) = (Some(snapshot), false);
            mailbox.posted_at.get_or_insert_with(clock::now);
        });
    }

    /// Has the output undo what it wrote, and try until it succeeds or gets a new snapshot.
    pub fn remove(&self) {
        self.post(|mailbox| (mailbox.snapshot, mailbox.removing) = (None, true));
    }

    pub fn is_removing(&self) -> bool {
        self.shared.mailbox().removing
    }

    pub fn condition(&self) -> Condition {
        let mailbox = self.shared.mailbox();
        let mut condition = mailbox.condition.clone();
        if let Some(since) = mailbox.owed_since.or(mailbox.posted_at) {
            condition.lag = condition.lag.max(clock::now().since(since));
        }
        condition
    }

    /// The result resolves when the thread has done what was posted, and ended.
    pub fn stop(self) -> oneshot::Receiver<()> {
        self.post(|mailbox| mailbox.stopping = true);
        self.ended
    }
}

fn run(name: &str, mut output: Box<dyn Output>, shared: &Shared) {
    let mut condition = Condition::default();
    let mut rest = RECONCILE_EVERY;
    loop {
        let quiet = |mailbox: &mut Mailbox| !mailbox.unread;
        let waited = (shared.posted).wait_timeout_while(shared.mailbox(), rest, quiet);
        let (mut mailbox, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let current = mailbox.snapshot.clone();
        mailbox.unread = false;
        let posted_at = mailbox.posted_at.take();
        let owed_since = mailbox.owed_since.or(posted_at);
        mailbox.owed_since = owed_since;
        let (removing, stopping) = (mailbox.removing, mailbox.stopping);
        drop(mailbox);

        let began = clock::now();
        let outcome = match &current {
            Some(snapshot) => output.reconcile(snapshot),
            None if removing => output.remove(),
            None => Ok(()),
        };
        // If control has stalled, no snapshot will come to say that a lease has passed.
        let pools = current.iter().flat_map(|snapshot| &snapshot.pools);
        let lapses = pools.filter_map(|pool| pool.next_lapse(began));
        rest = lapses.min().map_or(RECONCILE_EVERY, |at| {
            at.since(clock::now()).min(RECONCILE_EVERY)
        });
        let next = Condition {
            error: outcome.err().map(|error| format!("{error:#}")),
            warnings: output.warnings(),
            lag: owed_since.map_or(condition.lag, |since| clock::now().since(since)),
        };
        log_changes(name, &condition, &next);
        condition = next;
        let mut mailbox = shared.mailbox();
        mailbox.owed_since = owed_since.filter(|_| condition.error.is_some());
        mailbox.condition = condition.clone();
        mailbox.removing &= !removing || condition.error.is_some();
        if stopping {
            return;
        }
    }
}

fn log_changes(output: &str, old: &Condition, new: &Condition) {
    match &new.error {
        _ if new.error == old.error => {}
        Some(error) => tracing::error!(output, "{error}"),
        None => tracing::info!(output, "output works again"),
    }
    for warning in new
        .warnings
        .iter()
        .filter(|new| !old.warnings.contains(new))
    {
        tracing::warn!(output, "{warning}");
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    /// Fails its first removal, and tells of each.
    struct Stubborn(mpsc::Sender<()>, usize);

    impl Output for Stubborn {
        fn reconcile(&mut self, _: &Snapshot) -> anyhow::Result<()> {
            Ok(())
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
        let runner = Runner::start("stubborn", Box::new(Stubborn(tell, 0))).unwrap();
        runner.remove();
        for _ in 0..2 {
            tries.recv_timeout(Duration::from_secs(30)).unwrap();
        }
        let _ = runner.stop().blocking_recv();
        assert_eq!(tries.iter().count(), 0);
    }
}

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
    ending: Option<Ending>,
    condition: Condition,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The load balancer keeps the last snapshot.
    Leave,
    /// The output is no longer configured.
    Remove,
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
    /// `after` is an earlier runner of the same output, which must have ended first.
    pub fn start(
        name: &'static str,
        output: Box<dyn Output>,
        after: Option<oneshot::Receiver<()>>,
    ) -> anyhow::Result<Self> {
        let shared = Arc::new(Shared::default());
        let (end, ended) = oneshot::channel();
        let theirs = shared.clone();
        thread::Builder::new()
            .name(name.into())
            .spawn(move || {
                let _ = after.map(oneshot::Receiver::blocking_recv);
                run(name, output, &theirs);
                drop(end);
            })
            .with_context(|| format!("cannot start the thread of the {name} output"))?;
        Ok(Self { shared, ended })
    }

    pub fn publish(&self, snapshot: Arc<Snapshot>) {
        let mut mailbox = self.shared.mailbox();
        mailbox.snapshot = Some(snapshot);
        mailbox.posted_at.get_or_insert_with(clock::now);
        self.shared.posted.notify_one();
    }

    pub fn condition(&self) -> Condition {
        let mailbox = self.shared.mailbox();
        let mut condition = mailbox.condition.clone();
        if let Some(since) = mailbox.owed_since.or(mailbox.posted_at) {
            condition.lag = condition.lag.max(clock::now().since(since));
        }
        condition
    }

    /// The result resolves when the thread has finished.
    pub fn end(self, ending: Ending) -> oneshot::Receiver<()> {
        self.shared.mailbox().ending = Some(ending);
        self.shared.posted.notify_one();
        self.ended
    }
}

fn run(name: &str, mut output: Box<dyn Output>, shared: &Shared) {
    let mut current = None;
    let mut condition = Condition::default();
    loop {
        let quiet = |mailbox: &mut Mailbox| mailbox.snapshot.is_none() && mailbox.ending.is_none();
        let waited = (shared.posted).wait_timeout_while(shared.mailbox(), RECONCILE_EVERY, quiet);
        let (mut mailbox, _) = waited.unwrap_or_else(PoisonError::into_inner);
        current = mailbox.snapshot.take().or(current);
        let posted_at = mailbox.posted_at.take();
        let owed_since = mailbox.owed_since.or(posted_at);
        mailbox.owed_since = owed_since;
        let ending = mailbox.ending;
        drop(mailbox);

        let outcome = match (&current, ending) {
            (_, Some(Ending::Remove)) => output.remove(),
            (Some(snapshot), _) => output.reconcile(snapshot),
            (None, _) => Ok(()),
        };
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
        if ending.is_some() {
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

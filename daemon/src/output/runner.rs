//! Running each output on a thread of its own, so that a slow one delays nothing else.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::oneshot;

use super::{Output, Snapshot};

const RECONCILE_EVERY: Duration = Duration::from_secs(1);

/// How an output is doing.
#[derive(Clone, Debug, Default)]
pub struct Condition {
    pub error: Option<String>,
    pub warnings: Vec<String>,
}

#[derive(Default)]
struct Mailbox {
    /// Only the newest matters.
    snapshot: Option<Arc<Snapshot>>,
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
        self.shared.mailbox().snapshot = Some(snapshot);
        self.shared.posted.notify_one();
    }

    pub fn condition(&self) -> Condition {
        self.shared.mailbox().condition.clone()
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
        };
        log_changes(name, &condition, &next);
        condition = next;
        shared.mailbox().condition = condition.clone();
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

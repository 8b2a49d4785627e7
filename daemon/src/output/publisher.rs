//! The set of running outputs, kept in step with the config.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::runner::{Condition, Ending, Runner};
use super::{KINDS, Snapshot};
use crate::config::Config;

/// How long a stopping daemon waits for its outputs to take their last snapshot.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Publisher {
    running: BTreeMap<&'static str, Runner>,
    ending: BTreeMap<&'static str, oneshot::Receiver<()>>,
}

impl Publisher {
    /// Starts and removes outputs to match `config`. `inherited` names those that an earlier run
    /// wrote, which are removed too if they are no longer configured.
    pub fn configure(&mut self, config: &Config, inherited: &[String]) -> anyhow::Result<()> {
        for kind in KINDS {
            let (name, wanted) = (kind.name, (kind.configured)(config));
            let left_over = inherited.iter().any(|left| left == name);
            if (wanted || left_over) && !self.running.contains_key(name) {
                let runner = Runner::start(name, (kind.make)(), self.ending.remove(name))?;
                self.running.insert(name, runner);
            }
            if !wanted && let Some(runner) = self.running.remove(name) {
                self.ending.insert(name, runner.end(Ending::Remove));
            }
        }
        Ok(())
    }

    pub fn names(&self) -> Vec<String> {
        self.running.keys().map(|&name| name.to_owned()).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    pub fn publish(&self, snapshot: Snapshot) {
        let snapshot = Arc::new(snapshot);
        for runner in self.running.values() {
            runner.publish(snapshot.clone());
        }
    }

    pub fn conditions(&self) -> impl Iterator<Item = (&'static str, Condition)> {
        let running = self.running.iter();
        running.map(|(&name, runner)| (name, runner.condition()))
    }

    /// Ends every output once it has applied what was last published.
    pub async fn stop(mut self) {
        for (name, runner) in self.running {
            self.ending.insert(name, runner.end(Ending::Leave));
        }
        let deadline = tokio::time::Instant::now() + PATIENCE;
        for (output, ended) in self.ending {
            if tokio::time::timeout_at(deadline, ended).await.is_err() {
                tracing::warn!(output, "output did not take its last selection in time");
            }
        }
    }
}

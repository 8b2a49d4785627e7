//! The set of running outputs, kept in step with the config.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::runner::{Condition, Runner};
use super::{KINDS, Snapshot};
use crate::config::Config;
use crate::imports::Importer;

/// How long a stopping daemon waits for its outputs to take their last snapshot.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Publisher {
    importer: Importer,
    configured: BTreeMap<&'static str, Runner>,
    /// These keep their thread, so that one configured again cannot race with its own removal.
    retired: BTreeMap<&'static str, Runner>,
}

impl Publisher {
    pub fn new(importer: Importer) -> Self {
        Self {
            importer,
            configured: BTreeMap::new(),
            retired: BTreeMap::new(),
        }
    }

    /// Starts and removes outputs to match `config`. `inherited` names those that an earlier run
    /// wrote, which are removed too if they are no longer configured.
    pub fn configure(&mut self, config: &Config, inherited: &[String]) -> anyhow::Result<()> {
        for kind in KINDS {
            let (name, wanted) = (kind.name, (kind.configured)(config));
            let left_over = inherited.iter().any(|left| left == name);
            if (wanted || left_over) && !self.configured.contains_key(name) {
                let start = || {
                    let mut output = (kind.make)(&self.importer);
                    if left_over {
                        output.inherit();
                    }
                    Runner::start(name, output)
                };
                let runner = self.retired.remove(name).map_or_else(start, Ok)?;
                self.configured.insert(name, runner);
                if let Some(warning) = kind.unattended(config) {
                    tracing::warn!("{warning}");
                }
            }
            if !wanted && let Some(runner) = self.configured.remove(name) {
                runner.remove();
                self.retired.insert(name, runner);
            }
        }
        Ok(())
    }

    /// The outputs whose load balancer may hold something of ours.
    fn present(&self) -> impl Iterator<Item = (&'static str, &Runner)> {
        let removing = self
            .retired
            .iter()
            .filter(|(_, runner)| runner.is_removing());
        let present = self.configured.iter().chain(removing);
        present.map(|(&name, runner)| (name, runner))
    }

    pub fn names(&self) -> Vec<String> {
        self.present().map(|(name, _)| name.to_owned()).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.configured.is_empty()
    }

    pub fn publish(&self, snapshot: Snapshot) {
        let snapshot = Arc::new(snapshot);
        for runner in self.configured.values() {
            runner.publish(snapshot.clone());
        }
    }

    pub fn conditions(&self) -> impl Iterator<Item = (&'static str, Condition)> {
        self.present()
            .map(|(name, runner)| (name, runner.condition()))
    }

    /// Ends every output once it has applied what was last published.
    pub async fn stop(self) {
        let runners = self.configured.into_iter().chain(self.retired);
        let stopping: Vec<_> = runners
            .map(|(name, runner)| (name, runner.stop()))
            .collect();
        let deadline = tokio::time::Instant::now() + PATIENCE;
        for (output, stopped) in stopping {
            if tokio::time::timeout_at(deadline, stopped).await.is_err() {
                tracing::warn!(output, "output did not take its last selection in time");
            }
        }
    }
}

//! The set of running outputs, kept in step with the config.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use evpulse_engine::health_table::SavedSelection;

use super::runner::{Condition, Runner};
use super::{KINDS, Snapshot};
use crate::config::Config;
use crate::imports::Importer;

/// How long a stopping daemon waits for its outputs to take their last snapshot.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Publisher {
    importer: Importer,
    in_fleet: bool,
    configured: BTreeMap<&'static str, Runner>,
    /// These keep their thread, so that one configured again cannot race with its own removal.
    retired: BTreeMap<&'static str, Runner>,
}

impl Publisher {
    pub fn new(importer: Importer) -> Self {
        Self {
            importer,
            in_fleet: false,
            configured: BTreeMap::new(),
            retired: BTreeMap::new(),
        }
    }

    /// Starts and removes outputs to match `config`. `inherited` names those that an earlier run
    /// wrote, which are removed too if they are no longer configured.
    pub fn configure(
        &mut self,
        config: &Config,
        inherited: &[String],
        memories: &[SavedSelection],
    ) -> anyhow::Result<()> {
        self.in_fleet = config.fleet.is_some();
        for kind in KINDS {
            let (name, wanted) = (kind.name, (kind.configured)(config));
            let left_over = inherited.iter().any(|left| left == name);
            if (wanted || left_over) && !self.configured.contains_key(name) {
                let start = || {
                    let mut output = (kind.make)(&self.importer);
                    if left_over {
                        output.inherit(memories);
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

    /// The outputs that the fleet drives, or else those that follow this host's selection.
    fn driven(&self, by_fleet: bool) -> impl Iterator<Item = (&'static str, &Runner)> {
        let kinds = KINDS.iter();
        let kinds = kinds.filter(move |kind| (kind.shared && self.in_fleet) == by_fleet);
        kinds.filter_map(|kind| Some((kind.name, self.configured.get(kind.name)?)))
    }

    /// Whether no output follows this host's selection.
    pub fn is_empty(&self) -> bool {
        self.driven(false).next().is_none()
    }

    pub fn publish(&self, snapshot: Snapshot) {
        let snapshot = Arc::new(snapshot);
        for (_, runner) in self.driven(false) {
            runner.publish(snapshot.clone());
        }
    }

    /// The outputs that the fleet drives, and whether each works.
    pub fn shared(&self) -> impl Iterator<Item = (&'static str, bool)> {
        let shared = self.driven(true);
        shared.map(|(name, runner)| (name, runner.condition().error.is_none()))
    }

    pub fn publish_shared(&self, snapshot: impl Fn(&str) -> Snapshot) {
        for (name, runner) in self.driven(true) {
            runner.publish(Arc::new(snapshot(name)));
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

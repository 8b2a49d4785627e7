//! `handover.json`: what the next run of the daemon goes on from.
//!
//! It means nothing after a reboot, and losing it costs only a moment of `when_stale`, so it is
//! never synced to disk. A thread of its own writes it, so that no lease waits for the disk.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fs, mem, thread};

use anyhow::{Context, ensure};
use evpulse_engine::node::HandoverChange;
use evpulse_engine::selection::{PoolHandover, SavedSelection};
use evpulse_engine::{PoolName, Time};
use evpulse_outputs::Mailbox;
use serde::{Deserialize, Serialize, Serializer};
use tokio::sync::oneshot;

use super::journal::{self, Durability, Journal};
use crate::clock;

const VERSION: u32 = 1;
/// Leaves half of the clock's range. At its end, source ports would stop moving and no probe be sent.
const LATEST_EPOCH: Duration = Duration::from_nanos(u64::MAX / 2);
/// How long a stopping daemon waits for the file.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Serialize, Deserialize)]
pub struct Handover<P = Vec<SavedSelection>> {
    version: u32,
    pub boot: String,
    /// See [`evpulse_engine::prober::Setup::epoch`].
    pub epoch: Duration,
    /// The outputs that the daemon wrote, and the selection that they have or are about to get.
    pub outputs: Vec<String>,
    pub pools: P,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct HandoverLine {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    put: Vec<SavedSelection>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    until: BTreeMap<PoolName, Option<Time>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    removed: Vec<PoolName>,
}

impl Handover {
    fn fresh() -> Self {
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            version: VERSION,
            boot: fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
            epoch: wall.saturating_sub(clock::now().since(Time::ZERO)),
            outputs: Vec::new(),
            pools: Vec::new(),
        }
    }

    pub fn decode(text: &[u8]) -> anyhow::Result<Self> {
        let file = journal::decode(text)?;
        let mut handover: Self = serde_json::from_str(file.snapshot)?;
        ensure!(handover.epoch <= LATEST_EPOCH, "its epoch is out of range");
        let keyed = |it: SavedSelection| (it.pool.clone(), it);
        let mut pools: BTreeMap<_, _> = handover.pools.into_iter().map(keyed).collect();
        for line in file.changes {
            let line: HandoverLine = serde_json::from_str(line)?;
            pools.extend(line.put.into_iter().map(keyed));
            for (name, until) in line.until {
                pools.entry(name).and_modify(|it| it.until = until);
            }
            line.removed
                .iter()
                .for_each(|name| drop(pools.remove(name)));
        }
        handover.pools = pools.into_values().collect();
        Ok(handover)
    }

    /// What the last daemon of this boot left at `path`, or else a fresh start.
    pub fn read(path: &Path) -> Self {
        let fresh = Self::fresh();
        match fs::read(path)
            .map_err(Into::into)
            .and_then(|it| Self::decode(&it))
        {
            Ok(left) if (left.version, &left.boot) == (fresh.version, &fresh.boot) => left,
            Ok(_) => fresh,
            Err(error) => {
                let absent = |error: &io::Error| error.kind() == ErrorKind::NotFound;
                if !error.downcast_ref().is_some_and(absent) {
                    tracing::warn!(path = %path.display(), %error, "starting without the last selection");
                }
                fresh
            }
        }
    }
}

/// What is new of one pool. A lease that is given is later than the selection's own.
#[derive(Default)]
struct SavedPool {
    selection: Option<Box<PoolHandover>>,
    until: Option<Option<Time>>,
}

impl SavedPool {
    fn saved(&self) -> Option<SavedSelection> {
        let mut saved = self.selection.as_ref()?.saved();
        saved.until = self.until.unwrap_or(saved.until);
        Some(saved)
    }
}

/// It is written out pool by pool, so that no second copy of all selections is made.
#[derive(Default)]
struct SavedPools(BTreeMap<PoolName, SavedPool>);

impl Serialize for SavedPools {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.0.values().filter_map(SavedPool::saved))
    }
}

#[derive(Default)]
struct Inbox {
    /// Merged by pool, so that a slow disk costs no more memory than the pools do. A pool with
    /// neither a selection nor a lease is removed.
    pools: BTreeMap<PoolName, SavedPool>,
    outputs: Option<Vec<String>>,
    stopping: bool,
    error: Option<String>,
}

pub struct HandoverWriter {
    inbox: Arc<Mailbox<Inbox>>,
    outputs: Option<Vec<String>>,
    ended: oneshot::Receiver<()>,
}

impl HandoverWriter {
    /// The file stays as it is until the first [`Self::save`], which must bring every pool.
    pub fn start(path: PathBuf, inherited: &Handover) -> anyhow::Result<Self> {
        let inbox = Arc::new(Mailbox::default());
        let (theirs, (end, ended)) = (inbox.clone(), oneshot::channel());
        let handover = Handover {
            version: VERSION,
            boot: inherited.boot.clone(),
            epoch: inherited.epoch,
            outputs: Vec::new(),
            pools: SavedPools::default(),
        };
        let thread = thread::Builder::new()
            .name("handover".into())
            .spawn(move || {
                run(Journal::new(path, Durability::Cached), handover, &theirs);
                drop(end);
            });
        thread.context("cannot start the thread that saves the selection")?;
        Ok(Self {
            inbox,
            outputs: None,
            ended,
        })
    }

    /// It never waits for the disk.
    pub fn save(&mut self, changes: Vec<(PoolName, HandoverChange)>, outputs: Vec<String>) {
        let outputs = Some(outputs).filter(|it| Some(it) != self.outputs.as_ref());
        if changes.is_empty() && outputs.is_none() {
            return;
        }
        self.inbox.post(|inbox| {
            if outputs.is_some() {
                (self.outputs, inbox.outputs) = (outputs.clone(), outputs);
            }
            for (name, change) in changes {
                let pool = inbox.pools.entry(name).or_default();
                match change {
                    HandoverChange::Put(it) => (pool.selection, pool.until) = (Some(it), None),
                    HandoverChange::Renew(until) => pool.until = Some(until),
                    HandoverChange::Remove => *pool = SavedPool::default(),
                }
            }
        });
    }

    /// Why the last write failed.
    pub fn error(&self) -> Option<String> {
        self.inbox.lock().error.clone()
    }

    /// Leaves only a snapshot, which every release can read.
    pub async fn stop(self) {
        self.inbox.post(|inbox| inbox.stopping = true);
        let _ = tokio::time::timeout(STOP_TIMEOUT, self.ended).await;
    }
}

fn run(mut journal: Journal, mut handover: Handover<SavedPools>, mailbox: &Mailbox<Inbox>) {
    loop {
        let has_work = |it: &Inbox| it.stopping || it.outputs.is_some() || !it.pools.is_empty();
        let mut inbox = mailbox.wait(Duration::MAX, has_work);
        let (changes, outputs) = (mem::take(&mut inbox.pools), inbox.outputs.take());
        let (stopping, had_failed) = (inbox.stopping, inbox.error.is_some());
        drop(inbox);

        let is_line = !stopping && outputs.is_none();
        handover.outputs = outputs.unwrap_or(handover.outputs);
        let (pools, mut line) = (&mut handover.pools.0, HandoverLine::default());
        for (name, change) in changes {
            match change {
                SavedPool {
                    selection: Some(_), ..
                } => {
                    line.put.extend(is_line.then(|| change.saved()).flatten());
                    pools.insert(name, change);
                }
                SavedPool {
                    until: Some(until), ..
                } => {
                    pools
                        .entry(name.clone())
                        .and_modify(|it| it.until = Some(until));
                    line.until.insert(name, until);
                }
                SavedPool { .. } => {
                    pools.remove(&name);
                    line.removed.push(name);
                }
            }
        }
        let written = journal.update(is_line.then_some(&line), || &handover);
        let error = written.err().map(|error| {
            let path = journal.path().display();
            format!("cannot write {path}: {error}; a restart will interrupt service")
        });
        if let Some(error) = error.as_ref().filter(|_| !had_failed) {
            tracing::error!("{error}");
        }
        mailbox.lock().error = error;
        if stopping {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_epoch_is_taken_over_unless_it_would_stop_the_clock() -> anyhow::Result<()> {
        let file = tempfile::NamedTempFile::new()?;
        for (seconds, kept) in [(7, true), (20_000_000_000, false)] {
            let epoch = Duration::from_secs(seconds);
            fs::write(
                &file,
                serde_json::to_vec(&Handover {
                    epoch,
                    ..Handover::fresh()
                })?,
            )?;
            assert_eq!(Handover::read(file.path()).epoch == epoch, kept);
        }
        Ok(())
    }

    #[test]
    fn lines_replace_renew_and_remove_pools() -> anyhow::Result<()> {
        let pool = |name, selected: &[&str]| json!({"pool": name, "vni": 1, "selected": selected, "until": 1, "empty": [false, false], "last": null});
        let mut snapshot = serde_json::to_value(Handover::fresh())?;
        snapshot["pools"] = json!([pool("a", &["10.0.0.1:80"]), pool("b", &[])]);
        let lines = [
            json!({"put": [pool("a", &[])]}),
            json!({"until": {"a": 9}, "removed": ["b"]}),
        ];
        let text = format!("{snapshot}\n{}\n{}\n{{\"removed\":[\"a", lines[0], lines[1]);
        let pools = Handover::decode(text.as_bytes())?.pools;
        let summary: Vec<_> = pools
            .iter()
            .map(|it| (&*it.pool, it.selected.len(), it.until))
            .collect();
        assert_eq!(summary, [("a", 0, Some(Time::from_nanos(9)))]);
        Ok(())
    }
}

//! Following etcd's changes, and noticing when they no longer come.
//!
//! A steady fleet's watch is silent, and so is one that has stalled. They differ in that etcd's
//! revision moves on, but others who share it move that too. A second watch, the check, then tells
//! whether any of those changes were the fleet's. A progress request would not do: several releases
//! of etcd answer one for a watch that is behind, and others may never answer.

use std::time::Duration;

use anyhow::{Result, ensure};
use etcd_client::{WatchResponse, WatchStream};
use futures_util::FutureExt;
use tokio::time::Instant;

use crate::etcd::Etcd;

/// A watch that has told of a change this recently needs no check.
const QUIET_LIMIT: Duration = Duration::from_secs(1);
/// How far a watch may be behind its check.
const CHECK_DURATION: Duration = Duration::from_secs(2);
/// How far a watch that does tell of changes may be behind. A mass failure needs some of this.
const LONGEST_LAG: Duration = Duration::from_secs(10);

pub struct Watch {
    stream: WatchStream,
    /// No change up to this revision is missing.
    heard: i64,
    heard_at: Instant,
    /// A revision that etcd has reached and the watch has not, and since when that is known.
    awaited: Option<(i64, Instant)>,
    check: Option<StallCheck>,
}

struct StallCheck {
    stream: WatchStream,
    /// etcd's revision before it began.
    revision: i64,
    ends: Instant,
}

impl Watch {
    /// Of every change after `revision`.
    pub async fn start(etcd: &mut Etcd, revision: i64) -> Result<Self> {
        Ok(Self {
            stream: etcd.watch(revision).await?,
            heard: revision,
            heard_at: Instant::now(),
            awaited: None,
            check: None,
        })
    }

    /// Starts a check, if etcd has changed while the watch was silent.
    pub async fn check_if_quiet(&mut self, etcd: &mut Etcd) -> Result<()> {
        let revision = etcd.revision();
        if revision <= self.heard {
            return Ok(());
        }
        self.awaited.get_or_insert((revision, Instant::now()));
        if self.heard_at.elapsed() > QUIET_LIMIT && self.check.is_none() {
            self.check = Some(StallCheck {
                stream: etcd.watch(self.heard).await?,
                revision,
                ends: Instant::now() + CHECK_DURATION,
            });
        }
        Ok(())
    }

    /// Waits for as long as nothing changes. It is safe to cancel.
    pub async fn changes(&mut self) -> Result<WatchResponse> {
        let changes = match Etcd::changes(&mut self.stream).now_or_never() {
            Some(changes) => changes?,
            None => {
                self.finish_check()?;
                Etcd::changes(&mut self.stream).await?
            }
        };
        if let Some(last) = changes.events().last().and_then(|event| event.kv()) {
            self.reach(last.mod_revision());
            (self.heard_at, self.check) = (Instant::now(), None);
            ensure!(
                self.awaited
                    .is_none_or(|(_, since)| since.elapsed() < LONGEST_LAG),
                "its watch is over {LONGEST_LAG:?} behind"
            );
        }
        Ok(changes)
    }

    fn reach(&mut self, revision: i64) {
        self.heard = revision;
        self.awaited.take_if(|(awaited, _)| *awaited <= revision);
    }

    fn finish_check(&mut self) -> Result<()> {
        let Some(mut check) = self.check.take_if(|it| it.ends <= Instant::now()) else {
            return Ok(());
        };
        while let Some(told) = Etcd::changes(&mut check.stream).now_or_never() {
            // One that fails, as it does if the history was compacted, says nothing of the watch.
            let told = told?;
            let mut pairs = told.events().iter().filter_map(|event| event.kv());
            ensure!(
                pairs.all(|pair| pair.mod_revision() > check.revision),
                "its watch has stalled"
            );
        }
        self.reach(check.revision);
        Ok(())
    }
}

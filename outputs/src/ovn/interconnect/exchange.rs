//! What the Southbound session and the interconnect's connection tell each other.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use evpulse_engine::output::WriterRole;
use tokio::time::timeout;

use super::rows::RowKey;
use crate::mailbox::Mailbox;

/// A slow interconnect holds a Southbound write up for no longer than this.
const WRITE_WAIT: Duration = Duration::from_millis(250);

/// The statuses that a zone's rows should have.
pub struct ZoneStatuses {
    /// `Standby` unless this host writes the zone's Southbound rows.
    pub role: WriterRole,
    /// Whether the zone has no other rows.
    pub whole: bool,
    pub statuses: HashMap<RowKey, &'static str>,
}

impl ZoneStatuses {
    pub fn standby() -> Self {
        Self {
            role: WriterRole::Standby,
            whole: true,
            statuses: HashMap::new(),
        }
    }

    pub(super) fn merge(&mut self, later: Self) {
        if later.whole {
            *self = later;
        } else {
            self.role = later.role;
            self.statuses.extend(later.statuses);
        }
    }
}

/// What has been posted and not yet taken.
#[derive(Default)]
pub(super) struct Pending {
    /// Counts the posts.
    pub number: u64,
    /// The number of the last post that had statuses.
    last_with_statuses: u64,
    pub zones: BTreeMap<String, ZoneStatuses>,
}

#[derive(Default)]
pub(super) struct Progress {
    /// The number of the last post that was dealt with.
    pub done: u64,
    /// A post that was waited for in vain. Nothing waits again until it has been dealt with.
    pub overdue: u64,
    /// No server will have us.
    pub down: bool,
    pub error: Option<String>,
    /// The registered availability zones, while we are connected.
    pub zones: Option<BTreeSet<String>>,
}

#[derive(Default)]
pub struct InterconnectExchange {
    pub(super) pending: Mailbox<Pending>,
    pub(super) progress: Mailbox<Progress>,
}

impl InterconnectExchange {
    pub fn post(&self, zone: &str, statuses: ZoneStatuses) {
        self.pending.post(|pending| {
            pending.number += 1;
            if !statuses.statuses.is_empty() {
                pending.last_with_statuses = pending.number;
            }
            match pending.zones.get_mut(zone) {
                Some(earlier) => earlier.merge(statuses),
                None => drop(pending.zones.insert(zone.to_owned(), statuses)),
            }
        });
    }

    /// Waits until all that was posted is written, unless the database is away or slow.
    pub async fn written(&self) {
        let number = self.pending.lock().number;
        let is_awaited = || {
            let progress = self.progress.lock();
            !progress.down && (progress.overdue..number).contains(&progress.done)
        };
        let wait = async {
            while is_awaited() {
                self.progress.posted().await;
            }
        };
        if timeout(WRITE_WAIT, wait).await.is_err() {
            self.progress.lock().overdue = number;
        }
    }

    /// Blocks another thread until the statuses that were posted are written, the database is away,
    /// or the `deadline` has come. True if they were written.
    pub fn wait_written(&self, deadline: Instant) -> bool {
        let number = self.pending.lock().last_with_statuses;
        let wait = deadline.saturating_duration_since(Instant::now());
        let progress = self.progress.wait(wait, |it| it.done >= number || it.down);
        progress.done >= number
    }

    /// Why statuses do not reach the interconnect, or do not hold there.
    pub fn error(&self) -> Option<String> {
        self.progress.lock().error.clone()
    }

    pub fn availability_zones(&self) -> Option<BTreeSet<String>> {
        self.progress.lock().zones.clone()
    }
}

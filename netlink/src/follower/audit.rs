//! Plans another reading of rows that a dump may have skipped.

use std::collections::BTreeSet;
use std::time::Duration;

use evpulse_engine::Vni;
use tokio::time::Instant;

use super::RESYNC_INTERVAL;

const MAX_AUDIT_DELAY: Duration = Duration::from_secs(3600);

/// VNIs whose dumps all raced and may lack a row. They are re-read, ever more rarely.
#[derive(Default)]
pub(super) struct Audit {
    pub vnis: BTreeSet<Vni>,
    pub due: Option<Instant>,
    delay: Duration,
}

impl Audit {
    pub fn record(&mut self, read: impl Iterator<Item = Vni>, disturbed: bool) {
        if disturbed {
            self.vnis.extend(read);
            if self.due.is_none() {
                self.delay = (2 * self.delay).clamp(RESYNC_INTERVAL, MAX_AUDIT_DELAY);
                self.due = Some(Instant::now() + self.delay);
            }
        } else if self.vnis.is_empty() {
            *self = Self::default();
        }
    }
}

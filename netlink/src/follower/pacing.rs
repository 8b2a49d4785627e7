//! Reads events in batches while routes keep changing, since a wake-up costs more than a route does.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

/// With this many changes in one window, events wait up to `PAUSE` until the end of the next window.
const BUSY_CHANGES: u32 = 30;
const WINDOW: Duration = Duration::from_millis(100);
const PAUSE: Duration = Duration::from_millis(4);

pub(super) struct Pacing {
    window_end: Instant,
    changes: u32,
    busy_until: Instant,
    resume_at: Option<Instant>,
}

impl Pacing {
    pub fn new(now: Instant) -> Self {
        Self {
            window_end: now,
            changes: 0,
            busy_until: now,
            resume_at: None,
        }
    }

    /// Takes note of the changes to followed routes among the events that were just read.
    pub fn record(&mut self, changes: u32, now: Instant) {
        if now >= self.window_end {
            (self.window_end, self.changes) = (now + WINDOW, 0);
        }
        self.changes = self.changes.saturating_add(changes);
        if self.changes >= BUSY_CHANGES {
            self.busy_until = self.window_end + WINDOW;
        }
        self.resume_at = (changes > 0 && now < self.busy_until).then(|| now + PAUSE);
    }

    /// Cancel-safe.
    pub async fn pause(&self) {
        if let Some(time) = self.resume_at {
            sleep_until(time).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether it pauses after each of these batches, which come at these milliseconds.
    fn pauses<const N: usize>(batches: [(u64, u32); N]) -> [bool; N] {
        let start = Instant::now();
        let mut pacing = Pacing::new(start);
        batches.map(|(time, changes)| {
            pacing.record(changes, start + Duration::from_millis(time));
            pacing.resume_at.is_some()
        })
    }

    #[test]
    fn a_few_changes_are_never_held_up() {
        assert_eq!(pauses([(0, 10), (1, 10), (100, 20), (200, 20)]), [false; 4]);
    }

    #[test]
    fn pauses_last_only_while_many_routes_change() {
        let batches = [(0, 29), (1, 1), (150, 1), (155, 0), (200, 1)];
        assert_eq!(pauses(batches), [false, true, true, false, false]);
    }
}

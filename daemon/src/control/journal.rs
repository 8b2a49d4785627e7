//! Logging changes of health, so that the log stays readable when thousands change at once.

use std::collections::BTreeMap;
use std::time::Duration;

use evpulse_engine::health_table::Transition;
use evpulse_engine::{State, Time};

use crate::config::Config;

/// In each window this many changes get a line each, and the rest share one.
const WINDOW: Duration = Duration::from_secs(5);
const LINES: usize = 50;

#[derive(Default)]
pub struct Journal {
    window_ends: Time,
    lines: usize,
    /// Changes that got no line, by their state and reason.
    skipped: BTreeMap<String, usize>,
}

impl Journal {
    pub fn next_wake(&self) -> Option<Time> {
        (!self.skipped.is_empty()).then_some(self.window_ends)
    }

    pub fn record(&mut self, transitions: Vec<Transition>, config: &Config, now: Time) {
        if now >= self.window_ends {
            self.summarise();
            (self.window_ends, self.lines) = (now + WINDOW, 0);
        }
        // One kind of unknown turning into another is no news.
        let news = |change: &Transition| {
            [change.from, change.to].map(|r| r.state()) != [State::Unknown; 2]
        };
        for change in transitions.into_iter().filter(news) {
            let (state, reason) = (change.to.state(), change.to);
            self.lines += 1;
            if self.lines > LINES {
                *self.skipped.entry(format!("{state}/{reason}")).or_default() += 1;
                continue;
            }
            let tenant = config
                .tenants
                .iter()
                .find(|tenant| tenant.vni == change.vni);
            let tenant = tenant.map_or("", |tenant| &tenant.name);
            let backend = change.address;
            match state {
                State::Up => tracing::info!(tenant, %backend, %state, %reason, "backend is up"),
                _ => tracing::warn!(tenant, %backend, %state, %reason, "backend is {state}"),
            }
        }
    }

    fn summarise(&mut self) {
        let skipped = std::mem::take(&mut self.skipped);
        let total: usize = skipped.values().sum();
        let counts = skipped
            .iter()
            .map(|(what, count)| format!("{count} {what}"));
        if total > 0 {
            let changes = counts.collect::<Vec<_>>().join(", ");
            tracing::warn!(
                total,
                changes,
                "more backends changed than are logged one by one"
            );
        }
    }
}

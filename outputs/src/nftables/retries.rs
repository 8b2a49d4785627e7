//! Whether a change to a TCP frontend has left anything to sweep.
//!
//! A sweep walks all of conntrack, and most changes leave no SYN without an answer. One that is left
//! gets repeated, so the rules note where repeated SYNs go, and only those frontends are swept.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use evpulse_engine::{Family, Protocol, Time};

use super::kernel::Kernel;
use super::sets::{Frontend, Group, SetId};
use super::sweep::Backends;

/// A SYN from just before a change is first repeated after 1 s (RFC 6298), or 3 s by older clients.
const WATCH_TIME: Duration = Duration::from_millis(3500);
/// Short enough for a sweep to come between two retries.
const READ_INTERVAL: Duration = Duration::from_millis(500);

/// The last change to a frontend.
pub struct Change {
    pub at: Time,
    pub backends: Arc<Backends>,
}

/// The frontends that have changed, and to which no SYN is known to have been repeated.
#[derive(Default)]
pub struct Watch {
    changes: HashMap<Frontend, Change>,
    next_read: Time,
}

impl Watch {
    pub fn add(&mut self, frontend: Frontend, change: Change) {
        self.changes.insert(frontend, change);
    }

    pub fn forget(&mut self, frontend: Frontend) {
        self.changes.remove(&frontend);
    }

    pub fn next_read(&self) -> Option<Time> {
        (!self.changes.is_empty()).then_some(self.next_read)
    }

    /// Gives the frontends that need a sweep, and stops watching them.
    pub fn take_retried(&mut self, now: Time) -> Vec<(Frontend, Change)> {
        if self.next_read().is_none_or(|due| now < due) {
            return Vec::new();
        }
        self.next_read = now + READ_INTERVAL;
        // In doubt, a sweep too many does no harm.
        let known = destinations().ok().flatten();
        let is_retried = |it: &Frontend| known.as_ref().is_none_or(|all| all.contains(&it.address));
        let retried = self.changes.extract_if(|it, _| is_retried(it)).collect();
        self.changes.retain(|_, it| now < it.at + WATCH_TIME);
        retried
    }
}

/// Where SYNs have been repeated to, or `None` if that is more than the sets hold.
fn destinations() -> io::Result<Option<HashSet<SocketAddr>>> {
    let mut kernel = Kernel::open()?;
    if !kernel.elements(&SetId::RetriedOverflow.name())?.is_empty() {
        return Ok(None);
    }
    let mut destinations = HashSet::new();
    for family in Family::BOTH {
        let group = Group {
            scoped: false,
            protocol: Protocol::Tcp,
            family,
        };
        for element in kernel.elements(&SetId::Retried(family).name())? {
            destinations.extend(Frontend::of_key(group, &element.key).map(|it| it.0.address));
        }
    }
    Ok(Some(destinations))
}

//! Backends whose checks have gone, and whose connections may still be closing.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;

use crate::stream::CLOSE_TIMEOUT;
use crate::{Time, Vni};

type Key = (Vni, SocketAddr);

/// The filter goes on admitting them, or their FINs would not be heard.
#[derive(Default)]
pub(super) struct ClosingBackends {
    until: BTreeMap<Key, Time>,
    /// Oldest first. A backend that was added again has an entry for each time.
    queue: VecDeque<(Time, Key)>,
}

impl ClosingBackends {
    pub fn add(&mut self, backend: Key, now: Time) {
        self.until.insert(backend, now + CLOSE_TIMEOUT);
        self.queue.push_back((now + CLOSE_TIMEOUT, backend));
    }

    pub fn contains(&self, backend: Key) -> bool {
        self.until.contains_key(&backend)
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.queue.front().map(|&(until, _)| until)
    }

    /// Takes a backend whose connections have had their time.
    pub fn pop(&mut self, now: Time) -> Option<Key> {
        while let Some((until, backend)) = self.queue.pop_front_if(|it| it.0 <= now) {
            if self.until.get(&backend) == Some(&until) {
                self.until.remove(&backend);
                return Some(backend);
            }
        }
        None
    }
}

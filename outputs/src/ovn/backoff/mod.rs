//! When to put back a status that something else has changed. Each write costs northd a full
//! recompute, so one that never holds is written ever less often.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use evpulse_engine::Time;

use super::row::Uuid;

/// How often in succession a status is put back at once. ovn-ic may undo a write or two before it
/// has seen the interconnect's row.
const PROMPT_PUT_BACKS: u8 = 3;
const FIRST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(30);
/// A status that has stood for this long has held.
const HELD_AFTER: Duration = Duration::from_secs(5);
/// How long a host that has stopped writing remembers a contested row. A fleet would otherwise
/// pass the zone round and round between hosts that all seem to work.
const STANDBY_MEMORY: Duration = Duration::from_secs(60);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// The last write to a row.
struct Written {
    status: &'static str,
    put_backs: u8,
    turn: Turn,
}

#[derive(Clone, Copy)]
enum Turn {
    /// It is not known to be wrong.
    Standing { forget_at: Time },
    /// It is wrong, and waits for the next round.
    Waiting,
    /// Its round has come.
    Due { forget_at: Time },
}

#[derive(Default)]
pub struct Backoff {
    written: HashMap<Uuid, Written>,
    /// The rows that have had to wait, each with the status that it was changed to.
    contested: BTreeMap<Uuid, String>,
    /// All waiting rows are written together, in rounds.
    next_round: Option<Time>,
    rounds: u32,
    next_sweep: Time,
}

impl Backoff {
    /// Whether a row that has the status `found` may be given `wanted` now. If not, a later
    /// [`poll`](Self::poll) gives the row.
    pub fn may_write(&mut self, uuid: &Uuid, found: &str, wanted: &str, now: Time) -> bool {
        let Some(last) = self.written.get_mut(uuid) else {
            return true;
        };
        let is_prompt = last.status != wanted || last.put_backs < PROMPT_PUT_BACKS;
        if is_prompt || matches!(last.turn, Turn::Due { .. }) {
            return true;
        }
        last.turn = Turn::Waiting;
        self.contested.insert(uuid.clone(), found.to_owned());
        let delay = FIRST_DELAY.saturating_mul(2u32.saturating_pow(self.rounds));
        self.next_round
            .get_or_insert(now + delay.min(LONGEST_DELAY));
        false
    }

    pub fn on_written(&mut self, uuid: &Uuid, status: &'static str, now: Time) {
        let put_backs = match self.written.get(uuid) {
            _ if self.contested.contains_key(uuid) => PROMPT_PUT_BACKS,
            Some(last) if last.status == status => last.put_backs.saturating_add(1),
            _ => 0,
        };
        let turn = Turn::Standing {
            forget_at: now + HELD_AFTER,
        };
        self.written.insert(
            uuid.clone(),
            Written {
                status,
                put_backs,
                turn,
            },
        );
    }

    /// The row has the `status` that it should have.
    pub fn on_right(&mut self, uuid: &Uuid, status: &'static str, now: Time) {
        let Some(last) = self.written.get_mut(uuid) else {
            return;
        };
        // ovn-ic can copy a new verdict before we write it. The verdict after that is no put-back.
        if last.status != status {
            (last.status, last.put_backs) = (status, 0);
        }
        if !matches!(last.turn, Turn::Standing { .. }) {
            last.turn = Turn::Standing {
                forget_at: now + HELD_AFTER,
            };
        }
    }

    /// Forgets the statuses that have held, and gives the rows whose wait is over.
    pub fn poll(&mut self, now: Time) -> Vec<Uuid> {
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_INTERVAL;
            self.retain(|_, turn| match turn {
                Turn::Standing { forget_at } | Turn::Due { forget_at } => now < forget_at,
                Turn::Waiting => true,
            });
        }
        if self.next_round.take_if(|round| *round <= now).is_none() {
            return Vec::new();
        }
        self.rounds = self.rounds.saturating_add(1);
        let waiting = self
            .written
            .iter_mut()
            .filter(|it| matches!(it.1.turn, Turn::Waiting));
        let release = |(uuid, last): (&Uuid, &mut Written)| {
            last.turn = Turn::Due {
                forget_at: now + STANDBY_MEMORY,
            };
            uuid.clone()
        };
        waiting.map(release).collect()
    }

    /// Forgets the rows that have gone.
    pub fn keep_only(&mut self, exists: impl Fn(&Uuid) -> bool) {
        self.retain(|uuid, _| exists(uuid));
    }

    fn retain(&mut self, keep: impl Fn(&Uuid, Turn) -> bool) {
        self.written.retain(|uuid, last| keep(uuid, last.turn));
        self.contested
            .retain(|uuid, _| self.written.contains_key(uuid));
        if self.contested.is_empty() {
            (self.next_round, self.rounds) = (None, 0);
        }
    }

    /// The rows whose statuses do not hold, each with the status that it is changed to.
    pub fn contested(&self) -> &BTreeMap<Uuid, String> {
        &self.contested
    }
}

#[cfg(test)]
mod tests;

//! Freeing the conntrack entries of probes that have crossed this host's bridge or routing.
//!
//! Conntrack sees such a SYN, and not the reply that the filter takes, so it would keep the entry for
//! two minutes. An RST through the monitor port frees it, and costs nearly as much as the SYN. Whether
//! a probe has an entry depends on modules, settings and rules that cannot all be read. So the prober
//! looks at what the RST does to the size of the table.

use super::Prober;
use super::sessions::Probe;
use super::wire::{Sender, Wire};
use crate::message::SessionId;

/// A session sends no more RSTs once this many in a row have freed nothing. One is not enough, since
/// another entry can be added at the same moment.
const MISSES: u8 = 3;
/// One RST in this many is sent and measured, whatever the last ones did.
const SAMPLE_EVERY: u32 = 256;

/// What a session's RSTs were last seen to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracking {
    /// This many in a row have freed nothing.
    Unsure(u8),
    Tracked,
    /// This holds only in that [round](Prober::untracked_round).
    Untracked(u8),
}

impl Default for Tracking {
    fn default() -> Self {
        Self::Unsure(0)
    }
}

impl Prober {
    /// Frees the entry of the session's attempt, if it has one.
    #[inline]
    pub(super) fn untrack(&mut self, id: SessionId, attempt: Probe, wire: &mut impl Wire) {
        let is_sample = attempt.sequence.is_multiple_of(SAMPLE_EVERY);
        match self.sessions[id].tracking {
            Tracking::Untracked(round) if round == self.untracked_round && !is_sample => {}
            Tracking::Tracked if !is_sample => self.send_untracking_reset(id, attempt, wire),
            _ => self.measure_untracking(id, attempt, wire),
        }
    }

    #[cold]
    fn measure_untracking(&mut self, id: SessionId, attempt: Probe, wire: &mut impl Wire) {
        let untracked = Tracking::Untracked(self.untracked_round);
        let vni = self.sessions[id].vni;
        let before = wire.conntrack_entries(vni);
        if before == Some(0) {
            self.sessions[id].tracking = untracked;
            return;
        }
        self.send_untracking_reset(id, attempt, wire);
        let after = wire.conntrack_entries(vni);
        let may_have_freed = before
            .zip(after)
            .is_none_or(|(before, after)| after < before);
        let tracking = &mut self.sessions[id].tracking;
        if may_have_freed && *tracking == untracked {
            // The firewall has changed, so every session must look again.
            self.untracked_round = self.untracked_round.wrapping_add(1);
        }
        *tracking = match *tracking {
            _ if may_have_freed => Tracking::Tracked,
            // Other entries have come meanwhile, and hide what the RST did.
            _ if after > before => *tracking,
            Tracking::Unsure(misses) if misses + 1 < MISSES => Tracking::Unsure(misses + 1),
            Tracking::Unsure(_) => untracked,
            same if same == untracked => untracked,
            Tracking::Tracked | Tracking::Untracked(_) => Tracking::Unsure(1),
        };
    }

    fn send_untracking_reset(&self, id: SessionId, attempt: Probe, wire: &mut impl Wire) {
        let session = &self.sessions[id];
        if let Some(tenant) = self.tenants.get(&session.vni) {
            Sender::new(tenant, &self.routes, wire).untrack(session, attempt);
        }
    }
}

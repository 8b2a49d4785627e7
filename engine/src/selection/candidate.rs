//! A member that is neither drained nor disabled, as one round of selecting sees it.

use super::wait::awaits_verdict;
use crate::{Reason, Time};

#[derive(Clone, Copy)]
pub(super) struct Candidate {
    /// Its place among the pool's backends.
    pub index: u32,
    pub backup: bool,
    pub reason: Reason,
    pub is_doubted: bool,
    /// By its result, or because it was selected before a reload or a restart and awaits one.
    pub healthy: bool,
    /// When its wait ends, if one is running.
    pub awaited_until: Option<Time>,
    pub selected: bool,
    /// When its first result ends, or its wait if that is earlier and is why it is healthy.
    pub expires: Option<Time>,
}

impl Candidate {
    /// Whether evpulse, rather than the backend, is why it has no result, or may be why it has no route.
    pub fn is_unobserved(&self) -> bool {
        self.is_doubted || matches!(self.reason, Reason::Stale | Reason::SourceNotReady)
    }

    /// Whether it has a verdict, and that is against it.
    pub fn has_failed(&self) -> bool {
        !(self.healthy || self.is_unobserved() || awaits_verdict(self.reason))
    }

    pub fn ends_before(&self, lease: Option<Time>) -> bool {
        self.expires
            .zip(lease)
            .is_some_and(|(end, lease)| end < lease)
    }
}

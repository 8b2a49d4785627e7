//! `backup` and `min_healthy`: which of a family's healthy members are selected.
//!
//! A primary is a member that is not a backup. Only a verdict, a drain or the config takes one out of
//! the count that keeps the backups idle. One that merely has no result may be well, and a standby
//! database that is given its traffic does harm.

use std::cmp::Reverse;

use super::candidate::Candidate;
use crate::Time;

/// Who was selected the last time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum InService {
    #[default]
    None,
    Primaries,
    Backups,
}

impl InService {
    /// From whether each selected member is a backup.
    pub fn of(selected: impl Iterator<Item = bool>) -> Self {
        let each = selected.map(|backup| {
            if backup {
                Self::Backups
            } else {
                Self::Primaries
            }
        });
        each.max().unwrap_or_default()
    }
}

pub(super) struct Headcount {
    pub in_service: InService,
    pub has_primaries: bool,
    pub has_enough_primaries: bool,
    /// Some are healthy, and those that have no verdict could yet make them enough.
    pub is_undecided: bool,
    /// When so many results or waits have ended that too few are left.
    pub enough_until: Option<Time>,
    /// When the first wait ends without which too few would be healthy.
    pub counted_wait_until: Option<Time>,
}

fn count(candidates: &[Candidate], is_counted: impl Fn(&Candidate) -> bool) -> usize {
    candidates.iter().filter(|it| is_counted(it)).count()
}

impl Headcount {
    /// Marks the `candidates` that are selected, of which there must be `needed`.
    pub fn select(candidates: &mut [Candidate], needed: usize, before: InService) -> Self {
        let healthy_primaries = count(candidates, |it| !it.backup && it.healthy);
        let with_backups = healthy_primaries < needed
            && (before == InService::Backups
                || count(candidates, |it| !it.backup && !it.has_failed()) < needed);
        let is_called = |it: &Candidate| with_backups || !it.backup;
        let healthy = match with_backups {
            true => count(candidates, |it| it.healthy),
            false => healthy_primaries,
        };

        // A reload that adds members, or one that moves, must not stop a pool that is in service. So
        // there, a member counts for as long as its verdict is awaited.
        let mut waits = Vec::new();
        if (1..needed).contains(&healthy) && before != InService::None {
            let others = candidates.iter().filter(|it| is_called(it) && !it.healthy);
            waits.extend(others.filter_map(|it| it.awaited_until));
        }
        let is_enough = healthy + waits.len() >= needed;
        for candidate in &mut *candidates {
            candidate.selected = is_enough && is_called(candidate) && candidate.healthy;
        }

        let selected = || candidates.iter().filter(|it| it.selected);
        // The lease of the selected members sees to it that one is left.
        let enough_until = (is_enough && needed > 1).then(|| {
            let ends = selected().map(|it| it.expires);
            let mut ends: Vec<_> = ends.chain(waits.iter().copied().map(Some)).collect();
            // What never ends is `None`, which sorts first.
            *(ends.select_nth_unstable_by_key(needed - 1, |end| end.map(Reverse))).1
        });
        Self {
            in_service: InService::of(selected().map(|it| it.backup)),
            has_primaries: candidates.iter().any(|it| !it.backup),
            has_enough_primaries: healthy_primaries >= needed,
            is_undecided: !is_enough
                && candidates.iter().any(|it| it.healthy)
                && count(candidates, |it| !it.has_failed()) >= needed,
            enough_until: enough_until.flatten(),
            counted_wait_until: waits.into_iter().min().filter(|_| is_enough),
        }
    }
}

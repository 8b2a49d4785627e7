//! `backup` and `min_healthy`: which of a family's healthy members are selected.
//!
//! A primary is a member that is not a backup. Only a verdict, a drain or the config takes one out of
//! the count that keeps the backups idle. One that merely has no result may be well, and a standby
//! database that is given its traffic does harm.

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
    pub credit_until: Option<Time>,
}

impl Headcount {
    /// Marks the `candidates` that are selected, of which there must be `needed`.
    pub fn select(candidates: &mut [Candidate], needed: usize, before: InService) -> Self {
        let count = |is: &dyn Fn(&Candidate) -> bool| candidates.iter().filter(|it| is(it)).count();
        let has_enough_primaries = count(&|it| !it.backup && it.healthy) >= needed;
        let with_backups = !has_enough_primaries
            && (before == InService::Backups
                || count(&|it| !it.backup && !it.has_failed()) < needed);
        let is_called = |it: &Candidate| with_backups || !it.backup;

        // A reload that adds members, or one that moves, must not stop a pool that is in service. So
        // there, a member counts for as long as its verdict is awaited.
        let healthy = count(&|it| is_called(it) && it.healthy);
        let on_credit = |it: &Candidate| {
            let is_short = (1..needed).contains(&healthy) && before != InService::None;
            (it.awaited_until).filter(|_| is_short && is_called(it) && !it.healthy)
        };
        let is_enough = healthy + count(&|it| on_credit(it).is_some()) >= needed;
        let credits = || {
            candidates
                .iter()
                .filter_map(on_credit)
                .filter(|_| is_enough)
        };

        // The lease of the selected members sees to it that one is left.
        let enough_until = (is_enough && needed > 1).then(|| {
            let selected = candidates.iter().filter(|it| is_called(it) && it.healthy);
            let ends = selected.map(|it| it.expires).chain(credits().map(Some));
            let mut ends: Vec<_> = ends.collect();
            let latest_first = |end: &Option<Time>| end.map(std::cmp::Reverse);
            *ends.select_nth_unstable_by_key(needed - 1, latest_first).1
        });
        let (credit_until, has_primaries) = (credits().min(), count(&|it| !it.backup) > 0);
        let is_undecided =
            !is_enough && count(&|it| it.healthy) > 0 && count(&|it| !it.has_failed()) >= needed;
        for candidate in &mut *candidates {
            candidate.selected = is_enough && is_called(candidate) && candidate.healthy;
        }
        let selected = candidates.iter().filter(|it| it.selected);
        Self {
            in_service: InService::of(selected.map(|it| it.backup)),
            has_primaries,
            has_enough_primaries,
            is_undecided,
            enough_until: enough_until.flatten(),
            credit_until,
        }
    }
}

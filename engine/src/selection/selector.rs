//! Selecting for one pool, time after time, and across reloads and restarts.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use super::candidate::Candidate;
use super::choice::Choice;
use super::family::{FamilySelector, InheritedFamily, Rules, Serving, in_list};
use super::headcount::InService;
use super::members::{MemberFlags, Members, Service, WaitingRange};
use super::saved::SavedSelection;
use super::targets::Targets;
use super::wait::{Wait, WaitCause, awaits_verdict};
use super::{Leases, Selection};
use crate::{Family, MinHealthy, Pool, Reason, Time, Vni};

/// What the checks, or the votes, say of one member.
#[derive(Clone, Copy, Debug)]
pub struct MemberResult {
    pub reason: Reason,
    /// When the first of its results does.
    pub expires: Option<Time>,
    /// With a list of checks, the index of the one that has this reason.
    pub check: Option<u8>,
    /// Its failure may be this host's own, so the backups take it for unknown.
    pub is_doubted: bool,
    pub drained: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// What ends by this time has ended.
    pub cut_off: Time,
    /// When a wait starts that is not running yet.
    pub waits_from: Time,
    /// No lease lasts beyond this; `None` if the selection needs no lease.
    pub horizon: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SelectionChange {
    None,
    /// Only the leases have moved.
    Renewed,
    Changed,
}

/// Clones share their memory.
#[derive(Clone, Debug)]
pub struct Selector {
    pool: Arc<Pool>,
    /// One for each of [`Family::BOTH`].
    families: [FamilySelector; 2],
    members: Members,
    /// Whether one member's selection can depend on the others' health.
    is_interdependent: bool,
}

/// What a selector takes over from before a reload or a restart.
#[derive(Default)]
struct Inherited {
    /// `None` is a member that had a verdict and was out. One that is absent is new.
    waits: BTreeMap<SocketAddr, Option<Wait>>,
    last: BTreeSet<SocketAddr>,
    /// `None` if `last` had no backup.
    last_primaries: Option<BTreeSet<SocketAddr>>,
    empty_until: [Option<Time>; 2],
    in_service: [InService; 2],
}

fn is_healthy(reason: Reason) -> bool {
    matches!(reason, Reason::Ok | Reason::Unmonitored)
}

fn addresses<'a>(lists: impl IntoIterator<Item = &'a Targets>) -> impl Iterator<Item = SocketAddr> {
    let targets = lists.into_iter().flat_map(Targets::iter);
    targets.map(|target| target.address)
}

impl Selector {
    /// Its selection means nothing until the first [`Self::select`]. Its waits start at `start`.
    pub fn new(pool: Arc<Pool>, start: Time) -> Self {
        let wait = Wait::new(WaitCause::NewPool, &pool, start);
        Self::inheriting(pool, &Inherited::default(), wait)
    }

    /// The selector for a new definition of the pool. What this one has selected stays selected
    /// until it has a verdict, and a wait that is running gets no longer.
    pub fn redefined(&self, pool: Arc<Pool>, start: Time) -> Self {
        let wait = Wait::new(WaitCause::NewCheck, &pool, start);
        let until = wait.until;
        let waits = self.members.iter().map(|member| match member.service {
            Service::Selected => Some(Wait {
                selected: true,
                ..wait
            }),
            // It may have been waiting for a slow check that has now been removed.
            Service::Awaiting(wait) if self.pool.checks.len() > pool.checks.len().max(1) => {
                let until = wait.until.min(until);
                Some(Wait { until, ..wait })
            }
            Service::Awaiting(wait) | Service::WaitEnded(wait) => Some(wait),
            Service::Out => None,
        });
        let empty_until = |it: &FamilySelector| it.empty_until.or(it.is_empty().then_some(until));
        let inherited = Inherited {
            waits: (self.pool.backends.iter().map(|it| it.address()))
                .zip(waits)
                .collect(),
            last: addresses(self.families.iter().map(|it| &it.last)).collect(),
            last_primaries: self.last_primaries(),
            empty_until: self.families.each_ref().map(empty_until),
            in_service: self.families.each_ref().map(|it| it.in_service),
        };
        Self::inheriting(pool, &inherited, wait)
    }

    /// The selector that goes on from what an earlier run saved.
    pub fn restored(pool: Arc<Pool>, saved: &SavedSelection, now: Time) -> Self {
        let wait = Wait::new(WaitCause::NewCheck, &pool, now);
        let until = saved.until.unwrap_or(wait.until);
        let ends = saved.selected.iter().map(|&address| (address, until));
        let ends = ends.chain(saved.overdue.iter().copied());
        let waits = ends.map(|(address, until)| (address, Some(Wait::restored(&pool, until))));
        let last = saved.last.as_ref().unwrap_or(&saved.selected);
        let waits: BTreeMap<_, _> = waits.collect();
        let in_service = |family| {
            let served = pool.backends.iter().filter(|it| {
                until > now
                    && Family::of(it.address().ip()) == family
                    && waits.contains_key(&it.address())
            });
            // One that has only now become a backup did not serve as one.
            InService::of(served.map(|it| it.backup && saved.last_primaries.is_some()))
        };
        let inherited = Inherited {
            in_service: Family::BOTH.map(in_service),
            waits,
            last: last.iter().copied().collect(),
            last_primaries: saved.last_primaries.clone().map(BTreeSet::from_iter),
            empty_until: saved.empty.map(|empty| empty.then_some(until)),
        };
        Self::inheriting(pool, &inherited, wait)
    }

    /// The members that `inherited` does not know get the wait `new`.
    fn inheriting(pool: Arc<Pool>, inherited: &Inherited, new: Wait) -> Self {
        let backends = || (0..).zip(&pool.backends);
        let waits = backends().filter_map(|(index, backend)| {
            let wait = inherited.waits.get(&backend.address());
            Some((index, (*wait.unwrap_or(&Some(new)))?))
        });
        let among = |addresses: &BTreeSet<_>, with_backups: bool| {
            let kept = backends().filter(|(_, it)| with_backups || !it.backup);
            let kept = kept.filter(|(_, it)| addresses.contains(&it.address()));
            Vec::from_iter(kept.map(|(index, _)| index))
        };
        let last = among(&inherited.last, inherited.last_primaries.is_some());
        let last_primaries = inherited.last_primaries.as_ref().map(|it| among(it, false));
        let family = |family| {
            let inherited_family = InheritedFamily {
                last: &last,
                last_primaries: last_primaries.as_deref().unwrap_or_default(),
                empty_until: inherited.empty_until[family as usize],
                in_service: inherited.in_service[family as usize],
            };
            FamilySelector::new(family, &pool, &inherited_family)
        };
        Self {
            families: Family::BOTH.map(family),
            is_interdependent: pool.min_healthy != MinHealthy::default()
                || pool.backends.iter().any(|it| it.backup),
            members: Members {
                flags: Arc::default(),
                waits: WaitingRange::merged(waits).into(),
            },
            pool,
        }
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    /// Whether the member at `index` is selected, if it now has `reason`.
    pub fn would_select(&self, index: usize, reason: Reason, cut_off: Time) -> bool {
        let wait = self.members.wait(index).filter(|_| awaits_verdict(reason));
        let is_held = wait.is_some_and(|wait| wait.selected && wait.until > cut_off);
        (is_healthy(reason) || is_held)
            && (!self.is_interdependent || self.members.flags[index].selected)
    }

    /// Selects anew from one result for each of the pool's backends.
    pub fn select(&mut self, results: &[MemberResult], timing: Timing) -> SelectionChange {
        let before = self.selection();
        let cut_off = timing.cut_off;
        let earlier = before.members.waits.clone();
        let mut earlier_waits = earlier.iter().flat_map(WaitingRange::each).peekable();
        let (mut waits, mut flags) = (Vec::new(), Vec::with_capacity(results.len()));
        let mut candidates = [Vec::new(), Vec::new()];
        for (index, (backend, result)) in (0..).zip(self.pool.backends.iter().zip(results)) {
            let earlier = earlier_waits.next_if(|it| it.0 == index).map(|it| it.1);
            let mut wait = Wait::next(earlier, result, &self.pool, timing);
            wait.take_if(|_| result.drained);
            if let Some(wait) = &mut wait {
                wait.selected &= wait.until > cut_off;
                waits.push((index, *wait));
            }
            let held_until = wait.filter(|it| it.selected).map(|it| it.until);
            flags.push(MemberFlags {
                reason: result.reason,
                is_doubted: result.is_doubted,
                drained: result.drained,
                selected: false,
                overdue: false,
            });
            if !result.drained && result.reason != Reason::Disabled {
                let candidates = &mut candidates[Family::of(backend.address().ip()) as usize];
                if candidates.is_empty() {
                    candidates.reserve_exact(results.len() - index as usize);
                }
                candidates.push(Candidate {
                    index,
                    backup: backend.backup,
                    reason: result.reason,
                    is_doubted: result.is_doubted,
                    healthy: is_healthy(result.reason) || held_until.is_some(),
                    awaited_until: wait.map(|it| it.until).filter(|&until| until > cut_off),
                    selected: false,
                    expires: held_until.into_iter().chain(result.expires).min(),
                });
            }
        }

        let rules = Rules {
            pool: &self.pool,
            horizon: timing.horizon,
            cut_off,
        };
        for (family, candidates) in self.families.iter_mut().zip(&mut candidates) {
            family.choose(candidates, rules);
            for candidate in candidates {
                flags[candidate.index as usize].selected = candidate.selected;
            }
        }
        for (index, wait) in &mut waits {
            wait.selected &= flags[*index as usize].selected;
        }
        self.mark_overdue(&mut flags);
        if *self.members.flags != *flags {
            self.members.flags = flags.into();
        }
        let waits = WaitingRange::merged(waits);
        if *self.members.waits != *waits {
            self.members.waits = waits.into();
        }
        self.change_since(before)
    }

    fn mark_overdue(&self, flags: &mut [MemberFlags]) {
        for selector in &self.families {
            let Choice {
                serving,
                overdue: Some(overdue),
                ..
            } = &selector.choice
            else {
                continue;
            };
            let mut remains = in_list(&overdue.remaining);
            for &index in serving.indexes() {
                flags[index as usize].overdue = !remains(index);
            }
        }
    }

    fn change_since(&self, mut before: Selection) -> SelectionChange {
        let (leases, after) = (before.leases(), self.selection());
        let leased = |leases: Leases| [leases.v4, leases.v6].map(|lease| lease.is_some());
        before.renew(after.leases());
        if before != after || leased(leases) != leased(after.leases()) {
            SelectionChange::Changed
        } else if leases != after.leases() {
            SelectionChange::Renewed
        } else {
            SelectionChange::None
        }
    }

    /// Hands the pool to `when_stale` at once.
    pub fn lapse(&mut self) {
        self.families.iter_mut().for_each(FamilySelector::lapse);
        self.members = self.members.expired();
    }

    pub fn selection(&self) -> Selection {
        let [v4, v6] = self.families.each_ref().map(|it| it.choice.clone());
        let members = self.members.clone();
        Selection { v4, v6, members }
    }

    pub fn members(&self) -> &Members {
        &self.members
    }

    /// If the families differ, it is that of the one which has no healthy backend.
    pub fn serving(&self) -> Serving {
        let serving = self.families.iter().filter_map(|it| it.serving);
        let serving = serving.max_by_key(|&serving| serving != Serving::Healthy);
        serving.unwrap_or(Serving::Policy(self.pool.when_empty))
    }

    /// When the first thing ends that is served on the strength of an earlier definition or run,
    /// or of a wait.
    pub fn inherited_until(&self) -> Option<Time> {
        let held = self.members.waits().filter(|wait| wait.selected);
        let ends = (self.families.iter()).flat_map(|it| [it.empty_until, it.counted_wait_until]);
        held.map(|wait| wait.until).chain(ends.flatten()).min()
    }

    /// `None` if the last selection has no backup.
    fn last_primaries<T: FromIterator<SocketAddr>>(&self) -> Option<T> {
        let lists = || {
            self.families
                .iter()
                .filter_map(|it| it.last_primaries.as_ref())
        };
        lists().next().map(|_| addresses(lists()).collect())
    }

    /// What the next run of the daemon needs in order to leave the outputs as they are.
    pub fn saved(&self, vni: Vni) -> SavedSelection {
        let families = || self.families.iter();
        let selection = self.selection();
        let members = self.pool.backends.iter().zip(&*self.members.flags);
        let overdue = members
            .filter(|it| it.1.overdue)
            .filter_map(|(backend, _)| {
                let Choice { overdue, .. } = selection.of(Family::of(backend.address().ip()));
                Some((backend.address(), overdue.as_ref()?.until))
            });
        let last_differs = families().any(|it| it.last != it.selected());
        let selected = self.families.each_ref().map(FamilySelector::selected);
        SavedSelection {
            pool: self.pool.name.clone(),
            vni,
            selected: addresses(&selected).collect(),
            until: selection.leases().earliest(),
            overdue: overdue.collect(),
            empty: self.families.each_ref().map(FamilySelector::is_empty),
            last: last_differs.then(|| addresses(families().map(|it| &it.last)).collect()),
            last_primaries: self.last_primaries(),
            macs: Vec::new(),
        }
    }
}

//! Which backends of a pool take new connections.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Family, Policy, Reason, Time};

/// A backend as a load balancer needs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub address: SocketAddr,
    pub weight: u16,
}

/// What the frontends of one family serve. An empty list means reject.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    /// Serve these until `lease`.
    pub serving: Arc<[Target]>,
    /// When the first result behind `serving` expires; `None` if it rests on no result.
    pub lease: Option<Time>,
    /// Serve these once `lease` has passed.
    pub fallback: Arc<[Target]>,
}

impl Choice {
    pub fn has_lapsed(&self, now: Time) -> bool {
        self.lease.is_some_and(|lease| lease <= now)
    }

    /// What to serve, for a load balancer that cannot keep the lease by itself.
    pub fn at(&self, now: Time) -> &Arc<[Target]> {
        match self.has_lapsed(now) {
            true => &self.fallback,
            false => &self.serving,
        }
    }
}

/// How one backend stands, for a load balancer that is told of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub reason: Reason,
    /// It is in service on its own merits, and not through `when_empty` or `when_stale`.
    pub selected: bool,
    pub drained: bool,
}

impl Standing {
    /// What is left of it when its results have expired.
    pub(crate) fn expired(self) -> Self {
        match self.reason {
            Reason::Unmonitored | Reason::Disabled => self,
            _ => Self {
                reason: Reason::Stale,
                selected: false,
                ..self
            },
        }
    }
}

/// A pool's selection. A frontend uses the backends of its own family, so each is chosen apart.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    pub v4: Choice,
    pub v6: Choice,
    /// One for each of the pool's backends, in its order. Read them with [`Self::standing`].
    pub members: Arc<[Standing]>,
}

impl Selection {
    pub fn of(&self, family: Family) -> &Choice {
        match family {
            Family::V4 => &self.v4,
            Family::V6 => &self.v6,
        }
    }

    /// The backend at `place`, whose address is `address`: stale once its lease has passed.
    pub fn standing(&self, place: usize, address: SocketAddr, now: Time) -> Standing {
        match self.of(Family::of(address.ip())).has_lapsed(now) {
            true => self.members[place].expired(),
            false => self.members[place],
        }
    }

    /// When the first lease passes that is still running at `now`.
    pub fn next_lapse(&self, now: Time) -> Option<Time> {
        let leases = [self.v4.lease, self.v6.lease].into_iter().flatten();
        leases.filter(|&lease| lease > now).min()
    }
}

/// Selects for one pool, time after time. It remembers what the policy `last` serves.
pub struct Selector {
    /// One for each of [`Family::BOTH`].
    pub(crate) choosers: [Chooser; 2],
    pub(crate) standings: Arc<[Standing]>,
}

impl Selector {
    /// `last` is in the pool's order, and has no drained backend.
    pub fn new(last: &[Target]) -> Self {
        Self {
            choosers: Family::BOTH.map(|family| Chooser::new(family, last, None)),
            standings: Arc::default(),
        }
    }

    /// True if the selection changed. `configured` has the targets of `members`.
    pub fn select(&mut self, members: &[Member], configured: &Arc<[Target]>, rules: Rules) -> bool {
        let standings = || members.iter().map(Member::standing);
        let mut changed = !standings().eq(self.standings.iter().copied());
        if changed {
            self.standings = standings().collect();
        }
        for chooser in &mut self.choosers {
            changed |= chooser.choose(members, configured, rules);
        }
        changed
    }

    pub fn selection(&self) -> Selection {
        let [v4, v6] = self.choosers.each_ref().map(Chooser::choice);
        let members = self.standings.clone();
        Selection { v4, v6, members }
    }
}

/// What decides the backends that a pool serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Serving {
    Healthy,
    Policy(Policy),
}

/// A pool's backend, as selection sees it.
#[derive(Clone, Copy)]
pub struct Member {
    pub target: Target,
    pub reason: Reason,
    pub drained: bool,
    pub selected: bool,
    pub expires: Option<Time>,
}

impl Member {
    fn standing(&self) -> Standing {
        Standing {
            reason: self.reason,
            selected: self.selected,
            drained: self.drained,
        }
    }

    /// Whether evpulse, rather than the backend, is why it has no result.
    fn unobserved(&self) -> bool {
        matches!(self.reason, Reason::Stale | Reason::SourceNotReady)
    }
}

#[derive(Clone, Copy)]
pub struct Rules {
    pub when_empty: Policy,
    pub when_stale: Policy,
    /// No lease lasts beyond this; `None` for a pool with no check, which needs no lease.
    pub horizon: Option<Time>,
    /// What ends by this time has ended.
    pub cut_off: Time,
}

/// Selects for one family of one pool. Lists that do not change keep their address, so that outputs
/// can tell at a glance.
pub(crate) struct Chooser {
    family: Family,
    choice: Choice,
    /// `None` while the pool has no backend of this family.
    serving: Option<Serving>,
    last: Arc<[Target]>,
    /// Its predecessor found every backend down, which stands until then or until they have verdicts.
    empty_until: Option<Time>,
}

impl Chooser {
    /// `last` is in the pool's order, and has no drained backend.
    pub fn new(family: Family, last: &[Target], empty_until: Option<Time>) -> Self {
        let of_family = |target: &&Target| Family::of(target.address.ip()) == family;
        Self {
            family,
            choice: Choice::default(),
            serving: None,
            empty_until,
            last: last.iter().filter(of_family).copied().collect(),
        }
    }

    pub fn choice(&self) -> Choice {
        self.choice.clone()
    }

    pub fn serving(&self) -> Option<Serving> {
        self.serving
    }

    pub fn selected(&self) -> &[Target] {
        match self.serving {
            Some(Serving::Healthy) => &self.choice.serving,
            _ => &[],
        }
    }

    /// Whether it serves `when_empty`, and that differs from `when_stale`.
    pub fn is_empty(&self) -> bool {
        self.serving != Some(Serving::Healthy) && self.choice.lease.is_some()
    }

    pub fn empty_until(&self) -> Option<Time> {
        self.empty_until
    }

    pub fn last(&self) -> &[Target] {
        &self.last
    }

    /// True if the choice changed. `configured` is the pool's own list, which is shared if it fits.
    pub fn choose(&mut self, members: &[Member], configured: &Arc<[Target]>, rules: Rules) -> bool {
        let family = self.family;
        let of_family = || {
            let members = members.iter();
            members.filter(move |member| Family::of(member.target.address.ip()) == family)
        };
        let eligible =
            || of_family().filter(|member| !member.drained && member.reason != Reason::Disabled);
        let known = [
            &self.choice.serving,
            &self.choice.fallback,
            &self.last,
            configured,
        ];
        let list = |wanted: &mut dyn FnMut(&Member) -> bool| {
            let targets = eligible().filter(|member| wanted(member));
            let targets: Vec<_> = targets.map(|member| member.target).collect();
            let same = known.into_iter().find(|list| ***list == *targets);
            same.cloned().unwrap_or_else(|| targets.into())
        };

        let selected = list(&mut |member| member.selected);
        // Results expire one by one, which must not wear the last selection down to one backend.
        // `last` is in the pool's order, so one pass finds its members.
        let mut earlier = self.last.iter().peekable();
        let last = list(&mut |member| {
            let was_last = earlier
                .next_if(|&&target| target == member.target)
                .is_some();
            member.selected || (was_last && (selected.is_empty() || member.unobserved()))
        });

        let under = |policy| match policy {
            Policy::Reject => list(&mut |_| false),
            Policy::All => list(&mut |_| true),
            Policy::Last => last.clone(),
        };
        let unjudged = || eligible().all(|member| member.reason == Reason::Pending);
        let stale = eligible().any(Member::unobserved) || (eligible().count() > 0 && unjudged());
        let awaited = eligible().any(|member| member.reason.awaits_verdict());
        let expired = eligible().any(|member| member.reason == Reason::Stale);
        self.empty_until.take_if(|until| {
            *until <= rules.cut_off || !selected.is_empty() || !awaited || expired
        });
        let stale = stale && self.empty_until.is_none();
        let lease = |wanted: fn(&&Member) -> bool| {
            let expiries = eligible()
                .filter(wanted)
                .filter_map(|member| member.expires);
            expiries.chain(rules.horizon).chain(self.empty_until).min()
        };
        let (serving, targets, lease) = if !selected.is_empty() {
            (Serving::Healthy, selected, lease(|member| member.selected))
        } else if stale || rules.when_empty == rules.when_stale {
            (
                Serving::Policy(rules.when_stale),
                under(rules.when_stale),
                None,
            )
        } else {
            (
                Serving::Policy(rules.when_empty),
                under(rules.when_empty),
                lease(|_| true),
            )
        };
        let choice = Choice {
            serving: targets,
            lease: lease.filter(|_| of_family().next().is_some()),
            fallback: under(rules.when_stale),
        };
        self.serving = of_family().next().map(|_| serving);
        self.last = last;
        std::mem::replace(&mut self.choice, choice) != self.choice
    }

    /// Lets the lease run `grace` longer, but not beyond `limit`.
    pub fn extend(&mut self, grace: Duration, limit: Option<Time>) {
        if let Some(lease) = &mut self.choice.lease {
            *lease = (*lease + grace).min(limit.unwrap_or(*lease + grace));
        }
    }

    /// Ends the lease now.
    pub fn lapse(&mut self) {
        if self.choice.lease.take().is_some() {
            self.choice.serving = self.choice.fallback.clone();
            self.serving = None;
        }
    }
}

//! How many backends take a pool's new connections, and why there are too few.

use std::net::IpAddr;

use evpulse_config::HostSettings;
use evpulse_engine::node::{Node, RunningPool};
use evpulse_engine::selection::Selection;
use evpulse_engine::{Family, Policy, Pool, Reason, State, Time};

use crate::schema::{Shortage, ShortageCause};
use crate::words::counted;

/// The backends of one family of a pool, counted.
#[derive(Clone, Copy, Debug)]
pub(super) struct FamilySupply {
    pub family: Family,
    pub listed: usize,
    enabled: usize,
    /// Enabled, and not drained. The five counts that follow are of these.
    available: usize,
    healthy: usize,
    down: usize,
    stale: usize,
    without_source: usize,
    /// Primaries whose `no-route` may be this host's own loss of BGP.
    doubted: usize,
    /// Those of the stale ones that lack a verdict because the fleet's observers disagree.
    pub split: usize,
    /// Whether health decides what is served, and no policy.
    has_selected: bool,
    /// What `min_healthy` comes to.
    pub needed: usize,
    pub served: usize,
    pub backups: usize,
    pub served_backups: usize,
}

impl FamilySupply {
    fn count(
        pool: &Pool,
        selection: &Selection,
        family: Family,
        is_split: impl Fn(usize) -> bool,
        now: Time,
    ) -> Self {
        let choice = selection.of(family);
        let mut counts = Self {
            family,
            listed: 0,
            enabled: 0,
            available: 0,
            healthy: 0,
            down: 0,
            stale: 0,
            without_source: 0,
            doubted: 0,
            split: 0,
            has_selected: false,
            needed: pool.healthy_needed(family),
            served: choice.at(now).len(),
            backups: 0,
            served_backups: 0,
        };
        let mut served = choice.at(now).iter().peekable();
        let members = pool.backends.iter().zip(selection.members.iter());
        let members = members.enumerate();
        for (index, (backend, member)) in
            members.filter(|(_, it)| Family::of(it.0.address().ip()) == family)
        {
            let is_served = served
                .next_if(|it| it.address == backend.address())
                .is_some();
            counts.listed += 1;
            counts.enabled += usize::from(backend.enabled);
            counts.backups += usize::from(backend.backup);
            counts.served_backups += usize::from(backend.backup && is_served);
            if !backend.enabled || member.drained {
                continue;
            }
            counts.available += 1;
            counts.has_selected |= member.is_selected() && !choice.has_lapsed(now);
            match member.reason {
                _ if choice.has_lapsed(now) => counts.stale += 1,
                _ if member.is_selected() => counts.healthy += 1,
                Reason::Ok | Reason::Unmonitored => counts.healthy += 1,
                Reason::Stale => {
                    counts.stale += 1;
                    counts.split += usize::from(is_split(index));
                }
                _ if selection.members.is_doubted(index) => counts.doubted += 1,
                Reason::SourceNotReady => counts.without_source += 1,
                reason => counts.down += usize::from(reason.state() == State::Down),
            }
        }
        counts
    }

    fn waiting(&self) -> usize {
        self.available - self.healthy - self.down - self.stale - self.without_source - self.doubted
    }

    /// `None` if the healthy backends are served.
    pub fn cause(&self) -> Option<ShortageCause> {
        use ShortageCause as Cause;
        Some(match self {
            _ if self.served > 0 && self.has_selected => return None,
            Self { listed: 0, .. } => Cause::NoBackend,
            Self { enabled: 0, .. } => Cause::Disabled,
            Self { available: 0, .. } => Cause::Drained,
            _ if self.stale + self.without_source + self.doubted > 0 => Cause::Stale,
            // A backup is not brought in for a backend that has no verdict.
            _ if self.waiting() > 0 && (self.down == 0 || self.healthy >= self.needed) => {
                Cause::Pending
            }
            Self { healthy: 0, .. } => Cause::Down,
            _ => Cause::TooFew,
        })
    }

    /// `noun` is what one backend is called.
    fn describe(&self, cause: ShortageCause, noun: &str) -> String {
        let up = || {
            let verb = match self.healthy == 1 || self.available == 1 {
                true => "is",
                false => "are",
            };
            let drained = match self.enabled - self.available {
                0 => String::new(),
                drained => format!(" ({drained} more drained)"),
            };
            let available = counted(self.available, noun);
            format!("{} of {available} {verb} up{drained}", self.healthy)
        };
        match cause {
            ShortageCause::NoBackend => format!("it lists no {noun}"),
            ShortageCause::Disabled => format!("every {noun} is disabled"),
            ShortageCause::Drained if self.enabled < self.listed => {
                format!("every {noun} is drained or disabled")
            }
            ShortageCause::Drained => format!("every {noun} is drained"),
            ShortageCause::Stale if self.split > 0 => {
                format!("the fleet's vote on {} is split", counted(self.split, noun))
            }
            ShortageCause::Stale if self.doubted > 0 => format!(
                "no backup replaces {} with no route while this host may be the one that has lost BGP",
                counted(self.doubted, noun)
            ),
            ShortageCause::Stale if self.stale == 0 => {
                format!("no {noun} can be checked until the tenant's source is advertised")
            }
            ShortageCause::Stale => {
                format!(
                    "there is no current result for {}",
                    counted(self.stale, noun)
                )
            }
            ShortageCause::Pending => {
                let waiting = counted(self.waiting(), noun);
                format!("there is no verdict yet for {waiting}")
            }
            ShortageCause::Down => up(),
            ShortageCause::TooFew => format!("{} and min_healthy asks for {}", up(), self.needed),
        }
    }
}

/// HAProxy sends a connection to a backend of either family.
fn crosses_families(host: &HostSettings, pool: &Pool) -> bool {
    let by_nftables = host.outputs.nftables.is_some() && !pool.frontends.is_empty();
    host.outputs.haproxy.is_some() && !by_nftables
}

fn has_frontend(pool: &Pool, family: Family) -> bool {
    (pool.frontends.iter()).any(|it| Family::of(it.ip()) == family)
}

fn has_backend(pool: &Pool, family: Family) -> bool {
    (pool.backends.iter()).any(|it| Family::of(it.address().ip()) == family)
}

/// Those that take connections. There is at least one, so that an empty pool is seen to refuse.
fn used_families(pool: &Pool, crosses_families: bool) -> impl Iterator<Item = Family> {
    let is_used = move |&family: &Family| match crosses_families || pool.frontends.is_empty() {
        true => has_backend(pool, family) || (pool.backends.is_empty() && family == Family::V4),
        false => has_frontend(pool, family),
    };
    Family::BOTH.into_iter().filter(is_used)
}

/// The families of a pool that take connections.
pub(super) struct Supply {
    families: Vec<FamilySupply>,
    crosses_families: bool,
    has_both_families: bool,
    when_empty: Policy,
    /// Connections that this host cannot serve may then be routed to another.
    is_announced: bool,
}

impl Supply {
    pub fn of(node: &Node, host: &HostSettings, running: &RunningPool, now: Time) -> Option<Self> {
        let (pool, selection) = (&running.pool, node.selection(running)?);
        let verdict = node.deciding_verdict(running);
        Some(Self::count(
            pool,
            &selection,
            crosses_families(host, pool),
            |index| verdict.is_some_and(|it| it.is_disputed(index)),
            now,
        ))
    }

    /// Whether each family that takes connections has a backend. It counts nothing, so that a
    /// renewal of a lease stays cheap.
    pub fn is_whole(node: &Node, host: &HostSettings, running: &RunningPool, now: Time) -> bool {
        let mut families = used_families(&running.pool, crosses_families(host, &running.pool));
        let selection = node.selection(running);
        selection.is_some_and(|it| families.all(|family| !it.of(family).at(now).is_empty()))
    }

    fn count(
        pool: &Pool,
        selection: &Selection,
        crosses_families: bool,
        is_split: impl Fn(usize) -> bool,
        now: Time,
    ) -> Self {
        let count = |family| FamilySupply::count(pool, selection, family, &is_split, now);
        let used = used_families(pool, crosses_families);
        let has = |it| has_backend(pool, it) || (has_frontend(pool, it) && !crosses_families);
        Self {
            families: used.map(count).collect(),
            crosses_families,
            has_both_families: Family::BOTH.into_iter().all(has),
            when_empty: pool.when_empty,
            is_announced: pool.announce,
        }
    }

    /// Those whose backends take the connections to this address.
    pub fn behind(&self, frontend: IpAddr) -> impl Iterator<Item = &FamilySupply> + Clone {
        let families = self.families.iter();
        families.filter(move |it| self.crosses_families || it.family == Family::of(frontend))
    }

    pub fn of_family(&self, family: Family) -> Option<&FamilySupply> {
        self.families.iter().find(|it| it.family == family)
    }

    pub fn serving(&self, frontend: IpAddr) -> usize {
        self.behind(frontend).map(|it| it.served).sum()
    }

    pub fn serves_backups(&self) -> bool {
        self.families.iter().any(|it| it.served_backups > 0)
    }

    /// Whether nothing has failed, and some backends have yet to be checked.
    pub fn is_starting(&self) -> bool {
        self.families.iter().any(|it| match it.cause() {
            Some(ShortageCause::Pending) => true,
            Some(ShortageCause::Stale) => it.stale + it.doubted == 0,
            _ => false,
        })
    }

    pub fn shortages(&self) -> Vec<Shortage> {
        let families = self.families.iter();
        families.filter_map(|it| self.shortage(it)).collect()
    }

    pub fn shortage(&self, of: &FamilySupply) -> Option<Shortage> {
        let cause = of.cause()?;
        let family = self.has_both_families.then_some(of.family);
        let prefix = family.map_or(String::new(), |it| format!("{it} "));
        let other_serves = self.crosses_families && self.families.iter().any(|it| it.served > 0);
        let refuses = of.served == 0 && !other_serves;
        let policy = match cause {
            // Too few may be up while others still await their verdicts.
            _ if self.when_empty == Policy::Reject => "when_stale",
            ShortageCause::Stale | ShortageCause::Pending => "when_stale",
            _ => "when_empty",
        };
        let effect = match of.served {
            0 if refuses => {
                let prefix = if self.crosses_families { "" } else { &prefix };
                match self.is_announced {
                    true => format!("this host serves no new {prefix}connections"),
                    false => format!("new {prefix}connections are refused"),
                }
            }
            0 => "the other family takes all new connections".to_owned(),
            served => {
                let served = counted(served, "backend");
                format!("{policy} sends new {prefix}connections to {served}")
            }
        };
        let state = of.describe(cause, &format!("{prefix}backend"));
        Some(Shortage {
            family: family.map(Into::into),
            cause,
            refuses,
            problem: format!("{state}, so {effect}"),
        })
    }
}

#[cfg(test)]
mod tests;

//! When this host takes a bridged VIP, defends it and lets it go. It has no I/O and no clock.

use std::mem;
use std::time::Duration;

use evpulse_engine::vip::{VipReport, VipRole, VipState};
use evpulse_engine::{Mac, Time};
use evpulse_netlink::{Listing, MacPlace, Sight};

use super::search::{Finding, QUESTION_INTERVAL, Reach, Search};

/// A holder looks at its row this often.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// A host that lets go takes the MAC's frames for this long, while its successor's route spreads.
const LINGER: Duration = Duration::from_secs(1);
/// An elected holder waits this long before it takes its MAC back. In a hand-over the successor's
/// route can come before the news from etcd.
const MOVE_PATIENCE: Duration = Duration::from_millis(300);
/// The pauses after each time that it takes its MAC back. FRR calls a MAC a duplicate at 5 moves
/// within `MOVE_WINDOW`.
const MOVE_PAUSES: [Duration; 4] = [
    Duration::from_secs(1),
    Duration::from_secs(5),
    Duration::from_secs(30),
    Duration::from_secs(90),
];
const MOVE_WINDOW: Duration = Duration::from_secs(180);
/// A station that BGP gives the address to has given it up once it has not answered for this long.
const SILENCE: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// How many gratuitous ARPs or unsolicited advertisements are sent, one at each look.
const ANNOUNCEMENTS: u8 = 3;

/// The pauses between searches: while the next decides who holds it, while somebody else has the
/// address, on a standby, and on a holder.
const DECIDING_PAUSE: Duration = Duration::from_millis(300);
const CONFLICT_PAUSE: Duration = Duration::from_secs(2);
const STANDBY_PAUSE: Duration = Duration::from_secs(5);
const HOLDER_PAUSE: Duration = Duration::from_secs(30);

/// A role without its times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Wish {
    Keep,
    Release,
    Hold { is_elected: bool },
}

impl Wish {
    fn of(role: VipRole, now: Time) -> Self {
        match role {
            VipRole::Undecided => Self::Keep,
            VipRole::Standby => Self::Release,
            VipRole::Announce { elected_until, .. } => Self::Hold {
                is_elected: elected_until.is_some_and(|it| it > now),
            },
        }
    }

    fn is_hold(self) -> bool {
        matches!(self, Self::Hold { .. })
    }
}

/// In all but `Idle` the host has the address, and takes the MAC's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Idle {
        not_before: Time,
    },
    Held,
    /// The MAC's row has moved away.
    Displaced {
        since: Time,
    },
    Leaving {
        until: Time,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowChange {
    Write,
    Remove,
}

/// What to do, in this order, once the host has the address and the elements of [`Claim::lease`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Steps {
    pub row: Option<RowChange>,
    pub announce: bool,
    pub ask: Option<Reach>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub until: Option<Time>,
}

pub struct Claim {
    wish: Wish,
    stage: Stage,
    lease: Lease,
    sight: Sight,
    search: Search,
    /// That of the last search.
    finding: Option<Finding>,
    /// Until then an advertised neighbour may still have the address.
    silent_at: Time,
    next_look: Time,
    announcements: u8,
    /// How often it has taken its MAC back lately, and when it last did.
    moves: (usize, Time),
}

impl Claim {
    /// `adopted` is the lease that an earlier run left.
    pub fn new(adopted: Option<Lease>, now: Time) -> Self {
        Self {
            wish: Wish::Keep,
            stage: adopted.map_or(Stage::Idle { not_before: now }, |_| Stage::Held),
            lease: adopted.unwrap_or(Lease { until: Some(now) }),
            sight: Sight::default(),
            search: Search::Waiting { until: now },
            finding: None,
            silent_at: now,
            next_look: now,
            announcements: 0,
            moves: (0, now),
        }
    }

    fn is_idle(&self) -> bool {
        matches!(self.stage, Stage::Idle { .. })
    }

    /// `None` unless the host is to have the address.
    pub fn lease(&self) -> Option<Lease> {
        (!self.is_idle()).then_some(self.lease)
    }

    /// Whether the address is to be renewed, and not just left as it is.
    pub fn is_renewed(&self) -> bool {
        self.wish.is_hold() && matches!(self.stage, Stage::Held | Stage::Displaced { .. })
    }

    /// Whether the kernel has nothing of it.
    pub fn is_released(&self) -> bool {
        self.is_idle() && self.sight.place != MacPlace::Ours
    }

    pub fn is_leaving(&self) -> bool {
        matches!(self.stage, Stage::Leaving { .. })
    }

    pub fn is_asking(&self) -> bool {
        self.search.is_asking()
    }

    /// Whether it takes the address if this search finds nobody.
    pub fn is_about_to_take(&self, now: Time) -> bool {
        self.is_idle() && self.wish.is_hold() && self.conflict(now).is_none()
    }

    pub fn hear(&mut self, mac: Mac, ours: Mac) {
        self.search.hear(mac, ours);
    }

    pub fn next_step(&self) -> Time {
        let times = match self.stage {
            Stage::Idle { .. } => [None, None],
            Stage::Leaving { until } => [self.lease.until, Some(until)],
            Stage::Held | Stage::Displaced { .. } => [self.lease.until, Some(self.next_look)],
        };
        let times = times.into_iter().flatten();
        times.fold(self.search.next_step(), Time::min)
    }

    /// Takes the order's lease, and says whether [`Self::step`] is due.
    pub fn order(&mut self, role: VipRole, now: Time) -> bool {
        if let VipRole::Announce { until, .. } = role
            && !self.is_leaving()
            && !self.has_lapsed(now)
        {
            self.lease.until = until;
        }
        now >= self.next_step() || Wish::of(role, now) != self.wish
    }

    fn has_lapsed(&self, now: Time) -> bool {
        self.lease.until.is_some_and(|it| it <= now)
    }

    /// Has it look at its row at once.
    pub fn look_again(&mut self, now: Time) {
        self.next_look = now;
    }

    /// Has it look at its row at once, and tell clients its MAC again.
    pub fn repair(&mut self, now: Time) {
        (self.next_look, self.announcements) = (now, ANNOUNCEMENTS);
    }

    /// The kernel has refused the address or its elements.
    pub fn abandon(&mut self, now: Time) {
        let not_before = now + RETRY_PAUSE;
        self.stage = Stage::Idle { not_before };
        self.search = Search::Waiting { until: now };
    }

    /// The tables could not be read, or a question could not be sent. So silence proves nothing.
    pub fn pause(&mut self, role: VipRole, now: Time) {
        self.wish = Wish::of(role, now);
        self.next_look = now + LOOK_INTERVAL;
        self.search = Search::Waiting {
            until: self.next_look,
        };
        if self.has_lapsed(now) || self.is_leaving() || self.wish == Wish::Release {
            self.stage = Stage::Idle { not_before: now };
        }
    }

    /// A new search waits unless it `may_search`.
    pub fn step(&mut self, role: VipRole, sight: Sight, may_search: bool, now: Time) -> Steps {
        let wish = Wish::of(role, now);
        let is_newly_wanted = mem::replace(&mut self.wish, wish) != wish && wish.is_hold();
        if is_newly_wanted && self.is_idle() && !self.is_asking() {
            self.search = Search::Waiting { until: now };
        }
        let found = self.search.finding(now);
        let is_newly_listed = sight.listing.is_some() && sight.listing != self.sight.listing;
        if is_newly_listed || found.is_some_and(|it| it.station.is_some()) {
            self.silent_at = now + SILENCE;
        }
        (self.sight, self.finding) = (sight, found.or(self.finding));

        let mut steps = Steps::default();
        let (stage, was_idle) = (self.stage, self.is_idle());
        if !was_idle {
            steps.row = self.step_holding(role, found, now);
        }
        if let Stage::Idle { not_before } = self.stage {
            steps.row = self.step_idle(role, found.filter(|_| was_idle), not_before, now);
        }
        if found.is_some() || self.stage != stage {
            let until = now + self.search_pause(stage, now);
            self.search = Search::Waiting { until };
        }
        match steps.row {
            Some(RowChange::Write) => {
                self.sight.place = MacPlace::Ours;
                self.repair(now);
            }
            Some(RowChange::Remove) => self.sight.place = MacPlace::Nowhere,
            None => {}
        }
        if now >= self.next_look {
            self.next_look = now + LOOK_INTERVAL;
            steps.announce = self.stage == Stage::Held && self.announcements > 0;
            self.announcements -= u8::from(steps.announce);
        }
        if may_search || self.is_asking() {
            steps.ask = self.search.ask(&self.sight.place, now);
        } else if now >= self.search.next_step() {
            let until = now + QUESTION_INTERVAL;
            self.search = Search::Waiting { until };
        }
        steps
    }

    fn search_pause(&self, previous: Stage, now: Time) -> Duration {
        match self.stage {
            Stage::Displaced { .. } if self.stage != previous => Duration::ZERO,
            Stage::Displaced { .. } => DECIDING_PAUSE,
            _ if self.conflict(now).is_some() => CONFLICT_PAUSE,
            Stage::Idle { .. } if self.wish.is_hold() => DECIDING_PAUSE,
            Stage::Held if previous == Stage::Held => HOLDER_PAUSE,
            _ => STANDBY_PAUSE,
        }
    }

    fn step_idle(
        &mut self,
        role: VipRole,
        found: Option<Finding>,
        not_before: Time,
        now: Time,
    ) -> Option<RowChange> {
        let place = &self.sight.place;
        // If an evpulse has had it, that one has looked for other holders.
        let follows_peer =
            (self.finding).is_some_and(|it| it.has_peer || *place != MacPlace::Nowhere);
        let may_take = match self.wish {
            Wish::Hold { is_elected: true } => follows_peer || found.is_some(),
            Wish::Hold { is_elected: false } => found.is_some_and(|it| !it.has_peer),
            Wish::Keep | Wish::Release => false,
        };
        if let VipRole::Announce { until, .. } = role
            && may_take
            && now >= not_before
            && self.conflict(now).is_none()
        {
            (self.stage, self.lease) = (Stage::Held, Lease { until });
            return Some(RowChange::Write);
        }
        // A row that this search may bear out stays meanwhile.
        let is_unwanted = !self.wish.is_hold() || found.is_some() || now < not_before;
        (*place == MacPlace::Ours && is_unwanted).then_some(RowChange::Remove)
    }

    fn step_holding(
        &mut self,
        role: VipRole,
        found: Option<Finding>,
        now: Time,
    ) -> Option<RowChange> {
        let is_elected = self.wish == Wish::Hold { is_elected: true };
        let leaving = Stage::Leaving {
            until: now + LINGER,
        };
        let has_left = matches!(self.stage, Stage::Leaving { until } if now >= until);
        if has_left || self.has_lapsed(now) {
            self.stage = Stage::Idle { not_before: now };
            let has_peer = matches!(self.sight.place, MacPlace::Elsewhere(_));
            self.finding.get_or_insert_default().has_peer = has_peer;
            return None;
        }
        match (self.stage, &self.sight.place) {
            (Stage::Leaving { .. }, place) => {
                if let VipRole::Announce { until, .. } = role
                    && (is_elected || *place == MacPlace::Ours)
                {
                    (self.stage, self.lease) = (Stage::Held, Lease { until });
                    self.next_look = now;
                    return self.step_holding(role, None, now);
                }
            }
            _ if self.wish == Wish::Release => self.stage = leaving,
            (_, MacPlace::Ours) => self.stage = Stage::Held,
            (_, MacPlace::Nowhere) => {
                self.stage = Stage::Held;
                return Some(RowChange::Write);
            }
            (Stage::Displaced { since }, _) => {
                if found?.has_peer && !is_elected {
                    self.stage = leaving;
                } else if now.since(since) >= MOVE_PATIENCE && self.count_move(now) {
                    self.stage = Stage::Held;
                    return Some(RowChange::Write);
                }
            }
            _ => self.stage = Stage::Displaced { since: now },
        }
        None
    }

    /// Says whether it may take its MAC back now, and notes that it does.
    fn count_move(&mut self, now: Time) -> bool {
        let (mut count, last) = self.moves;
        if now.since(last) >= MOVE_WINDOW {
            count = 0;
        }
        let pause = MOVE_PAUSES[..count.min(MOVE_PAUSES.len())].last();
        let may_move = pause.is_none_or(|&it| now.since(last) >= it);
        if may_move {
            self.moves = (count + 1, now);
        }
        may_move
    }

    /// Who else has the address.
    fn conflict(&self, now: Time) -> Option<String> {
        let Finding { has_peer, station } = self.finding.unwrap_or_default();
        match (&self.sight.listing, station) {
            (Some(Listing::Fixed(cause)), _) => Some(cause.clone()),
            (_, Some(mac)) => Some(format!("it belongs to {mac}, which answers for it")),
            (Some(Listing::Advertised(cause)), _)
                if !self.is_idle() || (now < self.silent_at && !has_peer) =>
            {
                Some(cause.clone())
            }
            _ => None,
        }
    }

    pub fn report(&self, now: Time) -> VipReport {
        let mut report = VipReport::default();
        if let MacPlace::Elsewhere(vteps) = &self.sight.place {
            report.others = vteps.clone();
        }
        report.state = match (self.stage, self.conflict(now), self.finding) {
            (Stage::Held | Stage::Displaced { .. }, conflict, _) => {
                let conflict = conflict.map(|it| format!("some clients may go elsewhere: {it}"));
                report.missing.extend(conflict);
                VipState::Announced
            }
            (_, Some(cause), _) => VipState::Conflict(cause),
            (Stage::Leaving { .. }, ..) if self.sight.place == MacPlace::Ours => VipState::Ready,
            (Stage::Leaving { .. }, ..) => VipState::HeldByPeer,
            (.., None) => VipState::Checking,
            (.., Some(finding)) if finding.has_peer => VipState::HeldByPeer,
            _ => VipState::Ready,
        };
        if matches!(self.stage, Stage::Displaced { since } if now.since(since) > LOOK_INTERVAL) {
            let moved = "its MAC keeps moving away from this host, which waits before it takes it \
                         back; look for another host or station that uses it";
            report.missing.push(moved.into());
        }
        report
    }
}

#[cfg(test)]
#[path = "claim_tests.rs"]
mod tests;

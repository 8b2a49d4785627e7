//! What this host does for one announced address.

use std::time::Duration;

use super::availability::Availability;
use crate::Time;
use crate::fleet::{Candidacy, FleetStatus, VipHosts};
use crate::vip::{VipMode, VipRole, VipState, VipStatus};

/// How long a holder goes on serving while it waits for its successor.
pub(super) const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(4);
/// How long a new address waits for the output, the announcer and the fleet to say what they know.
const START_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a holder that serves nothing stays elected while it awaits verdicts. A move would end the
/// connections that it has.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a holder's announcement outlasts its place in the fleet, if another host could take over.
const FLEET_LEASE_MARGIN: Duration = Duration::from_secs(2);

/// All that a decision depends on.
pub(super) struct Situation<'a> {
    pub mode: VipMode,
    pub availability: Availability,
    pub state: &'a VipState,
    pub is_impaired: bool,
    /// The kernel has a route or a MAC for it from another VTEP.
    pub is_seen_elsewhere: bool,
    pub host: HostCondition,
    pub fleet: Option<InFleet<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HostCondition {
    Running,
    Drained,
    /// It is about to stop.
    Leaving,
    /// It stops now, and leaves its announcements to the next run.
    Restarting,
    Stopped,
}

impl HostCondition {
    fn is_leaving(self) -> bool {
        matches!(self, Self::Drained | Self::Leaving | Self::Stopped)
    }
}

#[derive(Clone, Copy)]
pub(super) struct InFleet<'a> {
    pub name: &'a str,
    pub status: &'a FleetStatus,
    pub hosts: &'a VipHosts,
    pub is_isolated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Decision {
    pub role: VipRole,
    pub status: VipStatus,
    pub candidacy: Candidacy,
    /// When time alone may change it.
    pub review_at: Option<Time>,
}

impl Decision {
    fn standby(status: VipStatus, candidacy: Candidacy) -> Self {
        Self {
            role: VipRole::Standby,
            status,
            candidacy,
            review_at: None,
        }
    }
}

/// What one decision leaves for the next.
pub(super) struct RoleHistory {
    starts_until: Time,
    /// This host was the last that it knows to have held the VIP.
    was_holder: bool,
    hand_over_end: Option<Time>,
    /// Until then it stays elected without a verdict.
    verdict_end: Option<Time>,
}

impl RoleHistory {
    pub fn new(now: Time) -> Self {
        Self {
            starts_until: now + START_TIMEOUT,
            was_holder: false,
            hand_over_end: None,
            verdict_end: None,
        }
    }

    pub fn decide(&mut self, it: &Situation<'_>, now: Time) -> Decision {
        let earlier_end = self.hand_over_end.take();
        let is_announced = *it.state == VipState::Announced;
        self.was_holder |= is_announced;
        let election = it.fleet.filter(|_| it.mode == VipMode::Bridged);
        self.verdict_end = match it.availability {
            Availability::Awaiting => {
                (self.verdict_end).or(is_announced.then(|| now + VERDICT_TIMEOUT))
            }
            _ => None,
        };
        let candidacy = self.candidacy(it, now);
        let lost = election.is_some_and(|fleet| {
            let elected = fleet.hosts.elected.as_deref();
            elected.is_some_and(|host| host != fleet.name)
        });
        self.was_holder &= !lost;

        let has_successor = election.is_some_and(|it| it.has_successor(now));
        // Nobody can be elected in a drained holder's place while etcd is down, or until the others are back.
        // The lease outlasts the start of an outage, so etcd must also have taken the drain.
        let awaits_etcd = it.host == HostCondition::Drained
            && is_announced
            && election.is_some_and(|it| {
                let can_elect = it.status.is_member(now) && (it.status.settled || has_successor);
                !(can_elect && it.has_resigned())
            });
        let is_leaving = it.host.is_leaving() && !awaits_etcd;
        let hands_over = is_announced
            && it.availability.serves()
            && it.host != HostCondition::Stopped
            && (lost || (is_leaving && has_successor));
        if hands_over {
            let end = earlier_end.unwrap_or(now + HAND_OVER_TIMEOUT);
            self.hand_over_end = Some(end);
            if now < end {
                let role = VipRole::Announce {
                    until: it.availability.end(),
                    elected_until: None,
                };
                return Decision {
                    role,
                    status: VipStatus::HandingOver,
                    candidacy,
                    review_at: Some(end),
                };
            }
        }
        let mut decision = match it.availability {
            _ if is_leaving => Decision::standby(VipStatus::Drained, candidacy),
            Availability::Unknown => Decision {
                role: VipRole::Undecided,
                ..Decision::standby(VipStatus::Waiting, candidacy)
            },
            Availability::NoOutput => Decision::standby(VipStatus::NoOutput, candidacy),
            Availability::NoBackend => Decision::standby(VipStatus::NoBackend, candidacy),
            Availability::Awaiting => Decision::standby(VipStatus::Waiting, candidacy),
            Availability::Until(_) | Availability::Lasting => self.serve(it, candidacy, now),
        };
        if awaits_etcd && decision.status == VipStatus::Announced {
            decision.status = VipStatus::HandingOver;
        }
        let ends = [
            decision.review_at,
            Some(self.starts_until),
            self.verdict_end,
            it.availability.end(),
        ];
        decision.review_at = ends.into_iter().flatten().filter(|&end| end > now).min();
        decision
    }

    fn candidacy(&self, it: &Situation<'_>, now: Time) -> Candidacy {
        let is_starting = now < self.starts_until;
        match (it.availability, it.state) {
            _ if it.host.is_leaving() => Candidacy::Unable,
            (_, VipState::Conflict(_) | VipState::Failed(_)) => Candidacy::Unable,
            (Availability::Unknown, state) if is_starting || *state == VipState::Announced => {
                Candidacy::Returning
            }
            _ if self.verdict_end.is_some_and(|end| now < end) => Candidacy::Returning,
            (availability, _) if !availability.serves() => Candidacy::Unable,
            (_, VipState::Checking) if is_starting => Candidacy::Returning,
            (_, VipState::Checking) => Candidacy::Unable,
            _ if it.is_impaired || it.fleet.is_some_and(|fleet| fleet.is_isolated) => {
                Candidacy::LastResort
            }
            _ => Candidacy::Able,
        }
    }

    /// Without an election, a VIP's last holder keeps it. It takes it back only while etcd cannot elect.
    fn may_hold(&self, state: &VipState, fleet: InFleet<'_>, now: Time) -> bool {
        let goes_on = *state == VipState::Announced || !fleet.status.is_member(now);
        fleet.is_elected() || (self.was_holder && goes_on)
    }

    /// The decision for an address that this host can serve.
    fn serve(&self, it: &Situation<'_>, candidacy: Candidacy, now: Time) -> Decision {
        let announce = |until, elected_until| VipRole::Announce {
            until,
            elected_until,
        };
        let (until, mut review_at) = (it.availability.end(), None);
        let role = match (it.mode, it.fleet) {
            (_, None) => announce(until, None),
            (VipMode::Routed, Some(fleet)) if it.is_impaired && it.has_better_host(fleet, now) => {
                return Decision {
                    review_at: fleet.status.until,
                    ..Decision::standby(VipStatus::Failed, candidacy)
                };
            }
            // Only the fleet can tell whose the other host routes are.
            (VipMode::Routed, Some(InFleet { status, .. })) => {
                let awaits_fleet = !status.has_joined && !status.unreachable;
                match awaits_fleet && now < self.starts_until && !self.was_holder {
                    true => VipRole::Undecided,
                    false => announce(until, None),
                }
            }
            (VipMode::Bridged, Some(fleet)) if self.may_hold(it.state, fleet, now) => {
                let is_holder = fleet.hosts.holder().is_some_and(|host| host == fleet.name);
                let lease = (fleet.status.until).filter(|&until| now < until);
                // A frozen holder must let go of what a successor takes. With etcd down it keeps it.
                let limit =
                    lease.filter(|_| it.host == HostCondition::Running && fleet.has_successor(now));
                review_at = limit;
                let limit = limit.map(|limit| limit + FLEET_LEASE_MARGIN);
                let until = until.into_iter().chain(limit).min();
                announce(until, lease.filter(|_| is_holder))
            }
            _ if *it.state == VipState::Checking => VipRole::Undecided,
            _ => VipRole::Standby,
        };
        let others_announce = it.fleet.is_some_and(|it| it.hosts.holder().is_some());
        let status = match it.state {
            VipState::Conflict(_) => VipStatus::Conflict,
            VipState::Failed(_) => VipStatus::Failed,
            VipState::Announced if role != VipRole::Standby => VipStatus::Announced,
            VipState::HeldByPeer if it.fleet.is_none_or(|it| !it.is_elected()) => {
                VipStatus::Standby
            }
            _ if role == VipRole::Standby && others_announce => VipStatus::Standby,
            _ => VipStatus::Waiting,
        };
        Decision {
            role,
            status,
            candidacy,
            review_at,
        }
    }
}

impl Situation<'_> {
    /// For a routed address. While etcd is down, another host's route is the only sign of one.
    fn has_better_host(&self, fleet: InFleet<'_>, now: Time) -> bool {
        match fleet.status.is_member(now) {
            true => {
                fleet.has_other(Candidacy::Able, now) || fleet.has_other(Candidacy::Returning, now)
            }
            false => self.is_seen_elsewhere,
        }
    }
}

impl InFleet<'_> {
    fn has_resigned(&self) -> bool {
        self.hosts.with(Candidacy::Unable).any(|it| it == self.name)
    }

    fn is_elected(&self) -> bool {
        self.hosts.elected.as_deref() == Some(self.name)
    }

    fn has_other(&self, candidacy: Candidacy, now: Time) -> bool {
        self.status.is_member(now) && self.hosts.with(candidacy).any(|host| host != self.name)
    }

    fn has_successor(&self, now: Time) -> bool {
        self.has_other(Candidacy::Able, now) || self.has_other(Candidacy::LastResort, now)
    }
}

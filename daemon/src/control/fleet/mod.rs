//! Control's part in a fleet: it tells the session what this host has and sees, and follows the
//! session's view.

mod arrange;
mod publish;
mod report;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use evpulse_engine::{Reason, Time, Vni};

use self::arrange::Plan;
use super::Control;
use crate::api::{Failure, Outcome, Reply};
use crate::config::Definition;
use crate::config::fleet::{Fleet, Follow};
use crate::fleet::{Abilities, Ballot, Declaration, Link, News, Order, Peak, Presence, View};
use crate::status::{Part, SourceState};

/// Results and views that come within this time are handled together.
const REST: Duration = Duration::from_millis(20);

pub struct Member {
    link: Link,
    /// The host's name and the settings that the link was started with.
    terms: (String, Fleet),
    view: Arc<View>,
    /// The tenants whose source is another host's, or may be.
    withheld: BTreeSet<Vni>,
    plan: Plan,
    /// What the session was last told.
    ballots: HashMap<Arc<str>, Ballot>,
    abilities: Abilities,
    progress: Time,
    peaks: HashMap<Vni, Peak>,
    rests_until: Time,
    /// Something has happened during the rest.
    owed: bool,
    stopping: bool,
}

impl Member {
    pub fn next_wake(&self) -> Option<Time> {
        self.owed.then_some(self.rests_until)
    }
}

pub async fn leave(member: Option<Member>) {
    if let Some(member) = member {
        member.link.leave().await;
    }
}

/// Resolves when the fleet's view has changed.
pub async fn news(member: &mut Option<Member>) {
    match member {
        Some(member) => member.link.changed().await,
        None => std::future::pending().await,
    }
}

impl Control {
    /// Joins, leaves or changes fleets as the given config says, and tells the fleet of it.
    pub(super) fn enrol(&mut self) {
        let config = &self.given.config;
        let terms = config.fleet.clone().map(|fleet| {
            // The link has no use for these, so a change of them must not end it.
            let (observers, local_outputs) = (0, Follow::Host);
            let fleet = Fleet {
                observers,
                local_outputs,
                ..fleet
            };
            (config.name.clone(), fleet)
        });
        self.member.take_if(|it| Some(&it.terms) != terms.as_ref());
        if let Some(terms) = terms.filter(|_| self.member.is_none()) {
            let link = Link::start(
                &terms.1,
                &terms.0,
                self.handover.installation(&self.run_dir),
            );
            let link = link.inspect_err(|error| tracing::error!("{error:#}"));
            self.member = link.ok().map(|link| Member {
                view: link.view(),
                link,
                terms,
                withheld: BTreeSet::new(),
                plan: Plan::default(),
                ballots: HashMap::new(),
                abilities: Abilities::default(),
                progress: Time::ZERO,
                peaks: HashMap::new(),
                rests_until: Time::ZERO,
                owed: true,
                stopping: false,
            });
        }
        if let (Some(member), Some(fleet)) = (&self.member, &config.fleet) {
            let own = config.pools.iter();
            let own = own.filter(|pool| !self.given.from_fleet.contains(&pool.name));
            let own = own.map(|pool| Definition::new(&config.tenants[pool.tenant].name, pool));
            let pools = own.chain(self.given.foreign.iter().cloned());
            let tenants = config.tenants.iter();
            member.link.tell(News::Declare(Declaration {
                pools: pools.map(|it| (it.pool.name.clone(), it.into())).collect(),
                observers: fleet.observers,
                drains: self.given.drains.clone(),
                sources: tenants
                    .filter_map(|it| Some((it.vni, it.source?)))
                    .collect(),
            }));
        }
        self.withhold();
        self.arrange();
    }

    pub(super) fn order(&self, order: Order, reply: Reply<Outcome>) {
        match &self.member {
            Some(member) => member.link.tell(News::Order(order, reply)),
            None => drop(reply.send(Err(no_fleet()))),
        }
    }

    pub(super) fn tend_fleet(&mut self, now: Time) {
        let Some(member) = &mut self.member else {
            return;
        };
        member.owed = now < member.rests_until;
        if member.owed {
            return;
        }
        if std::mem::replace(&mut member.progress, self.progress) != self.progress {
            member.link.tell(News::Progress(self.progress));
        }
        let old = std::mem::replace(&mut member.view, member.link.view());
        if !Arc::ptr_eq(&old, &member.view) {
            let relisted = old.roster != member.view.roster;
            if (self.withhold() || relisted) && self.arrange() {
                self.configure(&[], now);
            }
            self.publish_shared(false);
            if self.follows_fleet() {
                self.publish();
            }
        }
        // An isolated host says so before it says that its backends have no route.
        self.stand(now);
        self.vote(now);
        if let Some(member) = &mut self.member {
            member.rests_until = crate::clock::now() + REST;
        }
    }

    /// Works out which sources this host may not use. True if that has changed.
    fn withhold(&mut self) -> bool {
        let Some(member) = &mut self.member else {
            return false;
        };
        let in_use: BTreeSet<_> = self.fabric.view().ports().into_iter().collect();
        let tenants = self.given.config.tenants.iter();
        let withheld = tenants.filter_map(|tenant| {
            let (source, view) = (tenant.source?, &member.view);
            let withheld = match view.claims.get(&tenant.vni).filter(|it| it.0 == source) {
                Some((_, rival)) => rival.is_some(),
                // Local checks do not wait for an etcd that is down, nor stop for a restart.
                None => !view.unreachable && !in_use.contains(&tenant.vni),
            };
            withheld.then_some(tenant.vni)
        });
        let withheld = withheld.collect();
        std::mem::replace(&mut member.withheld, withheld) != member.withheld
    }

    fn stand(&mut self, now: Time) {
        let Some(member) = &mut self.member else {
            return;
        };
        let mut tenants = BTreeMap::new();
        for tenant in &self.given.config.tenants {
            let Some(source) = tenant.source else {
                continue;
            };
            let (vni, name) = (tenant.vni, &tenant.name);
            let vteps = self.fabric.view().known_vteps(vni).len() as u32 + 1;
            let usual = member.view.usual_vteps.get(name).copied().unwrap_or(0);
            let peak = member.peaks.entry(vni).or_default();
            let part = match (self.sources.state(vni), peak.is_isolated(vteps, usual, now)) {
                _ if member.withheld.contains(&vni) => Part::Waiting,
                (Some((SourceState::Advertised, _)), false) => Part::Observing,
                (Some((SourceState::Advertised, _)), true) => Part::Isolated,
                _ => Part::Waiting,
            };
            let was = member.abilities.tenants.get(name).map(|it| it.part);
            if part == Part::Isolated && was != Some(part) {
                tracing::warn!("{}", isolated(name));
            }
            let presence = Presence {
                part,
                ipv4: source.ipv4.is_some(),
                ipv6: source.ipv6.is_some(),
                vteps,
            };
            tenants.insert(name.clone(), presence);
        }
        let outputs = self.publisher.shared().collect();
        let abilities = Abilities { tenants, outputs };
        if abilities != member.abilities {
            member.abilities = abilities.clone();
            member.link.tell(News::Stand(abilities));
        }
    }

    fn vote(&mut self, now: Time) {
        let Some(member) = &mut self.member else {
            return;
        };
        let mut changes = Vec::new();
        if std::mem::take(&mut member.plan.fresh) {
            let duties = &member.plan.duties;
            let ended = member.ballots.extract_if(|it, _| !duties.contains_key(it));
            changes.extend(ended.map(|(pool, _)| (pool.to_string(), None)));
        }
        for (name, duty) in &mut member.plan.duties {
            let reviewed = self.health_table.reviewed(duty.place);
            if std::mem::replace(&mut duty.reviewed, reviewed) == reviewed {
                continue;
            }
            let pool = self.health_table.pool(duty.place, now);
            let backends = pool.iter().flat_map(|pool| &pool.backends);
            let reasons: Vec<_> = backends.map(|backend| backend.reason).collect();
            let ballot = Ballot::new(&duty.stamp, &reasons);
            let cast = member.ballots.get(name);
            let blank = cast.is_none() && reasons.iter().all(|&it| it == Reason::Pending);
            if !blank && cast != Some(&ballot) {
                changes.push((name.to_string(), Some(ballot.clone())));
                member.ballots.insert(name.clone(), ballot);
            }
        }
        if !changes.is_empty() {
            member.link.tell(News::Vote(changes));
        }
    }
}

fn no_fleet() -> Failure {
    Failure::conflict("this host is in no fleet; add [fleet] to its config")
}

fn isolated(tenant: &str) -> String {
    format!("tenant {tenant}: this host is isolated, having lost most of the VTEPs, and abstains")
}

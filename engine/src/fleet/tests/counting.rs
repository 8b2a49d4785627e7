use std::sync::Arc;
use std::time::Duration;

use super::{record, stored, unreadable};
use crate::Reason::{self, Ok, Pending, Stale, Timeout};
use crate::fleet::counter::{REMOVAL_DELAY, VERDICT_LIFETIME, VoteCounter};
use crate::fleet::*;
use crate::selection::Serving;
use crate::{Application, Check, CheckType, DataCheck, MinHealthy, Policy, Pool, Time, TlsOptions};

const LEASE: Duration = Duration::from_secs(5);

/// The fleet as `hv1` sees it, once it has settled.
struct Fleet {
    counter: VoteCounter,
    mirror: Mirror,
    record: Arc<PoolRecord>,
    now: Time,
}

impl Fleet {
    fn new(hosts: &[&str]) -> Self {
        let mut fleet = Self {
            counter: VoteCounter::new("hv1"),
            mirror: Mirror::default(),
            record: record(|_| {}),
            now: Time::ZERO + LEASE,
        };
        fleet.counter.joined(fleet.now);
        fleet.define(|pool| pool.when_stale = Policy::All);
        for host in hosts {
            fleet.host(host, Participation::Observing);
            fleet.vote(host, [Ok, Ok]);
        }
        fleet
    }

    fn put(&mut self, key: Key, record: Option<Record>) {
        let change = record.map(|record| stored(record, 0));
        self.mirror.apply(key, change);
        self.counter.take_hosts(&self.mirror);
        self.counter.count(&"web".into(), &self.mirror, self.now);
    }

    fn define(&mut self, edit: fn(&mut Pool)) {
        self.record = record(edit);
        self.put(
            Key::Pool("web".into()),
            Some(Record::Pool(self.record.clone())),
        );
    }

    fn host(&mut self, name: &str, part: Participation) {
        self.host_knowing(name, part, 4);
    }

    fn host_knowing(&mut self, name: &str, part: Participation, vteps: u32) {
        let presence = Presence {
            part,
            ipv4: true,
            ipv6: false,
            vteps,
        };
        self.host_with(name, presence);
    }

    fn host_with(&mut self, name: &str, presence: Presence) {
        let host = HostRecord {
            tenants: [("blue".into(), presence)].into(),
            ..HostRecord::default()
        };
        self.put(Key::Host(name.into()), Some(Record::Host(Arc::new(host))));
    }

    /// A host of this release. The others write no features, as the release ce8c78c does.
    fn upgraded_host(&mut self, name: &str, part: Participation, tls_sections: &[&str]) {
        self.host(name, part);
        let (_, host) = self.mirror.live_hosts().find(|it| it.0 == name).unwrap();
        let host = HostRecord {
            checks: CheckFeatures::of_host(tls_sections.iter().copied()),
            ..HostRecord::clone(host)
        };
        self.put(Key::Host(name.into()), Some(Record::Host(Arc::new(host))));
    }

    fn observers(&self) -> Vec<&str> {
        self.verdict()
            .observers
            .iter()
            .map(|it| &*it.host)
            .collect()
    }

    fn vote(&mut self, host: &str, votes: [Reason; 2]) {
        let ballot = Record::Ballot(Ballot::new(&self.record.stamp, &votes));
        self.put(Key::Ballot("web".into(), host.into()), Some(ballot));
    }

    /// Only the counts that the counter asked for take place.
    fn wait(&mut self, span: Duration) {
        self.now = self.now + span + Duration::from_millis(1);
        for name in self.counter.take_due(self.now) {
            self.counter.count(&name, &self.mirror, self.now);
        }
    }

    fn verdict(&self) -> &PoolVerdict {
        &self.counter.verdicts()["web"]
    }

    fn selected(&self) -> Vec<bool> {
        let members = self.verdict().selection.members.iter();
        members.map(|it| it.is_selected()).collect()
    }

    fn observes(&self, host: &str) -> bool {
        self.verdict().observers.iter().any(|it| &*it.host == host)
    }
}

#[test]
fn one_observer_of_three_is_outvoted_and_two_are_not() {
    let mut fleet = Fleet::new(&["hv1", "hv2", "hv3"]);
    fleet.vote("hv1", [Timeout, Timeout]);
    fleet.vote("hv2", [Ok, Timeout]);
    assert_eq!(fleet.verdict().reasons, [Some(Ok), Some(Timeout)]);
    assert_eq!(fleet.selected(), [true, false]);
}

#[test]
fn two_that_disagree_have_no_quorum_until_one_abstains() {
    let mut fleet = Fleet::new(&["hv1", "hv2"]);
    fleet.vote("hv2", [Ok, Timeout]);
    assert_eq!(fleet.verdict().reasons, [Some(Ok), None]);
    assert_eq!(fleet.selected(), [true, true]);
    fleet.wait(VERDICT_LIFETIME);
    assert_eq!(fleet.selected(), [true, false]);
    fleet.host("hv2", Participation::Isolated);
    assert_eq!(fleet.selected(), [true, true]);
}

#[test]
fn what_dead_observers_said_expires() {
    let mut fleet = Fleet::new(&["hv2"]);
    fleet.vote("hv2", [Ok, Timeout]);
    fleet.put(Key::Host("hv2".into()), None);
    fleet.wait(VERDICT_LIFETIME);
    let selection = &fleet.verdict().selection;
    assert!(selection.members.iter().all(|it| it.reason == Stale));
    assert_eq!(selection.v4.serving.len(), 2);
}

#[test]
fn a_new_check_voids_the_votes_and_leaves_no_gap() {
    let mut fleet = Fleet::new(&["hv1", "hv2", "hv3"]);
    fleet.define(|pool| pool.checks[0].port = Some(81));
    fleet.vote("hv1", [Ok, Timeout]);
    assert_eq!(fleet.verdict().reasons, [None, None]);
    assert_eq!(fleet.selected(), [true, true]);
    fleet.vote("hv2", [Ok, Timeout]);
    assert_eq!(fleet.selected(), [true, false]);
}

#[test]
fn an_observer_serves_until_its_successors_have_results() {
    let mut fleet = Fleet::new(&["hv1", "hv2", "hv3"]);
    let newcomers: Vec<_> = (4..100).map(|number| format!("hv{number}")).collect();
    for host in &newcomers {
        fleet.host(host, Participation::Observing);
        fleet.vote(host, [Ok, Pending]);
    }
    assert!(fleet.verdict().assigned_here && fleet.observes("hv1"));
    for host in &newcomers {
        fleet.vote(host, [Ok, Ok]);
        assert_eq!(fleet.verdict().reasons, [Some(Ok); 2]);
    }
    assert!(!fleet.verdict().assigned_here && !fleet.observes("hv1"));
}

#[test]
fn the_first_host_back_from_an_outage_does_not_decide_alone() {
    let mut fleet = Fleet::new(&["hv1", "hv2", "hv3"]);
    fleet.wait(LEASE * 100);
    fleet.mirror = Mirror::default();
    fleet.counter.joined(fleet.now + LEASE);
    fleet.host("hv1", Participation::Observing);
    fleet.vote("hv1", [Ok, Timeout]);
    fleet.wait(VERDICT_LIFETIME);
    // Nor does it repeat what it knew before, which may be of any age.
    let members = &fleet.verdict().selection.members;
    assert!(members.iter().all(|it| it.reason == Pending));
    fleet.define(|pool| pool.when_stale = Policy::All);
    fleet.wait(LEASE - VERDICT_LIFETIME);
    assert_eq!(fleet.selected(), [true, false]);
}

#[test]
fn a_slow_check_has_its_max_age_for_a_first_result() {
    let mut fleet = Fleet::new(&["hv1"]);
    fleet.define(|pool| pool.checks[0].max_age = Duration::from_secs(20));
    fleet.wait(Duration::from_secs(19));
    assert_eq!(fleet.selected(), [true, true]);
    fleet.wait(Duration::from_secs(1));
    assert_eq!(fleet.selected(), [false, false]);
}

#[test]
fn a_host_that_joins_and_never_votes_voids_no_verdict() {
    let mut fleet = Fleet::new(&["hv1"]);
    fleet.host("hv2", Participation::Observing);
    for _ in 0..3 {
        fleet.wait(VERDICT_LIFETIME);
        assert_eq!(fleet.selected(), [true, true]);
    }
    fleet.host("hv3", Participation::Observing);
    fleet.vote("hv1", [Ok, Timeout]);
    assert_eq!(fleet.verdict().reasons, [Some(Ok), Some(Timeout)]);
}

#[test]
fn if_all_hosts_are_isolated_the_best_go_on_unless_each_knows_only_itself() {
    let mut fleet = Fleet::new(&["hv1", "hv2", "hv3"]);
    for (vteps, observers) in [([4, 4, 3], 2), ([4, 3, 3], 1), ([1, 1, 1], 0)] {
        for (host, vteps) in ["hv1", "hv2", "hv3"].into_iter().zip(vteps) {
            fleet.host_knowing(host, Participation::Isolated, vteps);
        }
        assert_eq!(fleet.verdict().observers.len(), observers, "{vteps:?}");
    }
}

#[test]
fn an_only_isolated_host_observes_unless_a_better_one_waits_for_its_source() {
    let mut fleet = Fleet::new(&["hv1"]);
    fleet.host_knowing("hv1", Participation::Isolated, 1);
    assert!(fleet.observes("hv1"));
    fleet.host("hv2", Participation::Waiting);
    assert_eq!(fleet.verdict().observers, []);
}

#[test]
fn an_isolated_host_does_not_give_way_to_one_that_lacks_the_pools_family() {
    let mut fleet = Fleet::new(&["hv1"]);
    fleet.host("hv1", Participation::Isolated);
    let presence = Presence {
        part: Participation::Observing,
        ipv4: false,
        ipv6: true,
        vteps: 9,
    };
    fleet.host_with("hv2", presence);
    assert!(fleet.observes("hv1") && !fleet.observes("hv2"));
}

#[test]
fn a_pool_that_is_taken_away_stays_for_a_moment() {
    let mut fleet = Fleet::new(&["hv1"]);
    fleet.put(Key::Pool("web".into()), None);
    assert_eq!(fleet.selected(), [true, true]);
    fleet.wait(REMOVAL_DELAY);
    assert!(fleet.counter.verdicts().is_empty());
}

#[test]
fn a_pool_whose_record_cannot_be_read_stays() {
    let mut fleet = Fleet::new(&["hv1"]);
    (fleet.mirror).apply(Key::Pool("web".into()), Some(unreadable(0)));
    fleet.vote("hv1", [Ok, Timeout]);
    fleet.wait(REMOVAL_DELAY + LEASE);
    assert_eq!(fleet.selected(), [true, false]);
}

#[test]
fn the_votes_on_an_unknown_kind_of_check_count_and_this_host_casts_none() {
    let mut fleet = Fleet::new(&["hv1", "hv2", "hv3"]);
    let newer = Some(NewerSpec {
        text: "{}".into(),
        check_is_known: false,
    });
    let record = PoolRecord {
        newer,
        ..PoolRecord::clone(&fleet.record)
    };
    fleet.put(
        Key::Pool("web".into()),
        Some(Record::Pool(Arc::new(record))),
    );
    fleet.put(Key::Ballot("web".into(), "hv1".into()), None);
    assert_eq!(fleet.verdict().reasons, [Some(Ok); 2]);
    assert!(!fleet.verdict().assigned_here);
}

#[test]
fn a_ballot_counts_only_under_its_own_definition() {
    let votes = [Ok, Timeout];
    let mut ballot = Ballot::new(&record(|_| {}).stamp, &votes);
    let labelled = record(|pool| drop(pool.labels.insert("a".into(), "b".into())));
    assert_eq!(ballot.votes(&labelled).unwrap(), votes);
    let retimed = record(|pool| pool.checks[0].port = Some(81));
    assert_eq!(ballot.votes(&retimed), None);
    ballot.runs[0].1 = u32::MAX;
    assert_eq!(ballot.votes(&labelled), None);
}

fn check_by_http(pool: &mut Pool) {
    pool.checks[0].kind = CheckType::Http.into();
}

#[test]
fn only_hosts_that_have_a_check_observe_its_pool_and_make_its_quorum() {
    let edits: [fn(&mut Pool); 2] = [check_by_http, |pool| pool.checks.push(Check::tcp(LEASE))];
    for edit in edits {
        let mut fleet = Fleet::new(&["hv1", "hv2", "hv3"]);
        fleet.upgraded_host("hv2", Participation::Observing, &[]);
        assert_eq!(fleet.observers(), ["hv1", "hv2", "hv3"]);
        fleet.define(edit);
        fleet.vote("hv2", [Ok, Reason::Status]);
        fleet.vote("hv3", [Ok, Ok]);
        assert_eq!(fleet.observers(), ["hv2"]);
        assert!(!fleet.verdict().assigned_here);
        assert_eq!(fleet.verdict().reasons, [Some(Ok), Some(Reason::Status)]);
        assert_eq!(fleet.selected(), [true, false]);
    }
}

#[test]
fn only_hosts_that_have_its_tls_section_observe_a_pool() {
    let mut fleet = Fleet::new(&[]);
    fleet.upgraded_host("hv1", Participation::Observing, &["other"]);
    fleet.upgraded_host("hv2", Participation::Observing, &["internal"]);
    fleet.define(|pool| {
        let tls = Some(TlsOptions {
            profile: Some("internal".into()),
            server_name: None,
        });
        let plain = DataCheck::plain(Application::Handshake);
        pool.checks[0].kind = DataCheck { tls, ..plain }.into();
    });
    assert_eq!(fleet.observers(), ["hv2"]);
    fleet.upgraded_host("hv1", Participation::Observing, &["internal"]);
    assert_eq!(fleet.observers(), ["hv1", "hv2"]);
}

#[test]
fn an_isolated_host_does_not_abstain_for_one_that_lacks_the_check() {
    let mut fleet = Fleet::new(&["hv2"]);
    fleet.upgraded_host("hv1", Participation::Isolated, &[]);
    assert_eq!(fleet.observers(), ["hv2"]);
    fleet.define(check_by_http);
    assert_eq!(fleet.observers(), ["hv1"]);
}

#[test]
fn a_host_that_gains_a_needed_feature_makes_the_pools_be_counted_again() {
    let mut fleet = Fleet::new(&["hv1"]);
    fleet.define(check_by_http);
    let mut host = HostRecord::clone(fleet.mirror.live_hosts().next().unwrap().1);
    let mut regroups = |host: &HostRecord| {
        let record = stored(Record::Host(Arc::new(host.clone())), 0);
        fleet.mirror.apply(Key::Host("hv1".into()), Some(record));
        fleet.counter.take_hosts(&fleet.mirror)
    };
    host.tenants.values_mut().for_each(|it| it.vteps += 1);
    assert!(!regroups(&host));
    host.checks = CheckFeatures::of_host([]);
    assert!(regroups(&host));
}

#[test]
fn only_a_quorum_against_the_primary_brings_in_the_backup() {
    let hosts = ["hv1", "hv2"];
    let mut fleet = Fleet::new(&["hv1", "hv2", "old"]);
    for host in hosts {
        fleet.upgraded_host(host, Participation::Observing, &[]);
    }
    fleet.define(|pool| pool.backends[1].backup = true);
    assert_eq!(fleet.observers(), hosts);
    assert_eq!(fleet.selected(), [true, false]);
    fleet.vote("hv1", [Timeout, Ok]);
    fleet.wait(VERDICT_LIFETIME);
    assert_eq!(fleet.selected(), [false, false]);
    fleet.vote("hv2", [Timeout, Ok]);
    assert_eq!(fleet.selected(), [false, true]);
}

#[test]
fn too_few_healthy_backends_are_served_as_none_are() {
    let mut fleet = Fleet::new(&["hv1"]);
    fleet.upgraded_host("hv1", Participation::Observing, &[]);
    fleet.define(|pool| (pool.min_healthy, pool.when_empty) = (MinHealthy::Count(2), Policy::All));
    assert_eq!(fleet.verdict().serving(), Serving::Healthy);
    fleet.vote("hv1", [Ok, Timeout]);
    assert_eq!(fleet.verdict().serving(), Serving::Policy(Policy::All));
}

use evpulse_engine::Reason::{Ok, Pending, Stale, Timeout};

use super::*;
use crate::fleet::mirror::Meta;
use crate::fleet::record::tests::entry;
use crate::fleet::record::{Ballot, Host, Key, Presence, encode};

const LEASE: Duration = Duration::from_secs(5);

/// The fleet as `hv1` sees it, once it has settled.
struct Court {
    judge: Judge,
    mirror: Mirror,
    entry: Entry,
    now: Time,
}

impl Court {
    fn new(hosts: &[&str]) -> Self {
        let mut court = Self {
            judge: Judge::new("hv1"),
            mirror: Mirror::default(),
            entry: entry(""),
            now: Time::ZERO + LEASE,
        };
        court.judge.joined(court.now);
        court.define("when_stale = 'all'");
        for host in hosts {
            court.host(host, Part::Observing);
            court.vote(host, [Ok, Ok]);
        }
        court
    }

    fn put(&mut self, key: Key, value: Option<Vec<u8>>) {
        let change = value.as_deref().map(|value| (Meta::default(), value));
        self.mirror.apply(key, change);
        self.judge.take_hosts(&self.mirror);
        self.judge.rule("web", &self.mirror, self.now);
    }

    fn define(&mut self, keys: &str) {
        self.entry = entry(keys);
        self.put(Key::Pool("web".into()), Some(self.entry.encode()));
    }

    fn host(&mut self, name: &str, part: Part) {
        self.host_knowing(name, part, 4);
    }

    fn host_knowing(&mut self, name: &str, part: Part, vteps: u32) {
        let presence = Presence {
            part,
            ipv4: true,
            ipv6: false,
            vteps,
        };
        let host = Host {
            tenants: [("blue".into(), presence)].into(),
            ..Host::default()
        };
        self.put(Key::Host(name.into()), Some(encode(&host)));
    }

    fn vote(&mut self, host: &str, votes: [Reason; 2]) {
        let ballot = encode(&Ballot::new(&self.entry.stamp, &votes));
        self.put(Key::Ballot("web".into(), host.into()), Some(ballot));
    }

    /// Only the reviews that the judge asked for take place.
    fn wait(&mut self, span: Duration) {
        self.now = self.now + span + Duration::from_millis(1);
        for name in self.judge.due(self.now) {
            self.judge.rule(&name, &self.mirror, self.now);
        }
    }

    fn ruling(&self) -> &Ruling {
        &self.judge.rulings["web"]
    }

    fn selected(&self) -> Vec<bool> {
        let members = self.ruling().selection.members.iter();
        members.map(|it| it.selected).collect()
    }

    fn seated(&self, host: &str) -> bool {
        self.ruling().seats.iter().any(|seat| &*seat.host == host)
    }
}

#[test]
fn one_observer_of_three_is_outvoted_and_two_are_not() {
    let mut court = Court::new(&["hv1", "hv2", "hv3"]);
    court.vote("hv1", [Timeout, Timeout]);
    court.vote("hv2", [Ok, Timeout]);
    assert_eq!(court.ruling().verdicts, [Some(Ok), Some(Timeout)]);
    assert_eq!(court.selected(), [true, false]);
}

#[test]
fn two_that_disagree_have_no_quorum_until_one_abstains() {
    let mut court = Court::new(&["hv1", "hv2"]);
    court.vote("hv2", [Ok, Timeout]);
    assert_eq!(court.ruling().verdicts, [Some(Ok), None]);
    assert_eq!(court.selected(), [true, true]);
    court.wait(HOLD);
    assert_eq!(court.selected(), [true, false]);
    court.host("hv2", Part::Isolated);
    assert_eq!(court.selected(), [true, true]);
}

#[test]
fn what_dead_observers_said_expires() {
    let mut court = Court::new(&["hv2"]);
    court.vote("hv2", [Ok, Timeout]);
    court.put(Key::Host("hv2".into()), None);
    court.wait(HOLD);
    let selection = &court.ruling().selection;
    assert!(selection.members.iter().all(|it| it.reason == Stale));
    assert_eq!(selection.v4.serving.len(), 2);
}

#[test]
fn a_new_check_voids_the_votes_and_leaves_no_gap() {
    let mut court = Court::new(&["hv1", "hv2", "hv3"]);
    court.define("check.port = 81");
    court.vote("hv1", [Ok, Timeout]);
    assert_eq!(court.ruling().verdicts, [None, None]);
    assert_eq!(court.selected(), [true, true]);
    court.vote("hv2", [Ok, Timeout]);
    assert_eq!(court.selected(), [true, false]);
}

#[test]
fn an_observer_serves_until_its_successors_have_results() {
    let mut court = Court::new(&["hv1", "hv2", "hv3"]);
    let newcomers: Vec<_> = (4..100).map(|number| format!("hv{number}")).collect();
    for host in &newcomers {
        court.host(host, Part::Observing);
        court.vote(host, [Ok, Pending]);
    }
    assert!(court.ruling().duty && court.seated("hv1"));
    for host in &newcomers {
        court.vote(host, [Ok, Ok]);
        assert_eq!(court.ruling().verdicts, [Some(Ok); 2]);
    }
    assert!(!court.ruling().duty && !court.seated("hv1"));
}

#[test]
fn the_first_host_back_from_an_outage_does_not_decide_alone() {
    let mut court = Court::new(&["hv1", "hv2", "hv3"]);
    court.wait(LEASE * 100);
    court.mirror = Mirror::default();
    court.judge.joined(court.now + LEASE);
    court.host("hv1", Part::Observing);
    court.vote("hv1", [Ok, Timeout]);
    court.wait(HOLD);
    // Nor does it repeat what it knew before, which may be of any age.
    let members = &court.ruling().selection.members;
    assert!(members.iter().all(|it| it.reason == Pending));
    court.define("when_stale = 'all'");
    court.wait(LEASE - HOLD);
    assert_eq!(court.selected(), [true, false]);
}

#[test]
fn a_slow_check_has_its_max_age_for_a_first_result() {
    let mut court = Court::new(&["hv1"]);
    court.define("check.max_age = '20s'");
    court.wait(Duration::from_secs(19));
    assert_eq!(court.selected(), [true, true]);
    court.wait(Duration::from_secs(1));
    assert_eq!(court.selected(), [false, false]);
}

#[test]
fn a_host_that_joins_and_never_votes_voids_no_verdict() {
    let mut court = Court::new(&["hv1"]);
    court.host("hv2", Part::Observing);
    for _ in 0..3 {
        court.wait(HOLD);
        assert_eq!(court.selected(), [true, true]);
    }
    court.host("hv3", Part::Observing);
    court.vote("hv1", [Ok, Timeout]);
    assert_eq!(court.ruling().verdicts, [Some(Ok), Some(Timeout)]);
}

#[test]
fn hosts_that_have_all_lost_the_same_vteps_go_on_unless_none_is_left() {
    let mut court = Court::new(&["hv1", "hv2", "hv3"]);
    for (vteps, observers) in [([4, 4, 3], 2), ([4, 3, 3], 0), ([1, 1, 1], 0)] {
        for (host, vteps) in ["hv1", "hv2", "hv3"].into_iter().zip(vteps) {
            court.host_knowing(host, Part::Isolated, vteps);
        }
        assert_eq!(court.ruling().seats.len(), observers, "{vteps:?}");
    }
}

#[test]
fn a_pool_that_is_taken_away_lingers() {
    let mut court = Court::new(&["hv1"]);
    court.put(Key::Pool("web".into()), None);
    assert_eq!(court.selected(), [true, true]);
    court.wait(LINGER);
    assert!(court.judge.rulings.is_empty());
}

//! One claim in virtual time, on a segment that each test scripts.

use std::net::IpAddr;

use super::*;

const OURS: Mac = Mac([0x0e, 0x76, 0, 0, 0, 1]);
const STATION: Mac = Mac([2, 0, 0, 0, 0, 1]);
const LEASE: Duration = Duration::from_secs(5);

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

fn remote() -> MacPlace {
    MacPlace::Elsewhere([IpAddr::from([192, 0, 2, 2])].into_iter().collect())
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Undecided,
    Standby,
    Alone,
    Elected,
}

struct Host {
    claim: Claim,
    now: Time,
    order: Order,
    sight: Sight,
    /// Who answers each question.
    answer: Option<Mac>,
    writes: Vec<Time>,
    questions: Vec<Reach>,
    announcements: usize,
}

impl Host {
    fn new(order: Order, place: MacPlace, answer: Option<Mac>) -> Self {
        let listing = None;
        Self {
            claim: Claim::new(None, Time::ZERO),
            now: Time::ZERO,
            order,
            sight: Sight { place, listing },
            answer,
            writes: Vec::new(),
            questions: Vec::new(),
            announcements: 0,
        }
    }

    fn holding(order: Order) -> Self {
        let mut host = Self::new(order, MacPlace::Nowhere, None);
        host.run(ms(10_000));
        assert_eq!((host.state(), host.writes.len()), (VipState::Announced, 1));
        host
    }

    /// As the announcer does, it makes a pass when the claim asks for one, and once a second.
    fn run(&mut self, period: Duration) {
        let end = self.now + period;
        self.pass();
        while self.now < end {
            let next = self.claim.next_step();
            assert!(next > self.now, "the claim asks for a pass without a pause");
            self.now = next.min(self.now + ms(1000)).min(end);
            self.pass();
        }
    }

    fn pass(&mut self) {
        let (now, until) = (self.now, Some(self.now + LEASE));
        let role = match self.order {
            Order::Undecided => VipRole::Undecided,
            Order::Standby => VipRole::Standby,
            order => VipRole::Announce {
                until,
                elected_until: until.filter(|_| order == Order::Elected),
            },
        };
        if !self.claim.order(role, now) {
            return;
        }
        let steps = self.claim.step(role, self.sight.clone(), true, now);
        match steps.row {
            Some(RowChange::Write) => {
                assert!(self.claim.lease().is_some());
                self.sight.place = MacPlace::Ours;
                self.writes.push(now);
            }
            Some(RowChange::Remove) => self.sight.place = MacPlace::Nowhere,
            None => {}
        }
        self.announcements += usize::from(steps.announce);
        if let Some(mac) = self.answer.filter(|_| steps.ask.is_some()) {
            self.claim.hear(mac, OURS);
        }
        self.questions.extend(steps.ask);
    }

    fn state(&self) -> VipState {
        self.claim.report(self.now).state
    }
}

#[test]
fn a_free_address_is_taken_after_a_whole_search_and_announced_three_times() {
    for order in [Order::Alone, Order::Elected] {
        let mut host = Host::new(order, MacPlace::Nowhere, None);
        host.run(ms(399));
        assert_eq!(
            (host.state(), host.claim.lease()),
            (VipState::Checking, None)
        );
        assert_eq!(host.questions, vec![Reach::Everywhere; 4]);
        host.run(ms(60_000));
        assert_eq!(
            (host.writes, host.announcements),
            (vec![Time::ZERO + ms(400)], 3)
        );
    }
}

#[test]
fn an_elected_standby_follows_a_peer_at_once() {
    let mut host = Host::new(Order::Standby, remote(), Some(OURS));
    host.run(ms(60_000));
    assert_eq!(host.state(), VipState::HeldByPeer);
    assert!(!host.questions.contains(&Reach::Everywhere));
    host.order = Order::Elected;
    host.run(ms(0));
    assert_eq!(host.writes, [host.now]);
}

#[test]
fn an_elected_standby_searches_again_for_an_address_that_no_peer_has_had() {
    let mut host = Host::new(Order::Standby, MacPlace::Nowhere, None);
    host.run(ms(1000));
    assert_eq!(host.state(), VipState::Ready);
    (host.order, host.answer) = (Order::Elected, Some(STATION));
    host.run(ms(60_000));
    assert!(matches!(host.state(), VipState::Conflict(_)));
    assert_eq!(host.writes, []);
}

#[test]
fn without_an_election_it_takes_over_only_once_the_peer_is_silent() {
    let mut host = Host::new(Order::Alone, remote(), Some(OURS));
    host.run(ms(60_000));
    assert_eq!((host.state(), host.writes.len()), (VipState::HeldByPeer, 0));
    host.answer = None;
    host.run(ms(800));
    assert_eq!(host.state(), VipState::Announced);
}

#[test]
fn a_fixed_listing_stops_it_for_ever_and_an_advertised_one_until_its_station_is_silent() {
    let mut host = Host::new(Order::Elected, remote(), None);
    host.sight.listing = Some(Listing::Fixed("fixed".into()));
    host.run(ms(600_000));
    assert_eq!(host.state(), VipState::Conflict("fixed".into()));

    (host.sight.listing, host.answer) = (Some(Listing::Advertised("bgp".into())), Some(STATION));
    host.run(ms(60_000));
    host.answer = None;
    host.run(SILENCE - CONFLICT_PAUSE - ms(200));
    assert_eq!(
        (host.state(), host.writes.len()),
        (VipState::Conflict("bgp".into()), 0)
    );
    host.run(SILENCE);
    assert_eq!(host.state(), VipState::Announced);
}

#[test]
fn a_holder_reports_a_later_conflict_and_stays() {
    let mut host = Host::holding(Order::Alone);
    host.answer = Some(STATION);
    host.run(HOLDER_PAUSE + ms(1000));
    let report = host.claim.report(host.now);
    assert_eq!(report.state, VipState::Announced);
    assert!(report.missing[0].contains(&STATION.to_string()));
    host.answer = None;
    host.run(ms(3000));
    assert_eq!(host.claim.report(host.now).missing, [""; 0]);
}

#[test]
fn a_holder_that_is_not_elected_yields_to_a_live_peer_and_lingers() {
    let mut host = Host::holding(Order::Alone);
    (host.sight.place, host.answer) = (remote(), Some(OURS));
    while host.state() == VipState::Announced {
        host.run(ms(1));
    }
    assert_eq!(host.state(), VipState::HeldByPeer);
    host.run(LINGER - ms(1));
    assert!(host.claim.lease().is_some());
    host.run(ms(1));
    assert!(host.claim.is_released());
    host.run(ms(60_000));
    assert_eq!(host.writes.len(), 1);
}

#[test]
fn a_holder_takes_its_mac_back_from_a_dead_host_and_if_elected_from_a_live_one() {
    for (order, answer) in [(Order::Alone, None), (Order::Elected, Some(OURS))] {
        let mut host = Host::holding(order);
        (host.sight.place, host.answer) = (remote(), answer);
        for _ in 0..160 {
            host.run(ms(10));
            assert_eq!(host.state(), VipState::Announced);
        }
        assert_eq!((host.sight.place, host.writes.len()), (MacPlace::Ours, 2));
    }
}

#[test]
fn an_elected_holder_does_not_fight_a_successor_whose_route_comes_before_the_news() {
    let mut host = Host::holding(Order::Elected);
    (host.sight.place, host.answer) = (remote(), Some(OURS));
    host.claim.look_again(host.now);
    host.run(MOVE_PATIENCE - ms(1));
    host.order = Order::Standby;
    host.run(ms(5000));
    assert_eq!((host.sight.place, host.writes.len()), (remote(), 1));
}

#[test]
fn a_mac_that_keeps_moving_is_taken_back_at_most_five_times_in_frrs_window() {
    let mut host = Host::holding(Order::Elected);
    host.writes.clear();
    for _ in 0..6000 {
        host.sight.place = remote();
        host.run(ms(100));
    }
    assert!(host.writes.len() > 6);
    assert!(
        host.writes
            .windows(6)
            .all(|it| it[5].since(it[0]) > MOVE_WINDOW)
    );
    assert!(host.claim.report(host.now).missing[0].contains("keeps moving"));
}

#[test]
fn a_removed_row_is_written_again_each_time() {
    let mut host = Host::holding(Order::Alone);
    for _ in 0..10 {
        host.sight.place = MacPlace::Nowhere;
        host.run(LOOK_INTERVAL);
        assert_eq!(host.sight.place, MacPlace::Ours);
    }
}

#[test]
fn a_release_keeps_the_row_for_a_moment_and_can_be_called_off() {
    let mut host = Host::holding(Order::Elected);
    host.order = Order::Standby;
    host.run(LINGER / 2);
    assert_eq!(
        (host.state(), &host.sight.place),
        (VipState::Ready, &MacPlace::Ours)
    );
    host.order = Order::Alone;
    host.run(ms(10_000));
    assert_eq!((host.state(), host.writes.len()), (VipState::Announced, 1));
    host.order = Order::Standby;
    host.run(LINGER);
    assert_eq!(
        (host.claim.lease(), host.sight.place),
        (None, MacPlace::Nowhere)
    );
}

#[test]
fn an_adopted_lease_is_renewed_only_on_an_order_and_moves_no_mac() {
    let left = Lease {
        until: Some(Time::ZERO + ms(3000)),
    };
    for (order, place) in [
        (Order::Alone, MacPlace::Ours),
        (Order::Undecided, MacPlace::Nowhere),
    ] {
        let mut host = Host::new(Order::Undecided, MacPlace::Ours, None);
        host.claim = Claim::new(Some(left), Time::ZERO);
        host.run(ms(2999));
        assert_eq!(
            (host.state(), host.claim.lease()),
            (VipState::Announced, Some(left))
        );
        assert!(!host.claim.is_renewed());
        host.order = order;
        host.run(ms(10_000));
        assert_eq!(
            (host.sight.place, host.writes.len(), host.announcements),
            (place, 0, 0)
        );
    }
}

#[test]
fn a_holder_that_has_slept_through_its_lease_leaves_the_address_to_its_successor() {
    let mut host = Host::holding(Order::Alone);
    host.now = host.now + LEASE;
    (host.sight.place, host.answer) = (remote(), Some(OURS));
    host.run(ms(0));
    assert_eq!(
        (host.state(), host.claim.lease()),
        (VipState::HeldByPeer, None)
    );
    host.run(ms(60_000));
    assert_eq!(host.writes.len(), 1);
}

#[test]
fn a_question_that_was_not_sent_starts_the_search_again() {
    let mut host = Host::new(Order::Alone, MacPlace::Nowhere, None);
    host.run(ms(300));
    let role = VipRole::Announce {
        until: None,
        elected_until: None,
    };
    host.claim.pause(role, host.now);
    host.run(ms(10_000));
    assert_eq!(
        host.writes,
        [Time::ZERO + ms(300) + LOOK_INTERVAL + ms(400)]
    );
}

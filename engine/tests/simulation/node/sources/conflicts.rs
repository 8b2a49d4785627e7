//! Stations that use the source's addresses, once or for good.

use std::net::IpAddr;
use std::time::Duration;

use evpulse_engine::packet::{Discovery, Ends};
use evpulse_engine::{Check, ConfigChange, Mac, Pool, SendMode, Source, SourceState, Tenant, Time};

use crate::network::{Backend, Network, SOURCE, VNI, carried, vtep};
use crate::node::host::*;
use crate::world::ms;

const STRANGER: Mac = Mac([2, 9, 9, 9, 9, 9]);
const TICK: Duration = Duration::from_millis(5);

/// A host whose pool has a backend of each family.
fn checking(seed: u64, send: SendMode, check: Check) -> Host {
    let blue = Tenant {
        send,
        ..tenant("blue", VNI)
    };
    let web = Pool {
        checks: vec![check],
        ..pool("web", 0..2)
    };
    let changes = vec![ConfigChange::PutTenant(blue.into(), LISTING), put(web)];
    let mut host = Host::new(Network::new(seed, backends(2)), balancing_alone(), changes);
    host.run(seconds(8));
    host.kernel.network.discovery.clear();
    host
}

fn hear(host: &mut Host, message: Discovery) {
    let now = host.now();
    (host.kernel.network).schedule(now, carried(message.frame(), 1));
}

/// The backend of the address's family.
fn place_of(ip: IpAddr) -> usize {
    ip.is_ipv6().into()
}

/// An announcement, and a question for a backend.
fn packets_from(mac: Mac, ip: IpAddr) -> [Discovery; 2] {
    let backend = Backend::new(place_of(ip) as u16, 2).address.ip();
    let ends = Ends::new(ip, backend).unwrap();
    [
        Discovery::answer(mac, Ends::new(ip, ip).unwrap(), Mac::BROADCAST),
        Discovery::Solicitation { mac, ends },
    ]
}

/// The backend takes the packet into its neighbour cache, and its replies then go to the stranger.
fn stranger_says(host: &mut Host, message: Discovery) {
    hear(host, message);
    host.kernel.network.backends[place_of(message.speaker().1)].loss = 1.0;
}

/// Runs for one tick, in which the backends take the source's announcements, and the stranger, on
/// the host of the family's backend, answers for the address that it `holds`. Gives the number of
/// announcements.
fn tick(host: &mut Host, holds: Option<IpAddr>) -> usize {
    host.run(TICK);
    let mut announcements = 0;
    for (message, via) in std::mem::take(&mut host.kernel.network.discovery) {
        let backend = &mut host.kernel.network.backends[place_of(message.speaker().1)];
        match message {
            _ if via != Some(vtep(backend.hosts[0])) => {}
            Discovery::Advertisement { .. } => {
                backend.loss = 0.0;
                announcements += 1;
            }
            Discovery::Solicitation { mac, ends } if Some(ends.to()) == holds => {
                hear(host, Discovery::answer(STRANGER, ends.reversed(), mac));
            }
            Discovery::Solicitation { .. } => {}
        }
    }
    announcements
}

fn ticks(span: Duration) -> std::ops::Range<u128> {
    0..span.as_millis() / TICK.as_millis()
}

fn with_shortest_max_age(interval: Duration) -> Check {
    let check = Check::tcp(interval);
    Check {
        max_age: Check::min_max_age(interval, check.timeout),
        ..check
    }
}

#[test]
fn stray_packets_cost_no_request_although_they_divert_the_replies() {
    let cases = [
        (Check::default(), ms(600)),
        (Check::default(), ms(700)),
        (Check::default(), ms(830)),
        (Check::default(), ms(995)),
        (with_shortest_max_age(ms(1000)), ms(2370)),
        (with_shortest_max_age(ms(20)), ms(830)),
    ];
    for (check, spacing) in cases {
        for send in [SendMode::Port, SendMode::Direct] {
            let mut host = checking(1, send, check.clone());
            let strays = SOURCE.ips().flat_map(|ip| packets_from(STRANGER, ip));
            for stray in strays.flat_map(|stray| [stray; 6]) {
                // A fabric may deliver a broadcast twice.
                stranger_says(&mut host, stray);
                host.run(TICK);
                stranger_says(&mut host, stray);
                for _ in ticks(spacing) {
                    tick(&mut host, None);
                    assert_eq!(host.served("web"), [0, 1], "{check:?}, {stray:?}");
                    assert_eq!(host.source_state("blue"), SourceState::Advertised);
                }
            }
        }
    }
}

#[test]
fn a_stray_packet_that_only_the_backend_hears_costs_no_request() {
    for check in [Check::default(), with_shortest_max_age(ms(1000))] {
        for send in [SendMode::Port, SendMode::Direct] {
            let mut host = checking(1, send, check.clone());
            for place in [0, 1].repeat(5) {
                host.kernel.network.backends[place].loss = 1.0;
                for _ in ticks(ms(3110)) {
                    tick(&mut host, None);
                    assert_eq!(host.served("web"), [0, 1], "{check:?}");
                }
            }
        }
    }
}

#[test]
fn a_holder_that_only_the_backend_hears_is_found_and_keeps_the_address() {
    for ip in SOURCE.ips() {
        let mut host = checking(1, SendMode::Port, Check::default());
        host.kernel.network.backends[place_of(ip)].loss = 1.0;
        for _ in ticks(seconds(3)) {
            assert_eq!(tick(&mut host, Some(ip)), 0, "it announced {ip}");
        }
        assert_eq!(host.source_state("blue"), SourceState::Conflict);
    }
}

#[test]
fn a_station_that_answers_for_the_address_gets_it_and_the_source_returns_after_it() {
    for ip in SOURCE.ips() {
        let mut host = checking(1, SendMode::Port, Check::default());
        stranger_says(&mut host, packets_from(STRANGER, ip)[0]);
        for number in ticks(seconds(30)) {
            assert_eq!(tick(&mut host, Some(ip)), 0, "it announced {ip}");
            assert!(number < 10 || host.kernel.rows.is_empty());
        }
        assert_eq!(host.source_state("blue"), SourceState::Conflict);
        for _ in ticks(seconds(7)) {
            tick(&mut host, None);
        }
        assert_eq!(host.served("web"), [0, 1]);
    }
}

#[test]
fn a_station_that_answers_nothing_and_goes_on_using_the_address_gets_it() {
    for ip in SOURCE.ips() {
        let mut host = checking(1, SendMode::Port, Check::default());
        for number in ticks(seconds(10)) {
            if number % 16 == 0 {
                stranger_says(&mut host, packets_from(STRANGER, ip)[1]);
            }
            assert_eq!(tick(&mut host, None), 0, "it announced {ip}");
        }
        assert_eq!(host.source_state("blue"), SourceState::Conflict);
    }
}

#[test]
fn a_route_that_takes_the_mac_for_a_moment_costs_no_request() {
    for seed in 0..10 {
        let mut host = checking(seed, SendMode::Port, Check::default());
        for _ in 0..6 {
            for (taken, span) in [(true, ms(500)), (false, ms(9130))] {
                host.set_conflict(VNI, taken);
                host.run_checking(span, |host| assert_eq!(host.served("web"), [0, 1]));
            }
        }
    }
}

#[test]
fn a_holder_whose_rows_go_with_ours_and_come_back_keeps_the_mac() {
    for seed in 0..10 {
        let mut host = checking(seed, SendMode::Port, Check::default());
        host.set_conflict(VNI, true);
        host.run(ms(50));
        for (taken, span) in [(false, ms(1200)), (true, seconds(5))] {
            host.set_conflict(VNI, taken);
            host.run_checking(span, |host| assert!(host.kernel.rows.is_empty()));
        }
    }
}

#[test]
fn a_lasting_conflict_is_looked_at_every_one_to_five_seconds() {
    let (mut host, ip) = (
        checking(1, SendMode::Port, Check::default()),
        SOURCE.ips().next(),
    );
    stranger_says(&mut host, packets_from(STRANGER, ip.unwrap())[0]);
    let mut asked: Vec<Time> = Vec::new();
    for _ in ticks(seconds(60)) {
        tick(&mut host, ip);
        // Only an address probe draws an answer.
        asked.extend(host.kernel.network.arrivals.keys().next().map(|it| it.0));
    }
    let waits = asked.windows(2).map(|it| it[1].since(it[0]));
    let waits = Vec::from_iter(waits.skip(6));
    let is_backed_off = |wait| (seconds(1)..ms(5100)).contains(wait);
    assert!(
        waits.len() > 8 && waits.iter().all(is_backed_off),
        "{waits:?}"
    );
}

#[test]
fn of_two_hosts_with_one_source_exactly_one_keeps_it() {
    let other_mac = Source {
        mac: STRANGER,
        ..SOURCE
    };
    // They start together, or find each other when both have advertised.
    let cases = [(SOURCE, ms(0)), (other_mac, ms(0)), (other_mac, seconds(8))];
    for (source, apart_for) in cases {
        for seed in 0..20 {
            let mut hosts = [(SOURCE, 0), (source, 1)].map(|(source, number)| {
                let blue = Tenant {
                    source: Some(source),
                    ..tenant("blue", VNI)
                };
                let changes = vec![
                    ConfigChange::PutTenant(blue.into(), LISTING),
                    put(pool("web", 0..2)),
                ];
                let mut host =
                    Host::new(Network::new(seed, backends(2)), balancing_alone(), changes);
                // Each run of the daemon has its own random numbers.
                (0..2 * seed + number).for_each(|_| host.restart());
                host.run(apart_for);
                host.kernel.network.discovery.clear();
                host
            });
            if !apart_for.is_zero() {
                let ip = SOURCE.ips().nth(seed as usize % 2).unwrap();
                hear(&mut hosts[0], packets_from(source.mac, ip)[1]);
                hear(&mut hosts[1], packets_from(SOURCE.mac, ip)[1]);
            }
            for number in ticks(seconds(15)) {
                hosts.iter_mut().for_each(|host| host.run(TICK));
                for (from, to) in [(0, 1), (1, 0)] {
                    let sent = std::mem::take(&mut hosts[from].kernel.network.discovery);
                    for (message, _) in sent.into_iter().filter(|it| it.1.is_none()) {
                        hear(&mut hosts[to], message);
                    }
                }
                let holders = hosts.iter().filter(|it| !it.kernel.rows.is_empty());
                assert!(
                    ticks(seconds(8)).contains(&number) || holders.count() == 1,
                    "seed {seed}"
                );
            }
        }
    }
}

//! A primary that loses its route, by its own fault or by this host's.

use evpulse_engine::{Pool, Reason};

use super::host::*;
use crate::network::{Backend, Network};
use crate::world::ms;

const PRIMARY: u16 = 0;
const STANDBY: u16 = 2;

fn db() -> Pool {
    let mut db = pool("db", [PRIMARY, STANDBY]);
    db.backends[1].backup = true;
    db
}

/// Host 1 is this one.
fn placed(primary: u8, standby: u8) -> Vec<Backend> {
    let hosts = (0..).zip([primary, 2, standby]);
    hosts.map(|(it, host)| Backend::new(it, host)).collect()
}

fn serves_nothing(host: &mut Host, millis: u64) {
    host.run_checking(ms(millis), |it| assert_eq!(it.served("db"), [0_u16; 0]));
}

fn withdraw_primary(host: &mut Host) {
    assert_eq!(host.served("db"), [PRIMARY]);
    host.change(PRIMARY, |it| it.routed = false);
    host.run(ms(1));
}

#[test]
fn a_host_that_loses_its_routes_one_by_one_gives_the_standby_nothing() {
    let mut host = Host::running(1, placed(2, 1), [db()]);
    withdraw_primary(&mut host);
    serves_nothing(&mut host, 300);
    host.set_vteps(1);
    serves_nothing(&mut host, 30_000);
    let view = (host.node).pool_view(host.node.pool("db").unwrap(), host.now());
    assert_eq!(view.unwrap().backends[0].reason, Reason::NoRoute);

    host.set_vteps(4);
    serves_nothing(&mut host, 2000);
    host.change(PRIMARY, |it| it.routed = true);
    host.run_checking(seconds(10), |it| assert_ne!(it.served("db"), [STANDBY]));
    assert_eq!(host.served("db"), [PRIMARY]);
}

#[test]
fn a_start_before_bgp_is_up_waits_for_the_vteps_and_their_routes() {
    let mut network = Network::new(1, placed(2, 1));
    network.backends[0].routed = false;
    let mut host = Host::new(network, balancing_alone(), vec![put(db())]);
    host.set_vteps(1);
    serves_nothing(&mut host, 30_000);
    host.set_vteps(4);
    serves_nothing(&mut host, 4990);
    host.run(ms(20));
    assert_eq!(host.served("db"), [STANDBY]);
}

#[test]
fn a_primary_that_alone_loses_its_route_fails_over_in_half_a_second_and_for_good() {
    let mut host = Host::running(1, placed(2, 1), [db()]);
    withdraw_primary(&mut host);
    host.run(ms(500));
    assert_eq!(host.served("db"), [STANDBY]);
    host.set_vteps(1);
    host.run_checking(seconds(10), |it| assert_eq!(it.served("db"), [STANDBY]));
}

#[test]
fn one_of_two_hosts_uses_the_standby_when_the_other_dies() {
    let network = Network::new(1, placed(2, 1));
    let mut host = Host::new(network, balancing_alone(), vec![put(db())]);
    host.set_vteps(2);
    host.run(seconds(10));
    withdraw_primary(&mut host);
    host.set_vteps(1);
    host.run(ms(500));
    assert_eq!(host.served("db"), [STANDBY]);
}

#[test]
fn a_primary_that_was_on_this_host_is_not_excused() {
    let mut host = Host::running(1, placed(1, 1), [db()]);
    host.set_vteps(1);
    withdraw_primary(&mut host);
    assert_eq!(host.served("db"), [STANDBY]);
}

#[test]
fn an_announced_pool_waits_for_more_withdrawals_only_on_the_host_of_its_standby() {
    for (standby, served) in [(3, &[STANDBY][..]), (1, &[])] {
        let mut db = db();
        (db.announce, db.frontends) = (true, vec![([203, 0, 113, 10], 80).into()]);
        let mut host = Host::running(1, placed(2, standby), [db]);
        withdraw_primary(&mut host);
        assert_eq!(host.served("db"), served);
    }
}

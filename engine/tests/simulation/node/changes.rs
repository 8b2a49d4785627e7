//! Writes, reloads, drains and restarts: what each costs, and what it leaves alone.

use evpulse_engine::node::{Action, Input, ProbeEvent, ProbeId, ProbeRequest};
use evpulse_engine::output::PoolUpdate;
use evpulse_engine::{Check, ConfigChange, Pool, Reason};

use super::host::*;
use crate::network::{Backend, Listener, Network, VNI};
use crate::world::ms;

/// `count` pools of four backends each, and a backend that is in none.
fn many_pools(count: u16) -> Host {
    let pools = (0..count).map(|it| pool(&format!("p{it}"), 1 + 4 * it..5 + 4 * it));
    Host::running(1, backends(1 + 4 * count), pools)
}

#[test]
fn a_change_to_one_pool_takes_as_many_actions_beside_200_pools_as_beside_2() {
    let counts = [2, 200].map(|pools| {
        let mut host = many_pools(pools);
        let changes = [
            ("new", put(pool("new", [0]))),
            ("p1", drain("p1", [5])),
            ("p1", put(pool("p1", 5..8))),
            ("p0", ConfigChange::RemovePool("p0".into())),
        ];
        changes.map(|(name, change)| {
            host.actions.clear();
            host.configure([change]);
            assert_eq!(Vec::from_iter(host.touched_pools()), [name]);
            let pool_actions = host
                .actions
                .iter()
                .filter(|it| !matches!(it, Action::Dataplane(_) | Action::TenantsChanged));
            (pool_actions.count(), host.actions.len() < 20)
        })
    });
    assert_eq!(counts[0], counts[1]);
    assert!(counts[1].iter().all(|it| it.1));
}

#[test]
fn recoveries_in_many_pools_are_taken_together_and_hold_up_no_withdrawal() {
    const POOLS: usize = 1500;
    let pools = (0..POOLS).map(|it| put(pool(&format!("p{it}"), 0..64)));
    let network = Network::new(1, backends(64));
    let mut host = Host::new(network, balancing_alone(), pools.collect());
    while !host.served("p0").contains(&0) {
        host.run(ms(10));
    }
    host.change(0, |it| it.routed = false);
    host.run(ms(1));
    let served = |host: &Host| Vec::from_iter(host.local.keys().map(|it| host.served(it)));
    assert!(served(&host).iter().all(|it| !it.contains(&0)));

    host.run(seconds(2));
    assert_eq!(served(&host), vec![Vec::from_iter(1..64); POOLS]);
    let is_put = |it: &&Action| matches!(it, Action::Output(_, PoolUpdate::Put(_)));
    let puts = host.actions.iter().filter(is_put).count();
    assert!(puts < 8 * POOLS, "{puts}");
}

#[test]
fn the_leases_of_many_pools_are_renewed_in_groups() {
    const POOLS: usize = 256;
    let pools = (0..POOLS).map(|it| pool(&format!("p{it}"), 0..63));
    let mut host = Host::running(1, backends(63), pools);
    let mut renewals = Vec::new();
    for _ in 0..100 {
        host.actions.clear();
        host.run(ms(100));
        let is_renewal = |it: &&Action| matches!(it, Action::Output(_, PoolUpdate::Renew(..)));
        renewals.push(host.actions.iter().filter(is_renewal).count());
    }
    assert!(renewals.iter().sum::<usize>() >= 2 * POOLS, "{renewals:?}");
    assert!(renewals.iter().all(|&it| it <= POOLS / 4), "{renewals:?}");
}

#[test]
fn a_verdict_touches_its_pools_alone_and_a_renewal_touches_none() {
    let mut host = many_pools(20);
    host.run(seconds(10));
    assert!(host.touched_pools().is_empty());
    host.kernel.network.backends[6].listener = Listener::Closed;
    host.run(seconds(10));
    assert_eq!(Vec::from_iter(host.touched_pools()), ["p1"]);
    assert_eq!(host.served("p1"), [5, 7, 8]);
}

#[test]
fn a_withdrawal_and_a_drain_reach_the_output_in_the_same_turn() {
    let mut host = Host::running(1, backends(4), [pool("web", 0..4), pool("other", 0..4)]);
    // Reviews of a pool are some microseconds apart, and a lease has just been renewed.
    host.run(ms(1));
    host.change(0, |it| it.routed = false);
    host.configure([drain("web", [1])]);
    assert_eq!(
        (host.served("web"), host.served("other")),
        (vec![2, 3], vec![1, 2, 3])
    );
    host.configure([drain("web", [])]);
    assert_eq!(host.served("web"), [1, 2, 3]);
}

#[test]
fn a_drain_that_comes_before_its_pool_applies_from_the_start() {
    let mut host = Host::running(1, backends(4), []);
    host.configure([drain("web", [2])]);
    host.configure([put(pool("web", 0..4))]);
    host.run_checking(seconds(5), |host| assert!(!host.served("web").contains(&2)));
    assert_eq!(host.served("web"), [0, 1, 3]);
}

#[test]
fn a_reload_that_replaces_the_filter_costs_no_request() {
    let mut host = Host::running(1, backends(4), [pool("web", 0..4)]);
    host.reload(|settings| settings.dataplane.zero_copy ^= true);
    host.run_checking(seconds(20), |host| {
        assert_eq!(host.served("web"), [0, 1, 2, 3])
    });
}

#[test]
fn a_backend_that_moves_to_another_pool_in_one_change_keeps_its_result() {
    let mut host = Host::running(1, backends(2), [pool("z", 0..2)]);
    host.configure([ConfigChange::RemovePool("z".into()), put(pool("a", 0..2))]);
    assert_eq!(host.served("a"), [0, 1]);
    assert!(!host.local.contains_key("z"));
}

#[test]
fn a_restart_with_thousands_of_backends_that_only_arp_finds_costs_no_request() {
    const COUNT: u16 = 4000;
    let mut silent = backends(COUNT);
    silent.iter_mut().for_each(|it| it.announced = false);
    let pools = (0..COUNT / 500).map(|it| pool(&format!("p{it}"), 500 * it..500 * (it + 1)));
    let mut host = Host::running(1, silent, pools);
    let served = |host: &Host| {
        let choices = host
            .local
            .values()
            .flat_map(|it| [&it.selection.v4, &it.selection.v6]);
        choices.map(|it| it.at(host.now()).len()).sum::<usize>()
    };
    host.run(seconds(20));
    assert_eq!(served(&host), usize::from(COUNT));
    host.restart();
    host.run_checking(seconds(12), |host| {
        assert_eq!(served(host), usize::from(COUNT))
    });
}

#[test]
fn a_member_whose_wait_ends_does_not_end_the_lease_of_the_others() {
    let mut host = Host::running(1, backends(6), [pool("web", [0, 2, 4])]);
    // It was served, and after the restart nothing answers for it: no route, no ARP, no verdict yet.
    let slow = Check {
        timeout: seconds(1),
        fall: 50,
        ..Check::default()
    };
    host.configure([put(Pool {
        checks: vec![slow],
        ..pool("web", [0, 2, 4])
    })]);
    host.run(seconds(3));
    host.kernel.network.backends[4].listener = Listener::Silent;
    host.restart();
    host.run(ms(3000));
    // From here on the node is frozen, and the output acts on its own.
    let selection = &host.local["web"].selection.v4;
    let (wait_ends, lease_ends) = (
        selection.overdue.as_ref().expect("one waits").until,
        selection.lease.unwrap(),
    );
    assert!(wait_ends < lease_ends);
    assert_eq!(host.served("web"), [0, 2, 4]);
    assert_eq!(served(&host.local["web"], wait_ends), [0, 2]);
    assert!(served(&host.local["web"], lease_ends).is_empty());
}

#[test]
fn a_planned_stop_leaves_the_selection_for_the_grace() {
    let mut host = Host::running(1, backends(2), [pool("web", 0..2)]);
    host.handle(Input::Stop(Some(seconds(30))));
    let (state, now) = (&host.local["web"], host.now());
    assert_eq!(served(state, now + seconds(29)), [0, 1]);
    assert!(served(state, now + seconds(36)).is_empty());
}

#[test]
fn a_manual_probe_gives_each_result_and_touches_no_pool() {
    let mut host = many_pools(2);
    let request = ProbeRequest {
        vni: VNI,
        backend: Backend::new(1, 2).address,
        kind: evpulse_engine::CheckKind::Tcp,
        count: Some(2),
        interval_ms: None,
        timeout_ms: None,
    };
    host.handle(Input::StartProbe(ProbeId(7), request));
    host.run(seconds(5));
    let events = host.actions.iter().filter_map(|action| match action {
        Action::Probe(ProbeId(7), ProbeEvent::Result(_, it)) => Some(it.view.reason),
        _ => None,
    });
    assert_eq!(Vec::from_iter(events), [Reason::Ok; 2]);
    assert!(host.touched_pools().is_empty());
    assert!(
        !host
            .actions
            .iter()
            .any(|it| matches!(it, Action::Transition(_)))
    );
    assert_eq!(host.node.monitor_count(), 8);
}

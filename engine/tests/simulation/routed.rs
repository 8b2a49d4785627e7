//! Backends behind routes.

use evpulse_engine::Reason::{self, NoRoute, Ok, PathChanged, Refused, Stale, Timeout};
use evpulse_engine::message::{Reject, TenantSettings};
use evpulse_engine::packet::{Flags, TcpSegment};
use evpulse_engine::prober::Egress;
use evpulse_engine::{Check, CheckKind, Family, SendMode, Vni, Vteps};

use crate::network::{Backend, Listener, SOURCE, VNI, carried_in, vtep};
use crate::router::{GATEWAY, L3VNI, router_mac};
use crate::scripts::sent;
use crate::world::{World, ms, pool, tenant_settings};

const MODES: [SendMode; 2] = [SendMode::Port, SendMode::Direct];

/// A backend behind a /24 on each of these hosts, with its first results.
fn world(hosts: &[u8], check: Check, send: SendMode) -> World {
    let backends = (0..).zip(hosts);
    let backends = Vec::from_iter(backends.map(|(n, &host)| Backend::behind_route(n, host, 24)));
    let pools = vec![pool(&backends, check, send)];
    let mut world = World::new(1, backends, pools);
    world.run(ms(5000));
    world
}

fn is_served(world: &World) -> bool {
    !world.published[0].of(Family::V4).at(world.now()).is_empty()
}

fn rejected(world: &World, reason: Reject) -> u64 {
    world.tally.rejected[reason as usize]
}

#[test]
fn every_kind_of_probe_reaches_local_and_remote_subnets_with_no_solicitation() {
    let kinds = [
        CheckKind::Tcp,
        CheckKind::Icmp,
        CheckKind::Udp { echo: true },
    ];
    for (kind, send) in kinds.iter().flat_map(|it| MODES.map(|send| (it, send))) {
        let check = Check {
            kind: kind.clone(),
            ..Check::default()
        };
        let world = world(&[1, 1, 2, 2, 4, 4], check, send);
        assert_eq!(world.reasons(), [Ok; 6], "{kind:?} by {send:?}");
        assert_eq!(world.network.discovery, []);
        assert_eq!(world.backends()[2].vteps[..], [vtep(2)]);
    }
}

#[test]
fn a_backend_that_has_no_route_is_down_at_once_and_never_solicited() {
    let mut backends = vec![Backend::behind_route(0, 2, 24)];
    backends[0].routed = false;
    let pools = vec![pool(&backends, Check::default(), SendMode::Port)];
    let mut world = World::new(1, backends, pools);
    assert_eq!(world.reasons(), [NoRoute]);
    world.run(ms(10_000));
    assert_eq!(
        (world.reasons(), world.network.solicitations),
        (vec![NoRoute], 0)
    );
    world.change(0, |backend| backend.routed = true);
    world.run(ms(100));
    assert_eq!(world.reasons(), [Ok]);
}

#[test]
fn a_withdrawal_takes_a_backend_out_though_a_default_route_has_the_same_next_hop() {
    for send in MODES {
        let mut world = world(&[2], Check::default(), send);
        world.network.default_route = Some(vec![2]);
        world.network.backends[0].listener = Listener::Silent;
        world.change(0, |backend| backend.routed = false);
        assert_eq!((world.reasons(), is_served(&world)), (vec![NoRoute], false));
        let end = world.now() + ms(5000);
        while world.now() < end {
            world.step(end);
            assert!(!is_served(&world));
        }
        assert_eq!(world.reasons(), [Timeout]);
    }
}

#[test]
fn a_backend_that_answers_by_the_covering_route_returns_with_its_first_check() {
    let mut world = world(&[2], Check::default(), SendMode::Port);
    world.network.default_route = Some(vec![2]);
    world.change(0, |backend| backend.routed = false);
    world.run(ms(100));
    assert_eq!((world.reasons(), is_served(&world)), (vec![Ok], true));
}

#[test]
fn a_changed_next_hop_voids_the_result_and_a_longer_prefix_does_not() {
    for send in MODES {
        let mut world = world(&[2], Check::default(), send);
        world.change(0, |backend| backend.prefix_len = Some(32));
        assert_eq!(world.reasons(), [Ok]);
        world.change(0, |backend| backend.hosts = vec![3]);
        assert_eq!(
            (world.reasons(), is_served(&world)),
            (vec![PathChanged], false)
        );
        world.run(ms(100));
        assert_eq!(world.reasons(), [Ok]);
    }
}

#[test]
fn a_host_route_that_outlasts_its_neighbour_for_a_moment_delays_no_withdrawal() {
    let backends = vec![Backend::new(0, 2)];
    let pools = vec![pool(&backends, Check::default(), SendMode::Port)];
    let mut world = World::new(1, backends, pools);
    world.run(ms(2000));
    world.change(0, |backend| backend.prefix_len = Some(32));
    world.change(0, |it| (it.prefix_len, it.routed) = (None, false));
    assert_eq!(world.reasons(), [NoRoute]);
}

#[test]
fn no_route_is_taken_as_withdrawn_while_events_may_be_lost() {
    let mut world = world(&[2], Check::default(), SendMode::Port);
    world.network.default_route = Some(vec![3]);
    world.health_table.suspect();
    world.change(0, |backend| backend.routed = false);
    assert_eq!(world.reasons(), [Ok]);
    (world.health_table).resynced(&world.network, world.network.now);
    assert_eq!(world.reasons(), [NoRoute]);
}

#[test]
fn direct_mode_names_the_next_hop_that_black_holes_and_keeps_the_others_results() {
    let mut world = world(&[2], Check::default(), SendMode::Direct);
    world.change(0, |backend| backend.hosts = vec![2, 3, 4]);
    world.network.black_hole = Some(3);
    world.run(ms(5000));
    let paths = [(vtep(2), Ok), (vtep(3), Timeout), (vtep(4), Ok)];
    assert_eq!(world.backends()[0].paths, paths);
    world.change(0, |backend| backend.hosts = vec![3, 4]);
    assert_eq!(world.backends()[0].paths, paths[1..]);
    world.run(ms(5000));
    assert_eq!(world.backends()[0].paths, paths[1..]);
    assert_eq!(world.backends()[0].transitions, 1);
}

#[test]
fn a_closed_udp_port_does_not_put_off_the_verdict_of_another_backend_behind_its_router() {
    let udp = Check {
        kind: CheckKind::Udp { echo: false },
        ..Check::default()
    };
    let time_to_rise = |neighbour: Listener| {
        let mut world = world(&[2, 2, 2], udp.clone(), SendMode::Port);
        world.network.backends[0].listener = neighbour;
        world.run(ms(10_000));
        world.change(2, |backend| backend.routed = false);
        world.run(ms(5000));
        world.change(2, |backend| backend.routed = true);
        let start = world.now();
        while world.reasons()[2] != Ok {
            world.run(ms(10));
        }
        (world.reasons()[0], world.now().since(start))
    };
    let (_, alone) = time_to_rise(Listener::Open);
    assert_eq!(time_to_rise(Listener::Closed), (Refused, alone));
}

#[test]
fn port_mode_resets_round_this_hosts_firewall_and_frees_its_conntrack_entry() {
    let mut world = world(&[2], Check::default(), SendMode::Port);
    world.run(ms(500));
    let ways = Vec::from_iter(world.network.resets.iter().map(|it| it.0));
    assert_eq!(ways.len(), 2 * sent(&world, Flags::Syn));
    for ways in ways.chunks(2) {
        assert!(
            matches!(ways, [Egress::Nic(_), Egress::Port(VNI)]),
            "{ways:?}"
        );
    }
}

#[test]
fn nothing_goes_to_the_gateway_for_a_backend_whose_route_has_gone() {
    for host in [1, 2] {
        let mut world = world(&[host], Check::default(), SendMode::Port);
        world.network.backends[0].listener = Listener::Silent;
        let before = sent(&world, Flags::Syn);
        while sent(&world, Flags::Syn) == before {
            world.run(ms(1));
        }
        world.network.resets.clear();
        world.change(0, |backend| backend.routed = false);
        world.run(ms(1000));
        let resets = &world.network.resets;
        assert!(!resets.is_empty() && !resets.contains(&(Egress::Port(VNI), true)));
    }
}

#[test]
fn a_reply_in_the_wrong_vni_or_to_the_wrong_mac_excuses_no_timeout() {
    for (way, reason) in [
        ((L3VNI, router_mac(1)), Stale),
        ((L3VNI, router_mac(9)), Timeout),
        ((VNI, GATEWAY), Timeout),
        ((Vni::new(7).unwrap(), SOURCE.mac), Timeout),
    ] {
        let mut world = world(&[2], Check::default(), SendMode::Port);
        world.network.replies_miss_filter = true;
        world.network.misdirection = Some(way);
        world.run(ms(10_000));
        let faults = usize::from(reason == Stale);
        assert_eq!(
            (world.reasons(), world.host_faults.len()),
            (vec![reason], faults)
        );
    }
}

/// Gives a backend behind hosts 2 and 3 one reply, to its first probe, and says what became of it.
fn answer(
    (vni, host): (Vni, u8),
    edit: impl FnOnce(&mut TcpSegment, &mut TenantSettings),
) -> (Reason, Option<Reject>) {
    let mut backends = vec![Backend::behind_route(0, 2, 24)];
    (backends[0].hosts, backends[0].listener) = (vec![2, 3], Listener::Silent);
    let pools = vec![pool(&backends, Check::default(), SendMode::Port)];
    let mut world = World::new(1, backends, pools);
    let started = world.now();
    while world.network.sent.is_empty() {
        world.run(ms(1));
    }
    let mut reply = world.network.sent[0].2.reply(Flags::SynAck, 1);
    (reply.from_mac, reply.to_mac) = (router_mac(2), router_mac(1));
    let mut settings = tenant_settings(SendMode::Port, started);
    edit(&mut reply, &mut settings);
    world.set_tenant(settings);
    let arrival = carried_in(vni, reply.frame(), host);
    world.network.schedule(world.now() + ms(1), arrival);
    world.run(ms(1100));
    let rejection = Reject::ALL.into_iter().find(|&it| rejected(&world, it) > 0);
    (world.reasons()[0], rejection)
}

#[test]
fn a_routed_reply_counts_only_with_its_l3vni_router_macs_vtep_and_token() {
    assert_eq!(answer((L3VNI, 2), |_, _| {}), (Ok, None));
    let refusal = |way, edit: fn(&mut TcpSegment)| {
        let (reason, rejection) = answer(way, |reply, _| edit(reply));
        assert_ne!(reason, Ok);
        rejection.expect("a rejection")
    };
    assert_eq!(refusal((VNI, 2), |_| {}), Reject::Malformed);
    let bridged = |it: &mut TcpSegment| (it.from_mac, it.to_mac) = (GATEWAY, SOURCE.mac);
    assert_eq!(refusal((VNI, 2), bridged), Reject::BackendMac);
    assert_eq!(
        refusal((L3VNI, 2), |it| it.to_mac = SOURCE.mac),
        Reject::Malformed
    );
    assert_eq!(
        refusal((L3VNI, 2), |it| it.from_mac = router_mac(3)),
        Reject::BackendMac
    );
    assert_eq!(refusal((L3VNI, 4), |_| {}), Reject::Vtep);
    assert_eq!(
        refusal((L3VNI, 2), |it| it.acknowledgement ^= 1),
        Reject::Acknowledgement
    );
}

#[test]
fn any_vtep_takes_a_reply_from_a_leaf_that_has_a_next_hops_router_mac() {
    let trust = |settings: &mut TenantSettings| settings.trusted = Vteps::from_iter([vtep(4)]);
    assert_eq!(
        answer((L3VNI, 4), |_, settings| trust(settings)),
        (Ok, None)
    );
    let (_, rejection) = answer((L3VNI, 4), |reply, settings| {
        trust(settings);
        reply.from_mac = router_mac(4);
    });
    assert_eq!(rejection, Some(Reject::BackendMac));
}

//! What a tenant's checks that carry data change in the filter, and in the sockets behind it.

use evpulse_engine::dataplane::{Command, FilterChange, SourceEntry};
use evpulse_engine::message::ProberCommand;
use evpulse_engine::node::{Action, Input, ProbeId, ProbeRequest};
use evpulse_engine::{
    Check, CheckType, ConfigChange, Pool, Reason, Receive, SendMode, SourceState, Tenant, XdpMode,
};

use super::host::*;
use super::links::Frames::{self, Long, Short};
use super::links::Restart;
use super::uplinks::{ALL, host, reasons, requests, running};
use crate::network::{Backend, Listener, VNI};
use crate::world::ms;

fn check(check_type: CheckType, interval_ms: u64) -> Check {
    Check {
        kind: check_type.into(),
        ..Check::tcp(ms(interval_ms))
    }
}

/// A pool with an HTTP check. Its backend has no route, so that every result is one of `web`.
fn http_pool() -> ConfigChange {
    put(Pool {
        checks: vec![check(CheckType::Http, 1000)],
        ..pool("app", [9])
    })
}

fn bound(host: &Host) -> Vec<Vec<Frames>> {
    let links = host.kernel.links.iter();
    links.map(|it| it.bound.clone()).collect()
}

fn last_entry(host: &Host) -> SourceEntry {
    let entry = host.actions.iter().rev().find_map(|action| match action {
        Action::Dataplane(Command::Filter(FilterChange::PutSource(_, entry, _))) => Some(*entry),
        _ => None,
    });
    entry.expect("the filter was given the source")
}

/// Whether the prober was last told that replies get round the filter, and that they may be lost.
fn is_excused(host: &Host) -> Option<(bool, bool)> {
    host.actions.iter().rev().find_map(|action| match action {
        Action::Dataplane(Command::Prober(ProberCommand::Tenant(_, settings))) => {
            Some((!settings.filtered, settings.impaired))
        }
        _ => None,
    })
}

fn run_until_a_link_has_no_sockets(host: &mut Host) {
    let deadline = host.now() + seconds(1);
    while host.kernel.links.iter().all(|it| it.sockets.is_some()) {
        assert!(host.now() < deadline, "no socket was closed");
        host.run(ms(1) / 2);
    }
}

#[test]
fn a_host_whose_checks_carry_no_data_never_binds_long_frames() {
    let mut host = running(&[Restart::USUAL; 2], XdpMode::Auto);
    let checks = [CheckType::Tcp, CheckType::Udp, CheckType::Icmp].map(|it| check(it, 1000));
    host.configure([put(Pool {
        checks: checks.into(),
        ..pool("others", ALL)
    })]);
    host.run(seconds(60));
    assert!(!last_entry(&host).carries_data);
    assert_eq!(bound(&host), [[Short]; 2]);
}

#[test]
fn a_daemon_that_starts_with_a_data_check_binds_long_frames_at_once() {
    let mut host = host(&[Restart::USUAL; 2], XdpMode::Auto);
    host.configure([http_pool()]);
    host.restart();
    host.run(seconds(120));
    assert!(last_entry(&host).carries_data);
    assert_eq!(bound(&host), [[Long]; 2]);
}

#[test]
fn the_first_data_check_replaces_the_sockets_and_disturbs_neither_links_nor_results() {
    for (mode, receive) in [
        (XdpMode::Auto, Receive::XdpNative),
        (XdpMode::Native, Receive::XdpNative),
        (XdpMode::Generic, Receive::XdpGeneric),
    ] {
        let mut host = running(&[Restart::USUAL; 2], mode);
        host.configure([http_pool()]);
        host.run_checking(seconds(120), |host| {
            let uplinks = host.node.dataplane().uplinks();
            assert_eq!((uplinks.receive(), uplinks.warnings()), (receive, vec![]));
            assert!(uplinks.nics().iter().all(|it| it.problem.is_none()));
            assert!(uplinks.link_wait().is_none());
            assert!(host.kernel.links.iter().any(|it| it.sockets.is_some()));
            assert_eq!(host.served("web"), ALL);
        });
        assert_eq!(bound(&host), [[Short, Long]; 2]);
        assert_eq!(requests(&host), [1, 1]);
        assert!(!reasons(&host).contains(&Reason::Timeout));
    }
}

#[test]
fn replies_count_at_the_monitor_port_while_the_sockets_are_replaced() {
    let mut host = running(&[Restart::USUAL], XdpMode::Native);
    host.configure([http_pool()]);
    run_until_a_link_has_no_sockets(&mut host);
    host.kernel.locked_until = host.now() + seconds(20);
    host.run_checking(seconds(120), |host| {
        assert_eq!(host.served("web"), ALL);
        assert_eq!(host.node.dataplane().uplinks().warnings(), [""; 0]);
    });
    assert_eq!(bound(&host), [[Short, Long]]);
    assert_eq!(is_excused(&host), Some((false, false)));
}

#[test]
fn timeouts_count_against_no_backend_until_the_sockets_are_replaced() {
    let mut host = running(&[Restart::USUAL], XdpMode::Auto);
    host.configure([http_pool()]);
    assert_eq!(is_excused(&host), Some((true, true)));
    run_until_a_link_has_no_sockets(&mut host);
    host.kernel.locked_until = host.now() + seconds(20);
    host.change(1, |it| it.listener = Listener::Silent);
    host.run(seconds(19));
    assert!(!reasons(&host).contains(&Reason::Timeout));
    host.run(seconds(10));
    assert!(reasons(&host).contains(&Reason::Timeout));
}

#[test]
fn a_source_that_only_the_filter_can_reach_stays_advertised() {
    let mut host = running(&[Restart::USUAL], XdpMode::Auto);
    let own_vtep = Tenant {
        send: SendMode::Direct,
        udp_port: Some(4790),
        ..tenant("blue", VNI)
    };
    host.configure([ConfigChange::PutTenant(own_vtep.into(), LISTING)]);
    host.run(seconds(10));
    host.configure([http_pool()]);
    host.run_checking(seconds(10), |host| {
        assert_eq!(host.source_state("blue"), SourceState::Advertised);
    });
    assert_eq!(bound(&host), [[Short, Long]]);
}

#[test]
fn a_data_check_that_comes_at_any_moment_of_a_start_gets_long_frames() {
    for delay in (0..200).step_by(3) {
        let mut host = host(&[Restart::USUAL], XdpMode::Auto);
        host.run(ms(delay));
        host.configure([http_pool()]);
        host.run(seconds(40));
        assert_eq!(host.kernel.links[0].sockets, Some(Long), "after {delay} ms");
        assert_eq!((requests(&host), host.served("web")), (vec![1], ALL.into()));
    }
}

#[test]
fn a_rebind_that_fails_is_reported_and_tried_again() {
    let mut host = running(&[Restart::USUAL], XdpMode::Auto);
    host.kernel.links[0].failing_binds = u32::MAX;
    host.configure([http_pool()]);
    host.run(seconds(60));
    let nic = host.node.dataplane().uplinks().nics().remove(0);
    assert_eq!(
        (nic.receive, nic.problem),
        (Receive::Port, Some("out of memory".into()))
    );
    assert_eq!(is_excused(&host), Some((true, false)));
    assert_eq!(host.served("web"), ALL);

    host.kernel.links[0].failing_binds = 0;
    host.run(seconds(31));
    assert_eq!(
        (bound(&host), requests(&host)),
        (vec![vec![Short, Long]], vec![1])
    );
    assert_eq!(is_excused(&host), Some((false, false)));
}

#[test]
fn the_sockets_stay_long_after_the_last_data_check_until_a_restart() {
    let mut host = running(&[Restart::USUAL], XdpMode::Auto);
    for _ in 0..2 {
        host.configure([http_pool()]);
        host.run(seconds(10));
        assert!(last_entry(&host).carries_data);
        host.configure([ConfigChange::RemovePool("app".into())]);
        host.run(seconds(10));
        assert!(!last_entry(&host).carries_data);
    }
    assert_eq!(bound(&host), [[Short, Long]]);
    host.restart();
    host.run(seconds(10));
    assert_eq!(bound(&host), [[Short, Long, Short]]);
}

#[test]
fn zero_copy_sockets_have_long_frames_from_the_start_and_are_never_replaced() {
    let mut host = host(&[Restart::USUAL], XdpMode::Auto);
    host.reload(|it| it.dataplane.zero_copy = true);
    host.run(seconds(120));
    host.configure([http_pool()]);
    host.run(seconds(120));
    assert_eq!(bound(&host), [[Long]]);
}

#[test]
fn a_manual_probe_that_carries_data_gets_long_frames() {
    let mut host = running(&[Restart::USUAL], XdpMode::Auto);
    let request = ProbeRequest {
        vni: VNI,
        backend: Backend::new(0, 2).address,
        kind: CheckType::Http.into(),
        count: None,
        interval_ms: None,
        timeout_ms: None,
    };
    host.handle(Input::StartProbe(ProbeId(1), request));
    assert!(last_entry(&host).carries_data);
    host.run(seconds(1));
    assert_eq!(bound(&host), [[Short, Long]]);
}

#[test]
fn the_filter_takes_a_busy_sources_segments_before_its_first_data_check_starts() {
    let mut host = running(&[Restart::USUAL], XdpMode::Auto);
    host.kernel.locked_until = host.now() + seconds(1);
    // The source starts a job to look for its rows, and the job has to wait.
    host.kernel.rows.clear();
    host.set_conflict(VNI, false);
    host.configure([http_pool()]);
    assert!(last_entry(&host).carries_data);
}

#[test]
fn the_rate_limit_allows_the_longest_answer_for_each_data_check_of_a_list() {
    let mut host = running(&[Restart::USUAL], XdpMode::Auto);
    let mut rate_with = |checks: &[Check]| {
        let checks = checks.to_vec();
        host.configure([put(Pool {
            checks,
            ..pool("app", 0..3)
        })]);
        host.run(seconds(2));
        last_entry(&host).replies_per_second
    };
    let list = [
        check(CheckType::Tcp, 100),
        check(CheckType::Http, 1000),
        check(CheckType::Dns, 500),
    ];
    assert_eq!(rate_with(&list) - rate_with(&list[..1]), 2048 * (3 + 6));
}

#[test]
fn a_source_takes_segments_until_the_connections_of_its_last_data_check_have_closed() {
    let mut host = running(&[Restart::USUAL], XdpMode::Auto);
    host.configure([http_pool()]);
    host.run(seconds(10));
    host.configure([ConfigChange::RemovePool("app".into())]);
    host.run(evpulse_engine::stream::CLOSE_TIMEOUT / 2);
    assert!(last_entry(&host).carries_data);
    host.run(evpulse_engine::stream::CLOSE_TIMEOUT);
    assert!(!last_entry(&host).carries_data);
}

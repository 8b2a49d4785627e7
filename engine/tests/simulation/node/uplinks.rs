//! NICs whose drivers restart them for the filter, or refuse it.

use std::time::Duration;

use evpulse_engine::dataplane::{
    Command, LINK_WAIT_LIMIT, LinkWait, TEARDOWN_LIMIT, Teardown, TeardownStep,
    retaining_teardown_limit,
};
use evpulse_engine::message::ProberCommand;
use evpulse_engine::node::Action;
use evpulse_engine::{ConfigChange, Reason, Receive, SourceState, Time, XdpMode};

use super::host::*;
use super::links::{Link, Restart};
use crate::network::{Listener, Network, vtep};
use crate::world::ms;

pub const ALL: [u16; 4] = [0, 1, 2, 3];
const NEVER_RETURNS: Restart = Restart {
    until_carrier: Duration::from_secs(100_000),
    ..Restart::USUAL
};
const NEVER_ROUTED: Restart = Restart {
    until_carrier: Duration::ZERO,
    until_routes: Duration::from_secs(100_000),
    ..Restart::USUAL
};

/// A host that has done nothing yet, with a link for each of `restarts`.
pub fn host(restarts: &[Restart], mode: XdpMode) -> Host {
    let mut settings = balancing_alone();
    settings.dataplane.xdp_mode = mode;
    let pools = vec![put(pool("web", ALL))];
    let mut host = Host::new(Network::new(1, backends(4)), settings, pools);
    host.kernel.links = links(restarts);
    host
}

fn links(restarts: &[Restart]) -> Vec<Link> {
    let numbered = (0..).zip(restarts);
    numbered.map(|(n, &it)| Link::restarting(n, it)).collect()
}

pub fn running(restarts: &[Restart], mode: XdpMode) -> Host {
    let mut host = host(restarts, mode);
    host.run(seconds(120));
    assert_eq!(host.served("web"), ALL);
    host.actions.clear();
    host
}

fn has_filter(host: &Host) -> Vec<bool> {
    host.kernel.links.iter().map(|it| it.has_filter).collect()
}

pub fn requests(host: &Host) -> Vec<u32> {
    host.kernel.links.iter().map(|it| it.requests).collect()
}

#[track_caller]
fn assert_one_is_up(links: &[Link], now: Time) {
    assert!(links.iter().any(|it| it.is_routed(now)), "all are down");
}

fn run_with_one_up(host: &mut Host) {
    host.run_checking(seconds(120), |it| {
        assert_one_is_up(&it.kernel.links, it.now())
    });
}

pub fn reasons(host: &Host) -> Vec<Reason> {
    let reasons = host.actions.iter().filter_map(|action| match action {
        Action::Transition(transition) => Some(transition.to),
        _ => None,
    });
    reasons.collect()
}

#[track_caller]
fn assert_none_was_blamed(host: &Host) {
    let reasons = reasons(host);
    let blames = |it: &Reason| matches!(it, Reason::Timeout | Reason::NoRoute);
    assert!(!reasons.iter().any(blames), "{reasons:?}");
}

#[test]
fn a_start_attaches_to_the_next_uplink_only_when_the_last_has_its_routes_again() {
    let late = Restart {
        until_drop: ms(700),
        ..Restart::USUAL
    };
    for restart in [Restart::USUAL, late] {
        let mut host = host(&[restart; 2], XdpMode::Auto);
        run_with_one_up(&mut host);
        assert_eq!(requests(&host), [1, 1]);
        assert_eq!(
            host.node.dataplane().uplinks().receive(),
            Receive::XdpNative
        );
    }
}

#[test]
fn named_interfaces_are_waited_for_until_they_have_their_routes_too() {
    let mut host = host(&[Restart::USUAL; 2], XdpMode::Auto);
    host.reload(|it| it.dataplane.interfaces = vec!["eth0".into(), "eth1".into()]);
    run_with_one_up(&mut host);
    assert_eq!(has_filter(&host), [true, true]);
}

#[test]
fn a_link_that_does_not_return_holds_up_the_next_only_until_the_limit() {
    let mut host = host(&[NEVER_RETURNS, Restart::USUAL], XdpMode::Auto);
    host.run(LINK_WAIT_LIMIT - seconds(1));
    assert_eq!(has_filter(&host), [true, false]);
    let warnings = host.node.dataplane().uplinks().warnings().join("\n");
    assert!(warnings.contains("eth0 has restarted"), "{warnings}");
    host.run(seconds(2));
    assert_eq!(has_filter(&host), [true, true]);
}

#[test]
fn a_reload_that_changes_the_filter_keeps_an_uplink_up_and_every_backend_served() {
    // Frames are lost on both links while either has no carrier, so that is shorter than max_age.
    let restart = Restart {
        until_carrier: seconds(2),
        ..Restart::USUAL
    };
    for mode in [XdpMode::Auto, XdpMode::Native] {
        let mut host = running(&[restart; 2], mode);
        host.reload(|it| it.dataplane.zero_copy = true);
        host.run_checking(seconds(120), |host| {
            assert_one_is_up(&host.kernel.links, host.now());
            assert_eq!(host.served("web"), ALL);
        });
        assert_eq!(requests(&host), [3, 3]);
        assert_none_was_blamed(&host);
    }
}

#[test]
fn the_filter_leaves_one_uplink_at_a_time_with_the_last_pool() {
    let mut host = running(&[Restart::USUAL; 2], XdpMode::Auto);
    host.configure([ConfigChange::RemovePool("web".into())]);
    run_with_one_up(&mut host);
    assert_eq!(has_filter(&host), [false, false]);
}

#[test]
fn an_earlier_runs_filter_is_removed_from_one_uplink_at_a_time() {
    let mut host = host(&[Restart::USUAL; 2], XdpMode::Off);
    (host.kernel.links.iter_mut()).for_each(|it| it.has_filter = true);
    run_with_one_up(&mut host);
    assert_eq!(has_filter(&host), [false, false]);
}

#[test]
fn a_restart_that_finds_its_filter_pinned_waits_for_no_link() {
    let mut host = running(&[Restart::USUAL; 2], XdpMode::Auto);
    host.restart();
    host.run(ms(500));
    assert_eq!(
        host.node.dataplane().uplinks().receive(),
        Receive::XdpNative
    );
    assert_eq!(requests(&host), [1, 1]);
}

#[test]
fn the_drop_of_the_only_uplink_and_of_its_bgp_routes_counts_against_no_backend() {
    let mut host = host(&[Restart::USUAL], XdpMode::Auto);
    host.kernel.links[0].is_taken = true;
    host.run(seconds(10));
    assert_eq!(host.served("web"), ALL);
    host.kernel.links[0].is_taken = false;
    host.run(seconds(120));
    assert_eq!(requests(&host), [1]);
    assert_none_was_blamed(&host);
    assert_eq!(host.served("web"), ALL);

    host.change(0, |it| it.routed = false);
    host.change(1, |it| it.listener = Listener::Silent);
    host.run(seconds(4));
    let reasons = reasons(&host);
    assert!(
        reasons.ends_with(&[Reason::NoRoute, Reason::Timeout]),
        "{reasons:?}"
    );
}

#[test]
fn no_source_is_advertised_while_the_only_uplink_restarts() {
    let mut host = host(&[Restart::USUAL], XdpMode::Auto);
    host.run_checking(seconds(30), |host| {
        let is_routed = host.kernel.links[0].is_routed(host.now());
        assert!(is_routed || host.kernel.rows.is_empty());
    });
    assert_eq!(host.served("web"), ALL);
}

/// The refusal drops the link, as ice's does.
fn refusing() -> Host {
    let mut host = host(&[Restart::USUAL], XdpMode::Auto);
    host.kernel.links[0].mtu = 9000;
    host.run(seconds(300));
    assert_eq!((requests(&host), host.served("web")), (vec![1], ALL.into()));
    host
}

#[test]
fn a_refused_attach_is_tried_again_only_when_the_nics_settings_change() {
    let mut host = refusing();
    host.reload(|it| it.dataplane.max_rate /= 2);
    host.run(seconds(60));
    assert_eq!(requests(&host), [1]);

    host.kernel.links[0].mtu = 8000;
    host.run(seconds(300));
    assert_eq!((requests(&host), has_filter(&host)), (vec![2], vec![false]));
    host.kernel.links[0].mtu = 1500;
    host.run(seconds(6));
    assert_eq!((requests(&host), has_filter(&host)), (vec![3], vec![true]));
}

#[test]
fn a_refused_attach_is_tried_again_when_the_filters_config_changes() {
    let mut host = refusing();
    host.reload(|it| it.dataplane.zero_copy = true);
    host.run(seconds(300));
    assert_eq!(requests(&host), [2]);
}

#[test]
fn a_nic_is_taken_within_30_s_of_another_program_leaving_it() {
    let mut host = host(&[Restart::USUAL], XdpMode::Auto);
    host.kernel.links[0].is_taken = true;
    host.run(seconds(600));
    host.kernel.links[0].is_taken = false;
    host.run(seconds(30));
    assert_eq!(has_filter(&host), [true]);
}

#[test]
fn native_mode_withdraws_a_source_that_began_before_the_second_nic_refused() {
    let mut host = host(&[Restart::USUAL; 2], XdpMode::Native);
    host.kernel.links[1].mtu = 9000;
    host.run(seconds(5));
    assert_eq!(host.source_state("blue"), SourceState::Advertised);
    host.run(seconds(60));
    assert_eq!(host.source_state("blue"), SourceState::Waiting);
    assert!(host.kernel.rows.is_empty());
}

/// Detaches the filter from `links` as a stop does, and says how long that took.
fn tear_down(
    links: &mut [Link],
    unfinished: Option<LinkWait>,
    (start, limit): (Time, Duration),
    check: impl Fn(&[Link], Time),
) -> Duration {
    let attached = links.iter().filter(|it| it.has_filter);
    let nics = attached.map(|it| it.nic.clone()).collect();
    let mut teardown = Teardown::new(nics, &[(vtep(2), None)], unfinished, limit, start);
    let first = links[0].nic.index;
    let mut now = start;
    loop {
        check(links, now);
        match teardown.next_step(now) {
            TeardownStep::ReadLink(query) => {
                let link = &mut links[(query.nic.index - first) as usize];
                teardown.link_read(link.read(&query, now), now);
            }
            TeardownStep::Release(nic) => {
                let outcome = links[(nic.index - first) as usize].detach(now);
                teardown.released(outcome.asked_driver, now);
            }
            TeardownStep::SleepUntil(time) => now = time,
            TeardownStep::Done => break,
        }
    }
    assert!(links.iter().all(|it| !it.has_filter));
    now.since(start)
}

fn attached(restarts: &[Restart]) -> Vec<Link> {
    let mut links = links(restarts);
    links.iter_mut().for_each(|it| it.has_filter = true);
    links
}

#[test]
fn a_stop_keeps_one_uplink_up_and_ends_with_both_up() {
    let mut links = attached(&[Restart::USUAL; 2]);
    let limit = (Time::ZERO, TEARDOWN_LIMIT);
    let end = Time::ZERO + tear_down(&mut links, None, limit, assert_one_is_up);
    assert!(links.iter().all(|it| it.is_routed(end + ms(10))));
}

#[test]
fn a_stop_during_an_attach_first_waits_for_that_link() {
    let mut host = host(&[Restart::USUAL; 2], XdpMode::Auto);
    while has_filter(&host) != [true, true] {
        host.run(ms(100));
    }
    let (unfinished, now) = (host.node.dataplane().uplinks().link_wait(), host.now());
    let limit = (now, TEARDOWN_LIMIT);
    tear_down(&mut host.kernel.links, unfinished, limit, assert_one_is_up);
}

#[test]
fn a_stop_fits_its_limit_however_many_links_do_not_return() {
    for limit in [TEARDOWN_LIMIT, retaining_teardown_limit(seconds(30))] {
        let mut links = attached(&[NEVER_RETURNS; 4]);
        let took = tear_down(&mut links, None, (Time::ZERO, limit), |_, _| {});
        assert!(took <= limit, "{took:?}");
    }
}

#[test]
fn a_stop_does_not_wait_for_the_only_uplink() {
    let limit = (Time::ZERO, TEARDOWN_LIMIT);
    let took = tear_down(&mut attached(&[Restart::USUAL]), None, limit, |_, _| {});
    assert_eq!(took, Duration::ZERO);
}

#[test]
fn a_retaining_stop_keeps_one_uplink_up() {
    for count in [2, 3] {
        let mut links = attached(&vec![Restart::USUAL; count]);
        let limit = (Time::ZERO, retaining_teardown_limit(seconds(30)));
        let end = Time::ZERO + tear_down(&mut links, None, limit, assert_one_is_up);
        assert_one_is_up(&links, end + ms(10));
    }
}

#[test]
fn a_stop_waits_for_a_link_that_was_already_restarting() {
    for restarting in [0, 1] {
        let mut links = attached(&[Restart::USUAL; 2]);
        links[restarting].drop_for(Restart::USUAL, Time::ZERO);
        let limit = (Time::ZERO, TEARDOWN_LIMIT);
        let end = Time::ZERO + tear_down(&mut links, None, limit, assert_one_is_up);
        assert_one_is_up(&links, end + ms(10));
    }
}

#[test]
fn a_start_waits_for_a_link_that_the_last_run_left_restarting() {
    for (restarting, since) in [(0, ms(10)), (1, ms(10)), (0, seconds(7))] {
        let mut host = running(&[Restart::USUAL; 2], XdpMode::Auto);
        let now = host.now();
        host.kernel.links[restarting].detach(now);
        host.run(since);
        host.kernel.links[1 - restarting].has_filter = false;
        host.restart();
        run_with_one_up(&mut host);
        assert_eq!(has_filter(&host), [true, true]);
    }
}

/// Both uplinks are named, and the first never gets its routes.
fn with_a_dead_uplink(second: Link, mode: XdpMode) -> Host {
    let mut host = host(&[Restart::USUAL], mode);
    let now = host.now();
    host.kernel.links.push(second);
    host.kernel.links[0].drop_for(NEVER_ROUTED, now);
    host.kernel.links[0].has_filter = true;
    host.reload(|it| it.dataplane.interfaces = vec!["eth0".into(), "eth1".into()]);
    host
}

#[test]
fn an_uplink_that_is_down_for_good_delays_the_filter_until_the_limit_and_no_check() {
    for mode in [XdpMode::Auto, XdpMode::Native] {
        let mut host = with_a_dead_uplink(Link::restarting(1, Restart::USUAL), mode);
        host.run(seconds(5));
        assert_eq!(host.served("web"), ALL);
        host.run(LINK_WAIT_LIMIT - seconds(6));
        assert_eq!(
            (requests(&host), host.served("web")),
            (vec![0, 0], ALL.into())
        );
        let warnings = host.node.dataplane().uplinks().warnings().join("\n");
        assert!(warnings.contains("waits for eth0"), "{warnings}");
        host.run(seconds(2));
        assert_eq!(requests(&host), [0, 1]);
    }
}

#[test]
fn a_change_that_restarts_nothing_waits_for_no_other_uplink() {
    let (veth, mut virtio) = (Link::new(1), Link::new(1));
    virtio.nic.software = false;
    let mut pinned = Link::restarting(1, Restart::USUAL);
    pinned.has_filter = true;
    for (link, mode, receive) in [
        (veth, XdpMode::Auto, Receive::XdpNative),
        (virtio, XdpMode::Auto, Receive::XdpNative),
        (pinned, XdpMode::Auto, Receive::XdpNative),
        (
            Link::restarting(1, Restart::USUAL),
            XdpMode::Generic,
            Receive::XdpGeneric,
        ),
    ] {
        let mut host = with_a_dead_uplink(link, mode);
        host.run(ms(500));
        assert_eq!(host.node.dataplane().uplinks().receive(), receive);
    }
}

#[test]
fn a_link_that_cannot_be_read_is_still_waited_for() {
    for failing_reads in [0, 2] {
        let mut host = host(&[Restart::USUAL; 2], XdpMode::Auto);
        host.kernel.links[0].is_unreadable_in_reset = true;
        host.kernel.links[0].failing_reads = failing_reads;
        while requests(&host)[0] == 0 {
            host.run(ms(1));
        }
        host.run(seconds(2));
        let uplinks = host.node.dataplane().uplinks();
        let waited_for = uplinks.link_wait().map(|_| requests(&host));
        assert_eq!(waited_for, Some(vec![1, 0]));
        run_with_one_up(&mut host);
        assert_eq!(has_filter(&host), [true, true]);
    }
}

#[test]
fn a_link_that_can_never_be_read_holds_up_the_next_only_until_the_limit() {
    let mut host = host(&[Restart::USUAL; 2], XdpMode::Auto);
    host.kernel.links[0].failing_reads = u32::MAX;
    host.run(LINK_WAIT_LIMIT - seconds(1));
    assert_eq!(has_filter(&host), [true, false]);
    host.run(seconds(2));
    assert_eq!(has_filter(&host), [true, true]);
}

#[test]
fn a_refusal_that_may_pass_is_tried_again_three_times() {
    for (shortages, attached) in [(3, true), (4, false)] {
        let mut host = host(&[Restart::USUAL], XdpMode::Auto);
        host.kernel.links[0].shortages = shortages;
        host.run(seconds(29));
        assert_eq!(requests(&host), [1]);
        host.run(seconds(1500));
        assert_eq!(
            (requests(&host), has_filter(&host)),
            (vec![4], vec![attached])
        );
    }
}

#[test]
fn a_refusal_names_the_keys_that_bring_a_new_try() {
    let problem = refusing().node.dataplane().uplinks().nics()[0]
        .problem
        .clone()
        .unwrap();
    assert!(
        problem.ends_with("dataplane.interfaces, xdp_mode or zero_copy"),
        "{problem}"
    );
}

#[test]
fn replies_that_get_round_a_filter_on_every_uplink_may_be_the_drivers_doing() {
    let mut host = running(&[Restart::USUAL], XdpMode::Auto);
    // From now on the simulated kernel takes replies to the monitor port.
    host.kernel.links[0].has_filter = false;
    host.run(seconds(2));
    host.run(seconds(1));
    let warnings = host.node.dataplane().uplinks().warnings().join("\n");
    let causes = ["dataplane.interfaces", "a driver"];
    assert!(causes.iter().all(|it| warnings.contains(it)), "{warnings}");
}

#[test]
fn another_holder_of_the_source_is_asked_for_once_the_only_uplink_is_back() {
    let late = Restart {
        until_drop: ms(700),
        ..Restart::USUAL
    };
    for restart in [Restart::USUAL, late] {
        let mut host = host(&[restart], XdpMode::Auto);
        host.run(seconds(13));
        assert!(host.kernel.rows.is_empty());
        host.actions.clear();
        host.run(seconds(10));
        let asks = host.actions.iter().filter(|it| {
            matches!(
                it,
                Action::Dataplane(Command::Prober(ProberCommand::AddressProbe(_)))
            )
        });
        assert_eq!((asks.count(), host.served("web")), (2, ALL.into()));
    }
}

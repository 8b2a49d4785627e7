//! Hosts that lose VTEPs, alone or together.

use evpulse_engine::node::{Balancing, Follow};
use evpulse_engine::{Check, ConfigChange, Pool};

use super::{ALL, observers};
use crate::network::{Listener, VNI};
use crate::node::cluster::Cluster;
use crate::node::host::*;

/// Each host knows 12 VTEPs. The first one's local output follows the fleet.
fn cluster(hosts: u8, web: ConfigChange) -> Cluster {
    let mut cluster = Cluster::new(1, hosts, 4, &[web]);
    cluster.members[0].host.reload(|settings| {
        (settings.has_local_outputs, settings.balancing) = (true, Balancing::AllPools);
        settings.fleet.as_mut().unwrap().local_outputs = Follow::Fleet;
    });
    cluster.hosts().for_each(|host| host.set_vteps(12));
    cluster.run_checking(seconds(2), |_| {});
    cluster
}

fn web() -> ConfigChange {
    put(pool("web", ALL))
}

fn keep_serving(cluster: &mut Cluster, backends: &[u16], span: u64) {
    cluster.run_checking(seconds(span), |it| {
        assert!(it.written("web").is_none_or(|it| it == backends));
        assert_eq!(it.members[0].host.served("web"), backends);
    });
    assert_eq!(cluster.written("web").unwrap(), backends);
}

fn isolated(cluster: &Cluster) -> Vec<usize> {
    let members = cluster.members.iter().enumerate().filter(|it| it.1.alive);
    let warned = members.filter(|(_, it)| {
        let warnings = it.host.node.fleet_warnings(cluster.now());
        warnings.iter().any(|it| it.contains("isolated"))
    });
    warned.map(|it| it.0).collect()
}

#[test]
fn an_only_observer_goes_on_however_many_vteps_leave() {
    for left in [4, 1] {
        let mut cluster = cluster(1, web());
        cluster.members[0].host.set_vteps(left);
        keep_serving(&mut cluster, &ALL, 10);
        assert_eq!(isolated(&cluster), [0_usize; 0]);

        let host = &mut cluster.members[0].host;
        host.change(0, |backend| backend.routed = false);
        cluster.run_checking(seconds(1), |_| {});
        keep_serving(&mut cluster, &ALL[1..], 1);
    }
}

#[test]
fn hosts_that_lose_most_vteps_one_after_another_all_go_on_observing() {
    let mut cluster = cluster(3, web());
    for (member, left) in [5, 4, 4].into_iter().enumerate() {
        cluster.members[member].host.set_vteps(left);
        keep_serving(&mut cluster, &ALL, 1);
    }
    keep_serving(&mut cluster, &ALL, 10);
    assert_eq!(observers(&cluster, "web"), [0, 1, 2]);
    assert_eq!(isolated(&cluster), [0_usize; 0]);
}

#[test]
fn hosts_that_are_taken_out_of_the_fabric_abstain_and_those_that_stay_do_not() {
    for daemons_run_on in [true, false] {
        let mut cluster = cluster(5, web());
        for (number, member) in cluster.members.iter_mut().enumerate() {
            member.host.set_vteps(if number < 2 { 4 } else { 1 });
            if number >= 2 {
                (ALL.iter()).for_each(|&it| member.host.change(it, |it| it.routed = false));
                member.alive = daemons_run_on;
            }
        }
        // That is longer than a host remembers how many it knew.
        keep_serving(&mut cluster, &ALL, if daemons_run_on { 320 } else { 15 });
        assert_eq!(observers(&cluster, "web"), [0, 1]);
    }
}

#[test]
fn an_isolated_host_observes_again_as_soon_as_the_better_one_has_gone() {
    let mut cluster = cluster(2, web());
    cluster.members[0].host.set_vteps(4);
    keep_serving(&mut cluster, &ALL, 2);
    assert_eq!(
        (isolated(&cluster), observers(&cluster, "web")),
        (vec![0], vec![1])
    );
    cluster.members[1].alive = false;
    keep_serving(&mut cluster, &ALL, 15);
    assert_eq!(
        (isolated(&cluster), observers(&cluster, "web")),
        (vec![], vec![0])
    );
}

#[test]
fn local_outputs_follow_their_own_host_while_every_host_is_cut_off() {
    let mut cluster = cluster(3, web());
    cluster.hosts().for_each(|host| host.set_vteps(1));
    cluster.run_checking(seconds(10), |it| {
        assert_eq!(it.members[0].host.served("web"), ALL)
    });
    assert_eq!(observers(&cluster, "web"), [0_usize; 0]);
    cluster.members[0].host.kernel.network.backends[0].listener = Listener::Closed;
    cluster.run_checking(seconds(2), |_| {});
    assert_eq!(cluster.members[0].host.served("web"), ALL[1..]);
}

#[test]
fn an_only_observer_without_its_source_keeps_its_results_until_they_expire() {
    let check = Check {
        max_age: seconds(20),
        ..Check::default()
    };
    let web = Pool {
        checks: vec![check],
        ..pool("web", ALL)
    };
    let mut cluster = cluster(1, put(web));
    cluster.members[0].host.set_conflict(VNI, true);
    keep_serving(&mut cluster, &ALL, 18);
    cluster.run_checking(seconds(7), |_| {});
    assert_eq!(cluster.written("web").unwrap(), [0_u16; 0]);
    assert_eq!(cluster.members[0].host.served("web"), [0_u16; 0]);
}

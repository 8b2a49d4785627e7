//! What the hosts of a fleet tell each other of a routed VIP.

use std::collections::BTreeSet;

use evpulse_engine::node::Input;
use evpulse_engine::vip::{VipRole, VipStatus};
use evpulse_engine::{ConfigChange, Policy, Pool, Tenant, Vni};

use super::rig::*;
use crate::node::host::*;

/// Its pool serves whatever the checks say, since the simulated kernel has no L3VNI.
fn routed(hosts: u8) -> VipFleet {
    let pool = Pool {
        when_empty: Policy::All,
        when_stale: Policy::All,
        ..announced(0)
    };
    let mut fleet = VipFleet::new(1, hosts, [pool]);
    for host in fleet.cluster.hosts() {
        let blue = Tenant {
            l3vni: Vni::new(5000).ok(),
            ..Tenant::clone(host.node.tenant("blue").unwrap())
        };
        host.configure([ConfigChange::PutTenant(blue.into(), LISTING)]);
    }
    fleet.run(seconds(8));
    fleet
}

#[test]
fn a_dead_hosts_vtep_stays_a_peer_across_a_restart_and_one_without_the_address_does_not() {
    let mut fleet = routed(3);
    fleet.cluster.members[1].alive = false;
    (fleet.host(2)).configure([ConfigChange::RemovePool("web0".into())]);
    fleet.run(seconds(8));
    fleet.cluster.restart(0);
    put_in_force(fleet.host(0));
    fleet.run(seconds(2));
    let peers = fleet.host(0).vip_orders[&vip(0)].peers.clone();
    assert_eq!(peers, Some(BTreeSet::from([vtep(0), vtep(1)])));
}

#[test]
fn an_absent_hosts_vtep_is_a_peer_only_at_the_addresses_that_it_may_have_left_behind() {
    let mut fleet = routed(3);
    fleet.cluster.members[1].alive = false;
    fleet.host(2).handle(Input::HandOver);
    fleet.run(seconds(2));
    fleet.cluster.leave(2);
    fleet.host(0).configure([put(announced(1))]);
    fleet.run(seconds(8));
    let mut peers = |number| fleet.host(0).vip_orders[&vip(number)].peers.clone();
    assert_eq!(peers(0), Some(BTreeSet::from([vtep(0), vtep(1)])));
    assert_eq!(peers(1), Some(BTreeSet::from([vtep(0)])));
}

#[test]
fn a_host_that_clients_cannot_reach_stays_withdrawn_while_the_other_restarts_or_etcd_is_down() {
    let mut fleet = routed(2);
    fleet.impaired = vec![0];
    fleet.run(seconds(1));
    let only_the_other = |it: &VipFleet| assert_eq!(it.announcers(0), [1]);
    fleet.host(1).handle(Input::Stop(Some(seconds(30))));
    fleet.carry_out(1);
    fleet.cluster.leave(1);
    fleet.run_checking(seconds(1), only_the_other);
    fleet.cluster.restart(1);
    fleet.run_checking(seconds(1), only_the_other);
    put_in_force(fleet.host(1));
    fleet.run_checking(seconds(8), only_the_other);
    (fleet.cluster.members.iter_mut()).for_each(|it| it.reaches_etcd = false);
    fleet.run_checking(seconds(15), only_the_other);
}

#[test]
fn a_host_that_clients_cannot_reach_withdraws_unless_no_host_is_better() {
    let mut fleet = routed(2);
    fleet.impaired = vec![0];
    fleet.run(seconds(1));
    assert_eq!(fleet.host(0).vip_orders[&vip(0)].role, VipRole::Standby);
    assert_eq!(status(fleet.host(0), 0), VipStatus::Failed);
    fleet.impaired = vec![0, 1];
    fleet.run(seconds(1));
    assert_ne!(fleet.host(0).vip_orders[&vip(0)].role, VipRole::Standby);
}

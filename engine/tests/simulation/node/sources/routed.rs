//! The source of a tenant that has an L3VNI.

use std::sync::Arc;

use evpulse_engine::node::Input;
use evpulse_engine::{ConfigChange, FabricChange, Prefix, SourceState, Tenant, Vni};

use super::steps;
use crate::network::{Backend, Network, SOURCE, VNI};
use crate::node::host::*;
use crate::router::L3VNI;

fn blue(l3vni: Option<Vni>) -> ConfigChange {
    let tenant = Tenant {
        l3vni,
        ..tenant("blue", VNI)
    };
    ConfigChange::PutTenant(Arc::new(tenant), LISTING)
}

/// It has done nothing yet.
fn with_only_the_l3vni(seed: u64) -> Host {
    let backends = [0, 1].map(|number| Backend::behind_route(number, 2, 24));
    let mut network = Network::new(seed, backends.into());
    network.l3vni = VNI;
    let changes = vec![blue(Some(VNI)), put(pool("web", 0..2))];
    Host::new(network, balancing_alone(), changes)
}

#[test]
fn a_host_route_is_advertised_after_the_filter_is_ready_and_before_any_probe() {
    for seed in 0..20 {
        let mut host = with_only_the_l3vni(seed);
        host.run_checking(seconds(3), |host| {
            assert!(host.kernel.network.sent.is_empty() || host.kernel.rows.contains_key(&VNI));
        });
        assert_eq!(steps(&host), ["port", "filter", "advertise"]);
        assert_eq!(host.served("web"), [0, 1]);
    }
}

#[test]
fn the_source_gives_way_when_another_holders_route_arrives() {
    let mut host = with_only_the_l3vni(1);
    host.run(seconds(8));
    host.kernel.conflicts.insert(VNI);
    let route = Prefix::host(SOURCE.ips().next().unwrap());
    host.handle(Input::Fabric(vec![FabricChange::Route(VNI, route)]));
    host.run(seconds(1));
    assert_eq!(host.source_state("blue"), SourceState::Conflict);
    assert!(host.kernel.rows.is_empty());
}

#[test]
fn adding_and_removing_the_l3vni_costs_bridged_backends_no_request() {
    let backends = vec![Backend::new(0, 2), Backend::behind_route(1, 3, 64)];
    let mut host = Host::running(1, backends, [pool("web", 0..2)]);
    assert_eq!(host.served("web"), [0]);
    for (l3vni, served) in [(Some(L3VNI), &[0, 1][..]), (None, &[0])] {
        host.configure([blue(l3vni)]);
        host.run_checking(seconds(10), |host| assert!(host.served("web").contains(&0)));
        assert_eq!(host.served("web"), served);
    }
}

#[test]
fn a_monitor_port_that_is_taken_out_of_its_bridge_is_back_before_any_result_expires() {
    let mut host = with_only_the_l3vni(1);
    host.run(seconds(8));
    (host.kernel.ports, host.kernel.rows) = Default::default();
    host.handle(Input::Fabric(vec![FabricChange::Devices(VNI)]));
    host.run_checking(seconds(10), |host| assert_eq!(host.served("web"), [0, 1]));
    assert_eq!(host.kernel.rows[&VNI], SOURCE);
}

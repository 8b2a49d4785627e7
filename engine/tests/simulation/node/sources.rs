//! A tenant's source, from nothing to advertised and back.

mod conflicts;
mod routed;

use std::sync::Arc;

use evpulse_engine::dataplane::{Command, FilterChange, FilterJob, SourceJob};
use evpulse_engine::message::ProberCommand;
use evpulse_engine::node::{Action, Input};
use evpulse_engine::{ConfigChange, FabricChange, Pool, SourceState, Vni};

use super::host::*;
use crate::network::{Network, SOURCE, VNI};

/// The steps of sources and of the filter, without repeats in a row.
fn steps(host: &Host) -> Vec<&'static str> {
    let steps = host.actions.iter().filter_map(|action| {
        let Action::Dataplane(command) = action else {
            return None;
        };
        Some(match command {
            Command::SourceJob(_, SourceJob::SetUpPort { .. }) => "port",
            Command::Prober(ProberCommand::AddressProbe(_)) => "ask",
            Command::Filter(FilterChange::PutSource(..)) => "filter",
            Command::SourceJob(_, SourceJob::Advertise { .. }) => "advertise",
            Command::Prober(ProberCommand::Suspend(_)) => "suspend",
            Command::SourceJob(_, SourceJob::Withdraw) => "withdraw",
            Command::SourceJob(_, SourceJob::Remove) => "remove",
            Command::Filter(FilterChange::RemoveSource(..)) => "unfilter",
            Command::FilterJob(FilterJob::Detach(_)) => "detach",
            _ => return None,
        })
    });
    let mut steps = Vec::from_iter(steps);
    steps.dedup();
    steps
}

#[test]
fn no_probe_goes_before_the_port_the_solicitation_the_filter_and_the_advertisement() {
    for seed in 0..20 {
        let mut host = Host::new(
            Network::new(seed, backends(2)),
            balancing_alone(),
            vec![put(pool("web", 0..2))],
        );
        host.run_checking(seconds(3), |host| {
            assert!(host.kernel.network.sent.is_empty() || host.kernel.rows.contains_key(&VNI));
        });
        assert_eq!(steps(&host), ["port", "ask", "filter", "advertise"]);
        assert_eq!(host.served("web"), [0, 1]);
    }
}

#[test]
fn a_tenant_whose_last_pool_goes_leaves_nothing_in_the_kernel() {
    let mut host = Host::running(1, backends(2), [pool("web", 0..2)]);
    host.configure([ConfigChange::RemovePool("web".into())]);
    host.run(seconds(1));
    let mut steps = steps(&host);
    assert!(steps.contains(&"detach"));
    steps.retain(|step| *step != "detach");
    assert_eq!(steps, ["suspend", "remove", "unfilter"]);
    assert!(host.kernel.rows.is_empty() && host.kernel.ports.is_empty());
    assert_eq!(host.source_state("blue"), SourceState::Idle);
}

#[test]
fn a_restart_adopts_the_source_and_asks_nobody() {
    let mut host = Host::running(1, backends(2), [pool("web", 0..2)]);
    host.restart();
    host.run_checking(seconds(10), |host| {
        assert_eq!(
            (host.kernel.rows.len(), host.served("web")),
            (1, vec![0, 1])
        );
    });
    assert_eq!(steps(&host), ["port", "filter", "advertise"]);
}

#[test]
fn a_source_that_another_host_holds_is_withdrawn_and_taken_again_once_it_is_free() {
    for seed in 0..20 {
        let mut host = Host::running(seed, backends(2), [pool("web", 0..2)]);
        host.set_conflict(VNI, true);
        let sent = host.kernel.network.sent.len();
        host.run(seconds(20));
        assert_eq!(host.source_state("blue"), SourceState::Conflict);
        assert!(host.kernel.rows.is_empty() && host.served("web").is_empty());
        assert_eq!(host.kernel.network.sent.len(), sent);
        host.set_conflict(VNI, false);
        host.run(seconds(8));
        assert_eq!(host.served("web"), [0, 1]);
    }
}

#[test]
fn rows_that_someone_removes_are_restored_before_any_result_expires() {
    let mut host = Host::running(1, backends(2), [pool("web", 0..2)]);
    host.kernel.rows.clear();
    host.handle(Input::Fabric(vec![FabricChange::Mac(VNI, SOURCE.mac)]));
    host.run_checking(seconds(10), |host| assert_eq!(host.served("web"), [0, 1]));
    assert_eq!(host.kernel.rows[&VNI], SOURCE);
}

#[test]
fn a_held_lock_and_a_tenant_in_conflict_cost_another_tenant_no_request() {
    let red = Vni::new(10200).unwrap();
    for seed in 0..20 {
        let mut host = Host::running(seed, backends(4), [pool("web", 0..4)]);
        let in_red = Pool {
            tenant: "red".into(),
            ..pool("db", 0..1)
        };
        host.set_conflict(red, true);
        host.configure([
            ConfigChange::PutTenant(Arc::new(tenant("red", red)), LISTING),
            put(in_red),
        ]);
        host.kernel.locked_until = host.now() + seconds(30);
        host.handle(Input::Fabric(vec![
            FabricChange::Underlay,
            FabricChange::Devices(VNI),
        ]));
        host.run_checking(seconds(40), |host| {
            assert_eq!(host.served("web"), [0, 1, 2, 3])
        });
        assert_eq!(host.source_state("red"), SourceState::Conflict);
    }
}

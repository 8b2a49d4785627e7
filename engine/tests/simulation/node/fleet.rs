//! Nodes that check pools together.

mod isolation;

use evpulse_engine::drains::DrainHolder;
use evpulse_engine::fleet::{Key, Meta, Record, Stored};
use evpulse_engine::{Application, CheckKind, DataCheck, TlsOptions};

use super::cluster::{Cluster, LEASE};
use super::host::*;
use crate::network::Listener;

const ALL: [u16; 4] = [0, 1, 2, 3];

fn cluster(seed: u64) -> Cluster {
    Cluster::new(seed, 5, 8, &[put(pool("web", ALL)), put(pool("db", 4..8))])
}

fn observers(cluster: &Cluster, pool: &str) -> Vec<usize> {
    let members = cluster.members.iter().enumerate().filter(|it| it.1.alive);
    let votes = members.filter(|it| it.1.host.node.pool(pool).is_some_and(|it| it.roles.vote));
    votes.map(|it| it.0).collect()
}

#[test]
fn three_of_five_hosts_check_a_pool_and_a_quiet_fleet_writes_nothing() {
    let mut cluster = cluster(1);
    assert_eq!(observers(&cluster, "web").len(), 3);
    let monitors: usize = cluster.hosts().map(|it| it.node.monitor_count()).sum();
    assert_eq!(monitors, 3 * 8);
    let writes = cluster.history().count();
    cluster.run_checking(seconds(20), |it| {
        assert_eq!(it.written("web").unwrap(), ALL)
    });
    assert_eq!(cluster.history().count(), writes);
}

#[test]
fn one_observer_is_outvoted_and_two_are_not() {
    let mut cluster = cluster(1);
    let observers = observers(&cluster, "web");
    for (observer, left) in observers.into_iter().zip([&ALL[..], &ALL[1..]]) {
        cluster.members[observer].host.kernel.network.backends[0].listener = Listener::Silent;
        cluster.run_checking(seconds(8), |it| {
            assert!(it.written("web").unwrap().ends_with(left))
        });
        assert_eq!(cluster.written("web").unwrap(), left);
    }
}

#[test]
fn a_drain_on_one_host_reaches_the_writer_and_writes_one_key() {
    let mut cluster = cluster(1);
    let writes = cluster.history().count();
    cluster.members[0].host.configure([drain("web", [3])]);
    cluster.run_checking(seconds(1), |_| {});
    assert_eq!(cluster.written("web").unwrap(), ALL[..3]);
    let written = Vec::from_iter(cluster.history().skip(writes));
    assert!(
        matches!(written[..], [Key::Drain(pool, _)] if **pool == *"web"),
        "{written:?}"
    );
}

#[test]
fn a_drain_of_the_fleet_enters_every_hosts_own_view_and_is_told_apart_from_a_hosts() {
    let mut cluster = cluster(1);
    let backend = pool("web", ALL).backends[3].address();
    cluster.members[0].host.configure([drain("web", [3])]);
    let key = Key::fleet_drain("web".into());
    let record = Stored {
        meta: Meta::default(),
        record: Some(Record::Drain([backend].into())),
        bytes: 100,
        warning: None,
    };
    let hv1 = DrainHolder::Host("hv1".into());
    for (stored, holders) in [
        (Some(record), vec![DrainHolder::Fleet, hv1.clone()]),
        (None, vec![hv1]),
    ] {
        let is_everywhere = stored.is_some();
        cluster.set(key.clone(), stored);
        cluster.run_checking(seconds(1), |_| {});
        for index in observers(&cluster, "web").into_iter().filter(|&it| it > 0) {
            let node = &cluster.members[index].host.node;
            let view = node.pool_view(node.pool("web").unwrap(), cluster.now());
            assert_eq!(view.unwrap().backends[3].drained, is_everywhere);
        }
        for host in cluster.hosts() {
            assert_eq!(host.node.drain_holders("web", backend), holders);
        }
    }
}

#[test]
fn any_two_hosts_may_die_in_turn_and_no_backend_is_taken_out() {
    for seed in 0..10 {
        let (mut cluster, mut random) = (cluster(seed), fastrand::Rng::with_seed(seed));
        // The first host has the pools in its config, and they would go with it.
        let mut victims = vec![1, 2, 3, 4];
        random.shuffle(&mut victims);
        for victim in victims.into_iter().take(2) {
            cluster.run_checking(seconds(random.u64(..3)), |_| {});
            cluster.members[victim].alive = false;
            cluster.run_checking(3 * LEASE, |it| {
                assert!(it.written("web").is_none_or(|it| it == ALL), "seed {seed}")
            });
            assert!(cluster.writer().is_some_and(|it| cluster.members[it].alive));
            assert_eq!(observers(&cluster, "web").len(), 3);
        }
    }
}

#[test]
fn a_new_definition_keeps_the_backends_that_stay_in_service() {
    let mut cluster = cluster(1);
    cluster.members[0].host.configure([put(pool("web", 1..6))]);
    cluster.run_checking(seconds(10), |it| {
        let written = it.written("web").unwrap();
        assert!(
            [1, 2, 3].iter().all(|it| written.contains(it)),
            "{written:?}"
        );
    });
    assert_eq!(cluster.written("web").unwrap(), [1, 2, 3, 4, 5]);
}

#[test]
fn a_restart_keeps_the_import_of_a_pool_that_it_cannot_read_until_that_is_deleted() {
    let (mut cluster, key) = (cluster(1), Key::Pool("new".into()));
    let unreadable = Stored {
        meta: Meta::default(),
        record: None,
        bytes: 100,
        warning: Some("it has version 2".into()),
    };
    cluster.set(key.clone(), Some(unreadable));
    cluster.run_checking(seconds(1), |_| {});
    cluster.members[1].host.restart();
    cluster.run_checking(seconds(2), |_| {});
    assert!(cluster.members[1].kept_imports.contains("new"));
    cluster.set(key, None);
    cluster.run_checking(seconds(1), |_| {});
    assert!(!cluster.members[1].kept_imports.contains("new"));
}

#[test]
fn a_pool_goes_to_the_hosts_that_gain_its_tls_section_and_has_a_warning_until_one_does() {
    let mut secured = pool("web", ALL);
    secured.checks[0].kind = CheckKind::from(DataCheck {
        tls: Some(TlsOptions {
            profile: Some("internal".into()),
            server_name: None,
        }),
        ..DataCheck::plain(Application::Handshake)
    });
    let mut cluster = Cluster::new(1, 5, 8, &[put(secured)]);
    let warnings = |cluster: &Cluster| {
        let view = cluster.members[4].host.node.fleet().unwrap();
        view.status().warnings.join("\n")
    };
    assert_eq!(observers(&cluster, "web"), [0; 0]);
    assert!(warnings(&cluster).contains("has tls checks and the section [tls.internal]"));
    for member in [1, 3] {
        (cluster.members[member].host).reload(|it| it.tls_sections = vec!["internal".into()]);
    }
    cluster.run_checking(seconds(1), |_| {});
    assert_eq!(observers(&cluster, "web"), [1, 3]);
    assert_eq!(warnings(&cluster), "");
}

//! The decisions in virtual time, and the writer's role against a socket that records requests.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::mpsc;

use evpulse_engine::Reason::{
    self, Disabled, NoRoute, PathChanged, Pending, Refused, SourceNotReady, Stale, Timeout,
};
use evpulse_engine::output::{PoolState, PoolUpdate};
use evpulse_engine::{Labels, Policy};
use serde_json::{Value, json};

use super::status::{Level, Object, Status, Wanted};
use super::statuses::StatusChanges;
use super::*;
use crate::Changes;
use crate::testing::{MAX_AGE, Script, at, host, pool, put, real_clock};

const LINKED: &str = "octavia_pool=p,octavia_listener=l,octavia_loadbalancer=b";

fn labels(text: &str) -> Labels {
    let pairs = text.split(',').filter_map(|pair| pair.split_once('='));
    pairs.map(|(key, id)| (key.into(), id.into())).collect()
}

/// Pools with these labels and as many backends as reasons. The members are `m1` and up.
fn scripts(pools: &[(&str, &[Reason])], when_stale: Policy) -> Vec<Script> {
    let mut numbers = 1..;
    let script = |(name, (text, reasons)): (usize, &(&str, &[Reason]))| {
        let mut pool = pool(&name.to_string(), reasons.len() as u16);
        for (backend, number) in pool.backends.iter_mut().zip(&mut numbers) {
            backend.labels = Some(labels(&format!("octavia_member=m{number}")).into());
        }
        (pool.labels, pool.when_stale) = (labels(text), when_stale);
        Script::of(pool)
    };
    pools.iter().enumerate().map(script).collect()
}

fn states(pools: &[(&str, &[Reason])], when_stale: Policy, now: u64) -> Vec<PoolState> {
    let scripts = scripts(pools, when_stale).into_iter().zip(pools);
    scripts
        .map(|(mut script, it)| script.select(it.1, now))
        .collect()
}

/// Statuses that follow pools.
#[derive(Default)]
struct Rig {
    pools: Pools,
    statuses: Statuses,
}

impl Rig {
    fn put(&mut self, states: Vec<PoolState>, now: u64) -> StatusChanges {
        let changes = put(&mut self.pools, states, now);
        self.statuses.update(&changes.changed, &self.pools, at(now))
    }
}

/// The statuses from members to load balancers, with `-` for one that is left as it is.
fn words(changes: StatusChanges) -> String {
    let word = |status| json!(status).as_str().unwrap_or("-").to_owned();
    Vec::from_iter(changes.wanted.values().map(word)).join(" ")
}

#[test]
fn statuses_roll_up_as_in_the_ovn_provider() {
    let second = "octavia_pool=q,octavia_listener=m,octavia_loadbalancer=b";
    let unheard = "octavia_pool=q,octavia_loadbalancer=b";
    let check = |pools: &[(&str, &[Reason])], wanted: &str| {
        // Pools that come one by one give the same statuses as all at once.
        let (mut rig, mut one_by_one) = (Rig::default(), StatusChanges::default());
        for state in states(pools, Policy::Reject, 0) {
            one_by_one.wanted.extend(rig.put(vec![state], 0).wanted);
        }
        assert_eq!(words(one_by_one), wanted);
        assert_eq!(
            words(Rig::default().put(states(pools, Policy::Reject, 0), 0)),
            wanted
        );
    };
    check(
        &[(LINKED, &[Disabled, Refused])],
        "OFFLINE ERROR DEGRADED DEGRADED DEGRADED",
    );
    check(
        &[(LINKED, &[Reason::Ok]), (LINKED, &[NoRoute])],
        "ONLINE ERROR DEGRADED DEGRADED DEGRADED",
    );
    check(
        &[(LINKED, &[Reason::Ok]), (second, &[Timeout])],
        "ONLINE ERROR ONLINE ERROR ONLINE ERROR ERROR",
    );
    check(
        &[(LINKED, &[Reason::Ok]), (unheard, &[Timeout])],
        "ONLINE ERROR ONLINE ERROR ONLINE ONLINE",
    );
    check(&[(LINKED, &[])], "OFFLINE ONLINE ONLINE");
    check(
        &[(LINKED, &[]), (unheard, &[Reason::Ok])],
        "ONLINE ONLINE ONLINE ONLINE ONLINE",
    );
    check(&[("octavia_listener=l", &[Refused])], "ERROR ERROR");
}

#[test]
fn a_healthy_backup_is_online_while_it_is_idle() {
    let linked = scripts(&[(LINKED, &[Pending; 2])], Policy::Reject).remove(0);
    let mut pool = evpulse_engine::Pool::clone(linked.0.pool());
    pool.backends[1].backup = true;
    let state = Script::of(pool).select(&[Reason::Ok; 2], 0);
    assert_eq!(state.selection.served(at(0)).len(), 1);
    let statuses = words(Rig::default().put(vec![state], 0));
    assert_eq!(statuses, "ONLINE ONLINE ONLINE ONLINE ONLINE");
}

#[test]
fn a_status_outlasts_its_verdict_by_max_age_at_most() {
    let (mut rig, mut script) = (
        Rig::default(),
        scripts(&[(LINKED, &[Pending; 2])], Policy::Reject),
    );
    let mut check = |reasons: &[Reason], now, wanted: &str| {
        assert_eq!(
            words(rig.put(vec![script[0].select(reasons, now)], now)),
            wanted
        );
    };
    check(&[Pending, Pending], 0, "- - - - -");
    check(&[Refused, Pending], 1, "ERROR - - - -");
    let degraded = "ERROR ONLINE DEGRADED DEGRADED DEGRADED";
    check(&[Refused, Reason::Ok], 2, degraded);
    check(&[Refused, PathChanged], 10, degraded);
    check(&[Refused, SourceNotReady], 9 + MAX_AGE, degraded);
    let failed = "ERROR ERROR ERROR ERROR ERROR";
    check(&[Refused, SourceNotReady], 10 + MAX_AGE, failed);
    check(&[Refused, Reason::Ok], 20, degraded);
    check(&[Refused, Stale], 21, failed);
}

#[test]
fn a_member_that_is_served_with_no_result_is_not_online() {
    let statuses = words(Rig::default().put(states(&[(LINKED, &[Stale])], Policy::All, 0), 0));
    assert_eq!(statuses, "NO_MONITOR ONLINE ONLINE ONLINE");
}

#[test]
fn labels_that_cannot_be_used_are_named() {
    let labels = "octavia_load_balancer=b,octavia_pool=my pool,team=x";
    let states = states(&[(labels, &[Reason::Ok])], Policy::Reject, 0);
    let warnings: Vec<_> = status::unusable_labels(&states[0].pool).collect();
    assert_eq!(warnings.len(), 2, "{warnings:?}");
    assert!(warnings[0].contains("octavia_load_balancer is ignored"));
    assert!(warnings[1].contains("\"my pool\" is not an id"));
    assert_eq!(Rig::default().put(states, 0).wanted.len(), 1);
}

#[test]
fn a_change_concerns_only_the_objects_of_its_load_balancer() {
    let pools: [(_, &[_]); 2] = [(LINKED, &[Reason::Ok]), ("octavia_pool=q", &[Reason::Ok])];
    let (mut rig, mut states) = (Rig::default(), states(&pools, Policy::Reject, 0));
    assert_eq!(rig.put(states.clone(), 0).wanted.len(), 6);
    assert_eq!(rig.put(states.split_off(1), 0).wanted.len(), 2);
    let mut changes = Changes::default();
    (rig.pools).apply(PoolUpdate::Remove("1".into()), &mut changes, at(0));
    let changes = rig.statuses.update(&changes.changed, &rig.pools, at(0));
    assert_eq!((changes.wanted.len(), changes.released.len()), (0, 2));
}

fn members(statuses: &[Status]) -> StatusChanges {
    let level = Level::Member;
    let id = |number| format!("{number:04}").into();
    let member = |(n, &status)| (Object { level, id: id(n) }, Some(status));
    let wanted: Wanted = statuses.iter().enumerate().map(member).collect();
    let released = Vec::new();
    StatusChanges { wanted, released }
}

#[test]
fn changes_go_first_and_then_failures() {
    let (mut sent, mut statuses) = (SentStatuses::new(true), [Status::Online; 3 * sent::BATCH]);
    statuses[..=sent::BATCH].fill(Status::Error);
    sent.want(members(&statuses));
    statuses[0] = Status::Draining;
    sent.want(members(&statuses));
    let batch = sent.next_unsent();
    let count = |status| batch.iter().filter(|update| update.1 == status).count();
    let counts = [Status::Draining, Status::Error].map(count);
    assert_eq!(counts, [1, sent::BATCH - 1]);
}

#[test]
fn parents_are_in_the_first_request_however_many_members_change() {
    let pools = [(LINKED, &[Stale; 2 * sent::BATCH][..])];
    let mut sent = SentStatuses::new(false);
    sent.want(Rig::default().put(states(&pools, Policy::Reject, 0), 0));
    let batch = sent.next_unsent();
    let parents = batch.iter().filter(|(it, _)| it.level != Level::Member);
    assert_eq!(parents.count(), 3);
}

#[test]
fn what_a_late_request_may_overwrite_is_sent_twice() {
    let resend = Duration::from_secs(60);
    let settle = |sent: &mut SentStatuses, now| {
        let due = [sent.next_unsent(), sent.next_repeats(resend, at(now))].concat();
        sent.acknowledged(&due, true, at(now));
        due.len()
    };
    let mut sent = SentStatuses::new(true);
    sent.want(members(&[Status::Online]));
    let counts = [0, 9, 10, 69, 70].map(|now| settle(&mut sent, now));
    assert_eq!(counts, [1, 0, 1, 0, 1]);

    // The request for ERROR got no answer, so Octavia may have either.
    sent.want(members(&[Status::Error]));
    sent.failed(&sent.next_unsent());
    sent.want(members(&[Status::Online]));
    let counts = [71, 80, 81, 100].map(|now| settle(&mut sent, now));
    assert_eq!(counts, [1, 0, 1, 0]);
}

/// Accepts every request at `socket`, and tells of each before it answers.
fn record(socket: &Path) -> mpsc::Receiver<Value> {
    let listener = UnixListener::bind(socket).unwrap();
    let (tell, requests) = mpsc::channel();
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let (mut stream, mut length) = (BufReader::new(stream.unwrap()), String::new());
            stream.read_line(&mut length).unwrap();
            let body = stream.by_ref().take(length.trim().parse().unwrap());
            tell.send(serde_json::from_reader(body).unwrap()).unwrap();
            let answer = b"20\n{\"status_code\": 200}";
            stream.get_mut().write_all(answer).unwrap();
        }
    });
    requests
}

/// Gives `output` pools whose leases outlast the test.
fn reconcile(
    output: &mut Octavia,
    (socket, role): (&Path, WriterRole),
    pools: &mut Pools,
    new: &[(&str, &[Reason])],
) -> Result<Progress> {
    let changes = &put(pools, states(new, Policy::Reject, 3600), 0);
    let host = &host(&format!("output.octavia.socket = {socket:?}"));
    output.reconcile(Desired {
        host,
        pools,
        changes,
        role,
    })
}

#[test]
fn only_the_current_writer_writes_and_a_new_term_sends_all_again() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("status.sock");
    let (requests, mut output) = (record(&socket), Octavia::new(real_clock));
    let mut pools = Pools::default();
    put(
        &mut pools,
        states(&[("octavia_pool=p", &[Refused])], Policy::Reject, 3600),
        0,
    );
    let mut sent_under = |role| {
        reconcile(&mut output, (&socket, role), &mut pools, &[]).unwrap();
        requests.try_iter().collect::<Vec<_>>()
    };
    let writer = |term, until| WriterRole::Writer { term, until };
    let (past, future) = (real_clock(), real_clock() + Duration::from_secs(3600));
    let all = [json!({
        "members": [{ "id": "m1", "operating_status": "ERROR" }],
        "pools": [{ "id": "p", "operating_status": "ERROR" }],
    })];
    assert!(sent_under(WriterRole::Standby).is_empty());
    assert!(sent_under(writer(1, past)).is_empty());
    assert_eq!(sent_under(writer(1, future)), all);
    assert!(sent_under(writer(1, future)).is_empty());
    assert_eq!(sent_under(writer(3, future)), all);
    output.remove().unwrap();
    assert_eq!(requests.try_iter().count(), 0);

    // A term that ends while connecting still owes the agent a request.
    let updates = Vec::from_iter(
        members(&[Status::Error])
            .wanted
            .into_keys()
            .zip([Status::Error]),
    );
    let outcome = agent::send(&socket, &updates, || false).unwrap();
    assert_eq!(outcome, AgentAnswer::Withheld);
    assert_eq!(requests.try_iter().collect::<Vec<_>>(), [json!({})]);
}

#[test]
fn a_change_is_tried_at_once_after_a_failure() {
    let folder = tempfile::tempdir().unwrap();
    let (socket, mut output) = (folder.path().join("status.sock"), Octavia::new(real_clock));
    let mut pools = Pools::default();
    let mut change = |it| {
        reconcile(
            &mut output,
            (&socket, WriterRole::Alone),
            &mut pools,
            &[("", &[it])],
        )
    };
    assert!(change(Reason::Ok).is_err());
    let requests = record(&socket);
    change(Stale).unwrap();
    let sent = json!({ "members": [{ "id": "m1", "operating_status": "ERROR" }] });
    assert_eq!(requests.try_iter().collect::<Vec<_>>(), [sent]);
}

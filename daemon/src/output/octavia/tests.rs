//! The decisions in virtual time, and the mandate against a socket that records requests.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::mpsc;

use evpulse_engine::Reason::{
    self, Disabled, NoRoute, PathChanged, Pending, Refused, SourceNotReady, Stale, Timeout,
    Unmonitored,
};
use evpulse_engine::selection::{Member, Rules, Selector, Target};
use serde_json::{Value, json};

use super::status::{Level, Object, Status};
use super::*;
use crate::config::{Document, Draft};

const MAX_AGE: u64 = 5;
const LINKED: &str = "octavia_pool = 'p', octavia_listener = 'l', octavia_loadbalancer = 'b'";

fn at(seconds: u64) -> Time {
    Time::ZERO + Duration::from_secs(seconds)
}

/// Takes each pool's labels and reasons. The members are `m1` and up, and results last for ever.
fn snapshot(socket: &Path, keys: &str, pools: &[(&str, &[Reason])]) -> Snapshot {
    let mut text = format!(
        "[output.octavia]\nsocket = {socket:?}\n[[tenant]]\nname = 't'\nvni = 1\n\
         source_mac = '02:00:00:00:00:01'\nsource_ips = ['198.18.0.250']\n"
    );
    let mut numbers = 1..;
    for (name, (labels, reasons)) in pools.iter().enumerate() {
        let backends = numbers.by_ref().take(reasons.len());
        let backends = backends
            .map(|n| format!("{{ address = '198.18.0.1:{n}', labels.octavia_member = 'm{n}' }}"));
        let backends = backends.collect::<Vec<_>>().join(",");
        text += &format!(
            "[[pool]]\nname = '{name}'\ntenant = 't'\nbackends = [{backends}]\n\
             labels = {{ {labels} }}\n{keys}\n"
        );
    }
    let config = Draft::config_of(&Document::new("test", text.into()).unwrap()).unwrap();
    let select = |(pool, (_, reasons)): (&config::Pool, &(&str, &[Reason]))| {
        let member = |(backend, &reason): (&config::Backend, _)| Member {
            target: Target {
                address: backend.address,
                weight: 1,
            },
            reason,
            drained: false,
            selected: matches!(reason, Reason::Ok | Unmonitored),
            expires: None,
        };
        let members: Vec<_> = pool.backends.iter().zip(*reasons).map(member).collect();
        let rules = Rules {
            when_empty: pool.when_empty,
            when_stale: pool.when_stale,
            horizon: None,
            cut_off: Time::ZERO,
        };
        let mut selector = Selector::new(&[]);
        let targets = members.iter().map(|member| member.target).collect();
        selector.select(&members, &targets, rules);
        selector.selection()
    };
    Snapshot {
        pools: config.pools.iter().zip(pools).map(select).collect(),
        config: Arc::new(config),
        mandate: Mandate::Alone,
    }
}

/// The statuses from members to load balancers, with `-` for one that is left as it is.
fn judged(judge: &mut Judge, keys: &str, pools: &[(&str, &[Reason])], now: u64) -> String {
    let snapshot = snapshot(Path::new("/unused"), keys, pools);
    let word = |status| json!(status).as_str().unwrap_or("-").to_owned();
    let words: Vec<_> = judge.judge(&snapshot, at(now)).values().map(word).collect();
    words.join(" ")
}

#[test]
fn statuses_roll_up_as_in_the_ovn_provider() {
    let second = "octavia_pool = 'q', octavia_listener = 'm', octavia_loadbalancer = 'b'";
    let unheard = "octavia_pool = 'q', octavia_loadbalancer = 'b'";
    let check = |pools: &[(&str, &[Reason])], wanted: &str| {
        assert_eq!(judged(&mut Judge::default(), "", pools, 0), wanted);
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
    check(&[("octavia_listener = 'l'", &[Refused])], "ERROR ERROR");
}

#[test]
fn a_status_outlasts_its_verdict_by_max_age_at_most() {
    let judge = &mut Judge::default();
    let mut check = |reasons: &[Reason], now, wanted: &str| {
        assert_eq!(judged(judge, "", &[(LINKED, reasons)], now), wanted);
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
    let (keys, pools) = ("when_stale = 'all'", [(LINKED, &[Stale][..])]);
    let statuses = judged(&mut Judge::default(), keys, &pools, 0);
    assert_eq!(statuses, "NO_MONITOR ONLINE ONLINE ONLINE");
}

#[test]
fn labels_that_cannot_be_used_are_named() {
    let labels = "octavia_load_balancer = 'b', octavia_pool = 'my pool', team = 'x'";
    let snapshot = snapshot(Path::new("/unused"), "", &[(labels, &[Reason::Ok])]);
    let warnings: Vec<_> = status::unusable_labels(&snapshot.config.pools[0]).collect();
    assert_eq!(warnings.len(), 2, "{warnings:?}");
    assert!(warnings[0].contains("octavia_load_balancer is ignored"));
    assert!(warnings[1].contains("\"my pool\" is not an id"));
    assert_eq!(Judge::default().judge(&snapshot, at(0)).len(), 1);
}

fn members(statuses: &[Status]) -> Wanted {
    let level = Level::Member;
    let id = |number| format!("{number:04}");
    let member = |(n, &status)| (Object { level, id: id(n) }, Some(status));
    statuses.iter().enumerate().map(member).collect()
}

#[test]
fn changes_go_first_and_then_failures() {
    let (mut ledger, mut statuses) = (Ledger::new(true), [Status::Online; 3 * ledger::BATCH]);
    statuses[..=ledger::BATCH].fill(Status::Error);
    ledger.want(&members(&statuses));
    statuses[0] = Status::Draining;
    ledger.want(&members(&statuses));
    let batch = ledger.next_owed();
    let count = |status| batch.iter().filter(|update| update.1 == status).count();
    let counts = [Status::Draining, Status::Error].map(count);
    assert_eq!(counts, [1, ledger::BATCH - 1]);
}

#[test]
fn parents_are_in_the_first_request_however_many_members_change() {
    let pools = [(LINKED, &[Stale; 2 * ledger::BATCH][..])];
    let snapshot = snapshot(Path::new("/unused"), "", &pools);
    let mut ledger = Ledger::new(false);
    ledger.want(Judge::default().judge(&snapshot, at(0)));
    let batch = ledger.next_owed();
    let parents = batch.iter().filter(|(it, _)| it.level != Level::Member);
    assert_eq!(parents.count(), 3);
}

#[test]
fn what_a_late_request_may_overwrite_is_sent_twice() {
    let resend = Duration::from_secs(60);
    let settle = |ledger: &mut Ledger, now| {
        let due = [ledger.next_owed(), ledger.next_repeats(resend, at(now))].concat();
        ledger.acknowledged(&due, true, at(now));
        due.len()
    };
    let mut ledger = Ledger::new(true);
    ledger.want(&members(&[Status::Online]));
    let sent = [0, 9, 10, 69, 70].map(|now| settle(&mut ledger, now));
    assert_eq!(sent, [1, 0, 1, 0, 1]);

    // The request for ERROR got no answer, so Octavia may have either.
    ledger.want(&members(&[Status::Error]));
    ledger.failed(&ledger.next_owed());
    ledger.want(&members(&[Status::Online]));
    let sent = [71, 80, 81, 100].map(|now| settle(&mut ledger, now));
    assert_eq!(sent, [1, 0, 1, 0]);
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

#[test]
fn only_a_current_mandate_writes_and_a_new_term_sends_all_again() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("status.sock");
    let (requests, mut output) = (record(&socket), Octavia::default());
    let mut snapshot = snapshot(&socket, "", &[("octavia_pool = 'p'", &[Refused])]);
    let mut sent_under = |mandate| {
        snapshot.mandate = mandate;
        output.reconcile(&snapshot).unwrap();
        requests.try_iter().collect::<Vec<_>>()
    };
    let writer = |term, until| Mandate::Writer { term, until };
    let (past, future) = (clock::now(), clock::now() + Duration::from_secs(3600));
    let all = [json!({
        "members": [{ "id": "m1", "operating_status": "ERROR" }],
        "pools": [{ "id": "p", "operating_status": "ERROR" }],
    })];
    assert!(sent_under(Mandate::Standby).is_empty());
    assert!(sent_under(writer(1, past)).is_empty());
    assert_eq!(sent_under(writer(1, future)), all);
    assert!(sent_under(writer(1, future)).is_empty());
    assert_eq!(sent_under(writer(3, future)), all);
    output.remove().unwrap();
    assert_eq!(requests.try_iter().count(), 0);

    // A mandate that ends while connecting still owes the agent a request.
    let updates = Vec::from_iter(members(&[Status::Error]).into_keys().zip([Status::Error]));
    let outcome = agent::send(&socket, &updates, || false).unwrap();
    assert_eq!(outcome, Outcome::Withheld);
    assert_eq!(requests.try_iter().collect::<Vec<_>>(), [json!({})]);
}

#[test]
fn a_change_is_tried_at_once_after_a_failure() {
    let folder = tempfile::tempdir().unwrap();
    let (socket, mut output) = (folder.path().join("status.sock"), Octavia::default());
    let [healthy, last] = [Reason::Ok, Stale].map(|it| snapshot(&socket, "", &[("", &[it])]));
    assert!(output.reconcile(&healthy).is_err());
    let requests = record(&socket);
    output.reconcile(&last).unwrap();
    let sent = json!({ "members": [{ "id": "m1", "operating_status": "ERROR" }] });
    assert_eq!(requests.try_iter().collect::<Vec<_>>(), [sent]);
}

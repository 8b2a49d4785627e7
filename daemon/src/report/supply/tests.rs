//! Shortages, from selections that the engine has made.

use std::sync::Arc;
use std::time::Duration;

use evpulse_engine::MinHealthy;
use evpulse_engine::selection::{MemberResult, Selector, Timing};

use super::*;

const V4: &str = "203.0.113.10:80";
const V6: &str = "[2001:db8::10]:80";

/// Each word is a backend: `up`, `down`, `drained`, `disabled`, `doubted`, `stale` or `pending`, with `6` after
/// it for IPv6, or `+` for a backup.
fn selected(backends: &str, frontends: &[&str], edit: impl Fn(&mut Pool)) -> (Pool, Selection) {
    let now = Time::default();
    let words = || backends.split_whitespace();
    let addresses = words()
        .zip(1..)
        .map(|(word, id)| match word.ends_with('6') {
            true => format!("[2001:db8:100::{id}]:80").parse().unwrap(),
            false => format!("198.18.0.{id}:80").parse().unwrap(),
        });
    let mut pool = Pool::new("web".into(), "blue".into(), addresses);
    pool.frontends = frontends.iter().map(|it| it.parse().unwrap()).collect();
    let results = words().zip(&mut pool.backends).map(|(word, backend)| {
        backend.backup = word.ends_with('+');
        let word = word.trim_end_matches(['6', '+']);
        backend.enabled = word != "disabled";
        let reason = match word {
            "up" | "drained" => Reason::Ok,
            "down" => Reason::Refused,
            "doubted" => Reason::NoRoute,
            _ => serde_json::from_value(word.into()).unwrap(),
        };
        MemberResult {
            reason,
            expires: (reason.state() != State::Unknown).then(|| now + Duration::from_secs(5)),
            check: None,
            is_doubted: word == "doubted",
            drained: word == "drained",
        }
    });
    let results = Vec::from_iter(results);
    edit(&mut pool);
    let mut selector = Selector::new(Arc::new(pool.clone()), now);
    let timing = Timing {
        cut_off: now,
        waits_from: now,
        horizon: Some(now + Duration::from_secs(5)),
    };
    selector.select(&results, timing);
    (pool, selector.selection())
}

fn said((pool, selection): &(Pool, Selection), crosses_families: bool, seconds: u64) -> String {
    let now = Time::default() + Duration::from_secs(seconds);
    let shortages = Supply::count(pool, selection, crosses_families, |_| false, now).shortages();
    for it in &shortages {
        let says_so = match pool.announce {
            true => it.problem.contains(", so this host serves no new "),
            false => it.problem.ends_with("refused"),
        };
        assert_eq!(it.refuses, says_so, "{it:?}");
    }
    let lines = shortages
        .iter()
        .map(|it| format!("{}: {}", it.cause, it.problem));
    Vec::from_iter(lines).join("; ")
}

#[test]
fn every_cause_of_refusal_is_named() {
    for (backends, expected) in [
        ("down down", "down: 0 of 2 backends are up"),
        (
            "down drained",
            "down: 0 of 1 backend is up (1 more drained)",
        ),
        ("drained drained", "drained: every backend is drained"),
        (
            "drained disabled",
            "drained: every backend is drained or disabled",
        ),
        ("disabled", "disabled: every backend is disabled"),
        (
            "down pending up+",
            "pending: there is no verdict yet for 1 backend",
        ),
        (
            "doubted up+",
            "stale: no backup replaces 1 backend with no route while this host may be the one that has lost BGP",
        ),
        ("", "no-backend: it lists no backend"),
        (
            "stale down",
            "stale: there is no current result for 1 backend",
        ),
        (
            "pending pending",
            "pending: there is no verdict yet for 2 backends",
        ),
    ] {
        for frontends in [&[V4][..], &[]] {
            assert_eq!(
                said(&selected(backends, frontends, |_| {}), false, 0),
                format!("{expected}, so new connections are refused")
            );
        }
    }
}

#[test]
fn too_few_are_refused_or_served_by_the_policy() {
    let with = |backends, when_empty| {
        let edit = |pool: &mut Pool| {
            (pool.min_healthy, pool.when_empty) = (MinHealthy::Percent(50), when_empty);
        };
        said(&selected(backends, &[V4], edit), false, 0)
    };
    let few = "too-few: 1 of 3 backends is up and min_healthy asks for 2, so";
    assert_eq!(
        with("up down down", Policy::Reject),
        format!("{few} new connections are refused")
    );
    assert_eq!(
        with("up down down", Policy::All),
        format!("{few} when_empty sends new connections to 3 backends")
    );
    assert_eq!(with("up up down", Policy::Reject), "");
    assert_eq!(with("up down down up+", Policy::Reject), "");
}

#[test]
fn a_family_counts_only_if_it_takes_connections() {
    let with = |backends, frontends| said(&selected(backends, frontends, |_| {}), false, 0);
    let refused = "so new IPv6 connections are refused";
    assert_eq!(with("up down6", &[V4]), "");
    assert_eq!(
        with("up down6", &[V4, V6]),
        format!("down: 0 of 1 IPv6 backend is up, {refused}")
    );
    assert_eq!(with("up down6", &[]), with("up down6", &[V4, V6]));
    assert_eq!(
        with("up", &[V6]),
        format!("no-backend: it lists no IPv6 backend, {refused}")
    );
}

#[test]
fn haproxy_refuses_only_when_both_families_are_empty() {
    let with = |backends| said(&selected(backends, &[V6], |_| {}), true, 0);
    assert_eq!(with("up"), "");
    assert!(with("up down6").ends_with("so the other family takes all new connections"));
    assert_eq!(with("down down6").matches("are refused").count(), 2);
}

#[test]
fn an_announced_pool_is_not_said_to_refuse_what_another_host_may_serve() {
    let announced = selected("up down6", &[V4, V6], |pool| pool.announce = true);
    assert!(said(&announced, false, 0).ends_with("so this host serves no new IPv6 connections"));
}

#[test]
fn a_lease_that_has_ended_is_a_shortage() {
    let with = |when_stale| selected("up up", &[V4], |pool| pool.when_stale = when_stale);
    let stale = "stale: there is no current result for 2 backends, so";
    assert_eq!(said(&with(Policy::Reject), false, 4), "");
    assert_eq!(
        said(&with(Policy::Reject), false, 6),
        format!("{stale} new connections are refused")
    );
    assert_eq!(
        said(&with(Policy::Last), false, 6),
        format!("{stale} when_stale sends new connections to 2 backends")
    );
}

#[test]
fn a_backup_counts_as_serving_only_while_it_does() {
    for (backends, expected) in [("up up+", false), ("down up+", true)] {
        let (pool, selection) = selected(backends, &[V4], |_| {});
        let supply = Supply::count(&pool, &selection, false, |_| false, Time::default());
        assert_eq!(supply.serves_backups(), expected);
        assert_eq!(supply.serving(pool.frontends[0].ip()), 1);
    }
}

#[test]
fn a_split_vote_is_not_called_a_missing_result() {
    let (pool, selection) = selected("stale up+", &[V4], |_| {});
    let supply = Supply::count(&pool, &selection, false, |it| it == 0, Time::default());
    let shortage = supply.shortages().remove(0);
    assert_eq!(
        shortage.problem,
        "the fleet's vote on 1 backend is split, so new connections are refused"
    );
    let remedy = crate::report::frontend::remedy(shortage.cause, &supply.families[0], &pool);
    assert!(remedy.contains("each observer's vote"), "{remedy}");
}

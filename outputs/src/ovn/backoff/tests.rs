use std::ops::Range;

use super::*;
use crate::ovn::row::{OFFLINE, ONLINE};
use crate::testing::at;

/// Finds the row's status cleared, and writes `wanted` if it may.
fn put_right(backoff: &mut Backoff, row: &str, wanted: &'static str, now: u64) -> bool {
    let may_write = backoff.may_write(&row.into(), "", wanted, at(now));
    if may_write {
        backoff.on_written(&row.into(), wanted, at(now));
    }
    may_write
}

/// The seconds in which `rows` are written, while each write is undone at once.
fn contest(backoff: &mut Backoff, rows: &[&str], seconds: Range<u64>) -> Vec<u64> {
    let mut writes = Vec::new();
    for now in seconds {
        backoff.poll(at(now));
        for row in rows {
            while put_right(backoff, row, ONLINE, now) {
                writes.push(now);
            }
        }
    }
    writes
}

#[test]
fn a_status_that_never_holds_is_written_ever_less_often() {
    let writes = contest(&mut Backoff::default(), &["a"], 0..100);
    assert_eq!(writes, [0, 0, 0, 0, 1, 3, 7, 15, 31, 61, 91]);
}

#[test]
fn changes_that_come_singly_are_each_put_back_at_once() {
    let mut backoff = Backoff::default();
    for now in (0..100).step_by(5) {
        backoff.poll(at(now));
        assert!(put_right(&mut backoff, "a", ONLINE, now));
    }
    assert!(backoff.contested().is_empty());
}

#[test]
fn a_backend_that_flaps_is_not_contested_though_each_verdict_is_undone_once() {
    let mut backoff = Backoff::default();
    for status in [ONLINE, ONLINE, OFFLINE, OFFLINE].repeat(10) {
        assert!(put_right(&mut backoff, "a", status, 0));
    }
}

#[test]
fn a_new_verdict_waits_for_nothing() {
    let mut backoff = Backoff::default();
    contest(&mut backoff, &["a"], 0..40);
    assert!(put_right(&mut backoff, "other", ONLINE, 40));
    assert!(put_right(&mut backoff, "a", OFFLINE, 40));
    assert!(!put_right(&mut backoff, "a", OFFLINE, 40));
}

#[test]
fn rows_that_are_contested_from_different_times_are_written_together() {
    let mut backoff = Backoff::default();
    contest(&mut backoff, &["a"], 0..40);
    let writes = contest(&mut backoff, &["a", "b"], 40..100);
    assert_eq!(writes, [40, 40, 40, 40, 61, 61, 91, 91]);
}

#[test]
fn it_ends_when_a_status_has_held() {
    let mut backoff = Backoff::default();
    contest(&mut backoff, &["a"], 0..40);
    assert_eq!(backoff.poll(at(61)), ["a".into()]);
    assert!(put_right(&mut backoff, "a", ONLINE, 61));
    backoff.poll(at(65));
    assert_eq!(backoff.contested().len(), 1);
    assert_eq!(contest(&mut backoff, &["a"], 66..68), [66, 66, 66, 66, 67]);
}

#[test]
fn it_ends_when_the_other_writer_has_put_the_status_right() {
    let mut backoff = Backoff::default();
    contest(&mut backoff, &["a"], 0..40);
    backoff.on_right(&"a".into(), ONLINE, at(40));
    assert!(backoff.poll(at(45)).is_empty() && backoff.contested().is_empty());
}

#[test]
fn it_ends_when_the_row_has_gone() {
    let mut backoff = Backoff::default();
    contest(&mut backoff, &["a"], 0..40);
    backoff.keep_only(|_| false);
    assert!(backoff.contested().is_empty());
}

#[test]
fn a_host_that_stops_writing_remembers_the_contest_for_a_minute() {
    let mut backoff = Backoff::default();
    contest(&mut backoff, &["a"], 0..1);
    let contested = [1, 60, 61].map(|now| {
        backoff.poll(at(now));
        backoff.contested().len()
    });
    assert_eq!(contested, [1, 1, 0]);
}

#[test]
fn a_backend_that_flaps_is_not_contested_though_ovn_ic_copies_every_other_verdict_first() {
    let mut backoff = Backoff::default();
    for now in 0..20 {
        backoff.poll(at(now));
        assert!(put_right(&mut backoff, "a", OFFLINE, now), "at {now} s");
        backoff.on_right(&"a".into(), ONLINE, at(now));
    }
}

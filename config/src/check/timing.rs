//! The keys that every type of check has: its port, its times and its counts.

use std::time::Duration;

use evpulse_engine::{Check, CheckKind};

use super::Inherited;
use crate::duration::{self, spell};
use crate::error::Fault;
use crate::limits::MAX_MAX_AGE;
use crate::table::Table;
use crate::value;

const SHORTEST_WAIT: Duration = Duration::from_millis(1);

/// The times and counts that are not written are those of `inherited`, if it is given.
pub(super) fn read(table: &mut Table<'_>, kind: CheckKind, inherited: Option<&Inherited>) -> Check {
    let problems = table.reader.problems;
    let before = problems.count();
    let intervals = Check::MIN_INTERVAL..=Check::MAX_INTERVAL;
    let interval = table.get("interval", duration::within(intervals));
    let default = match inherited {
        Some(inherited) => inherited.check_at(kind, interval.unwrap_or(inherited.interval)),
        None => Check::new(kind, interval.unwrap_or(Check::default().interval)),
    };
    let interval = default.interval;
    // A wrong interval is no measure for the other times.
    let comparable = problems.count() == before;

    let mut wait = |key, longest| {
        table.get(key, |value| {
            let wait = duration::within(SHORTEST_WAIT..=longest)(value)?;
            if comparable && wait > interval {
                let (wait, interval) = (spell(wait), spell(interval));
                return Err(
                    Fault::new(format!("{wait} is longer than the interval, {interval}"))
                        .help("shorten it, or lengthen the interval"),
                );
            }
            Ok(wait)
        })
    };
    let timeout = wait("timeout", Check::MAX_TIMEOUT).unwrap_or(default.timeout);
    let retry = wait("retry", Check::MAX_INTERVAL).unwrap_or(default.retry);
    let max_age = table.get("max_age", |value| {
        let max_age = duration::within(SHORTEST_WAIT..=MAX_MAX_AGE)(value)?;
        let least = Check::min_max_age(interval, timeout);
        if comparable && max_age < least {
            let cause = "would let a healthy backend's result expire between two checks";
            let help = format!("use at least {} (interval + timeout + 1s)", spell(least));
            return Err(Fault::new(format!("{} {cause}", spell(max_age))).help(help));
        }
        Ok(max_age)
    });
    let port = table.get("port", value::port);
    let rise = table.get("rise", value::integer(1..=u8::MAX));
    let fall = table.get("fall", value::integer(1..=u8::MAX));
    Check {
        port,
        timeout,
        retry,
        rise: rise.unwrap_or(default.rise),
        fall: fall.unwrap_or(default.fall),
        max_age: max_age.unwrap_or(Check::default_max_age(interval, timeout)),
        ..default
    }
}

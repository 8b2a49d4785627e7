//! A pool's `check` table.

use std::time::Duration;

use evpulse_engine::{Check, CheckKind, CheckType};
use serde::Serializer;
use serde::ser::SerializeMap;

use crate::duration::{self, spell};
use crate::error::Fault;
use crate::limits::MAX_MAX_AGE;
use crate::table::Table;
use crate::value;

const TYPES: &[(&str, Option<CheckType>)] = &[
    ("tcp", Some(CheckType::Tcp)),
    ("udp", Some(CheckType::Udp)),
    ("icmp", Some(CheckType::Icmp)),
    ("none", None),
];
const SHORTEST_WAIT: Duration = Duration::from_millis(1);

/// `None` for `type = "none"`. Without a type, it is of the kind `usual`.
pub(crate) fn read(table: &mut Table<'_>, usual: CheckType) -> Option<Check> {
    let kind = table
        .get("type", value::keyword(TYPES))
        .unwrap_or(Some(usual));
    let problems = table.reader.problems;
    let before = problems.count();
    let intervals = Check::MIN_INTERVAL..=Check::MAX_INTERVAL;
    let interval = table.get("interval", duration::within(intervals));
    let default = interval.map_or_else(Check::default, Check::tcp);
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
    let echo =
        table.get("echo", |value| match kind {
            Some(CheckType::Udp) | None => value::flag(value),
            Some(_) => Err(Fault::new("only a UDP check has this key")
                .help("remove it, or set type = \"udp\"")),
        });
    let kind = match (kind?, echo) {
        (CheckType::Udp, Some(echo)) => CheckKind::Udp { echo },
        (check_type, _) => check_type.into(),
    };
    Some(Check {
        kind,
        port,
        interval,
        timeout,
        retry,
        rise: rise.unwrap_or(default.rise),
        fall: fall.unwrap_or(default.fall),
        max_age: max_age.unwrap_or(Check::default_max_age(interval, timeout)),
    })
}

pub(crate) fn serialize<S: Serializer>(check: &Option<Check>, out: S) -> Result<S::Ok, S::Error> {
    let kind = check.as_ref().map(|check| check.kind.check_type());
    let word = TYPES.iter().find(|it| it.1 == kind).map(|it| it.0);
    let mut map = out.serialize_map(None)?;
    map.serialize_entry("type", &word)?;
    if let Some(check) = check {
        if let Some(port) = check.port {
            map.serialize_entry("port", &port)?;
        }
        match check.kind {
            CheckKind::Udp { echo } => map.serialize_entry("echo", &echo)?,
            CheckKind::Tcp | CheckKind::Icmp | CheckKind::Data(_) => {}
        }
        map.serialize_entry("interval", &spell(check.interval))?;
        map.serialize_entry("timeout", &spell(check.timeout))?;
        map.serialize_entry("retry", &spell(check.retry))?;
        map.serialize_entry("rise", &check.rise)?;
        map.serialize_entry("fall", &check.fall)?;
        map.serialize_entry("max_age", &spell(check.max_age))?;
    }
    map.end()
}

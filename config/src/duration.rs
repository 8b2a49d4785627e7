//! Durations: `"500ms"`, `"1.5 s"`, `"1m30s"`.
//!
//! No crate reads what version 1 of the config accepts: humantime and jiff both refuse `".5s"`,
//! humantime adds up `"1s 1s"`, which is a slip, and jiff refuses `"1.5m30s"`.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::Serializer;

use crate::error::{Fault, quoted};
use crate::node::Value;
use crate::value;

const EXAMPLE: &str = "a duration like \"500ms\" or \"1.5s\"";

/// A duration in `range`.
pub(crate) fn within(
    range: RangeInclusive<Duration>,
) -> impl Fn(Value<'_>) -> Result<Duration, Fault> {
    move |value| {
        let text = match value {
            Value::Number(number) => number,
            other => value::text(other, EXAMPLE)?,
        };
        let shown = quoted(&text);
        match parse(&text.to_lowercase()) {
            Some(duration) if range.contains(&duration) => Ok(duration),
            Some(_) => {
                let (least, most) = (spell(*range.start()), spell(*range.end()));
                Err(Fault::new(format!("{shown} is not from {least} to {most}")))
            }
            None if text.len() < 20 && nanos(&text, 1).is_some() => {
                Err(Fault::new(format!("{text} is ambiguous: it has no unit"))
                    .help(format!("write \"{text}s\" or \"{text}ms\"")))
            }
            None => Err(Fault::new(format!("{shown} is not {EXAMPLE}"))
                .help("the units are us, ms, s, m and h, and a fraction takes a point")),
        }
    }
}

/// For a command's option.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let any = within(Duration::ZERO..=Duration::MAX);
    any(Value::Text(text.into())).map_err(|fault| fault.to_string())
}

fn parse(text: &str) -> Option<Duration> {
    let mut rest = text;
    let mut total: u128 = 0;
    let mut last_unit = u128::MAX;
    loop {
        let (number, after) = rest.split_at(rest.find(char::is_alphabetic)?);
        let end = after.find(|c: char| !c.is_alphabetic());
        let (word, after) = after.split_at(end.unwrap_or(after.len()));
        // "1s 1s" is more likely a slip than a sum.
        last_unit = unit(word).filter(|unit| *unit < last_unit)?;
        total = total.saturating_add(nanos(number.trim(), last_unit)?);
        if after.is_empty() {
            return Some(u64::try_from(total).map_or(Duration::MAX, Duration::from_nanos));
        }
        rest = after;
    }
}

/// A unit's nanoseconds.
fn unit(word: &str) -> Option<u128> {
    Some(match word {
        "us" | "µs" | "μs" | "usec" | "microsecond" | "microseconds" => 1_000,
        "ms" | "msec" | "millisecond" | "milliseconds" => 1_000_000,
        "s" | "sec" | "secs" | "second" | "seconds" => 1_000_000_000,
        "m" | "min" | "mins" | "minute" | "minutes" => 60_000_000_000,
        "h" | "hr" | "hour" | "hours" => 3_600_000_000_000,
        _ => return None,
    })
}

/// A decimal number of `unit`s, exactly: floating point would make 0.3 s differ from 300 ms.
fn nanos(number: &str, unit: u128) -> Option<u128> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = [whole, fraction].concat().parse().ok()?;
    let scale = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    Some(digits.checked_mul(unit)? / scale).filter(|_| !fraction.starts_with('+'))
}

/// The spelling that messages and `validate --json` use. It reads back as the same duration.
pub(crate) fn spell(duration: Duration) -> String {
    match (duration.subsec_nanos(), duration.subsec_nanos() % 1_000_000) {
        (0, _) => format!("{}s", duration.as_secs()),
        (_, 0) => format!("{}ms", duration.as_millis()),
        (_, nanos) => {
            let fraction = format!("{nanos:06}");
            let fraction = fraction.trim_end_matches('0');
            format!("{}.{fraction}ms", duration.as_millis())
        }
    }
}

pub(crate) fn serialize<S: Serializer>(duration: &Duration, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&spell(*duration))
}

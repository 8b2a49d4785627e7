//! Reading a server's JSON piece by piece. A parsed value can take a hundred times the memory of
//! its text, so only small pieces become one.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, ensure};
use serde::de::{Deserializer, Error, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

/// The largest are the schema, at under 40 kB, and a transaction's results, at 12 bytes a row.
const MAX_VALUE_BYTES: usize = 256 << 10;
/// Of a row's text. A load balancer's has all of its backends.
pub const MAX_ROW_BYTES: usize = 16 << 20;

pub type Map = BTreeMap<String, String>;

pub fn value(json: &RawValue) -> Result<Value> {
    let limit = MAX_VALUE_BYTES >> 10;
    ensure!(
        json.get().len() <= MAX_VALUE_BYTES,
        "it sent a value of over {limit} KiB"
    );
    serde_json::from_str(json.get()).context("it sent bad JSON")
}

/// Hands each member of `object` to `each`, until that fails.
pub fn members(object: &RawValue, each: impl FnMut(&str, &RawValue) -> Result<()>) -> Result<()> {
    let mut outcome = Ok(());
    let read = object.deserialize_map(Members(each, &mut outcome));
    outcome?;
    // The parser's own error would quote all that it found.
    read.ok()
        .context("it sent something else in place of an object")
}

/// What an `update2` notification says of one row.
pub struct RowChange<'a> {
    pub table: &'a str,
    pub uuid: &'a str,
    /// `initial`, `insert`, `modify` or `delete`.
    pub kind: &'a str,
    pub columns: &'a RawValue,
}

/// Hands each change in `tables` to `each`, until that fails.
pub fn row_changes(
    tables: &RawValue,
    mut each: impl FnMut(RowChange<'_>) -> Result<()>,
) -> Result<()> {
    members(tables, |table, rows| {
        members(rows, |uuid, change| {
            ensure!(
                change.get().len() <= MAX_ROW_BYTES,
                "it sent a row of over {} MiB",
                MAX_ROW_BYTES >> 20
            );
            members(change, |kind, columns| {
                each(RowChange {
                    table,
                    uuid,
                    kind,
                    columns,
                })
            })
        })
    })
}

/// A string, or a set of at most one. A change of either gives the new value, not a difference.
pub fn text(column: &RawValue) -> Result<String> {
    let column = value(column)?;
    let text = column.as_str().or(column[1][0].as_str());
    Ok(text.unwrap_or_default().to_owned())
}

/// In a difference of maps, a pair that the map has already is one that goes.
pub fn change_map(map: &mut Map, difference: &RawValue) -> Result<()> {
    let read = serde_json::from_str(difference.get()).ok();
    let (IgnoredAny, pairs): (_, Vec<(String, String)>) =
        read.context("it sent something else in place of a map")?;
    for (key, value) in pairs {
        if map.remove(&key).is_none_or(|old| old != value) {
            map.insert(key, value);
        }
    }
    Ok(())
}

struct Members<'a, F>(F, &'a mut Result<()>);

impl<'de, F: FnMut(&str, &RawValue) -> Result<()>> Visitor<'de> for Members<'_, F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let Self(mut each, outcome) = self;
        while let Some((name, value)) = object.next_entry::<String, &RawValue>()? {
            *outcome = each(&name, value);
            if outcome.is_err() {
                return Err(A::Error::custom("refused"));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::value::to_raw_value;

    use super::*;

    #[test]
    fn a_value_just_past_the_limit_is_refused() {
        let read = |bytes: usize| value(&to_raw_value(&"x".repeat(bytes - 2)).unwrap());
        assert!(read(MAX_VALUE_BYTES).is_ok());
        let error = read(MAX_VALUE_BYTES + 1).unwrap_err();
        assert_eq!(error.to_string(), "it sent a value of over 256 KiB");
    }
}

//! Our copy of the interconnect's rows for our zones, and of its availability zones.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, ensure};
use evpulse_config::Ovn;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::ovn::json::{Map, RowChange, members, row_changes, text};
use crate::ovn::replica::MAX_BYTES;
use crate::ovn::row::{MONITORS, Protocol, Row, Uuid, row_bytes};
use crate::ovn::server::IC_SOUTHBOUND;
use crate::ovn::writer::MonitorTable;

const ZONES: &str = "Availability_Zone";
const TARGET: &str = "target_availability_zone";
const SOURCE: &str = "source_availability_zone";

/// The columns by which ovn-ic pairs a Southbound row with one of the interconnect's for its zone.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct RowKey {
    ip: String,
    port: u16,
    protocol: Protocol,
    logical_port: String,
    src_ip: String,
}

impl RowKey {
    pub fn of(row: &Row) -> Self {
        Self {
            ip: row.ip.clone(),
            port: row.port,
            protocol: row.protocol,
            logical_port: row.logical_port.clone(),
            src_ip: row.src_ip.clone(),
        }
    }
}

/// Which availability zone asks which zone for a check.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ZonePair {
    pub source: String,
    pub target: String,
}

#[derive(Default)]
pub struct InterconnectRow {
    pub row: Row,
    pub zones: ZonePair,
}

impl InterconnectRow {
    fn bytes(&self, uuid: &str) -> usize {
        self.row.bytes(uuid) + self.zones.source.len() + self.zones.target.len()
    }
}

#[derive(Default)]
pub struct InterconnectRows {
    pub rows: HashMap<Uuid, InterconnectRow>,
    by_key: HashMap<RowKey, BTreeSet<Uuid>>,
    /// The names of the availability zones, by their rows.
    zones: HashMap<String, String>,
    /// The rows whose status may be wrong.
    pub unchecked: BTreeSet<Uuid>,
    bytes: usize,
}

impl InterconnectRows {
    /// What to ask of `monitor_cond`.
    pub fn request(sections: &[Ovn]) -> Value {
        json!({
            MONITORS: [{
                "columns": ["ip", "port", "protocol", "logical_port", "src_ip", "status", SOURCE, TARGET],
                "where": Vec::from_iter(sections.iter().map(|it| json!([TARGET, "==", it.zone]))),
            }],
            ZONES: [{"columns": ["name"]}],
        })
    }

    pub fn zone_names(&self) -> BTreeSet<String> {
        self.zones.values().cloned().collect()
    }

    pub fn recheck(&mut self, key: &RowKey) {
        (self.unchecked).extend(self.by_key.get(key).into_iter().flatten().cloned());
    }

    pub fn apply(&mut self, tables: &RawValue) -> Result<()> {
        row_changes(tables, |change| {
            match change.table {
                MONITORS => self.change_row(change)?,
                ZONES => self.change_zone(change)?,
                _ => {}
            }
            ensure!(
                self.bytes <= MAX_BYTES,
                "its rows would take over {} MiB of memory",
                MAX_BYTES >> 20
            );
            Ok(())
        })
    }

    fn change_row(&mut self, change: RowChange<'_>) -> Result<()> {
        let old = self.rows.remove_entry(change.uuid);
        if let Some((uuid, old)) = &old {
            self.bytes -= old.bytes(uuid);
            let key = RowKey::of(&old.row);
            let alike = self.by_key.entry(key.clone()).or_default();
            alike.remove(uuid);
            if alike.is_empty() {
                self.by_key.remove(&key);
            }
        }
        if change.kind == "delete" {
            return Ok(());
        }
        let (uuid, mut new) =
            old.unwrap_or_else(|| (change.uuid.into(), InterconnectRow::default()));
        new.row.change(change.columns)?;
        members(change.columns, |column, name| {
            match column {
                SOURCE => new.zones.source = text(name)?,
                TARGET => new.zones.target = text(name)?,
                _ => {}
            }
            Ok(())
        })?;
        self.bytes += new.bytes(&uuid);
        self.by_key
            .entry(RowKey::of(&new.row))
            .or_default()
            .insert(uuid.clone());
        self.unchecked.insert(uuid.clone());
        self.rows.insert(uuid, new);
        Ok(())
    }

    fn change_zone(&mut self, change: RowChange<'_>) -> Result<()> {
        let bytes = |name: &String| row_bytes(change.uuid, &Map::new()) + name.len();
        self.bytes -= self.zones.remove(change.uuid).as_ref().map_or(0, bytes);
        if change.kind == "delete" {
            return Ok(());
        }
        let mut name = String::new();
        members(change.columns, |_, new| text(new).map(|new| name = new))?;
        self.bytes += bytes(&name);
        self.zones.insert(change.uuid.to_owned(), name);
        Ok(())
    }
}

impl MonitorTable for InterconnectRows {
    const DATABASE: &str = IC_SOUTHBOUND;

    fn row(&self, uuid: &str) -> Option<&Row> {
        self.rows.get(uuid).map(|it| &it.row)
    }

    fn conditions(&self, uuid: &str) -> Option<Vec<Value>> {
        Some(vec![json!([
            TARGET,
            "==",
            self.rows.get(uuid)?.zones.target
        ])])
    }
}

#[cfg(test)]
mod tests {
    use serde_json::value::to_raw_value;

    use super::*;

    #[test]
    fn what_goes_gives_its_room_back_and_rows_past_the_limit_are_refused() {
        let tables = |kind: &str| {
            let row = json!({"ip": "198.18.0.1", "port": 80, SOURCE: "west", TARGET: "z"});
            to_raw_value(
                &json!({MONITORS: {"a": {kind: row}}, ZONES: {"b": {kind: {"name": "west"}}}}),
            )
            .unwrap()
        };
        let mut rows = InterconnectRows::default();
        rows.apply(&tables("insert")).unwrap();
        let room = MAX_BYTES - rows.bytes;
        rows.apply(&tables("modify")).unwrap();
        rows.apply(&tables("delete")).unwrap();
        assert!(rows.bytes == 0 && rows.by_key.is_empty() && rows.zone_names().is_empty());
        rows.bytes = room + 1;
        let error = rows.apply(&tables("insert")).unwrap_err();
        assert_eq!(
            error.to_string(),
            "its rows would take over 512 MiB of memory"
        );
    }
}

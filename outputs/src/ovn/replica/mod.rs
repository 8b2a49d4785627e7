//! Our copy of the Southbound rows that matter, kept from `update2` notifications (ovsdb-server(7)).

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use evpulse_config::Ovn;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::arrivals::Arrivals;
use super::balancers::{Balancer, Listing, Listings};
use super::json::{RowChange, row_changes};
use super::row::{MONITORS, OFFLINE, ONLINE, Row, Service, Uuid, ZONE_KEY};
use super::server::SOUTHBOUND;
use super::writer::MonitorTable;

const BALANCERS: &str = "Load_Balancer";

/// Of memory, as reckoned below. It has room for 262,144 rows and their load balancers.
pub const MAX_BYTES: usize = 512 << 20;
/// What a backend of a VIP takes.
const BACKEND_BYTES: usize = 192;

/// What an update has done so far.
#[derive(Default)]
struct Update {
    /// More than statuses have changed.
    redefined: bool,
    inserted: Vec<Uuid>,
    /// What the changed load balancers listed. It goes last, so that what stays never seems new.
    replaced: Vec<Listing>,
}

/// After an error it no longer tells what the database holds.
#[derive(Default)]
pub struct Replica {
    pub rows: HashMap<Uuid, Row>,
    balancers: HashMap<String, Balancer>,
    pub listings: Listings,
    arrivals: Arrivals,
    /// The rows that have been inserted and modified since each list was last taken.
    pub inserted: Vec<Uuid>,
    pub modified: Vec<Uuid>,
    bytes: usize,
}

impl Replica {
    /// What to ask of `monitor_cond`. A row that meets any one condition is sent.
    pub fn request(sections: &[Ovn]) -> Value {
        let in_zone = |it: &Ovn| json!(["options", "includes", ["map", [[ZONE_KEY, it.zone]]]]);
        json!({
            MONITORS: [{
                "columns": [
                    "ip", "port", "protocol", "logical_port", "src_ip",
                    "options", "status", "remote", "ic_learned",
                ],
                "where": Vec::from_iter(sections.iter().map(in_zone)),
            }],
            BALANCERS: [{"columns": ["name", "protocol", "vips"]}],
        })
    }

    /// The backends that are online, for the next connection to [`inherit`](Self::inherit).
    pub fn into_online(self) -> HashSet<Service> {
        let online = self.rows.values().filter(|row| row.status == ONLINE);
        online
            .filter_map(|row| row.service().ok())
            .chain(self.arrivals.former)
            .collect()
    }

    pub fn inherit(&mut self, online: HashSet<Service>) {
        if self.rows.is_empty() && self.balancers.is_empty() {
            self.arrivals.former = online;
        }
    }

    /// Applies one update. True if more than statuses changed.
    pub fn apply(&mut self, tables: &RawValue) -> Result<bool> {
        let mut update = Update::default();
        row_changes(tables, |change| match change.table {
            MONITORS => self.change_row(change, &mut update),
            BALANCERS => self.change_balancer(change, &mut update),
            _ => Ok(()),
        })?;
        for listing in update.replaced {
            self.bytes -= BACKEND_BYTES;
            self.listings.remove(&listing);
        }
        for uuid in &update.inserted {
            if let Some(row) = self.rows.get_mut(uuid) {
                row.predated = self.arrivals.was_in_service(row, &self.listings);
                row.born_offline = row.status == OFFLINE;
            }
        }
        self.arrivals.end_update(!update.inserted.is_empty());
        self.inserted.append(&mut update.inserted);
        Ok(update.redefined)
    }

    /// Notes which VIPs are checked now, so that a backend which joins one is known to be new.
    pub fn note_checked_vips(&mut self) {
        self.arrivals.take_stock(self.rows.values(), &self.listings);
    }

    fn grow(&mut self, bytes: usize) -> Result<()> {
        self.bytes += bytes;
        ensure!(
            self.bytes <= MAX_BYTES,
            "its health checks and load balancers would take over {} MiB of memory",
            MAX_BYTES >> 20
        );
        Ok(())
    }

    fn change_row(&mut self, change: RowChange<'_>, update: &mut Update) -> Result<()> {
        let (uuid, kind) = (change.uuid, change.kind);
        let old = self.rows.remove_entry(uuid);
        self.bytes -= old.as_ref().map_or(0, |(_, row)| row.bytes(uuid));
        update.redefined |= kind != "modify";
        let (uuid, mut row) = match (kind, old) {
            ("modify", Some(old)) => old,
            ("initial" | "insert", _) => (uuid.into(), Row::default()),
            (_, Some((_, row))) => {
                self.arrivals.on_deleted(&row, &self.listings);
                return Ok(());
            }
            (_, None) => return Ok(()),
        };
        update.redefined |= row.change(change.columns)?;
        update
            .inserted
            .extend((kind == "insert").then(|| uuid.clone()));
        row.predated |= kind == "initial" && row.status.is_empty();
        self.modified
            .extend((kind == "modify").then(|| uuid.clone()));
        self.grow(row.bytes(&uuid))?;
        self.rows.insert(uuid, row);
        Ok(())
    }

    fn change_balancer(&mut self, change: RowChange<'_>, update: &mut Update) -> Result<()> {
        let (uuid, kind) = (change.uuid, change.kind);
        update.redefined = true;
        let old = self.balancers.remove(uuid);
        self.bytes -= old.as_ref().map_or(0, |old| old.bytes(uuid));
        let mut balancer = old.unwrap_or_default();
        update.replaced.extend(balancer.listings());
        if kind == "delete" {
            return Ok(());
        }
        balancer.change(change.columns)?;
        self.grow(balancer.bytes(uuid))?;
        for listing in balancer.listings() {
            self.grow(BACKEND_BYTES)?;
            if self.listings.add(listing.clone()) {
                self.arrivals.join(listing);
            }
        }
        self.balancers.insert(uuid.to_owned(), balancer);
        Ok(())
    }
}

impl MonitorTable for Replica {
    const DATABASE: &str = SOUTHBOUND;

    fn row(&self, uuid: &str) -> Option<&Row> {
        self.rows.get(uuid)
    }

    fn conditions(&self, uuid: &str) -> Option<Vec<Value>> {
        let options = Vec::from_iter(&self.rows.get(uuid)?.options);
        Some(vec![
            json!(["options", "==", ["map", options]]),
            json!(["remote", "==", true]),
        ])
    }
}

#[cfg(test)]
mod tests;

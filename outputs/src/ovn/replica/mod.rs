//! Our copy of the Southbound rows that matter, kept from `update2` notifications (ovsdb-server(7)).

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use evpulse_config::Ovn;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::balancers::{Balancer, Listing, Listings};
use super::json::members;
use super::row::{MONITORS, ONLINE, Row, Service, Uuid, ZONE_KEY};

const BALANCERS: &str = "Load_Balancer";

/// Of memory, as reckoned below. It has room for 262,144 rows and their load balancers.
const MAX_BYTES: usize = 512 << 20;
/// What a backend of a VIP takes.
const BACKEND_BYTES: usize = 192;
/// Of a row's text. A load balancer's has all of its backends.
const MAX_ROW_BYTES: usize = 16 << 20;

/// What an update has done so far.
#[derive(Default)]
struct Update {
    /// More than statuses have changed.
    redefined: bool,
    inserted: Vec<Uuid>,
    /// The backends that have a VIP which they had not before.
    spread: HashSet<Service>,
    /// What the changed load balancers listed. It goes last, so that what stays never seems new.
    replaced: Vec<Listing>,
}

/// After an error it no longer tells what the database holds.
#[derive(Default)]
pub struct Replica {
    pub rows: HashMap<Uuid, Row>,
    balancers: HashMap<String, Balancer>,
    pub listings: Listings,
    /// What was online before the database came back empty, until northd has filled it again.
    former: HashSet<Service>,
    /// The rows that have been modified since the list was last taken.
    pub modified: Vec<Uuid>,
    bytes: usize,
}

impl Replica {
    /// What to ask of `monitor_cond`. A row that meets any one condition is sent.
    pub fn request(sections: &[Ovn]) -> Value {
        let in_zone = |it: &Ovn| json!(["options", "includes", ["map", [[ZONE_KEY, it.zone]]]]);
        json!({
            MONITORS: [{
                "columns": ["ip", "port", "protocol", "logical_port", "options", "status", "remote", "ic_learned"],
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
            .chain(self.former)
            .collect()
    }

    pub fn inherit(&mut self, online: HashSet<Service>) {
        if self.rows.is_empty() && self.balancers.is_empty() {
            self.former = online;
        }
    }

    /// Applies one update. True if more than statuses changed.
    pub fn apply(&mut self, tables: &RawValue) -> Result<bool> {
        let mut update = Update::default();
        members(tables, |table, rows| {
            members(rows, |uuid, change| {
                ensure!(
                    change.get().len() <= MAX_ROW_BYTES,
                    "it sent a row of over {} MiB",
                    MAX_ROW_BYTES >> 20
                );
                members(change, |kind, columns| match table {
                    MONITORS => self.change_row(uuid, kind, columns, &mut update),
                    BALANCERS => self.change_balancer(uuid, kind, columns, &mut update),
                    _ => Ok(()),
                })
            })
        })?;
        for listing in update.replaced {
            self.bytes -= BACKEND_BYTES;
            self.listings.remove(&listing);
        }
        // A row that comes with a further VIP is there for that VIP, which has not used it yet.
        for uuid in &update.inserted {
            let Some(Ok(service)) = self.rows.get(uuid).map(Row::service) else {
                continue;
            };
            let only_the_check_is_new = self.listings.of_service(service).next().is_some()
                && !update.spread.contains(&service);
            if let Some(row) = self.rows.get_mut(uuid) {
                row.predated = only_the_check_is_new || self.former.contains(&service);
            }
        }
        if !update.inserted.is_empty() {
            self.former = HashSet::new();
        }
        Ok(update.redefined)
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

    fn change_row(
        &mut self,
        uuid: &str,
        kind: &str,
        columns: &RawValue,
        update: &mut Update,
    ) -> Result<()> {
        let old = self.rows.remove_entry(uuid);
        self.bytes -= old.as_ref().map_or(0, |(_, row)| row.bytes(uuid));
        update.redefined |= kind != "modify";
        let (uuid, mut row) = match (kind, old) {
            ("modify", Some(old)) => old,
            ("initial" | "insert", _) => (uuid.into(), Row::default()),
            _ => return Ok(()),
        };
        update.redefined |= row.change(columns)?;
        update
            .inserted
            .extend((kind == "insert").then(|| uuid.clone()));
        row.predated |= kind == "initial";
        self.modified
            .extend((kind == "modify").then(|| uuid.clone()));
        self.grow(row.bytes(&uuid))?;
        self.rows.insert(uuid, row);
        Ok(())
    }

    fn change_balancer(
        &mut self,
        uuid: &str,
        kind: &str,
        columns: &RawValue,
        update: &mut Update,
    ) -> Result<()> {
        update.redefined = true;
        let old = self.balancers.remove(uuid);
        self.bytes -= old.as_ref().map_or(0, |old| old.bytes(uuid));
        let mut balancer = old.unwrap_or_default();
        update.replaced.extend(balancer.listings());
        if kind == "delete" {
            return Ok(());
        }
        balancer.change(columns)?;
        self.grow(balancer.bytes(uuid))?;
        for listing in balancer.listings() {
            self.grow(BACKEND_BYTES)?;
            let service = listing.service;
            update
                .spread
                .extend(self.listings.add(listing).then_some(service));
        }
        self.balancers.insert(uuid.to_owned(), balancer);
        Ok(())
    }
}

#[cfg(test)]
mod tests;

//! The rows that are not ours, which tell a mistake from a backend that something else checks.
//!
//! They are read without their statuses, on a connection of their own, so that too many of them
//! cannot end the one that writes. The two share a thread.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_config::Ovn;
use evpulse_config::ovn::Remote;
use serde_json::json;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout_at};

use super::fence::Fence;
use super::interconnect::InterconnectExchange;
use super::json::row_changes;
use super::replica::MAX_BYTES;
use super::row::{MONITORS, Row, Service, Uuid, ZONE_KEY};
use super::server::{SOUTHBOUND, changed_tables, connect_to_leader};
use crate::mailbox::Mailbox;

const LOOK_INTERVAL: Duration = Duration::from_secs(2);
/// A database with too many rows fails every time, and sending them is costly for its server.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// The locks of at most this many zones are looked at.
const MAX_SUSPECT_ZONES: usize = 64;

/// Zones, each with the first of its backends.
type Zones = BTreeMap<String, SocketAddr>;

#[derive(Clone, Default)]
pub enum Survey {
    #[default]
    Pending,
    Failed(String),
    Done {
        /// The backends that have such a row.
        checked_elsewhere: Arc<HashSet<Service>>,
        /// The zones that rows ask for a check, and that do not seem to exist.
        unknown_zones: Zones,
    },
}

/// Keeps `survey` up to date for ever.
pub async fn keep_surveying(
    server: &Remote,
    sections: &[Ovn],
    interconnect: &InterconnectExchange,
    survey: &Mailbox<Survey>,
) -> Infallible {
    let mut pause = LOOK_INTERVAL;
    loop {
        let Err(error) = follow(server, sections, interconnect, survey).await;
        let last = std::mem::replace(&mut *survey.lock(), Survey::Failed(format!("{error:#}")));
        pause = match last {
            Survey::Failed(_) => LONGEST_PAUSE.min(pause * 2),
            Survey::Pending | Survey::Done { .. } => LOOK_INTERVAL,
        };
        sleep(pause).await;
    }
}

async fn follow(
    server: &Remote,
    sections: &[Ovn],
    interconnect: &InterconnectExchange,
    survey: &Mailbox<Survey>,
) -> Result<Infallible> {
    let mut rpc = connect_to_leader(server, SOUTHBOUND, &sections[0].database).await?;
    // A row that meets any one condition is sent, so only one of our zones can be left out.
    let request = json!({MONITORS: [{
        "columns": ["ip", "port", "protocol", "options", "remote", "ic_learned"],
        "where": [
            ["options", "excludes", ["map", [[ZONE_KEY, sections[0].zone]]]],
            ["remote", "==", false],
        ],
    }]});
    let mut others = OtherRows::default();
    let request = json!([SOUTHBOUND, SOUTHBOUND, request]);
    others.apply(&rpc.call_raw("monitor_cond", request).await?)?;
    let mut summary = None;
    loop {
        let (services, zones) = summary.get_or_insert_with(|| others.summary(sections));
        let mut unknown_zones = Zones::new();
        let real = interconnect.availability_zones();
        for (zone, backend) in suspects(zones, sections, real.as_ref()) {
            if !Fence::new(zone).is_taken(&mut rpc).await? {
                unknown_zones.insert(zone.clone(), *backend);
            }
        }
        *survey.lock() = Survey::Done {
            checked_elsewhere: services.clone(),
            unknown_zones,
        };

        let next_look = Instant::now() + LOOK_INTERVAL;
        while Instant::now() < next_look
            && let Ok(notified) = timeout_at(next_look, rpc.notified()).await
        {
            notified?;
            while let Some(notification) = rpc.take_notification() {
                if let Some(tables) = changed_tables(&notification, SOUTHBOUND)? {
                    others.apply(tables)?;
                    summary = None;
                }
            }
        }
    }
}

/// Those of `zones` that are mistakes unless another evpulse has them. Only the interconnect knows
/// the `real` availability zones, so without one a name is suspect only if it is nearly ours.
fn suspects<'a>(
    zones: &'a Zones,
    sections: &[Ovn],
    real: Option<&BTreeSet<String>>,
) -> Vec<(&'a String, &'a SocketAddr)> {
    let has_interconnect = !sections[0].database.ic_southbound.is_empty();
    let is_near = |zone: &str| sections.iter().any(|it| it.resembles_zone(zone));
    let is_suspect = |zone: &String| match real {
        Some(real) => !real.contains(zone),
        None => !has_interconnect && is_near(zone),
    };
    let suspects = zones.iter().filter(|it| is_suspect(it.0));
    suspects.take(MAX_SUSPECT_ZONES).collect()
}

#[derive(Default)]
struct OtherRows {
    rows: HashMap<Uuid, Row>,
    bytes: usize,
}

impl OtherRows {
    fn apply(&mut self, tables: &RawValue) -> Result<()> {
        row_changes(tables, |change| {
            let old = self.rows.remove(change.uuid);
            self.bytes -= old.as_ref().map_or(0, |it| it.bytes(change.uuid));
            if change.kind != "delete" {
                let mut row = old.unwrap_or_default();
                row.change(change.columns)?;
                row.options = row.options.remove_entry(ZONE_KEY).into_iter().collect();
                self.bytes += row.bytes(change.uuid);
                self.rows.insert(change.uuid.into(), row);
            }
            ensure!(
                self.bytes <= MAX_BYTES,
                "they would take over {} MiB of memory",
                MAX_BYTES >> 20
            );
            Ok(())
        })
    }

    /// The backends and the zones of the rows that are in none of `sections`.
    fn summary(&self, sections: &[Ovn]) -> (Arc<HashSet<Service>>, Zones) {
        let (mut services, mut zones) = (HashSet::new(), Zones::new());
        let is_foreign = |row: &&Row| !sections.iter().any(|it| row.is_in(&it.zone));
        for row in self.rows.values().filter(is_foreign) {
            let Ok(service @ (_, backend)) = row.service() else {
                continue;
            };
            services.insert(service);
            if let Some(zone) = row.zone() {
                let first = zones.entry(zone.clone()).or_insert(backend);
                *first = backend.min(*first);
            }
        }
        (Arc::new(services), zones)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ovn::testing::section;

    #[test]
    fn a_zone_is_suspect_if_the_interconnect_lacks_it_or_there_is_none_and_it_is_nearly_ours() {
        let zones = ["east", "west", "zz"]
            .map(|it| (it.to_owned(), ([198, 18, 0, 1], 80).into()))
            .into();
        let real = BTreeSet::from(["east", "zz"].map(String::from));
        let interconnect = "ic_southbound = 'unix:/none'";
        for (keys, real, expected) in [
            ("", None, "zz"),
            (interconnect, None, ""),
            (interconnect, Some(&real), "west"),
        ] {
            let suspects = suspects(&zones, &[section(keys)], real);
            assert_eq!(
                String::from_iter(suspects.iter().map(|it| it.0.as_str())),
                expected
            );
        }
    }

    #[test]
    fn rows_past_the_limit_are_refused() {
        let tables = json!({MONITORS: {"a": {"insert": {"ip": "198.18.0.1"}}}});
        let mut others = OtherRows {
            bytes: MAX_BYTES,
            ..OtherRows::default()
        };
        let error = others.apply(&serde_json::value::to_raw_value(&tables).unwrap());
        assert_eq!(
            error.unwrap_err().to_string(),
            "they would take over 512 MiB of memory"
        );
    }
}

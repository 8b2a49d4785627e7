//! One connection to the database's leader: reading its rows, and writing their statuses.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use evpulse_engine::Time;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout, timeout_at};

use super::checks::CheckReader;
use super::exchange::{LinkExchange, Report, Selections};
use super::fence::{Fence, READ_ONLY};
use super::json::value;
use super::replica::Replica;
use super::row::{MONITORS, Uuid, row_bytes};
use super::rpc::{Rpc, describe};
use super::zone::ZoneRows;
use super::zone_pools::ZonePools;
use super::{pools, transport};
use crate::output::Clock;
use evpulse_config::Ovn;
use evpulse_config::ovn::Remote;
use evpulse_engine::excerpt;

const SOUTHBOUND: &str = "OVN_Southbound";
const SERVER: &str = "_Server";
/// Rows in one transaction. The server does nothing else while it runs one.
const BATCH: usize = 2000;
/// Each update repeats its row's options, which can be long.
const BATCH_BYTES: usize = 8 << 20;
const RETRY: Duration = Duration::from_secs(1);

struct Zone<'a> {
    section: &'a Ovn,
    rows: ZoneRows,
    reader: CheckReader,
    warnings: Vec<String>,
    /// The limit that its rows are past. Its pools and statuses then stay as they are.
    excess: Option<String>,
    fence: Fence,
    /// Whether we could write when we last looked.
    writing: bool,
    /// Why the last transaction failed, and when to try again.
    refusal: Option<(String, Time)>,
}

pub struct Session<'a> {
    clock: Clock,
    server: &'a Remote,
    rpc: Rpc,
    pub(super) replica: Replica,
    /// The zones' pools may no longer match the replica.
    redefined: bool,
    zones: Vec<Zone<'a>>,
}

impl<'a> Session<'a> {
    pub async fn open(server: &'a Remote, sections: &'a [Ovn], clock: Clock) -> Result<Self> {
        let database = &sections[0].database;
        let (connect, limit) = (
            transport::connect(server, database.tls.as_ref()),
            database.timeout,
        );
        let stream = (timeout(limit, connect).await.ok())
            .with_context(|| format!("cannot connect in {limit:?}"))??;
        let mut rpc = Rpc::new(stream, limit);

        let request = json!({"Database": [{
            "columns": ["name", "model", "connected", "leader"],
            "where": [["name", "==", SOUTHBOUND]],
        }]});
        let tables = rpc.call("monitor_cond", json!([SERVER, SERVER, request]));
        check_server(&tables.await?)?;
        check_schema(&rpc.call("get_schema", json!([SOUTHBOUND])).await?)?;
        let request = json!([SOUTHBOUND, SOUTHBOUND, Replica::request(sections)]);
        let mut replica = Replica::default();
        replica.apply(&rpc.call_raw("monitor_cond", request).await?)?;

        let zones = sections.iter().map(|section| Zone {
            section,
            rows: ZoneRows::default(),
            reader: CheckReader::default(),
            warnings: Vec::new(),
            excess: None,
            fence: Fence::new(&section.zone),
            writing: false,
            refusal: None,
        });
        Ok(Self {
            clock,
            server,
            rpc,
            replica,
            redefined: true,
            zones: zones.collect(),
        })
    }

    /// Works until the connection is of no more use.
    pub async fn run(
        &mut self,
        zone_pools: &ZonePools,
        exchange: &LinkExchange,
        selections: &mut Selections,
    ) -> Result<Infallible> {
        loop {
            self.take_notifications()?;
            if std::mem::take(&mut self.redefined) {
                self.regroup(zone_pools).await?;
            }
            self.take_selections(exchange, selections);
            let (done, mut unfinished) = (selections.number, false);
            for index in 0..self.zones.len() {
                let fence = &mut self.zones[index].fence;
                (fence.follow(&mut self.rpc, selections.role, (self.clock)())).await?;
                // The server may have taken longer than a lease lasts.
                self.take_selections(exchange, selections);
                unfinished |= self.reconcile(index, selections).await?;
            }
            if unfinished {
                continue;
            }
            let warnings = self.zones.iter().flat_map(|zone| zone.warnings.clone());
            let report = Report {
                done,
                error: self.error(),
                warnings: warnings.collect(),
                ..Report::default()
            };
            exchange.report.post(|last| *last = report);
            if self.redefined || done != selections.number {
                continue;
            }
            tokio::select! {
                notified = self.rpc.notified() => notified?,
                () = exchange.posted() => {}
            }
        }
    }

    fn take_selections(&mut self, exchange: &LinkExchange, selections: &mut Selections) {
        let changed = exchange.take(selections, (self.clock)());
        (self.zones.iter_mut()).for_each(|zone| zone.rows.recheck_pools(&changed));
    }

    fn take_notifications(&mut self) -> Result<()> {
        while let Some(notification) = self.rpc.take_notification() {
            match notification.method.as_str() {
                "update2" => self.take_update(&notification.params)?,
                "locked" => self.tell_fence(&notification.params, Fence::on_locked)?,
                "stolen" => self.tell_fence(&notification.params, Fence::on_stolen)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn take_update(&mut self, params: &RawValue) -> Result<()> {
        let params = serde_json::from_str(params.get()).ok();
        let (monitor, tables) = params.context("it sent an update that cannot be read")?;
        if value(monitor)? == SERVER {
            return check_server(&value(tables)?);
        }
        self.redefined |= self.replica.apply(tables)?;
        let modified = std::mem::take(&mut self.replica.modified);
        (self.zones.iter_mut()).for_each(|zone| zone.rows.recheck_rows(&modified));
        Ok(())
    }

    fn tell_fence(&mut self, params: &RawValue, tell: fn(&mut Fence)) -> Result<()> {
        let params = value(params)?;
        let fences = self.zones.iter_mut().map(|zone| &mut zone.fence);
        fences
            .filter(|fence| params[0] == fence.lock)
            .for_each(tell);
        Ok(())
    }

    /// Offers the pools that have changed. It then only listens for as long as that took, so that
    /// a stream of changes to a large zone is taken in batches.
    async fn regroup(&mut self, zone_pools: &ZonePools) -> Result<()> {
        let start = Instant::now();
        for zone in &mut self.zones {
            let grouped = pools::group(&self.replica, zone.section, &mut zone.reader);
            zone.excess = grouped.as_ref().err().map(ToString::to_string);
            let Ok((pools, warnings)) = grouped else {
                continue;
            };
            zone_pools.set(
                &zone.section.name,
                pools.iter().map(|it| it.to_pool(zone.section)),
            );
            zone.rows.set_groups(pools);
            zone.rows.recheck_all(&self.replica);
            zone.warnings = warnings;
        }
        let batched_until = Instant::now() + start.elapsed();
        while Instant::now() < batched_until
            && let Ok(notified) = timeout_at(batched_until, self.rpc.notified()).await
        {
            notified?;
            self.take_notifications()?;
        }
        Ok(())
    }

    /// Writes one batch of a zone's changes. True if there is more to do at once.
    async fn reconcile(&mut self, index: usize, selections: &Selections) -> Result<bool> {
        let (zone, clock) = (&mut self.zones[index], self.clock);
        let now = clock();
        let allowed = zone.fence.is_held() && selections.role.term(now).is_some();
        let writing = allowed && zone.excess.is_none();
        if std::mem::replace(&mut zone.writing, writing) != writing {
            zone.refusal = None;
            zone.rows.restart_waits();
            zone.rows.recheck_all(&self.replica);
        }
        if !writing {
            return Ok(false);
        }
        let changes = (zone.rows).changes((zone.section, &self.replica), &selections.pools, now);
        if changes.is_empty() {
            zone.refusal = None;
            return Ok(false);
        }
        if zone.refusal.as_ref().is_some_and(|(_, retry)| now < *retry) {
            return Ok(false);
        }

        let mut bytes = 0;
        let fitting = changes.iter().take(BATCH).take_while(|(uuid, _)| {
            let before = bytes;
            bytes += row_bytes(uuid, &self.replica.rows[uuid].options);
            before < BATCH_BYTES
        });
        let batch = &changes[..fitting.count()];
        let request = transaction(&zone.fence, &self.replica, batch);
        // The server sends a transaction's updates before its answer, so none is written twice.
        let results = self.rpc.call("transact", request).await?;
        let results = results.as_array().map_or(&[][..], Vec::as_slice);
        let error = results.iter().find(|result| !result["error"].is_null());
        let written = results.iter().filter(|result| result["count"] == 1).count();
        zone.refusal = None;
        match error {
            Some(error) if error["error"] == "not owner" => zone.fence.on_stolen(),
            Some(error) => zone.refusal = Some((explain(error), clock() + RETRY)),
            None => {
                tracing::debug!(zone = zone.section.zone, written, "wrote statuses to OVN");
                return Ok(written > 0 && changes.len() > written);
            }
        }
        Ok(false)
    }

    fn error(&self) -> Option<String> {
        self.zones.iter().find_map(|zone| {
            let cause = match zone
                .excess
                .as_ref()
                .or(zone.refusal.as_ref().map(|it| &it.0))
            {
                Some(cause) => cause,
                None if zone.fence.is_queued() => {
                    "another evpulse writes it, and this one waits for it to leave; \
                     give the zone to one host, or join the hosts in a [fleet]"
                }
                None => return None,
            };
            let (server, zone) = (self.server, &zone.section.zone);
            Some(format!("{server}: zone {zone:?}: {cause}"))
        })
    }
}

fn transaction(fence: &Fence, replica: &Replica, changes: &[(Uuid, &str)]) -> Value {
    let head = [
        json!(SOUTHBOUND),
        json!({"op": "assert", "lock": fence.lock}),
        json!({"op": "comment", "comment": "evpulse"}),
    ];
    let update = |(uuid, status): &(Uuid, &str)| Some(replica.rows.get(uuid)?.update(uuid, status));
    head.into_iter()
        .chain(changes.iter().filter_map(update))
        .collect()
}

fn explain(error: &Value) -> String {
    let refusal = format!("the server refuses to write statuses ({})", describe(error));
    match error["error"].as_str() {
        Some("permission error") => {
            format!("{refusal}; connect to a listener that has no RBAC role, as northd does")
        }
        Some("not allowed") => format!("{refusal}; {READ_ONLY}"),
        _ => refusal,
    }
}

/// Fails unless the server's own row for the database, or a change to it, lets us work here.
fn check_server(tables: &Value) -> Result<()> {
    let change = tables["Database"]
        .as_object()
        .and_then(|it| it.values().next());
    let change = change.with_context(|| {
        format!("it does not serve {SOUTHBOUND}; is it the Northbound's or Open vSwitch's server?")
    })?;
    // A whole row leaves out the columns that are false.
    let (row, absent) = match (change.get("initial"), change.get("modify")) {
        (Some(row), _) => (row, false),
        (_, Some(row)) => (row, true),
        _ => bail!("its database was replaced"),
    };
    let is = |column: &str| row[column].as_bool().unwrap_or(absent);
    ensure!(
        row["model"] != "relay",
        "it is a relay, whose locks are its own; connect to the database's own servers"
    );
    ensure!(is("connected"), "it is cut off from its cluster");
    ensure!(is("leader"), "it is not the leader of its cluster");
    Ok(())
}

fn check_schema(schema: &Value) -> Result<()> {
    let version = schema["version"].as_str().unwrap_or("unknown");
    ensure!(
        !schema["tables"][MONITORS]["columns"]["remote"].is_null(),
        "this OVN is older than 25.09, the first with remote health checks: \
         its schema ({}) has no column \"remote\" in {MONITORS}",
        excerpt(version)
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::io::AsyncWriteExt;

    use super::*;
    use crate::testing::{host, real_clock};
    use evpulse_engine::output::WriterRole;

    #[tokio::test]
    async fn a_zone_past_a_limit_is_left_as_it_is_and_stops_no_other() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("sb.sock");
        let listener = tokio::net::UnixListener::bind(&path)?;
        let text = ["large", "small"].map(|zone| {
            format!(
                "[[ovn]]\nsouthbound = 'unix:{}'\nzone = '{zone}'\n\
                 tenant = 'blue'\ntimeout = '5m'\n",
                path.display()
            )
        });
        let text = text.concat()
            + "[[tenant]]\nname = 'blue'\nvni = 1\n\
            source_mac = '02:00:00:00:00:01'\nsource_ips = ['198.18.0.250']";
        let config = host(&text);
        let row = |number: usize| {
            let options = json!([
                "map",
                [["az-name", if number == 0 { "small" } else { "large" }]]
            ]);
            let row = json!({"ip": "198.18.0.1", "port": 80, "remote": true, "options": options});
            (number.to_string(), json!({"initial": row}))
        };
        let vips = (1..=1024).map(|port| json!([format!("203.0.113.1:{port}"), "198.18.0.1:80"]));
        let answers = [
            json!({"Database": {"d": {"initial": {"connected": true, "leader": true}}}}),
            json!({"tables": {MONITORS: {"columns": {"remote": {}}}}}),
            json!({
                MONITORS: Value::from_iter((0..=1025).map(row)),
                "Load_Balancer": {"lb": {"initial": {"vips": ["map", Value::from_iter(vips)]}}},
            }),
        ];
        let answers = (1..)
            .zip(answers)
            .map(|(id, it)| json!({"id": id, "result": it}).to_string());
        let answers = String::from_iter(answers);
        let server = async {
            let (mut stream, _) = listener.accept().await?;
            stream.write_all(answers.as_bytes()).await?;
            anyhow::Ok(stream)
        };
        let remote = Remote::Unix(path);
        let (mut session, mut stream) =
            tokio::try_join!(Session::open(&remote, &config.ovn, real_clock), server)?;

        let (sender, offers) = std::sync::mpsc::channel();
        let importer = Arc::new(move |offers| sender.send(offers).unwrap());
        session
            .regroup(&ZonePools::new(importer, Vec::new()))
            .await?;
        assert_eq!(offers.try_iter().flatten().count(), 1024);
        let selections = Selections {
            role: WriterRole::Alone,
            ..Selections::default()
        };
        stream
            .write_all(br#"{"id":4,"result":{"locked":true}}"#)
            .await?;
        let fence = &mut session.zones[0].fence;
        (fence.follow(&mut session.rpc, selections.role, real_clock())).await?;
        session.reconcile(0, &selections).await?;
        assert!(session.zones[0].fence.is_held() && !session.zones[0].writing);
        let cause = "zone \"large\": its pools have over 1048576 backends";
        assert!(session.error().unwrap().ends_with(cause));
        Ok(())
    }
}

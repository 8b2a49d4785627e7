//! The interconnect's Southbound database. ovn-ic copies the status of each of its rows over that of
//! the Southbound row that asked for the check, so a status holds only if it is written here too.

mod exchange;
mod rows;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use evpulse_config::Ovn;
use evpulse_config::ovn::Remote;
use evpulse_engine::output::WriterRole;
use serde_json::json;
use tokio::time::{Instant, sleep};

pub use self::exchange::{InterconnectExchange, ZoneStatuses};
pub use self::rows::RowKey;
use self::rows::{InterconnectRows, ZonePair};
use super::fence::Fence;
use super::rpc::Rpc;
use super::server::{IC_SOUTHBOUND, changed_tables, connect_to_leader};
use super::writer::{RowStatus, Writer};
use crate::output::Clock;

/// The wait after every server has failed.
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

/// What each zone's rows should be. It outlasts a connection.
type Wanted = BTreeMap<String, ZoneStatuses>;

/// Goes round the interconnect's servers for ever, and stays with one for as long as it leads.
pub async fn stay_connected(
    sections: &[Ovn],
    exchange: &InterconnectExchange,
    clock: Clock,
) -> Infallible {
    let (servers, mut wanted) = (&sections[0].database.ic_southbound, Wanted::new());
    // Why each has failed since the last connection that lasted.
    let mut causes = Vec::new();
    for server in servers.iter().cycle() {
        let Err(error) = match Connection::open(server, sections, clock).await {
            Ok(mut connection) => {
                let opened = Instant::now();
                let end = connection.run(exchange, &mut wanted).await;
                if opened.elapsed() > RECONNECT_PAUSE {
                    causes.clear();
                }
                end
            }
            Err(error) => Err(error),
        };
        exchange.progress.lock().zones = None;
        causes.push(format!("{server}: {error:#}"));
        if causes.len() == servers.len() {
            let error = Some(std::mem::take(&mut causes).join("; "));
            (exchange.progress).post(|it| (it.down, it.error) = (true, error));
            sleep(RECONNECT_PAUSE).await;
        }
    }
    // The sections name no interconnect.
    std::future::pending().await
}

struct Connection<'a> {
    clock: Clock,
    server: &'a Remote,
    rpc: Rpc,
    rows: InterconnectRows,
    /// Several availability zones may use one zone name, each with an evpulse of its own, so each
    /// has its own lock.
    writers: BTreeMap<ZonePair, Writer>,
}

impl<'a> Connection<'a> {
    async fn open(server: &'a Remote, sections: &[Ovn], clock: Clock) -> Result<Self> {
        let mut rpc = connect_to_leader(server, IC_SOUTHBOUND, &sections[0].database).await?;
        let request = json!([
            IC_SOUTHBOUND,
            IC_SOUTHBOUND,
            InterconnectRows::request(sections)
        ]);
        let mut rows = InterconnectRows::default();
        rows.apply(&rpc.call_raw("monitor_cond", request).await?)?;
        Ok(Self {
            clock,
            server,
            rpc,
            rows,
            writers: BTreeMap::new(),
        })
    }

    async fn run(
        &mut self,
        exchange: &InterconnectExchange,
        wanted: &mut Wanted,
    ) -> Result<Infallible> {
        loop {
            self.take_notifications()?;
            let done = self.take_statuses(exchange, wanted);
            if self.reconcile(wanted).await? {
                continue;
            }
            exchange.progress.post(|it| {
                (it.done, it.down) = (done, false);
                (it.error, it.zones) = (self.error(), Some(self.rows.zone_names()));
            });
            // The session posts at least once a second, which also ends the back-off's waits.
            tokio::select! {
                notified = self.rpc.notified() => notified?,
                () = exchange.pending.posted() => {}
            }
        }
    }

    fn take_notifications(&mut self) -> Result<()> {
        while let Some(notification) = self.rpc.take_notification() {
            if let Some(tables) = changed_tables(&notification, IC_SOUTHBOUND)? {
                self.rows.apply(tables)?;
            }
            (self.writers.values_mut()).try_for_each(|it| it.fence.hear(&notification))?;
        }
        Ok(())
    }

    /// Gives the number of the last post.
    fn take_statuses(&mut self, exchange: &InterconnectExchange, wanted: &mut Wanted) -> u64 {
        let mut pending = exchange.pending.lock();
        for (zone, posted) in std::mem::take(&mut pending.zones) {
            posted
                .statuses
                .keys()
                .for_each(|key| self.rows.recheck(key));
            wanted
                .entry(zone)
                .or_insert_with(ZoneStatuses::standby)
                .merge(posted);
        }
        pending.number
    }

    /// The unchecked rows that the session has a status for. The others are not ours to write.
    fn decide(&mut self, wanted: &Wanted) -> BTreeMap<ZonePair, Vec<RowStatus>> {
        let mut decided = BTreeMap::<_, Vec<_>>::new();
        for uuid in std::mem::take(&mut self.rows.unchecked) {
            if let Some(row) = self.rows.rows.get(&uuid)
                && let Some(zone) = wanted.get(&row.zones.target)
                && let Some(&status) = zone.statuses.get(&RowKey::of(&row.row))
            {
                decided
                    .entry(row.zones.clone())
                    .or_default()
                    .push(RowStatus { uuid, status });
            }
        }
        decided
    }

    /// Writes one batch for each writer. True if there is more to do at once.
    async fn reconcile(&mut self, wanted: &Wanted) -> Result<bool> {
        let (clock, mut unfinished) = (self.clock, false);
        for writer in self.writers.values_mut() {
            self.rows.unchecked.extend(writer.backoff.poll(clock()));
        }
        let mut decided = self.decide(wanted);
        for zones in decided.keys() {
            let fence = || Fence::new(&format!("{}/{}", zones.target, zones.source));
            self.writers
                .entry(zones.clone())
                .or_insert_with(|| Writer::new(fence()));
        }
        for (zones, writer) in &mut self.writers {
            let role = wanted
                .get(&zones.target)
                .map_or(WriterRole::Standby, |it| it.role);
            writer.fence.follow(&mut self.rpc, role, clock()).await?;
            let decided = decided.remove(zones).unwrap_or_default();
            let mut changes = writer.changes(decided, &self.rows, clock());
            // A row is right only when the server has said so.
            (self.rows.unchecked).extend(changes.iter().map(|it| it.uuid.clone()));
            if !writer.fence.is_held() || role.term(clock()).is_none() {
                changes.clear();
            }
            let sent = writer
                .write_batch(&mut self.rpc, (&changes, &self.rows), clock)
                .await?;
            unfinished |= (1..changes.len()).contains(&sent);
        }
        Ok(unfinished)
    }

    fn error(&self) -> Option<String> {
        let cause = self.writers.values().find_map(|writer| {
            let remedy = "give the zone a name that no availability zone has";
            let contest = || Some(format!("{}; {remedy}", writer.contest(&self.rows)?));
            let queued = || {
                let cause = "another evpulse writes these rows; if it serves another availability \
                    zone, give the mappings there another source address";
                writer.fence.is_queued().then(|| cause.to_owned())
            };
            writer
                .refusal()
                .map(str::to_owned)
                .or_else(contest)
                .or_else(queued)
        });
        Some(format!("{}: {}", self.server, cause?))
    }
}

//! One connection to the Southbound database's leader: reading its rows, and having each zone write.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Result, ensure};
use evpulse_config::Ovn;
use evpulse_config::ovn::Remote;
use evpulse_engine::excerpt;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::exchange::{LinkExchange, Report, Selections};
use super::interconnect::{self, InterconnectExchange};
use super::mistakes::Mistakes;
use super::replica::Replica;
use super::row::{MONITORS, Service};
use super::server::{SOUTHBOUND, changed_tables, connect_to_leader};
use super::survey::{Survey, keep_surveying};
use super::zone_pools::ZonePools;
use super::zone_writer::{Southbound, ZoneWriter};
use crate::mailbox::Mailbox;
use crate::output::Clock;

/// The connections that last as long as a session does, and whose failures do not end it.
#[derive(Default)]
pub struct SideConnections {
    interconnect: Arc<InterconnectExchange>,
    survey: Mailbox<Survey>,
}

impl SideConnections {
    /// Runs them beside a session with `server`.
    pub async fn run(&self, server: &Remote, sections: &[Ovn], clock: Clock) -> Infallible {
        tokio::select! {
            never = interconnect::stay_connected(sections, &self.interconnect, clock) => never,
            never = keep_surveying(server, sections, &self.interconnect, &self.survey) => never,
        }
    }

    /// What is wrong with each, the interconnect's first.
    pub fn errors(&self) -> [Option<String>; 2] {
        let survey = match &*self.survey.lock() {
            Survey::Failed(cause) => Some(cause.clone()),
            Survey::Pending | Survey::Done { .. } => None,
        };
        [self.interconnect.error(), survey]
    }
}

pub struct Session<'a> {
    server: &'a Remote,
    sections: &'a [Ovn],
    side: &'a SideConnections,
    southbound: Southbound<'a>,
    /// The zones' pools may no longer match the replica.
    redefined: bool,
    zones: Vec<ZoneWriter<'a>>,
    mistakes: Mistakes,
}

impl<'a> Session<'a> {
    pub async fn open(
        server: &'a Remote,
        sections: &'a [Ovn],
        side: &'a SideConnections,
        clock: Clock,
    ) -> Result<Self> {
        let database = &sections[0].database;
        let mut rpc = connect_to_leader(server, SOUTHBOUND, database).await?;
        check_schema(&rpc.call("get_schema", json!([SOUTHBOUND])).await?)?;
        let request = json!([SOUTHBOUND, SOUTHBOUND, Replica::request(sections)]);
        let mut replica = Replica::default();
        replica.apply(&rpc.call_raw("monitor_cond", request).await?)?;
        let interconnect = (!database.ic_southbound.is_empty()).then_some(&side.interconnect);
        Ok(Self {
            server,
            sections,
            side,
            southbound: Southbound {
                clock,
                rpc,
                replica,
                interconnect,
            },
            redefined: true,
            zones: sections.iter().map(ZoneWriter::new).collect(),
            mistakes: Mistakes::default(),
        })
    }

    /// Takes over the backends that were online in the last session.
    pub(super) fn inherit(&mut self, online: HashSet<Service>) {
        self.southbound.replica.inherit(online);
    }

    pub(super) fn into_online(self) -> HashSet<Service> {
        self.southbound.replica.into_online()
    }

    /// Works until the connection is of no more use.
    pub async fn run(
        &mut self,
        zone_pools: &ZonePools,
        exchange: &LinkExchange,
        selections: &mut Selections,
    ) -> Result<Infallible> {
        let clock = self.southbound.clock;
        loop {
            self.listen(selections).await?;
            if std::mem::take(&mut self.redefined) {
                let start = Instant::now();
                self.regroup(zone_pools);
                // A stream of changes to a large zone is taken in batches.
                self.listen_until(Instant::now() + start.elapsed(), selections)
                    .await?;
            }
            self.take_selections(exchange, selections);
            let (done, mut unfinished) = (selections.number, false);
            for index in 0..self.zones.len() {
                let fence = &mut self.zones[index].writer.fence;
                (fence.follow(&mut self.southbound.rpc, selections.role, clock())).await?;
                // The server may have taken longer than a lease lasts.
                self.take_selections(exchange, selections);
                unfinished |= self.zones[index]
                    .reconcile(&mut self.southbound, selections)
                    .await?;
            }
            if unfinished {
                continue;
            }
            let report = Report {
                done,
                error: self.error(),
                warnings: self.warnings(),
                interconnect: self.southbound.interconnect.cloned(),
                ..Report::default()
            };
            exchange.report.post(|last| *last = report);
            if self.redefined || done != selections.number {
                continue;
            }
            tokio::select! {
                notified = self.southbound.rpc.notified() => notified?,
                () = exchange.posted() => {}
            }
        }
    }

    fn take_selections(&mut self, exchange: &LinkExchange, selections: &mut Selections) {
        let changed = exchange.take(selections, (self.southbound.clock)());
        (self.zones.iter_mut()).for_each(|zone| zone.rows.recheck_pools(&changed));
    }

    /// Takes what the server has said. New rows get their status before anything else is done, since
    /// a VIP whose rows were born offline serves nobody until then.
    async fn listen(&mut self, selections: &Selections) -> Result<()> {
        self.take_notifications()?;
        let inserted = std::mem::take(&mut self.southbound.replica.inserted);
        if !inserted.is_empty() {
            for zone in &mut self.zones {
                zone.write_new_rows(&inserted, &mut self.southbound, selections)
                    .await?;
            }
            self.take_notifications()?;
        }
        Ok(())
    }

    async fn listen_until(&mut self, end: Instant, selections: &Selections) -> Result<()> {
        while Instant::now() < end {
            if self.southbound.replica.inserted.is_empty() {
                let Ok(notified) = timeout_at(end, self.southbound.rpc.notified()).await else {
                    break;
                };
                notified?;
            }
            self.listen(selections).await?;
        }
        Ok(())
    }

    fn take_notifications(&mut self) -> Result<()> {
        let Southbound { rpc, replica, .. } = &mut self.southbound;
        while let Some(notification) = rpc.take_notification() {
            if let Some(tables) = changed_tables(&notification, SOUTHBOUND)? {
                self.redefined |= replica.apply(tables)?;
            }
            let modified = std::mem::take(&mut replica.modified);
            for zone in &mut self.zones {
                zone.rows.recheck_rows(modified.iter().cloned());
                zone.writer.fence.hear(&notification)?;
            }
        }
        Ok(())
    }

    fn regroup(&mut self, zone_pools: &ZonePools) {
        let Southbound { clock, replica, .. } = &mut self.southbound;
        (self.zones.iter_mut()).for_each(|zone| zone.regroup(replica, zone_pools, clock()));
        self.mistakes.on_redefined();
        if self.is_within_limits() {
            self.southbound.replica.note_checked_vips();
        }
    }

    /// Only a zone's limits bound the work of pairing its rows with their VIPs.
    fn is_within_limits(&self) -> bool {
        self.zones.iter().all(|zone| zone.excess.is_none())
    }

    fn error(&self) -> Option<String> {
        self.zones.iter().find_map(|zone| {
            let (server, cause) = (self.server, zone.error(&self.southbound)?);
            Some(format!("{server}: zone {:?}: {cause}", zone.section.zone))
        })
    }

    fn warnings(&mut self) -> Vec<String> {
        let Southbound { clock, replica, .. } = &self.southbound;
        let survey = self.side.survey.lock().clone();
        let mistakes = match self.is_within_limits() {
            true => (self.mistakes).warnings(replica, self.sections, &survey, *clock),
            false => &[],
        };
        let interconnect = self.side.interconnect.error().map(|cause| {
            let zone = &self.sections[0].zone;
            format!("zone {zone:?}: ovn-ic may undo its statuses, since the interconnect lacks them: {cause}")
        });
        let of_zones = self.zones.iter().flat_map(|zone| &zone.warnings);
        interconnect
            .into_iter()
            .chain(of_zones.chain(mistakes).cloned())
            .collect()
    }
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
mod tests;

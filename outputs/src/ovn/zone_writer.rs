//! Keeping one zone's statuses right, in the Southbound database and in the interconnect's.

use std::sync::Arc;

use anyhow::Result;
use evpulse_config::Ovn;
use evpulse_engine::Time;
use evpulse_engine::output::WriterRole;

use super::checks::CheckReader;
use super::exchange::Selections;
use super::fence::Fence;
use super::interconnect::{InterconnectExchange, RowKey, ZoneStatuses};
use super::pools;
use super::replica::Replica;
use super::row::Uuid;
use super::rpc::Rpc;
use super::writer::{RowStatus, Writer};
use super::zone::ZoneRows;
use super::zone_pools::ZonePools;
use crate::output::Clock;

/// What a session's zones share.
pub struct Southbound<'a> {
    pub clock: Clock,
    pub rpc: Rpc,
    pub replica: Replica,
    /// `None` if the sections name no interconnect.
    pub interconnect: Option<&'a Arc<InterconnectExchange>>,
}

pub struct ZoneWriter<'a> {
    pub section: &'a Ovn,
    pub rows: ZoneRows,
    pub writer: Writer,
    pub warnings: Vec<String>,
    reader: CheckReader,
    /// The limit that its rows are past. Its pools and statuses then stay as they are.
    pub excess: Option<String>,
    /// Whether we could write when we last looked.
    pub writing: bool,
}

impl<'a> ZoneWriter<'a> {
    pub fn new(section: &'a Ovn) -> Self {
        Self {
            section,
            rows: ZoneRows::default(),
            writer: Writer::new(Fence::new(&section.zone)),
            warnings: Vec::new(),
            reader: CheckReader::default(),
            excess: None,
            writing: false,
        }
    }

    /// Groups the zone's rows anew, and offers the pools that have changed.
    pub fn regroup(&mut self, replica: &Replica, zone_pools: &ZonePools, now: Time) {
        let section = self.section;
        let grouped = pools::group(replica, section, &mut self.reader);
        self.excess = grouped.as_ref().err().map(ToString::to_string);
        let Ok((pools, warnings)) = grouped else {
            return;
        };
        zone_pools.set(&section.name, pools.iter().map(|it| it.to_pool(section)));
        self.rows.set_groups(pools, now);
        self.rows.recheck_all(replica);
        let is_ours = |uuid: &Uuid| {
            replica
                .rows
                .get(uuid)
                .is_some_and(|it| it.is_in(&section.zone))
        };
        self.writer.backoff.keep_only(is_ours);
        self.warnings = warnings;
    }

    fn may_write(&self, role: WriterRole, clock: Clock) -> bool {
        self.writer.fence.is_held() && role.term(clock()).is_some() && self.excess.is_none()
    }

    /// Gives rows that have just been inserted their first status, which needs no pool.
    pub async fn write_new_rows(
        &mut self,
        rows: &[Uuid],
        southbound: &mut Southbound<'_>,
        selections: &Selections,
    ) -> Result<()> {
        let clock = southbound.clock;
        if !(self.writing && self.may_write(selections.role, clock)) {
            return Ok(());
        }
        let changes = self.changes((rows, false), southbound, selections).await;
        let mut rest = &changes[..];
        while !rest.is_empty() && self.may_write(selections.role, clock) {
            match self
                .writer
                .write_batch(&mut southbound.rpc, (rest, &southbound.replica), clock)
                .await?
            {
                0 => break,
                sent => rest = &rest[sent..],
            }
        }
        Ok(())
    }

    /// Writes one batch of the zone's changes. True if there is more to do at once.
    pub async fn reconcile(
        &mut self,
        southbound: &mut Southbound<'_>,
        selections: &Selections,
    ) -> Result<bool> {
        let clock = southbound.clock;
        let writing = self.may_write(selections.role, clock);
        if std::mem::replace(&mut self.writing, writing) != writing {
            self.writer.forget_refusal();
            self.rows.restart_waits();
            self.rows.recheck_all(&southbound.replica);
        }
        self.rows.recheck_rows(self.writer.backoff.poll(clock()));
        if !writing {
            if let Some(interconnect) = southbound.interconnect {
                interconnect.post(&self.section.zone, ZoneStatuses::standby());
            }
            return Ok(false);
        }
        let (rows, whole) = self.rows.take_unchecked(clock());
        let changes = self.changes((&rows, whole), southbound, selections).await;
        if !self.may_write(selections.role, clock) {
            return Ok(true);
        }
        let batch = (&changes[..], &southbound.replica);
        let sent = self
            .writer
            .write_batch(&mut southbound.rpc, batch, clock)
            .await?;
        Ok((1..changes.len()).contains(&sent))
    }

    /// What to write for `rows`, which are all the zone's if `whole`. The interconnect has it first,
    /// since ovn-ic would otherwise copy the old status back.
    async fn changes(
        &mut self,
        (rows, whole): (&[Uuid], bool),
        southbound: &mut Southbound<'_>,
        selections: &Selections,
    ) -> Vec<RowStatus> {
        let (replica, now) = (&mut southbound.replica, (southbound.clock)());
        let decided = self
            .rows
            .decide(rows, (self.section, replica), &selections.pools, now);
        if let Some(interconnect) = southbound.interconnect {
            // It gets the statuses that are right here too, since its rows start empty.
            let keyed = |it: &RowStatus| (RowKey::of(&replica.rows[&it.uuid]), it.status);
            let (role, statuses) = (selections.role, decided.iter().map(keyed).collect());
            interconnect.post(
                &self.section.zone,
                ZoneStatuses {
                    role,
                    whole,
                    statuses,
                },
            );
        }
        let changes = self.writer.changes(decided, replica, now);
        // A row is right only when the server has said so.
        self.rows
            .recheck_rows(changes.iter().map(|it| it.uuid.clone()));
        if let Some(interconnect) = southbound.interconnect.filter(|_| !changes.is_empty()) {
            interconnect.written().await;
        }
        changes
    }

    pub fn error(&self, southbound: &Southbound<'_>) -> Option<String> {
        if let Some(cause) = self.excess.as_deref().or(self.writer.refusal()) {
            return Some(cause.to_owned());
        }
        if self.writer.fence.is_queued() {
            let cause = "another evpulse writes it, and this one waits for it to leave; \
                give the zone to one host, or join the hosts in a [fleet]";
            return Some(cause.to_owned());
        }
        let contest = self.writer.contest(&southbound.replica)?;
        let remedy = match southbound.interconnect.map(|it| it.error()) {
            None => "if ovn-ic runs here, set ic_southbound to the interconnect's Southbound \
                database, and otherwise stop the other writer"
                .to_owned(),
            Some(Some(cause)) => {
                format!("ovn-ic does that until evpulse can write to the interconnect: {cause}")
            }
            Some(None) => {
                "see that ic_southbound is the database that ovn-ic uses, and stop any other writer"
                    .to_owned()
            }
        };
        Some(format!("{contest}; {remedy}"))
    }
}

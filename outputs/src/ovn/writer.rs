//! Writing statuses to one database: in batches, behind a fence, and with a back-off.

use std::time::Duration;

use anyhow::Result;
use evpulse_engine::{Time, excerpt};
use serde_json::{Value, json};

use super::backoff::Backoff;
use super::fence::{Fence, READ_ONLY};
use super::row::{ONLINE, Row, Uuid};
use super::rpc::{Rpc, describe};
use crate::output::Clock;

/// Rows in one transaction. The server does nothing else while it runs one.
const BATCH_ROWS: usize = 2000;
/// An update may repeat its row's options, which can be long.
const BATCH_BYTES: usize = 8 << 20;
const RETRY: Duration = Duration::from_secs(1);

/// The status that a row should have.
pub struct RowStatus {
    pub uuid: Uuid,
    pub status: &'static str,
}

/// A copy of the `Service_Monitor` table of a database.
pub trait MonitorTable {
    const DATABASE: &str;

    fn row(&self, uuid: &str) -> Option<&Row>;

    /// What a row must still be for our status to be meant for it, besides its address.
    fn conditions(&self, uuid: &str) -> Option<Vec<Value>>;
}

pub struct Writer {
    pub fence: Fence,
    pub backoff: Backoff,
    /// Why the last transaction failed, and when to try again.
    refusal: Option<(String, Time)>,
}

impl Writer {
    pub fn new(fence: Fence) -> Self {
        Self {
            fence,
            backoff: Backoff::default(),
            refusal: None,
        }
    }

    /// Those of `decided` that are to be written now. The ones that enter service come first, so
    /// that a VIP is not emptied between two transactions.
    pub fn changes(
        &mut self,
        mut decided: Vec<RowStatus>,
        table: &impl MonitorTable,
        now: Time,
    ) -> Vec<RowStatus> {
        decided.retain(|RowStatus { uuid, status }| match table.row(uuid) {
            Some(row) if row.status != *status => {
                self.backoff.may_write(uuid, &row.status, status, now)
            }
            _ => {
                self.backoff.on_right(uuid, status, now);
                false
            }
        });
        decided.sort_by_key(|it| it.status != ONLINE);
        decided
    }

    /// Sends the first batch of `changes`. It gives how many of them that had, or 0 if it wrote none.
    pub async fn write_batch<T: MonitorTable>(
        &mut self,
        rpc: &mut Rpc,
        (changes, table): (&[RowStatus], &T),
        clock: Clock,
    ) -> Result<usize> {
        if changes.is_empty() {
            self.refusal = None;
            return Ok(0);
        }
        if self
            .refusal
            .as_ref()
            .is_some_and(|(_, retry)| clock() < *retry)
        {
            return Ok(0);
        }
        let mut request = vec![
            json!(T::DATABASE),
            json!({"op": "assert", "lock": self.fence.lock}),
            json!({"op": "comment", "comment": "evpulse"}),
        ];
        // Each operation has a result, and the database's name has none.
        let (leading_results, mut bytes, mut sent) = (request.len() - 1, 0, Vec::new());
        for change @ RowStatus { uuid, status } in changes.iter().take(BATCH_ROWS) {
            if let Some((row, conditions)) = table.row(uuid).zip(table.conditions(uuid)) {
                request.push(row.update(uuid, status, &conditions));
                sent.push(change);
                bytes += row.bytes(uuid);
            }
            if bytes >= BATCH_BYTES {
                break;
            }
        }
        // The server sends a transaction's updates before its answer, so none is written twice.
        let results = rpc.call("transact", request.into()).await?;
        let results = results.as_array().map_or(&[][..], Vec::as_slice);
        let (now, mut written) = (clock(), 0);
        self.refusal = None;
        match results.iter().find(|result| !result["error"].is_null()) {
            Some(error) if error["error"] == "not owner" => self.fence.on_stolen(),
            Some(error) => self.refusal = Some((explain(error), now + RETRY)),
            None => {
                let outcomes = sent.iter().zip(results.iter().skip(leading_results));
                for (change, _) in outcomes.filter(|(_, result)| result["count"] == 1) {
                    self.backoff.on_written(&change.uuid, change.status, now);
                    written += 1;
                }
                tracing::debug!(lock = self.fence.lock, written, "wrote statuses to OVN");
            }
        }
        Ok(if written > 0 { sent.len() } else { 0 })
    }

    pub fn refusal(&self) -> Option<&str> {
        self.refusal.as_ref().map(|it| it.0.as_str())
    }

    pub fn forget_refusal(&mut self) {
        self.refusal = None;
    }

    /// Says which statuses do not hold, if any.
    pub fn contest(&self, table: &impl MonitorTable) -> Option<String> {
        let contested = self.backoff.contested();
        let (uuid, found) = contested.first_key_value()?;
        let backend = table.row(uuid).and_then(|row| row.service().ok());
        let backend = backend.map_or_else(|| excerpt(uuid), |it| it.1.to_string());
        let rows = match contested.len() {
            1 => "1 row".to_owned(),
            count => format!("{count} rows"),
        };
        Some(format!(
            "something else keeps changing the status of {rows}, such as that of {backend} to {:?}, \
             so evpulse puts it back less and less often",
            excerpt(found)
        ))
    }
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

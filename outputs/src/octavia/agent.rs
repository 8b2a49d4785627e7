//! The driver agent's status socket: one request a connection, `LENGTH\nJSON` both ways.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Value, json};

use super::status::{Level, Object, Status};
use crate::unix::{self, Exchange};
use evpulse_engine::excerpt;

pub const NAME: &str = "Octavia's driver agent";
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(8);
const MAX_LENGTH_BYTES: u64 = 20;
const MAX_ANSWER_BYTES: usize = 64 * 1024;

#[derive(Debug, PartialEq, Eq)]
pub enum AgentAnswer {
    Applied,
    /// Octavia has no object for the update at this place. It applied only those before it.
    NotFound(usize),
    /// Nothing was sent, because this host may no longer write.
    Withheld,
}

#[derive(Deserialize)]
pub struct Answer {
    status_code: u16,
    fault_string: Option<String>,
    status_object: Option<String>,
    status_object_id: Option<String>,
}

/// Sends `updates`, which are in the order of their objects, unless `allowed` says no by then.
pub fn send(
    socket: &Path,
    updates: &[(Object, Status)],
    allowed: impl Fn() -> bool,
) -> Result<AgentAnswer> {
    let request = encode(updates);
    let mut exchange = Exchange::open(socket, EXCHANGE_TIMEOUT)
        .map_err(|error| unix::unreachable(&error, NAME))?;
    // Connecting may have taken long. The agent spins on a connection that brings no request.
    let allowed = allowed();
    let request = if allowed { request } else { encode(&[]) };
    (exchange.write_all(request.as_bytes())).context("cannot send to the driver agent")?;
    let answer = read(exchange).context("the driver agent gave no answer; see its log")?;
    match allowed {
        true => answer.outcome(updates),
        false => Ok(AgentAnswer::Withheld),
    }
}

/// There is no `provisioning_status` in it: that is the provider's.
fn encode(updates: &[(Object, Status)]) -> String {
    let mut lists = BTreeMap::<_, Vec<Value>>::new();
    for (object, status) in updates {
        let record = json!({ "id": object.id, "operating_status": status });
        lists.entry(object.level.list()).or_default().push(record);
    }
    let body = json!(lists).to_string();
    format!("{}\n{body}", body.len())
}

pub fn read(source: impl Read) -> Result<Answer> {
    let mut source = BufReader::new(source);
    let mut line = Vec::new();
    (source.by_ref().take(MAX_LENGTH_BYTES)).read_until(b'\n', &mut line)?;
    let line = String::from_utf8_lossy(&line);
    let mut body = match line.trim().parse() {
        Ok(length @ ..=MAX_ANSWER_BYTES) => vec![0; length],
        _ if line.is_empty() => bail!("it closed the connection"),
        _ => bail!("{line:?} is not the length of an answer"),
    };
    source.read_exact(&mut body)?;
    Ok(serde_json::from_slice(&body)?)
}

impl Answer {
    fn outcome(self, updates: &[(Object, Status)]) -> Result<AgentAnswer> {
        if self.status_code == 200 {
            return Ok(AgentAnswer::Applied);
        }
        let fault = self.fault_string.unwrap_or_default();
        let blamed = updates.iter().position(|(object, _)| {
            self.status_object.as_deref() == Some(object.level.list())
                && self.status_object_id.as_deref() == Some(&object.id)
        });
        // Only a listener is looked up. An update of any other object that is gone succeeds.
        let gone = |&place: &usize| {
            updates[place].0.level == Level::Listener && fault.ends_with("not found.")
        };
        if let Some(place) = blamed.filter(gone) {
            return Ok(AgentAnswer::NotFound(place));
        }
        // The further lines of a database's error hold the statement, which differs each time.
        let line = excerpt(&fault);
        bail!("the driver agent answered {}: {line}", self.status_code)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_malformed_answer_is_an_error_that_says_how() {
        for (answer, cause) in [
            ("", "closed the connection"),
            ("Unknown command\n", "is not the length"),
            ("99999999999\n{}", "is not the length"),
            ("-1\n", "is not the length"),
            ("20\n{\"status_code\"", "fill whole buffer"),
            ("2\n{}", "status_code"),
        ] {
            let error = read(answer.as_bytes()).err().unwrap().to_string();
            assert!(error.contains(cause), "{answer:?} gave {error}");
        }
    }
}

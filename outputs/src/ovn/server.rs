//! Connecting to the leader of a database, and following what it says.

use anyhow::{Context, Result, bail, ensure};
use evpulse_config::ovn::{Database, Remote};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::json::value;
use super::rpc::{Notification, Rpc};
use super::transport;

pub const SOUTHBOUND: &str = "OVN_Southbound";
pub const IC_SOUTHBOUND: &str = "OVN_IC_Southbound";
const SERVER: &str = "_Server";

/// Connects to `server`, which must lead the database `name`.
pub async fn connect_to_leader(server: &Remote, name: &str, settings: &Database) -> Result<Rpc> {
    let (connect, limit) = (
        transport::connect(server, settings.tls.as_ref()),
        settings.timeout,
    );
    let stream = (timeout(limit, connect).await.ok())
        .with_context(|| format!("cannot connect in {limit:?}"))??;
    let mut rpc = Rpc::new(stream, limit);
    let request = json!({"Database": [{
        "columns": ["name", "model", "connected", "leader"],
        "where": [["name", "==", name]],
    }]});
    let tables = rpc.call("monitor_cond", json!([SERVER, SERVER, request]));
    check_server(&tables.await?, name)?;
    Ok(rpc)
}

/// The changes to the tables of the database `name` that a notification has, if it has any. It
/// fails if the server has stopped leading.
pub fn changed_tables<'a>(
    notification: &'a Notification,
    name: &str,
) -> Result<Option<&'a RawValue>> {
    if notification.method != "update2" {
        return Ok(None);
    }
    let params = serde_json::from_str(notification.params.get()).ok();
    let (monitor, tables) = params.context("it sent an update that cannot be read")?;
    if value(monitor)? == SERVER {
        return check_server(&value(tables)?, name).map(|()| None);
    }
    Ok(Some(tables))
}

/// Fails unless the server's own row for the database, or a change to it, lets us work here.
fn check_server(tables: &Value, name: &str) -> Result<()> {
    let change = tables["Database"]
        .as_object()
        .and_then(|it| it.values().next());
    let change = change.with_context(|| {
        format!("it does not serve {name}; is it the Northbound's or Open vSwitch's server?")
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

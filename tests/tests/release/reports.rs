//! What a daemon says about its stored state, cut down to what a restart must keep.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use evpulse_lab::{Daemon, Netns, WAIT_TIMEOUT};
use serde_json::{Map, Value, json};

pub fn get(daemon: &Daemon, path: &str) -> Result<Value> {
    Ok(serde_json::from_str(&daemon.get(path, WAIT_TIMEOUT)?)?)
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// An object that has each item of `list` under its field `key`.
fn keyed(list: &Value, key: &str, view: impl Fn(&Value) -> Result<Value>) -> Result<Value> {
    let entry = |item: &Value| {
        let name = item[key].as_str();
        let name = name.with_context(|| format!("{item} has no {key}"))?;
        Ok((name.to_owned(), view(item)?))
    };
    let entries = items(list).map(entry).collect::<Result<Map<_, _>>>()?;
    Ok(entries.into())
}

fn fields(object: &Value, names: &[&str]) -> Value {
    let field = |&name: &&str| (name.to_owned(), object[name].clone());
    Value::Object(names.iter().map(field).collect())
}

/// Every tenant and pool, with its origin, generation and definition.
pub fn objects(daemon: &Daemon) -> Result<Value> {
    let of_kind = |kind: &str| {
        keyed(&get(daemon, &format!("/v1/{kind}"))?, "name", |object| {
            let name = object["name"].as_str().unwrap_or_default().bytes();
            let name: String = name.map(|byte| format!("%{byte:02X}")).collect();
            get(daemon, &format!("/v1/{kind}/{name}"))
        })
    };
    Ok(json!({"tenants": of_kind("tenants")?, "pools": of_kind("pools")?}))
}

/// Each pool's policy in force, and which of its backends are selected or drained.
pub fn selections(daemon: &Daemon) -> Result<Value> {
    keyed(&daemon.status_json()?["pools"], "name", |pool| {
        let backends = keyed(&pool["backends"], "address", |backend| {
            Ok(fields(backend, &["selected", "drained"]))
        })?;
        Ok(json!({"serving": pool["serving"], "backends": backends}))
    })
}

/// The backends that appear in the elements of evpulse's nftables table.
pub fn nftables_backends(netns: &Netns) -> Result<Value> {
    let backend = |data: &str| {
        let (ip, rest) = data.split_once(" . ")?;
        let port = rest.split(|it: char| !it.is_ascii_digit()).next()?;
        Some(SocketAddr::new(ip.parse().ok()?, port.parse().ok()?))
    };
    let table = netns.nft("list table inet evpulse")?;
    let backends: BTreeSet<_> = table.split(" : ").skip(1).filter_map(backend).collect();
    Ok(backends.iter().map(ToString::to_string).collect())
}

/// The fleet's hosts and writers, and its verdict and votes on every backend.
pub fn fleet(daemon: &Daemon) -> Result<Value> {
    let report = get(daemon, "/v1/fleet")?;
    let mut view = fields(&report, &["writers", "backends", "warnings"]);
    view["hosts"] = keyed(&report["hosts"], "name", |host| {
        Ok(fields(host, &["tenants", "outputs", "pools", "backends"]))
    })?;
    view["pools"] = keyed(&daemon.status_json()?["pools"], "name", |pool| {
        keyed(&pool["backends"], "address", |backend| {
            Ok(fields(backend, &["weight", "drained", "fleet"]))
        })
    })?;
    Ok(view)
}

/// Fails unless `actual` has all that `expected` has. Later versions may add fields to an object.
pub fn ensure_includes(actual: &Value, expected: &Value) -> Result<()> {
    match (actual, expected) {
        (Value::Object(actual), Value::Object(expected)) => {
            expected.iter().try_for_each(|(key, expected)| {
                let actual = actual.get(key);
                let actual = actual.with_context(|| format!("{key:?} is missing"))?;
                ensure_includes(actual, expected).with_context(|| format!("in {key:?}"))
            })
        }
        (Value::Array(actual), Value::Array(expected)) if actual.len() == expected.len() => {
            let mut pairs = actual.iter().zip(expected);
            pairs.try_for_each(|(actual, expected)| ensure_includes(actual, expected))
        }
        _ => {
            ensure!(actual == expected, "it is {actual}, and not {expected}");
            Ok(())
        }
    }
}

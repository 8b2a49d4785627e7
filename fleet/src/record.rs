//! The JSON under each key.
//!
//! Hosts of several releases share these records. So a reader skips the keys that it does not know,
//! and counts a vote by its state if it does not know the reason.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use evpulse_config::{Restored, pool_json, restore_pool};
use evpulse_engine::fleet::{
    Ballot, CheckFeatures, Key, Meta, NewerSpec, PoolRecord, Record, Stored,
};
use evpulse_engine::{Drained, Pool, Reason, State, excerpt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::key;

/// A record of another version is not read, and is left as it is.
pub const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Epoch {
    /// Since 1970.
    pub microseconds: u64,
}

#[derive(Serialize, Deserialize)]
struct HolderJson {
    host: String,
}

#[derive(Serialize, Deserialize)]
struct DrainJson {
    backends: Drained,
}

#[derive(Serialize, Deserialize)]
struct PoolJson {
    host: Option<String>,
    observers: u8,
    stamp: String,
    #[serde(default, skip_serializing_if = "CheckFeatures::is_empty")]
    needs: CheckFeatures,
    spec: Box<RawValue>,
}

#[derive(Serialize, Deserialize)]
struct BallotJson {
    stamp: String,
    runs: Vec<(String, u32)>,
    /// The state that each reason in `runs` stands for.
    #[serde(default)]
    states: BTreeMap<String, String>,
}

pub(crate) fn to_json(record: &impl Serialize) -> Vec<u8> {
    #[derive(Serialize)]
    struct Versioned<'a, T> {
        version: u32,
        #[serde(flatten)]
        record: &'a T,
    }
    let version = VERSION;
    serde_json::to_vec(&Versioned { version, record }).expect("every key is text")
}

pub(crate) fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    let Header { version } = serde_json::from_slice(bytes)?;
    ensure!(
        version == VERSION,
        "it has version {version}, and this evpulse reads version {VERSION}"
    );
    Ok(serde_json::from_slice(bytes)?)
}

pub fn encode(record: &Record) -> Vec<u8> {
    match record {
        Record::Host(host) => to_json(&**host),
        Record::Announcer(announcer) => to_json(&**announcer),
        Record::Routes(routes) => to_json(routes),
        Record::Holder(host) => to_json(&HolderJson { host: host.clone() }),
        Record::Drain(drained) => to_json(&DrainJson {
            backends: drained.clone(),
        }),
        Record::Ballot(Ballot { stamp, runs }) => to_json(&BallotJson {
            stamp: stamp.clone(),
            runs: runs
                .iter()
                .map(|(reason, count)| (reason.to_string(), *count))
                .collect(),
            states: runs
                .iter()
                .map(|(it, _)| (it.to_string(), it.state().to_string()))
                .collect(),
        }),
        Record::Pool(record) => {
            let spec = (record.newer.as_ref())
                .map_or_else(|| pool_json(&record.pool), |it| it.text.to_string());
            to_json(&PoolJson {
                host: record.host.clone(),
                observers: record.observers,
                stamp: record.stamp.clone(),
                needs: record.needs.clone(),
                spec: RawValue::from_string(spec).expect("a spec is JSON"),
            })
        }
    }
}

pub fn encoded_length(key: &Key, record: &Record) -> usize {
    key::spell(key).len() + encode(record).len()
}

/// The record, and what an operator should know if not all of it was understood.
pub fn decode(key: &Key, bytes: &[u8]) -> Result<(Record, Option<String>)> {
    let record = match key {
        Key::Epoch => bail!("the epoch is no record"),
        Key::Host(_) => Record::Host(from_json(bytes)?),
        Key::Announcer(_) => Record::Announcer(from_json(bytes)?),
        Key::Routes(_) => Record::Routes(from_json(bytes)?),
        Key::Source(..) | Key::Writer(_) | Key::Vip(_) => {
            Record::Holder(from_json::<HolderJson>(bytes)?.host)
        }
        Key::Drain(..) => Record::Drain(from_json::<DrainJson>(bytes)?.backends),
        Key::Ballot(..) => Record::Ballot(decode_ballot(from_json(bytes)?)),
        Key::Pool(name) => return decode_pool(name, from_json(bytes)?),
    };
    Ok((record, None))
}

/// What the mirror is to keep of a key's value.
pub fn stored(key: &Key, meta: Meta, value: &[u8]) -> Stored {
    let name = key::spell(key);
    let (record, warning) = match decode(key, value) {
        Ok((record, caveat)) => (Some(record), caveat),
        Err(error) => (None, Some(format!("is ignored: {error:#}"))),
    };
    Stored {
        bytes: name.len() + value.len(),
        warning: warning.map(|it| format!("etcd's {name} {}", excerpt(&it)).into()),
        meta,
        record,
    }
}

fn decode_ballot(
    BallotJson {
        stamp,
        runs,
        states,
    }: BallotJson,
) -> Ballot {
    fn word<T: DeserializeOwned>(word: &str) -> Option<T> {
        serde_json::from_value(word.into()).ok()
    }
    let reason = |name: &String| {
        word(name).unwrap_or_else(|| match states.get(name).and_then(|it| word(it)) {
            Some(State::Up) => Reason::Ok,
            Some(State::Down) => Reason::Refused,
            Some(State::Unknown) | None => Reason::Stale,
        })
    };
    let runs = runs
        .iter()
        .map(|(name, count)| (reason(name), *count))
        .collect();
    Ballot { stamp, runs }
}

fn decode_pool(name: &str, json: PoolJson) -> Result<(Record, Option<String>)> {
    let text = json.spec.get();
    let (restored, check_is_known) = match restore_pool(text, "spec") {
        // A check that was made without one of its keys would be a weaker one.
        Ok(restored) => {
            let unknown = restored.unknown_keys.len();
            let in_check = unknown > 0
                && without_check(text).is_some_and(|it| it.unknown_keys.len() < unknown);
            (restored, !in_check)
        }
        Err(errors) => (
            without_check(text).ok_or_else(|| anyhow!(errors.lines().join("; ")))?,
            false,
        ),
    };
    let Restored {
        object: pool,
        unknown_keys,
    } = restored;
    ensure!(*pool.name == *name, "it holds the pool {:?}", pool.name);
    let caveat = match (check_is_known, unknown_keys.first()) {
        (false, _) => Some("has a check that this evpulse cannot make; upgrade this host".into()),
        (true, Some(key)) => Some(format!(
            "has the key {key}, which this evpulse ignores; upgrade this host"
        )),
        (true, None) => None,
    };
    let record = PoolRecord {
        needs: json.needs.with(CheckFeatures::needed_by(&pool)),
        pool: Arc::new(pool),
        host: json.host,
        observers: json.observers,
        stamp: json.stamp,
        newer: caveat.is_some().then(|| NewerSpec {
            text: text.into(),
            check_is_known,
        }),
    };
    Ok((Record::Pool(Arc::new(record)), caveat))
}

/// The pool with the default check in place of its own, which is enough to count votes on it.
fn without_check(spec: &str) -> Option<Restored<Pool>> {
    let mut spec: Map<String, Value> = serde_json::from_str(spec).ok()?;
    spec.remove("check")?;
    restore_pool(&Value::from(spec).to_string(), "spec").ok()
}

#[cfg(test)]
mod tests {
    use evpulse_engine::fleet::{Participation, Presence};
    use serde_json::json;

    use super::*;

    fn read(key: &str, value: &Value) -> Stored {
        let key = key::parse(key.as_bytes()).unwrap();
        stored(&key, Meta::default(), value.to_string().as_bytes())
    }

    fn pool(edit: impl FnOnce(&mut Value)) -> Value {
        let mut spec = json!({"name": "web", "tenant": "blue", "backends": ["198.18.0.11:80"]});
        edit(&mut spec);
        json!({"version": 1, "host": "hv1", "observers": 3, "stamp": "s", "spec": spec})
    }

    #[test]
    fn a_pool_survives_as_a_record() {
        let first = read("pools/web", &pool(|it| it["labels"] = json!({"a": "b"})));
        let written = serde_json::from_slice(&encode(first.record.as_ref().unwrap())).unwrap();
        assert_eq!(read("pools/web", &written).record, first.record);
        assert_eq!(
            (first.warning, read("pools/db", &written).record),
            (None, None)
        );
    }

    #[test]
    fn a_hosts_routes_are_written_as_they_were_read() {
        let blue = json!({"vtep": "192.0.2.1", "addresses": ["203.0.113.1", "2001:db8:f::1"]});
        let routes = json!({"version": 1, "tenants": {"blue": blue}});
        let written = encode(&read("routes/hv1", &routes).record.unwrap());
        assert_eq!(serde_json::from_slice(&written).ok(), Some(routes));
    }

    #[test]
    fn a_new_field_is_skipped_and_a_new_version_is_not_read() {
        let holder = read(
            "writers/ovn",
            &json!({"version": 1, "host": "hv1", "rack": 4}),
        );
        assert_eq!(holder.record, Some(Record::Holder("hv1".into())));
        let newer = read("writers/ovn", &json!({"version": 2, "host": "hv1"}));
        assert!(newer.record.is_none() && newer.warning.unwrap().contains("version 2"));
    }

    #[test]
    fn a_host_of_the_release_has_no_newer_check_and_may_balance_any_pool() {
        let blue = json!({"part": "observing", "ipv4": true, "ipv6": false, "vteps": 3});
        let mut host = json!({
            "version": 1, "installation": "i", "release": "0.1.0",
            "tenants": {"blue": blue}, "outputs": [],
        });
        let mut applied = pool(|it| it["check"] = json!({"type": "http"}));
        applied["host"] = Value::Null;
        let applied = read("pools/web", &applied).pool().cloned().unwrap();
        let lacks = |host: &Value| match read("hosts/hv1", host).record {
            Some(Record::Host(host)) if !host.can_observe(&applied) => {
                host.lacks_for_outputs(&applied).to_string()
            }
            other => panic!("it is {other:?}"),
        };
        assert_eq!(lacks(&host), "http checks");
        for (balancing, lacking) in [("none", ""), ("a-newer-word", "http checks")] {
            host["balancing"] = balancing.into();
            assert_eq!(lacks(&host), lacking);
        }
    }

    #[test]
    fn a_host_with_a_new_part_in_a_tenant_is_waiting_there() {
        let blue = json!({"part": "resting", "ipv4": true, "ipv6": false, "vteps": 3});
        let presence: Presence = serde_json::from_value(blue).unwrap();
        assert_eq!(presence.part, Participation::Waiting);
    }

    #[test]
    fn a_new_candidacy_is_read_as_unable_and_costs_no_other_address() {
        let record = |candidacy| {
            let addresses = json!({
                "203.0.113.10": {"candidacy": candidacy, "announces": true},
                "2001:db8::1": {"candidacy": "able", "announces": false},
            });
            let blue = json!({"mode": "bridged", "vtep": "192.0.2.1", "addresses": addresses});
            json!({"version": 1, "drained": false, "tenants": {"blue": blue}})
        };
        let stored = read("announcers/hv1", &record("warming")).record.unwrap();
        let written: Value = serde_json::from_slice(&encode(&stored)).unwrap();
        assert_eq!(written, record("unable"));
    }

    #[test]
    fn a_pool_with_a_new_key_or_check_is_kept_and_written_back_whole() {
        let cases = [
            (
                pool(|it| it["affinity"] = "source".into()),
                true,
                "\"affinity\"",
            ),
            (
                pool(|it| it["check"] = json!({"type": "smtp", "helo": "a"})),
                false,
                "a check",
            ),
            (
                pool(|it| it["check"] = json!({"type": "tcp", "expect": "220"})),
                false,
                "a check",
            ),
        ];
        for (value, check_is_known, warning) in cases {
            let stored = read("pools/web", &value);
            let record = stored.pool().unwrap();
            assert_eq!(
                (record.pool.backends.len(), record.check_is_known()),
                (1, check_is_known)
            );
            assert!(stored.warning.as_ref().unwrap().contains(warning));
            let written: Value = serde_json::from_slice(&encode(&stored.record.unwrap())).unwrap();
            assert_eq!(written, value);
        }
    }

    #[test]
    fn a_pool_says_what_its_checks_need_even_to_a_host_that_cannot_read_them() {
        let check = json!([{"type": "tcp"}, {"type": "grpc", "tls": "internal"}]);
        let written = |value: &Value| -> Value {
            serde_json::from_slice(&encode(&read("pools/web", value).record.unwrap())).unwrap()
        };
        let listed = written(&pool(|it| it["check"] = check));
        assert_eq!(listed["needs"], json!(["grpc", "list", "tls.internal"]));
        assert_eq!(written(&pool(|_| {})).get("needs"), None);

        let mut newer = pool(|it| it["check"] = json!({"type": "smtp"}));
        newer["needs"] = json!(["smtp"]);
        let needs = read("pools/web", &newer).pool().unwrap().needs.clone();
        assert!(!CheckFeatures::of_host([]).cover(&needs));
        assert_eq!(written(&newer), newer);
    }

    #[test]
    fn a_vote_with_a_new_reason_counts_by_its_state_and_costs_no_other() {
        let ballot = json!({
            "version": 1,
            "stamp": "s",
            "runs": [["ok", 2], ["bad-status", 1], ["warming", 1], ["unexplained", 1]],
            "states": {"bad-status": "down", "warming": "up"},
        });
        let Some(Record::Ballot(ballot)) = read("votes/web/hv2", &ballot).record else {
            panic!("the ballot was dropped");
        };
        let states: Vec<_> = ballot.runs.iter().map(|it| it.0.state()).collect();
        assert_eq!(states, [State::Up, State::Down, State::Up, State::Unknown]);
        let written: Value = serde_json::from_slice(&encode(&Record::Ballot(ballot))).unwrap();
        assert_eq!(
            written["states"],
            json!({"ok": "up", "refused": "down", "stale": "unknown"})
        );
    }
}

//! What a fleet keeps in etcd: the keys, and the JSON under each.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{anyhow, ensure};
use evpulse_engine::Reason;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::config::{Definition, Document, PoolSpec};
use crate::status::Part;

/// A reader skips fields that it does not know, and records of another version.
pub const VERSION: u32 = 1;
/// Of one request, and so of one record. etcd takes 1.5 MiB unless it is told otherwise.
pub const MAX_BYTES: usize = 1 << 20;
/// Of one transaction. etcd takes 128, which includes those of a transaction inside it.
pub const MAX_OPERATIONS: usize = 100;

/// A key, without the fleet's prefix.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    /// Tells this life of etcd's data from an earlier one.
    Epoch,
    Host(String),
    /// A VNI, and a MAC or an address.
    Source(String, String),
    Writer(String),
    Pool(String),
    /// A pool and a host.
    Ballot(String, String),
    Drain(String, String),
}

impl Key {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let mut parts = text.split(|&byte| byte == b'/');
        let kind = parts.next()?;
        let mut names = parts.map(|part| form_urlencoded::parse(part).next());
        let mut name = || Some(names.next()??.0.into_owned());
        let key = match kind {
            b"epoch" => Self::Epoch,
            b"hosts" => Self::Host(name()?),
            b"sources" => Self::Source(name()?, name()?),
            b"writers" => Self::Writer(name()?),
            b"pools" => Self::Pool(name()?),
            b"votes" => Self::Ballot(name()?, name()?),
            b"drains" => Self::Drain(name()?, name()?),
            _ => return None,
        };
        // Two spellings of one key would be taken for each other.
        (key.to_string().as_bytes() == text).then_some(key)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, names) = match self {
            Self::Epoch => ("epoch", [None, None]),
            Self::Host(host) => ("hosts", [Some(host), None]),
            Self::Source(vni, part) => ("sources", [Some(vni), Some(part)]),
            Self::Writer(output) => ("writers", [Some(output), None]),
            Self::Pool(pool) => ("pools", [Some(pool), None]),
            Self::Ballot(pool, host) => ("votes", [Some(pool), Some(host)]),
            Self::Drain(pool, host) => ("drains", [Some(pool), Some(host)]),
        };
        f.write_str(kind)?;
        for name in names.into_iter().flatten() {
            let escaped: String = form_urlencoded::byte_serialize(name.as_bytes()).collect();
            write!(f, "/{}", escaped.replace("%3A", ":"))?;
        }
        Ok(())
    }
}

pub fn encode(record: &impl Serialize) -> Vec<u8> {
    #[derive(Serialize)]
    struct Versioned<'a, T> {
        version: u32,
        #[serde(flatten)]
        record: &'a T,
    }
    let version = VERSION;
    serde_json::to_vec(&Versioned { version, record }).expect("every key is text")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> anyhow::Result<T> {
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

#[derive(Serialize, Deserialize)]
pub struct Epoch {
    /// Since 1970.
    pub microseconds: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    /// The same for every daemon of one boot and one run directory, of which only one can run.
    pub installation: String,
    pub release: String,
    /// Those in which it has a source.
    pub tenants: BTreeMap<String, Presence>,
    /// The shared outputs that it could write.
    pub outputs: BTreeSet<String>,
    /// Those of them that do not work now.
    #[serde(default)]
    pub failing: BTreeSet<String>,
}

/// A host in a tenant.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Presence {
    pub part: Part,
    pub ipv4: bool,
    pub ipv6: bool,
    /// How many it knows, its own included.
    pub vteps: u32,
}

/// Of a source, or of the right to write an output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub host: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Drain {
    pub backends: BTreeSet<SocketAddr>,
}

/// A pool of the fleet.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub definition: Arc<Definition>,
    /// Whose config it follows; `None` if it was applied to the fleet.
    pub host: Option<String>,
    pub observers: u8,
    /// What a ballot must name. It is the author's shape, so builds need not agree on shapes.
    pub stamp: String,
}

#[derive(Serialize, Deserialize)]
struct Written<S> {
    host: Option<String>,
    observers: u8,
    stamp: String,
    spec: S,
}

impl Entry {
    pub fn new(definition: Arc<Definition>, host: Option<&str>, observers: u8) -> Self {
        Self {
            stamp: format!("{:016x}", definition.shape),
            definition,
            host: host.map(str::to_owned),
            observers,
        }
    }

    pub fn is(&self, definition: &Definition, observers: u8) -> bool {
        *self.definition == *definition && self.observers == observers
    }

    pub fn encode(&self) -> Vec<u8> {
        encode(&Written {
            host: self.host.clone(),
            observers: self.observers,
            stamp: self.stamp.clone(),
            spec: self.definition.spec(),
        })
    }

    pub fn decode(name: &str, bytes: &[u8]) -> anyhow::Result<Self> {
        let written: Written<Box<RawValue>> = decode(bytes)?;
        let spec = Document::new("spec", written.spec.get().into());
        let spec = spec.and_then(|document| PoolSpec::parse(&document));
        let spec = spec.map_err(|errors| anyhow!(errors.lines().join("; ")))?;
        ensure!(spec.name() == name, "it holds the pool {:?}", spec.name());
        Ok(Self {
            definition: Arc::new(Definition::of(&spec)),
            host: written.host,
            observers: written.observers,
            stamp: written.stamp,
        })
    }
}

/// One host's votes on one pool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ballot {
    pub stamp: String,
    /// The backends' reasons in the pool's order, each with how many in a row have it.
    pub runs: Vec<(Reason, u32)>,
}

impl Ballot {
    pub fn new(stamp: &str, reasons: &[Reason]) -> Self {
        let runs = reasons.chunk_by(|one, next| one == next);
        Self {
            stamp: stamp.to_owned(),
            runs: runs.map(|run| (run[0], run.len() as u32)).collect(),
        }
    }

    /// A vote for each backend, unless it was made under another definition.
    pub fn votes(&self, entry: &Entry) -> Option<Vec<Reason>> {
        let count: u64 = self.runs.iter().map(|&(_, count)| u64::from(count)).sum();
        let fits =
            self.stamp == entry.stamp && count == entry.definition.pool.backends.len() as u64;
        let runs = self.runs.iter();
        let votes = runs.flat_map(|&(reason, count)| std::iter::repeat_n(reason, count as usize));
        fits.then(|| votes.collect())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// The pool `web` in `blue`, with two backends and further `keys`.
    pub fn entry(keys: &str) -> Entry {
        let text = format!(
            "[[pool]]\nname = 'web'\ntenant = 'blue'\n\
             backends = ['198.18.0.11:80', '198.18.0.12:80']\n{keys}"
        );
        let pools = Definition::read_all(&Document::new("test", text.into()).unwrap());
        Entry::new(Arc::new(pools.unwrap().remove(0)), Some("hv1"), 3)
    }

    #[test]
    fn any_name_survives_as_a_key() {
        let key = Key::Ballot("a/b =&+%3A: é".into(), "hv1".into());
        assert_eq!(Key::parse(key.to_string().as_bytes()), Some(key));
        for foreign in ["", "hosts", "hosts/", "hosts/a/b", "hosts/%61", "other/a"] {
            assert_eq!(Key::parse(foreign.as_bytes()), None, "{foreign}");
        }
    }

    #[test]
    fn a_pool_survives_as_a_record() {
        let entry = entry("labels.a = 'b'\ncheck.interval = '3s'");
        assert_eq!(Entry::decode("web", &entry.encode()).unwrap(), entry);
        assert!(Entry::decode("db", &entry.encode()).is_err());
    }

    #[test]
    fn a_new_field_is_skipped_and_a_new_version_is_not_read() {
        let read = |text: &str| decode::<Holder>(text.as_bytes());
        assert!(read(r#"{"version": 1, "host": "hv1", "rack": 4}"#).is_ok());
        let error = read(r#"{"version": 2, "host": "hv1"}"#).unwrap_err();
        assert!(error.to_string().contains("version 2"));
    }

    #[test]
    fn a_ballot_counts_only_under_its_own_definition() {
        let votes = [Reason::Ok, Reason::Timeout];
        let mut ballot = Ballot::new(&entry("").stamp, &votes);
        assert_eq!(ballot.votes(&entry("labels.a = 'b'")).unwrap(), votes);
        assert_eq!(ballot.votes(&entry("check.port = 81")), None);
        ballot.runs[0].1 = u32::MAX;
        assert_eq!(ballot.votes(&entry("")), None);
    }
}

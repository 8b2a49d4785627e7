//! The format of `objects.json`: the API's tenants and pools, and the drains.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use evpulse_config::{Document, Kind, Spec};
use evpulse_engine::{Drained, PoolName};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::journal::Decoded;

const VERSION: u32 = 1;
const KEYS: [&str; 4] = ["version", "generation", "objects", "drained"];

pub type Key = (Kind, String);
pub type Drains = BTreeMap<PoolName, Drained>;
type Json = Box<RawValue>;

/// One write. It is stored whole or not at all.
#[derive(Debug, Default)]
pub struct Write {
    pub put: Vec<Spec>,
    pub deleted: Vec<Key>,
    /// All the drains of each pool whose drains change.
    pub drained: Drains,
}

#[derive(Serialize, Deserialize)]
struct Snapshot<S> {
    version: u32,
    generation: u64,
    objects: Vec<Entry<S>>,
    drained: Drains,
}

#[derive(Serialize, Deserialize)]
struct Entry<S> {
    kind: Kind,
    generation: u64,
    spec: S,
}

#[derive(Serialize, Deserialize)]
struct JournalLine<S> {
    #[serde(default = "Vec::new", skip_serializing_if = "Vec::is_empty")]
    put: Vec<Entry<S>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    deleted: Vec<Key>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    drained: Drains,
}

/// All that is stored but the objects themselves, which the running config has.
#[derive(Clone, Debug, Default)]
pub struct Index {
    /// The last one given out. None is given twice, even to an object that was deleted and put again.
    generation: u64,
    generations: BTreeMap<Key, u64>,
    drained: Drains,
    /// What a newer release wrote and this one does not know, to be written back as it was: the
    /// objects that have such keys, and the keys of the file.
    newer_objects: BTreeMap<Key, Json>,
    newer_keys: BTreeMap<String, Json>,
}

impl Index {
    /// Gives the objects too, oldest first. Messages will place them in `origin`.
    pub fn decode(text: &[u8], origin: &Arc<Document>) -> anyhow::Result<(Self, Vec<Spec>)> {
        Self::replay(&super::journal::decode(text)?, origin)
    }

    pub(super) fn replay(
        file: &Decoded<'_>,
        origin: &Arc<Document>,
    ) -> anyhow::Result<(Self, Vec<Spec>)> {
        let keys: BTreeMap<String, &RawValue> = serde_json::from_str(file.snapshot)?;
        let version = keys.get("version").context("it has no version")?;
        ensure!(
            version.get() == VERSION.to_string(),
            "it has version {version}, and this evpulse reads version {VERSION}"
        );
        let snapshot: Snapshot<&RawValue> = serde_json::from_str(file.snapshot)?;
        let newer_keys = keys.into_iter().filter(|it| !KEYS.contains(&it.0.as_str()));
        let mut index = Self {
            generation: snapshot.generation,
            newer_keys: newer_keys
                .map(|(key, value)| (key, value.to_owned()))
                .collect(),
            ..Self::default()
        };
        let first = JournalLine {
            put: snapshot.objects,
            deleted: Vec::new(),
            drained: snapshot.drained,
        };
        let lines = file.changes.iter().map(|line| serde_json::from_str(line));
        // An object keeps its place in the order when it is replaced.
        let (mut objects, mut count) = (BTreeMap::new(), 0);
        for line in std::iter::once(Ok(first)).chain(lines) {
            let line: JournalLine<&RawValue> = line?;
            for entry in line.put {
                let restored = Spec::restore(entry.kind, entry.spec.get(), origin)
                    .map_err(|errors| anyhow!(errors.lines().join("; ")))?;
                let key = restored.object.key();
                index.put(key.clone(), entry.generation);
                if !restored.unknown_keys.is_empty() {
                    let keys = restored.unknown_keys.join(", ");
                    tracing::warn!(
                        name = key.1,
                        "a stored {} has keys that this evpulse ignores: {keys}",
                        key.0
                    );
                    index
                        .newer_objects
                        .insert(key.clone(), entry.spec.to_owned());
                }
                count += 1;
                let place = objects.get(&key).map_or(count, |&(place, _)| place);
                objects.insert(key, (place, restored.object));
            }
            for key in &line.deleted {
                objects.remove(key);
                index.delete(key);
            }
            index.set_drains(line.drained);
        }
        let mut objects: Vec<_> = objects.into_values().collect();
        objects.sort_by_key(|it| it.0);
        Ok((index, objects.into_iter().map(|it| it.1).collect()))
    }

    /// `None` for an object that is not stored.
    pub fn generation_of(&self, key: &Key) -> Option<u64> {
        self.generations.get(key).copied()
    }

    pub fn drains(&self) -> &Drains {
        &self.drained
    }

    fn next_generation(&self) -> u64 {
        self.generation.saturating_add(1)
    }

    pub fn apply(&mut self, write: &Write) {
        let generation = self.next_generation();
        write
            .put
            .iter()
            .for_each(|it| self.put(it.key(), generation));
        write.deleted.iter().for_each(|key| self.delete(key));
        self.set_drains(write.drained.clone());
    }

    fn put(&mut self, key: Key, generation: u64) {
        self.generation = self.generation.max(generation);
        self.newer_objects.remove(&key);
        self.generations.insert(key, generation);
    }

    fn delete(&mut self, key: &Key) {
        self.newer_objects.remove(key);
        self.generations.remove(key);
    }

    fn set_drains(&mut self, drains: Drains) {
        for (pool, drained) in drains {
            match drained.is_empty() {
                true => self.drained.remove(&pool),
                false => self.drained.insert(pool, drained),
            };
        }
    }

    /// The line for a write that is yet to be applied.
    pub fn encode_write(&self, write: &Write) -> serde_json::Result<Vec<u8>> {
        let entry = |spec| Entry {
            kind: Spec::key(spec).0,
            generation: self.next_generation(),
            spec,
        };
        serde_json::to_vec(&JournalLine {
            put: write.put.iter().map(entry).collect(),
            deleted: write.deleted.clone(),
            drained: write.drained.clone(),
        })
    }

    /// The snapshot, with those of `objects` that are stored.
    pub fn encode(&self, objects: impl Iterator<Item = Spec>) -> serde_json::Result<Vec<u8>> {
        let mut entries = Vec::new();
        for spec in objects {
            let key = spec.key();
            if let Some(generation) = self.generation_of(&key) {
                let newer = self.newer_objects.get(&key).cloned();
                let spec = newer.map_or_else(|| to_raw_value(&spec), Ok)?;
                entries.push(Entry {
                    kind: key.0,
                    generation,
                    spec,
                });
            }
        }
        #[derive(Serialize)]
        struct Whole<'a> {
            #[serde(flatten)]
            known: Snapshot<Json>,
            #[serde(flatten)]
            newer: &'a BTreeMap<String, Json>,
        }
        let known = Snapshot {
            version: VERSION,
            generation: self.generation,
            objects: entries,
            drained: self.drained.clone(),
        };
        serde_json::to_vec(&Whole {
            known,
            newer: &self.newer_keys,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pool(name: &str, generation: u64) -> Value {
        let spec = json!({"name": name, "tenant": "blue", "backends": ["198.18.0.1:80"]});
        json!({"kind": "pool", "generation": generation, "spec": spec})
    }

    fn decode(lines: &[Value]) -> (Index, Vec<Spec>) {
        let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
        Index::decode(text.as_bytes(), &Document::label("test".into())).unwrap()
    }

    fn snapshot(objects: &[Value]) -> Value {
        json!({"version": 1, "generation": 3, "objects": objects, "drained": {}})
    }

    #[test]
    fn a_replaced_object_keeps_its_place_and_a_deleted_one_does_not() {
        let (index, objects) = decode(&[
            snapshot(&[pool("c", 1), pool("b", 2), pool("a", 3)]),
            json!({"deleted": [["pool", "b"]], "drained": {"a": ["198.18.0.1:80"]}}),
            json!({"put": [pool("b", 4), pool("c", 4)]}),
            json!({"put": [pool("d", 5)]}),
            json!({"deleted": [["pool", "d"]]}),
        ]);
        let names: Vec<_> = objects.iter().map(|it| it.key().1).collect();
        assert_eq!(names, ["c", "a", "b"]);
        assert_eq!((index.next_generation(), index.drains().len()), (6, 1));
    }

    #[test]
    fn keys_of_a_newer_release_are_written_back() {
        let mut newer = pool("a", 1);
        newer["spec"]["slow_start"] = json!("30s");
        let mut file = snapshot(&[newer.clone(), pool("b", 2)]);
        file["history"] = json!([1, 2]);
        let (index, objects) = decode(&[file]);
        assert_eq!(objects.len(), 2);
        let written: Value =
            serde_json::from_slice(&index.encode(objects.into_iter()).unwrap()).unwrap();
        assert_eq!(
            (&written["objects"][0], &written["history"]),
            (&newer, &json!([1, 2]))
        );
    }
}

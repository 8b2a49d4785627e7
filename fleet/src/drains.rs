//! Draining backends on every host of the fleet, and ending that.

use evpulse_engine::drains::DrainsByPool;
use evpulse_engine::fleet::{Key, MAX_OPERATIONS, MAX_REQUEST_BYTES, Record, Write};
use evpulse_engine::{Drained, PoolName};

use crate::etcd::Etcd;
use crate::record;
use crate::requests::{Applied, PoolAction, PoolChange, Refusal};

/// A pool has one key for these drains, so hosts that drain different backends at once collide.
const ATTEMPTS: usize = 5;

/// Drains `backends`, or with `false` undrains them. It takes a transaction for each 100 pools.
pub(crate) async fn change(
    etcd: &mut Etcd,
    backends: DrainsByPool,
    is_drain: bool,
) -> Result<Applied, Refusal> {
    let mut applied = Applied {
        revision: 0,
        changes: Vec::new(),
    };
    for part in Vec::from_iter(backends).chunks(MAX_OPERATIONS) {
        let mut done = None;
        for _ in 0..ATTEMPTS {
            done = attempt(etcd, part, is_drain).await?;
            if done.is_some() {
                break;
            }
        }
        let done = done.ok_or_else(Refusal::raced)?;
        applied.revision = done.revision;
        applied.changes.extend(done.changes);
    }
    Ok(applied)
}

/// `None` if another change came in between.
async fn attempt(
    etcd: &mut Etcd,
    pools: &[(PoolName, Drained)],
    is_drain: bool,
) -> Result<Option<Applied>, Refusal> {
    let keys = pools.iter().map(|it| Key::fleet_drain(it.0.clone()));
    let keys: Vec<_> = keys.collect();
    let found = etcd.get(&keys).await;
    let found = found.map_err(|error| Refusal::Unavailable(format!("{error:#}")))?;
    let (mut writes, mut changes, mut bytes) = (Vec::new(), Vec::new(), 0);
    for (((name, backends), key), pair) in pools.iter().zip(keys).zip(found) {
        let mut drained = match pair.as_ref().map(|it| record::decode(&key, it.value())) {
            Some(Ok((Record::Drain(drained), _))) => drained,
            Some(Err(error)) => {
                let cause = format!("the drains of pool {name:?} cannot be read: {error:#}");
                return Err(Refusal::Conflict(cause));
            }
            _ => Drained::new(),
        };
        let count_before = drained.len();
        changes.extend(backends.iter().map(|&backend| PoolChange {
            name: name.clone(),
            action: match is_drain {
                true if drained.insert(backend) => PoolAction::Drained,
                false if drained.remove(&backend) => PoolAction::Undrained,
                _ => PoolAction::Unchanged,
            },
            generation: None,
            backend: Some(backend),
        }));
        if drained.len() != count_before {
            let record = (!drained.is_empty()).then_some(Record::Drain(drained));
            bytes += (record.as_ref()).map_or(0, |it| record::encoded_length(&key, it));
            writes.push(Write {
                key,
                over: pair.map_or(0, |it| it.mod_revision()),
                record,
                lease: 0,
            });
        }
    }
    if bytes > MAX_REQUEST_BYTES {
        return Err(Refusal::TooLarge);
    }
    let revision = etcd.commit(writes).await.map_err(Refusal::uncertain)?;
    Ok(revision.map(|revision| Applied {
        revision: revision as u64,
        changes,
    }))
}

//! Pools that an operator puts in the fleet, or takes from it.

use std::net::SocketAddr;
use std::sync::Arc;

use evpulse_engine::drains::DrainsByPool;
use evpulse_engine::fleet::{
    CheckFeatures, Key, MAX_OPERATIONS, MAX_REQUEST_BYTES, Mirror, PoolRecord, Record, Write,
};
use evpulse_engine::{Pool, PoolName};

use crate::etcd::Etcd;
use crate::{drains, record};

#[derive(Debug)]
pub enum Request {
    /// All of them, or none.
    Apply(Vec<Pool>),
    /// With a generation, only if the pool still has that one.
    Delete(PoolName, Option<u64>),
    /// Drains these backends on every host, or with `false` ends that.
    Drain(DrainsByPool, bool),
}

#[derive(Debug)]
pub struct Applied {
    /// etcd's.
    pub revision: u64,
    pub changes: Vec<PoolChange>,
}

#[derive(Debug)]
pub struct PoolChange {
    pub name: PoolName,
    pub action: PoolAction,
    /// `None` for a pool that was deleted.
    pub generation: Option<u64>,
    /// The backend that a drain concerns.
    pub backend: Option<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolAction {
    Created,
    Updated,
    Unchanged,
    Deleted,
    Drained,
    Undrained,
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the fleet cannot be changed now: {0}")]
    Unavailable(String),
    #[error(
        "etcd takes at most {MAX_OPERATIONS} pools and {} MiB at once; apply them in parts",
        MAX_REQUEST_BYTES >> 20
    )]
    TooLarge,
    #[error("there is no pool {0:?}")]
    Missing(PoolName),
    #[error("pool {0:?} comes from the host {1}; change it there")]
    FromHost(PoolName, String),
    #[error("{0}")]
    Conflict(String),
}

impl Refusal {
    /// For a write to which etcd gave no answer.
    pub(crate) fn uncertain(error: anyhow::Error) -> Self {
        Self::Unavailable(format!(
            "{error:#}; the change may have been made, so repeat it"
        ))
    }

    pub(crate) fn raced() -> Self {
        Self::Conflict("another change came in between; try again".into())
    }
}

/// Refuses a pool that no host would check, which is most likely a slip.
fn require_observer(record: &PoolRecord, mirror: &Mirror) -> Result<(), Refusal> {
    let (pool, hosts) = (&record.pool, || mirror.live_hosts());
    let (name, tenant) = (&pool.name, &pool.tenant);
    let with_source = hosts().filter(|(_, host)| {
        (host.tenants.get(tenant)).is_some_and(|it| !pool.is_checked() || it.can_check(pool))
    });
    let lacks = with_source.map(|(host, it)| (host, record.needs.without(&it.checks)));
    let nearest = lacks.min_by_key(|(_, it)| (!it.is_empty(), !it.without_sections().is_empty()));
    Err(Refusal::Conflict(match nearest {
        Some((_, lacking)) if lacking.is_empty() => return Ok(()),
        Some((host, lacking)) => format!(
            "pool {name:?}: no live host with a source in tenant {tenant:?} can check it: \
             {host}, for one, lacks {lacking}; {}",
            remedy(&lacking)
        ),
        None => format!(
            "pool {name:?}: no live host has a source in tenant {tenant:?} for all its backends"
        ),
    }))
}

/// Refuses a new definition that would take the pool out of a host's outputs, healthy as it may be.
fn require_no_loss(old: &PoolRecord, new: &PoolRecord, mirror: &Mirror) -> Result<(), Refusal> {
    for (host, it) in mirror.live_hosts() {
        let lacking = it.lacks_for_outputs(new);
        if !lacking.is_empty() && it.lacks_for_outputs(old).is_empty() {
            return Err(Refusal::Conflict(format!(
                "pool {:?}: the host {host} lacks {lacking}, and would drop the pool from its \
                 outputs; {}, or delete the pool first if that is meant",
                new.pool.name,
                remedy(&lacking)
            )));
        }
    }
    Ok(())
}

fn remedy(lacking: &CheckFeatures) -> &'static str {
    match lacking.without_sections().is_empty() {
        true => "add that to its config file and reload",
        false => "upgrade it",
    }
}

/// What it takes to get from the record that etcd has to the `wanted` one.
fn action(
    name: &PoolName,
    stored: Option<&[u8]>,
    wanted: Option<&PoolRecord>,
    mirror: &Mirror,
) -> Result<PoolAction, Refusal> {
    let known = match stored.map(|value| record::decode(&Key::Pool(name.clone()), value)) {
        Some(Ok((Record::Pool(known), _))) => Some(known),
        Some(Err(error)) => {
            let cause = format!("the record of pool {name:?} cannot be read: {error:#}");
            return Err(Refusal::Conflict(cause));
        }
        _ => None,
    };
    let author = known.as_ref().and_then(|it| it.host.as_ref());
    if let Some(host) = author.filter(|host| mirror.has_host(host)) {
        return Err(Refusal::FromHost(name.clone(), host.clone()));
    }
    Ok(match (&known, wanted) {
        (None, None) => return Err(Refusal::Missing(name.clone())),
        (None, Some(_)) => PoolAction::Created,
        (Some(_), None) => PoolAction::Deleted,
        (Some(known), Some(it))
            if author.is_none() && known.newer.is_none() && known.is(&it.pool, it.observers) =>
        {
            PoolAction::Unchanged
        }
        (Some(known), Some(it)) => {
            require_no_loss(known, it, mirror)?;
            PoolAction::Updated
        }
    })
}

impl Request {
    pub(crate) async fn carry_out(
        self,
        etcd: &mut Etcd,
        mirror: &Mirror,
        observers: u8,
    ) -> Result<Applied, Refusal> {
        let (wanted, expected): (Vec<_>, _) = match self {
            Self::Drain(backends, is_drain) => {
                return drains::change(etcd, backends, is_drain).await;
            }
            Self::Delete(name, expected) => (vec![(name, None)], expected),
            Self::Apply(pools) if pools.len() > MAX_OPERATIONS => return Err(Refusal::TooLarge),
            Self::Apply(pools) => {
                let records = pools.into_iter().map(|pool| {
                    let record = Arc::new(PoolRecord::new(Arc::new(pool), None, observers));
                    require_observer(&record, mirror)?;
                    Ok((record.pool.name.clone(), Some(record)))
                });
                (records.collect::<Result<_, _>>()?, None)
            }
        };
        let keys: Vec<_> = wanted.iter().map(|it| Key::Pool(it.0.clone())).collect();
        let found = etcd.get(&keys).await;
        let found = found.map_err(|error| Refusal::Unavailable(format!("{error:#}")))?;
        let (mut writes, mut changes, mut sizes) = (Vec::new(), Vec::new(), Vec::new());
        for (((name, wanted), key), pair) in wanted.into_iter().zip(keys).zip(found) {
            let over = pair.as_ref().map_or(0, |pair| pair.mod_revision());
            let action = action(
                &name,
                pair.as_ref().map(|it| it.value()),
                wanted.as_deref(),
                mirror,
            )?;
            if let Some(expected) = expected.filter(|&it| it != over as u64) {
                let cause = format!("pool {name:?} has generation {over}, not {expected}");
                return Err(Refusal::Conflict(cause));
            }
            if action != PoolAction::Unchanged {
                let record = wanted.clone().map(Record::Pool);
                sizes
                    .extend(wanted.zip(record.as_ref().map(|it| record::encoded_length(&key, it))));
                writes.push(Write {
                    key,
                    over,
                    record,
                    lease: 0,
                });
            }
            let generation = (action == PoolAction::Unchanged).then_some(over as u64);
            changes.push(PoolChange {
                name,
                action,
                generation,
                backend: None,
            });
        }
        if sizes.iter().map(|it| it.1).sum::<usize>() > MAX_REQUEST_BYTES {
            return Err(Refusal::TooLarge);
        }
        let room = mirror.check_room(sizes.iter().map(|(record, length)| (&**record, *length)));
        room.map_err(Refusal::Conflict)?;
        let revision = etcd.commit(writes).await.map_err(Refusal::uncertain)?;
        let revision = revision.ok_or_else(Refusal::raced)? as u64;
        for change in &mut changes {
            if matches!(change.action, PoolAction::Created | PoolAction::Updated) {
                change.generation = Some(revision);
            }
        }
        Ok(Applied { revision, changes })
    }
}

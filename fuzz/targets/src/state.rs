//! What a daemon leaves in files for its next run, and in etcd for its fleet. An input is the file's
//! name or the key, a newline, and the contents.

use std::sync::Arc;

use evpulse::state::handover::Handover;
use evpulse::state::objects::{Drains, Index};
use evpulse_config::Document;
use evpulse_engine::fleet::{Meta, Mirror, PoolRecord, Record};
use evpulse_engine::message::Instance;
use evpulse_engine::prober::{Prober, Setup};
use evpulse_engine::{Pool, Time};
use evpulse_fleet::{key, record};

use crate::config::{catalog, importing_catalog, run, small};

pub fn file(input: &[u8]) -> bool {
    let read = match crate::split(input) {
        (b"objects.json", text) => objects(text),
        (b"handover.json", text) => handover(text),
        (b"imports.json", text) => imports(text),
        (key, value) => record(key, value),
    };
    read.is_some()
}

fn record(key: &[u8], value: &[u8]) -> Option<()> {
    let (key, mut mirror) = (key::parse(key)?, Mirror::default());
    let stored = record::stored(&key, Meta::default(), value);
    let record = stored.record.clone();
    mirror.apply(key.clone(), Some(stored));
    mirror.apply(key.clone(), None);
    assert!(mirror.get(&key).is_none());
    let record = record?;
    if let Record::Ballot(ballot) = &record {
        let backends = ["10.0.0.1:80", "10.0.0.2:80"].map(|it| it.parse().unwrap());
        let pool = Arc::new(Pool::new("p".into(), "t".into(), backends));
        let pool = PoolRecord {
            stamp: "s".into(),
            ..PoolRecord::new(pool, None, 3)
        };
        assert!(ballot.votes(&pool).is_none_or(|votes| votes.len() == 2));
    }
    if let Record::Pool(_) = &record {
        assert_eq!(
            record::decode(&key, &record::encode(&record)).unwrap().0,
            record
        );
    }
    Some(())
}

fn objects(text: &[u8]) -> Option<()> {
    let origin = Document::label("stored".into());
    let (index, stored) = Index::decode(text, &origin).ok()?;
    run(&catalog(stored.clone()).ok()?.config(), index.drains(), &[]);
    let snapshot = index.encode(stored.into_iter()).unwrap();
    let (again, stored) = Index::decode(&snapshot, &origin).unwrap();
    assert_eq!(again.encode(stored.into_iter()).unwrap(), snapshot);
    Some(())
}

fn handover(text: &[u8]) -> Option<()> {
    let Handover { epoch, pools, .. } = Handover::decode(text).ok()?;
    let (instance, key) = (Instance(1), [0; 16]);
    let setup = Setup {
        instance,
        key,
        epoch,
    };
    Prober::new(setup, Time::from_nanos(1 << 40));
    run(small(), &Drains::new(), &pools);
    Some(())
}

/// No offer may cost the host its own pools.
fn imports(text: &[u8]) -> Option<()> {
    let (mut catalog, own) = (importing_catalog(), &small().pools);
    catalog.import(evpulse::state::imports::decode(text).ok()?);
    let joined = catalog.config();
    assert_eq!(joined.pools[..own.len()], *own);
    run(&joined, &Drains::new(), &[]);
    (joined.pools.len() > own.len()).then_some(())
}

//! What a daemon leaves in files for its next run, and in etcd for its fleet. An input is the file's
//! name or the key, a newline, and the contents.

use std::collections::BTreeMap;

use evpulse::config::{Document, Kind, Spec};
use evpulse::fleet::mirror::{Meta, Mirror};
use evpulse::fleet::record::{Entry, Key};
use evpulse::imports::Provider;
use evpulse::run_dir::Handover;
use evpulse::store::{Drains, Ledger};
use evpulse_engine::Time;
use evpulse_engine::message::Instance;
use evpulse_engine::prober::{Prober, Setup};

use crate::config::{RUNNING, run};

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
    let (key, mut mirror) = (Key::parse(key)?, Mirror::default());
    mirror.apply(key.clone(), Some((Meta::default(), value)));
    let readable = mirror.unreadable.is_empty();
    let pool = br#"{"version":1,"observers":3,"stamp":"s",
        "spec":{"name":"p","tenant":"t","backends":["10.0.0.1:80","10.0.0.2:80"]}}"#;
    for row in mirror.ballots.values().flat_map(BTreeMap::values) {
        let entry = Entry::decode("p", pool).unwrap();
        let votes = row.value.as_ref().and_then(|ballot| ballot.votes(&entry));
        assert!(votes.is_none_or(|votes| votes.len() == 2));
    }
    for (name, row) in &mirror.pools {
        let again = row
            .value
            .as_ref()
            .map(|it| Entry::decode(name, &it.encode()).unwrap());
        assert_eq!(again.as_ref(), row.value.as_deref());
    }
    mirror.apply(key, None);
    assert!(mirror.unreadable.is_empty() && mirror.pool_names().is_empty());
    readable.then_some(())
}

fn objects(text: &[u8]) -> Option<()> {
    let (outline, config) = &*RUNNING;
    let origin = Document::label("stored".into());
    let (ledger, stored) = Ledger::decode(text, &origin).ok()?;
    let own = outline.specs(config, |_, _| Some(&origin)).unwrap();
    let (_, config) = outline.assemble([&own[..], &stored].concat()).ok()?;
    run(&config, &ledger.drained, &[]);
    let (again, _) = Ledger::decode(&ledger.encode(&stored), &origin).unwrap();
    assert_eq!(again, ledger);
    Some(())
}

fn handover(text: &[u8]) -> Option<()> {
    let Handover { epoch, pools, .. } = serde_json::from_slice(text).ok()?;
    let (instance, key) = (Instance(1), [0; 16]);
    let setup = Setup {
        instance,
        key,
        epoch,
    };
    Prober::new(setup, Time::from_nanos(1 << 40));
    run(&RUNNING.1, &Drains::new(), &pools);
    Some(())
}

/// No offer may cost the host its own pools.
fn imports(text: &[u8]) -> Option<()> {
    let (outline, config) = &*RUNNING;
    let origin = Document::label("imported".into());
    let offers: BTreeMap<Provider, Vec<String>> = serde_json::from_slice(text).ok()?;
    let guests = offers.values().flatten().filter_map(|json| {
        match Spec::restore(Kind::Pool, json, &origin) {
            Ok(Spec::Pool(pool)) => Some(pool),
            _ => None,
        }
    });
    let own = outline.specs(config, |_, _| Some(&origin)).unwrap();
    let (joined, causes) = outline.admit(own, guests.collect(), |_| false);
    let joined = joined.unwrap_or_else(|| panic!("no config is left: {causes:?}"));
    assert_eq!(joined.pools[..config.pools.len()], config.pools);
    run(&joined, &Drains::new(), &[]);
    (joined.pools.len() > config.pools.len()).then_some(())
}

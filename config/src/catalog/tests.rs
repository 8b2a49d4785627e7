use std::collections::BTreeMap;
use std::sync::Arc;

use evpulse_engine::{ConfigChange, Origin, Pool, PoolName, PoolOffer};
use serde_json::{Value, json};

use crate::limits::{MAX_ANNOUNCED, MAX_MONITORS_ON_PORT};
use crate::{Catalog, Document, Draft, Kind, Loaded, PoolSpec, Spec, restore_pool};

const CONFIG: &str = r#"
    output.nftables = {}
    dataplane.max_rate = 300
    ovn = [{ southbound = "unix:/none", zone = "z", tenant = "a" }]
    tenant = [
        { name = "a", vni = 1, source_mac = "02:00:00:00:00:01", source_ips = ["10.0.0.250"], max_monitors = 2 },
        { name = "b", vni = 2, source_mac = "02:00:00:00:00:01", source_ips = ["10.0.0.250"] },
        { name = "c", vni = 3, source_mac = "02:00:00:00:00:01", source_ips = ["10.0.0.250"], mark = 3, ingress = ["c"] },
        { name = "d", vni = 4, source_mac = "02:00:00:00:00:01", source_ips = ["10.0.0.250"], mark = 4, ingress = ["d"] },
    ]"#;

fn draft() -> Draft {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("evpulse.toml");
    std::fs::write(&path, CONFIG).unwrap();
    Draft::load(&path).unwrap().0
}

fn catalog() -> Catalog {
    let draft = draft();
    let loaded = Loaded::new("file".into(), &draft, &draft.assemble().unwrap());
    let mut catalog = Catalog::new(&loaded, Document::label("store".into()));
    let proposal = catalog.propose_file(loaded, Vec::new()).unwrap();
    catalog.commit(proposal);
    catalog
}

fn pool(tenant: &str, host: u8) -> Value {
    json!({"name": format!("{tenant}{host}"), "tenant": tenant, "backends": [format!("10.0.0.{host}:80")]})
}

fn typed(pool: &Value) -> Arc<Pool> {
    Arc::new(restore_pool(&pool.to_string(), "test").unwrap().object)
}

/// Makes `pools` all that OVN offers.
fn offer(catalog: &mut Catalog, pools: &[Value]) -> Vec<ConfigChange> {
    let pools: Vec<_> = pools.iter().map(typed).collect();
    let kept = PoolOffer::KeepOnly(pools.iter().map(|it| it.name.clone()).collect());
    let offers = pools.into_iter().map(PoolOffer::Put).chain([kept]);
    catalog.import(offers.map(|it| (Origin::Ovn, it)).collect())
}

/// `None` if the pool is refused.
fn put(catalog: &mut Catalog, pool: &Value) -> Option<Vec<ConfigChange>> {
    let document = Document::new("request", pool.to_string().into()).unwrap();
    let proposal = catalog.propose(catalog.read(Some(Kind::Pool), &document).unwrap());
    Some(catalog.commit(proposal.ok()?))
}

#[test]
fn pools_that_do_not_fit_displace_no_running_pool_and_no_other_tenant() {
    let mut many = vec![pool("a", 250), pool("nobody", 1)];
    many.extend((1..=30).map(|host| pool("a", host)));
    many.push(pool("b", 1));
    let mut catalog = catalog();
    offer(&mut catalog, &[pool("a", 30)]);
    offer(&mut catalog, &many);
    assert_eq!(catalog.names(Kind::Pool), ["a1", "a30", "b1"]);
    let warnings = catalog.import_warnings();
    for cause in [
        "belongs to the source",
        "no tenant \"nobody\"",
        "\"a2\" would exceed its tenant's",
    ] {
        assert!(
            warnings.iter().any(|it| it.contains(cause)),
            "{cause}: {warnings:?}"
        );
    }
}

#[test]
fn a_port_with_too_many_checks_keeps_those_that_run() {
    let timed = |n: usize| {
        let mut pool = pool("b", 1);
        pool["name"] = format!("p{n}").into();
        pool["check"] = json!({"interval": format!("{}ms", 1000 + n)});
        pool
    };
    let mut catalog = catalog();
    offer(&mut catalog, &[timed(MAX_MONITORS_ON_PORT)]);
    offer(
        &mut catalog,
        &Vec::from_iter((0..=MAX_MONITORS_ON_PORT).map(timed)),
    );
    assert_eq!(catalog.pools().count(), MAX_MONITORS_ON_PORT);
    let warnings = catalog.import_warnings();
    assert!(
        warnings[0].contains("\"p255\" would exceed the most checks"),
        "{warnings:?}"
    );
}

#[test]
fn pools_that_overlap_another_tenant_go_in_one_pass_and_take_no_other_along() {
    let served = |name: &str, tenant, port: u16, backends: &[&str]| {
        let frontends = [format!("203.0.113.1:{port}")];
        json!({"name": name, "tenant": tenant, "frontends": frontends, "backends": backends})
    };
    let mut pools = vec![served("first", "a", 1, &["10.0.0.1:80"])];
    let both = ["10.0.0.1:80", "10.0.0.2:80"];
    pools.extend((2..50).map(|port| served(&format!("b{port}"), "b", port, &both)));
    pools.push(served("last", "a", 50, &["10.0.0.2:80"]));
    let mut catalog = catalog();
    offer(&mut catalog, &pools);
    assert_eq!(catalog.names(Kind::Pool), ["first", "last"]);
    // Each pass gives one.
    assert_eq!(catalog.import_warnings().len(), 1);
}

#[test]
fn an_own_pool_takes_the_room_of_an_imported_one_and_gives_it_back() {
    let mut catalog = catalog();
    offer(&mut catalog, &[pool("a", 1), pool("a", 2)]);
    put(&mut catalog, &pool("a", 3)).unwrap();
    assert_eq!(catalog.names(Kind::Pool), ["a3", "a1"]);
    catalog.commit(catalog.propose_removal(Kind::Pool, "a3"));
    assert_eq!(catalog.names(Kind::Pool), ["a1", "a2"]);
    assert_eq!(catalog.import_warnings(), [""; 0]);
}

#[test]
fn a_new_pool_is_checked_against_none_that_it_cannot_clash_with() {
    let mut catalog = catalog();
    for host in 1..200 {
        assert_eq!(put(&mut catalog, &pool("b", host)).unwrap().len(), 1);
    }
    assert_eq!(
        catalog.scope([&*typed(&pool("b", 200))].into_iter()).len(),
        0
    );
}

#[test]
fn writes_and_imports_are_held_to_the_limit_of_announced_addresses() {
    let announcing = |name: &str, addresses: std::ops::Range<usize>, port: u16| {
        let frontends = Vec::from_iter(addresses.map(|n| format!("[2001:db8::1:{n:x}]:{port}")));
        json!({"name": name, "tenant": "b", "backends": [], "frontends": frontends, "announce": true})
    };
    let (mut catalog, last) = (catalog(), MAX_ANNOUNCED - 1);
    put(&mut catalog, &announcing("many", 0..last, 80)).unwrap();
    assert!(put(&mut catalog, &announcing("two", last..last + 2, 80)).is_none());
    put(&mut catalog, &announcing("same", 0..last, 443)).unwrap();
    let imports =
        [("fits", last), ("over", last + 1)].map(|(name, n)| announcing(name, n..n + 1, 80));
    offer(&mut catalog, &imports);
    assert_eq!(catalog.names(Kind::Pool), ["many", "same", "fits"]);
    assert!(catalog.import_warnings()[0].contains("the most addresses that a host can announce"));
    put(&mut catalog, &announcing("own", last + 2..last + 3, 80)).unwrap();
    assert_eq!(catalog.names(Kind::Pool), ["many", "same", "own"]);
}

fn random_pool(random: &mut fastrand::Rng, prefix: &str) -> Value {
    let backends: BTreeMap<_, _> = (0..random.usize(1..4))
        .map(|_| {
            (
                format!("10.0.{}.{}:80", random.u8(..4), random.u8(1..4)),
                random.u8(..12),
            )
        })
        .collect();
    let backends = backends.into_iter().map(|(address, mac)| {
        json!({"address": address, "mac": (mac < 2).then(|| format!("02:00:00:00:01:0{mac}"))})
    });
    let backends = Vec::from_iter(backends);
    // Some announce an address that other pools have as a backend.
    let announced = (random.u8(..6) == 0).then(|| format!("10.0.{}.1:443", random.u8(..4)));
    json!({
        "name": format!("{prefix}{}", random.u8(..12)),
        "tenant": random.choice(["a", "b", "c", "d"]),
        "backends": backends,
        "announce": announced.is_some(),
        "frontends": announced.or(random.bool().then(|| format!("203.0.113.1:{}", random.u8(1..6)))),
        "check": {"interval": random.choice(["20ms", "1s", "1s", "2s"])},
    })
}

/// Whether a config file with these pools would be valid.
fn is_valid<'a>(base: &Draft, pools: impl Iterator<Item = &'a Arc<Pool>>) -> bool {
    let origin = Document::label(String::new());
    let pools = pools.map(|pool| PoolSpec::of(pool, &origin)).collect();
    Draft {
        pools,
        ..base.clone()
    }
    .assemble()
    .is_ok()
}

#[test]
fn checking_a_few_pools_agrees_with_checking_all() {
    let (base, mut outcomes) = (draft(), [0; 2]);
    for seed in 0..40 {
        let (mut random, mut catalog) = (fastrand::Rng::with_seed(seed), catalog());
        let mut told = BTreeMap::<PoolName, Arc<Pool>>::new();
        for _ in 0..100 {
            let changes = match random.u8(..6) {
                0 => {
                    let name = format!("own{}", random.u8(..12));
                    catalog.commit(catalog.propose_removal(Kind::Pool, &name))
                }
                1 => {
                    let offer = PoolOffer::Put(typed(&random_pool(&mut random, "ovn")));
                    catalog.import(vec![(Origin::Ovn, offer)])
                }
                _ => {
                    let pool = random_pool(&mut random, "own");
                    let new = typed(&pool);
                    let own = catalog
                        .pools()
                        .filter(|it| it.name.starts_with("own") && it.name != new.name);
                    let valid = is_valid(&base, own.chain([&new]));
                    let changes = put(&mut catalog, &pool);
                    assert_eq!(changes.is_some(), valid, "seed {seed}: {pool}");
                    outcomes[usize::from(valid)] += 1;
                    changes.unwrap_or_default()
                }
            };
            for change in changes {
                match change {
                    ConfigChange::PutPool(pool, _) => told.insert(pool.name.clone(), pool),
                    ConfigChange::RemovePool(name) => told.remove(&name),
                    other => panic!("{other:?}"),
                };
            }
            assert!(is_valid(&base, catalog.pools()), "seed {seed}");
            let running = catalog.pools().map(|it| (it.name.clone(), it.clone()));
            assert_eq!(told, running.collect(), "seed {seed}");
        }
    }
    assert!(outcomes.iter().all(|&count| count > 500), "{outcomes:?}");
}

#[test]
fn a_stored_key_that_this_release_lacks_is_named_and_costs_no_pool() {
    let mut stored = pool("b", 1);
    (stored["affinity"], stored["check"]) = ("source".into(), json!({"rise": 5, "jitter": "/"}));
    let origin = Document::label("store".into());
    let restored = Spec::restore(Kind::Pool, &stored.to_string(), &origin).unwrap();
    assert_eq!(restored.unknown_keys, ["\"jitter\"", "\"affinity\""]);
    assert!(restored.object.json().contains("\"rise\":5"));
}

//! Config files, and what the other targets need of a config.

use std::net::IpAddr;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use evpulse::state::objects::Drains;
use evpulse_config::{Catalog, Config, ConfigErrors, Document, Draft, Loaded, Spec};
use evpulse_engine::health_table::{HealthTable, PoolSpec};
use evpulse_engine::message::Instance;
use evpulse_engine::output::PoolState;
use evpulse_engine::selection::SavedSelection;
use evpulse_engine::{Fabric, Location, Mac, Time, Vni};

static SMALL: LazyLock<Loaded> = LazyLock::new(|| {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../seeds/config/small.toml");
    evpulse_config::load(&path).expect("the seed is valid")
});

/// The same objects on a host that imports pools from OVN and from a fleet.
static IMPORTING: LazyLock<Loaded> = LazyLock::new(|| {
    let sections = "[[ovn]]\nsouthbound = 'unix:/unused'\nzone = 'z'\ntenant = 'blue'\n[fleet]\netcd = ['http://unused:1']";
    let text = [include_str!("../../seeds/config/small.toml"), sections].join("\n");
    let document = Document::new("importing", text.into()).expect("it is text");
    let draft = Draft::parse(&document).expect("it is well formed");
    let config = draft.assemble().expect("it is valid");
    Loaded::new("importing".into(), &draft, &config)
});

/// A small config with these `stored` objects, which is what requests and state files are added to.
pub fn catalog(stored: Vec<Spec>) -> Result<Catalog, ConfigErrors> {
    catalog_of(&SMALL, stored)
}

pub fn importing_catalog() -> Catalog {
    catalog_of(&IMPORTING, Vec::new()).expect("it is valid")
}

fn catalog_of(loaded: &Loaded, stored: Vec<Spec>) -> Result<Catalog, ConfigErrors> {
    let mut catalog = Catalog::new(loaded, Document::label("stored".into()));
    let proposal = catalog.propose_file(loaded.clone(), stored)?;
    catalog.commit(proposal);
    Ok(catalog)
}

pub fn small() -> &'static Config {
    &SMALL.config
}

/// `include` is not followed, since the fuzzer would choose the files.
pub fn file(input: &[u8]) -> bool {
    let config = Document::new("evpulse.toml", input.into()).and_then(|it| Draft::config_of(&it));
    let ran = config.map(|config| run(&config, &Drains::new(), &[]));
    ran.map_err(show).is_ok()
}

pub fn show(errors: ConfigErrors) {
    assert!(!errors.lines().is_empty(), "refused without a cause");
    assert!(!errors.to_string().is_empty());
}

/// Starts a health table on `config`, lets its first results expire, and stops it. It gives what
/// outputs then have.
pub fn run(config: &Config, drains: &Drains, saved: &[SavedSelection]) -> Vec<PoolState> {
    let mut now = Time::ZERO + Duration::from_secs(1000);
    let mut table = HealthTable::new(Instance(1));
    for pool in &config.pools {
        let tenant = config.tenant_of(pool).expect("a pool has its tenant");
        let spec = PoolSpec {
            pool: pool.clone(),
            vni: tenant.vni,
            send: tenant.send,
            drained: drains.get(&pool.name).cloned().unwrap_or_default(),
        };
        table.put_pool(
            spec,
            saved.iter().find(|it| it.pool == pool.name),
            &AllLocal,
            now,
        );
        table.set_ready(tenant.vni, tenant.source.is_some(), now);
    }
    for _ in 0..2 {
        table.settle(&AllLocal, now);
        table.take_commands(now);
        now = now + Duration::from_secs(10);
    }
    table.hand_over(Some(config.host.restart_grace), now);
    let states = config.pools.iter().map(|pool| {
        let selection = table.selection(&pool.name).expect("the pool was put");
        for target in selection
            .v4
            .serving
            .iter()
            .chain(selection.v6.serving.iter())
        {
            let mut backends = pool.backends.iter();
            let listed = backends.any(|it| it.address() == target.address && it.enabled);
            assert!(listed, "{} serves {}", pool.name, target.address);
        }
        let (pool, tenant) = (pool.clone(), config.tenant_of(pool).cloned());
        PoolState {
            pool,
            tenant,
            selection,
        }
    });
    states.collect()
}

struct AllLocal;

impl Fabric for AllLocal {
    fn neighbour(&self, _: Vni, _: IpAddr) -> Option<Mac> {
        Some(Mac([2, 0, 0, 0, 0, 1]))
    }

    fn locate(&self, _: Vni, _: Mac) -> Option<Location> {
        Some(Location::Local(1))
    }
}

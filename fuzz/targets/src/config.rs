//! Config files, and what the other targets need of a config.

use std::net::IpAddr;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use evpulse::config::{self, Config, ConfigErrors, Document, Draft, Outline};
use evpulse::control::desired;
use evpulse::output::{Mandate, Snapshot};
use evpulse::store::Drains;
use evpulse_engine::health_table::{Fabric, HealthTable, SavedSelection};
use evpulse_engine::message::Instance;
use evpulse_engine::selection::Selection;
use evpulse_engine::{Location, Mac, Time, Vni};

/// What requests and state files are added to.
pub static RUNNING: LazyLock<(Outline, Config)> = LazyLock::new(|| {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../seeds/config/small.toml");
    config::load_outlined(&path).expect("the seed is valid")
});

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

/// What outputs get of `config` when no backend has answered.
pub fn snapshot(config: Config) -> Snapshot {
    Snapshot {
        pools: run(&config, &Drains::new(), &[]),
        config: config.into(),
        mandate: Mandate::Alone,
    }
}

/// Starts a health table on `config`, lets its first results expire, and stops it.
pub fn run(config: &Config, drains: &Drains, memories: &[SavedSelection]) -> Vec<Selection> {
    let mut now = Time::ZERO + Duration::from_secs(1000);
    let mut health_table = HealthTable::new(Instance(1));
    health_table.configure(desired::pools(config, drains), memories, &AllLocal, now);
    for vni in desired::sources(config).into_keys() {
        health_table.set_ready(vni, true, now);
    }
    for _ in 0..2 {
        health_table.settle(now);
        health_table.orders(now);
        now = now + Duration::from_secs(10);
    }
    health_table.hand_over(Some(config.restart_grace), now);
    for (pool, selection) in config.pools.iter().zip(health_table.selections()) {
        for target in selection.v4.serving.iter().chain(&*selection.v6.serving) {
            let mut backends = pool.backends.iter();
            let listed = backends.any(|it| it.address == target.address && it.enabled);
            assert!(listed, "{} serves {}", pool.name, target.address);
        }
    }
    health_table.selections()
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

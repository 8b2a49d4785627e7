//! What a config asks of the health table and of the sources.

use std::collections::BTreeMap;

use evpulse_engine::health_table::PoolSpec;
use evpulse_engine::selection::Target;
use evpulse_engine::{SendMode, Source, Vni};

use crate::config::Config;
use crate::store::Drains;

/// The filter lets through this many times the replies that a tenant's probes should bring, which
/// covers retries, several paths and checks brought forward.
const REPLY_HEADROOM: f64 = 4.0;
const LEAST_REPLY_RATE: u32 = 1000;

/// A source that this host should advertise.
#[derive(Clone, Debug, PartialEq)]
pub struct Wanted {
    pub tenant: String,
    pub source: Source,
    pub send: SendMode,
    pub udp_port: Option<u16>,
    pub any_vtep: bool,
    pub replies_per_second: u32,
}

/// The sources that this host owns and that a check uses. In a fleet, any may be given a check at
/// any moment, so all are kept ready.
pub fn sources(config: &Config) -> BTreeMap<Vni, Wanted> {
    let mut rates = BTreeMap::new();
    if config.fleet.is_some() {
        rates.extend((0..config.tenants.len()).map(|tenant| (tenant, 0.0)));
    }
    for pool in config.pools.iter().filter(|pool| !pool.backends.is_empty()) {
        if let Some(check) = pool.check {
            // However long the interval, the first round goes within a second.
            let rate = pool.backends.len() as f64 / check.interval.as_secs_f64().min(1.0);
            *rates.entry(pool.tenant).or_insert(0.0) += rate;
        }
    }
    let wanted = rates.into_iter().filter_map(|(tenant, rate)| {
        let tenant = &config.tenants[tenant];
        let rate = f64::min(rate, config.dataplane.max_rate.into());
        let wanted = Wanted {
            tenant: tenant.name.clone(),
            source: tenant.source?,
            send: tenant.send,
            udp_port: tenant.udp_port,
            any_vtep: tenant.any_vtep,
            replies_per_second: LEAST_REPLY_RATE.saturating_add((rate * REPLY_HEADROOM) as u32),
        };
        Some((tenant.vni, wanted))
    });
    wanted.collect()
}

pub fn pools(config: &Config, drains: &Drains) -> Vec<PoolSpec> {
    let specs = config.pools.iter().map(|pool| {
        let tenant = &config.tenants[pool.tenant];
        let backends = || pool.backends.iter();
        let targets = backends().map(|backend| Target {
            address: backend.address,
            weight: backend.weight,
        });
        let macs = backends().filter_map(|backend| Some((backend.address.ip(), backend.mac?)));
        PoolSpec {
            name: pool.name.clone(),
            vni: tenant.vni,
            send: tenant.send,
            targets: targets.collect(),
            macs: macs.collect(),
            check: pool.check,
            when_empty: pool.when_empty,
            when_stale: pool.when_stale,
            drained: drains.get(&pool.name).cloned().unwrap_or_default(),
            disabled: backends()
                .filter(|it| !it.enabled)
                .map(|it| it.address)
                .collect(),
        }
    });
    specs.collect()
}

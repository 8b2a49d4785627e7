//! Counting a config's monitors and probes, and holding them to the limits.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use evpulse_engine::Check;

use super::draft::Draft;
use super::error::{Fault, Problems};
use super::limits::MAX_MONITORS;
use super::pool::PoolSpec;
use super::tenant::TenantSpec;

/// Rates are summed in probes per this many seconds, so that a slow check counts for something.
const RATE_WINDOW: u128 = 1_000_000;

/// `members` holds the pools of each of the draft's tenants.
pub(super) fn check(draft: &Draft, members: &[Vec<&PoolSpec>], problems: &Problems) {
    let max_rate = draft.settings.dataplane.max_rate;
    let mut load = Load::default();
    for (tenant, pools) in draft.tenants.iter().zip(members) {
        let probed_here = tenant.source_on(&draft.settings.name).is_some();
        count_monitors(tenant, pools, problems, |pool, check, monitors| {
            if probed_here {
                load.add(pool, check, monitors, max_rate);
            }
        });
    }
    load.check(max_rate, problems);
}

/// Those of `imports` that would cross a limit beside the draft's pools and the imports before them,
/// each with the limit's name.
pub(super) fn excess<'a>(
    draft: &'a Draft,
    imports: impl Iterator<Item = &'a PoolSpec>,
) -> HashMap<String, &'static str> {
    let settings = &draft.settings;
    let tenants = draft.tenants.iter();
    let mut tenants: HashMap<_, _> = tenants
        .map(|it| (it.name(), (it, HashSet::new())))
        .collect();
    let (mut monitors, mut rate, mut excess) = (0, 0, HashMap::new());
    let own = draft.pools.iter().map(|pool| (pool, false));
    for (pool, is_import) in own.chain(imports.map(|pool| (pool, true))) {
        let (Some(check), Some((tenant, probed))) = (pool.check, tenants.get_mut(pool.tenant()))
        else {
            continue;
        };
        let streams = endpoints(pool, check).map(|endpoint| (portless(check), endpoint));
        let new: HashSet<_> = streams.filter(|it| !probed.contains(it)).collect();
        let here = tenant.source_on(&settings.name).map_or(0, |_| new.len());
        let quota = tenant.max_monitors.map_or(usize::MAX, |it| it as usize);
        let limit = if probed.len() + new.len() > quota {
            Some("its tenant's max_monitors")
        } else if monitors + here > MAX_MONITORS as usize {
            Some("the most monitors that a host can have")
        } else if rate + rate_of(check, here)
            > u128::from(settings.dataplane.max_rate) * RATE_WINDOW
        {
            Some("max_rate")
        } else {
            None
        };
        match limit.filter(|_| is_import) {
            Some(limit) => drop(excess.insert(pool.name().to_owned(), limit)),
            None => {
                probed.extend(new);
                monitors += here;
                rate += rate_of(check, here);
            }
        }
    }
    excess
}

/// What tells one stream of probes to an endpoint from another.
fn portless(check: Check) -> Check {
    Check {
        port: None,
        ..check
    }
}

fn endpoints(pool: &PoolSpec, check: Check) -> impl Iterator<Item = (IpAddr, u16)> {
    let backends = pool.backends.iter().map(|backend| &backend.value);
    let addresses = backends.filter(|it| it.enabled).map(|it| it.address);
    addresses.map(move |it| (it.ip(), check.port.unwrap_or(it.port())))
}

/// Probes in [`RATE_WINDOW`].
fn rate_of(check: Check, monitors: usize) -> u128 {
    monitors as u128 * RATE_WINDOW * 1_000_000_000 / check.interval.as_nanos()
}

/// The probing that a config asks of this host, and the pools with which it first exceeds a limit.
#[derive(Default)]
struct Load<'a> {
    monitors: usize,
    /// Probes in [`RATE_WINDOW`].
    rate: u128,
    too_many: Option<&'a PoolSpec>,
    too_fast: Option<&'a PoolSpec>,
}

impl<'a> Load<'a> {
    fn add(&mut self, pool: &'a PoolSpec, check: Check, monitors: usize, max_rate: u32) {
        self.monitors += monitors;
        self.rate += rate_of(check, monitors);
        if self.monitors > MAX_MONITORS as usize {
            self.too_many.get_or_insert(pool);
        }
        if self.rate > u128::from(max_rate) * RATE_WINDOW {
            self.too_fast.get_or_insert(pool);
        }
    }

    fn check(&self, max_rate: u32, problems: &Problems) {
        if let Some(pool) = self.too_many {
            pool.report(problems, pool.name.span, || {
                let count = self.monitors;
                Fault::new(format!(
                    "this host would have {count} monitors, and the limit is {MAX_MONITORS}"
                ))
                .help("share the tenants among hosts with owner")
            });
        }
        if let Some(pool) = self.too_fast {
            pool.report(problems, pool.name.span, || {
                let rate = self.rate.div_ceil(RATE_WINDOW);
                Fault::new(format!(
                    "this host would send {rate} probes a second, and max_rate is {max_rate}"
                ))
                .help("lengthen the intervals, or raise max_rate in [dataplane]")
            });
        }
    }
}

/// Tells `count` how many monitors each pool adds to its tenant, and holds that to its quota.
fn count_monitors<'a>(
    tenant: &TenantSpec,
    pools: &[&'a PoolSpec],
    problems: &Problems,
    mut count: impl FnMut(&'a PoolSpec, Check, usize),
) {
    let quota = tenant
        .max_monitors
        .map_or(usize::MAX, |quota| quota as usize);
    let mut streams: HashMap<Check, HashSet<(IpAddr, u16)>> = HashMap::new();
    let mut total = 0;
    let mut excess = None;
    for pool in pools {
        let Some(check) = pool.check else { continue };
        let probed = streams.entry(portless(check)).or_default();
        let before = probed.len();
        probed.extend(endpoints(pool, check));
        count(pool, check, probed.len() - before);
        total += probed.len() - before;
        if total > quota {
            excess.get_or_insert(pool);
        }
    }
    if let Some(pool) = excess {
        pool.report(problems, pool.name.span, || {
            let tenant = tenant.name();
            Fault::new(format!(
                "tenant {tenant:?} would have {total} monitors, and its max_monitors is {quota}"
            ))
            .help("remove backends, or raise max_monitors")
        });
    }
}

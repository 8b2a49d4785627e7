//! Counting a config's monitors, probes and announced addresses, and holding them to the limits.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::ops::{Add, Sub};

use evpulse_engine::Check;
use smallvec::SmallVec;

use crate::error::{Fault, Problems};
use crate::limits::{MAX_ANNOUNCED, MAX_MONITORS, MAX_MONITORS_ON_PORT};
use crate::pool::PoolSpec;
use crate::settings::Settings;
use crate::tenant::TenantSpec;

/// Rates are summed in probes per this many seconds, so that a slow check counts for something.
const RATE_WINDOW: u128 = 1_000_000;

/// A probed port of a backend. A `SocketAddr` is 12 bytes larger.
type Port = (IpAddr, u16);

/// `members` holds the pools of each of the tenants. A limit is reported at the pool with
/// which it is first exceeded.
pub(crate) fn check(
    settings: &Settings,
    tenants: &[TenantSpec],
    members: &[Vec<&PoolSpec>],
    problems: &Problems,
) {
    let max_rate = settings.dataplane.max_rate;
    let mut load = Load::default();
    let (mut too_many, mut too_fast, mut too_many_announced) = (None, None, None);
    for (tenant, pools) in tenants.iter().zip(members) {
        let mut monitors = Monitors::of(tenant, settings);
        let mut over_quota = None;
        for pool in pools {
            let new = monitors.lacking(pool);
            if let Some(port) = new.full {
                pool.report(problems, pool.name.span, || {
                    let cause = format!("more than {MAX_MONITORS_ON_PORT} different checks");
                    Fault::new(format!("{port} would have {cause}, which is the limit"))
                        .help("pools whose checks are the same share one monitor")
                });
            }
            load = load + new.load;
            monitors.add(new);
            over_quota = over_quota.or((monitors.count > monitors.quota).then_some(pool));
            too_many = too_many.or(load.is_too_many().then_some(pool));
            too_fast = too_fast.or(load.is_too_fast(max_rate).then_some(pool));
            too_many_announced = too_many_announced.or(load.announces_too_many().then_some(pool));
        }
        if let Some(pool) = over_quota {
            pool.report(problems, pool.name.span, || {
                let (tenant, Monitors { count, quota, .. }) = (tenant.name(), monitors);
                Fault::new(format!(
                    "tenant {tenant:?} would have {count} monitors, and its max_monitors is {quota}"
                ))
                .help("remove backends, or raise max_monitors")
            });
        }
    }
    if let Some(pool) = too_many {
        pool.report(problems, pool.name.span, || {
            let count = load.monitors;
            Fault::new(format!(
                "this host would have {count} monitors, and the limit is {MAX_MONITORS}"
            ))
            .help("share the tenants among hosts with owner")
        });
    }
    if let Some(pool) = too_many_announced {
        pool.report(problems, pool.name.span, || {
            let count = load.announced;
            Fault::new(format!(
                "this host would announce {count} addresses, and the limit is {MAX_ANNOUNCED}"
            ))
            .help(
                "put several frontends on one address, or share the tenants among hosts with owner",
            )
        });
    }
    if let Some(pool) = too_fast {
        pool.report(problems, pool.name.span, || {
            let rate = load.rate.div_ceil(RATE_WINDOW);
            Fault::new(format!(
                "this host would send {rate} probes a second, and max_rate is {max_rate}"
            ))
            .help("lengthen the intervals, or raise max_rate in [dataplane]")
        });
    }
}

/// Those of `imports` that would cross a limit beside `pools` and the imports before them,
/// each with the limit's name.
pub(crate) fn excess<'a>(
    settings: &Settings,
    (tenants, pools): (&'a [TenantSpec], &'a [PoolSpec]),
    imports: impl Iterator<Item = &'a PoolSpec>,
) -> HashMap<String, &'static str> {
    let tenants = tenants.iter();
    let mut tenants: HashMap<_, _> = tenants
        .map(|it| (it.name(), Monitors::of(it, settings)))
        .collect();
    let (mut load, mut excess) = (Load::default(), HashMap::new());
    let own = pools.iter().map(|pool| (pool, false));
    for (pool, is_import) in own.chain(imports.map(|pool| (pool, true))) {
        let Some(monitors) = tenants.get_mut(pool.tenant()) else {
            continue;
        };
        let new = monitors.lacking(pool);
        let with = load + new.load;
        let limit = if monitors.count + new.count > monitors.quota {
            Some("its tenant's max_monitors")
        } else if new.full.is_some() {
            Some("the most checks that one port of a backend can have")
        } else if with.is_too_many() {
            Some("the most monitors that a host can have")
        } else if with.is_too_fast(settings.dataplane.max_rate) {
            Some("max_rate")
        } else if with.announces_too_many() {
            Some("the most addresses that a host can announce")
        } else {
            None
        };
        match limit.filter(|_| is_import) {
            Some(limit) => drop(excess.insert(pool.name().to_owned(), limit)),
            None => {
                load = with;
                monitors.add(new);
            }
        }
    }
    excess
}

/// The monitors of one tenant, and the addresses that it announces.
struct Monitors {
    count: usize,
    quota: usize,
    probed_here: bool,
    /// A number for each different check, whatever port it names.
    checks: HashMap<Check, u32>,
    /// The numbers of each port's checks.
    ports: HashMap<Port, SmallVec<[u32; 2]>>,
    announced: HashSet<IpAddr>,
}

/// The monitors that a pool would add to its tenant's.
#[derive(Default)]
struct New {
    /// Each port, with the numbers of the checks that it gains.
    ports: HashMap<Port, SmallVec<[u32; 2]>>,
    count: usize,
    announced: HashSet<IpAddr>,
    /// Nothing if another host probes the tenant.
    load: Load,
    /// A port that has room for no more, and is left out of `ports`.
    full: Option<SocketAddr>,
}

impl Monitors {
    fn of(tenant: &TenantSpec, settings: &Settings) -> Self {
        Self {
            count: 0,
            quota: tenant.max_monitors.map_or(usize::MAX, |it| it as usize),
            probed_here: tenant.source_on(&settings.name).is_some(),
            checks: HashMap::new(),
            ports: HashMap::new(),
            announced: HashSet::new(),
        }
    }

    fn lacking(&mut self, pool: &PoolSpec) -> New {
        let mut new = New::default();
        if self.probed_here {
            let addresses = pool.announced().iter().map(|it| it.value.ip());
            new.announced = addresses
                .filter(|it| !self.announced.contains(it))
                .collect();
            new.load.announced = new.announced.len();
        }
        for check in pool.checks() {
            let next = self.checks.len() as u32;
            let number = *self.checks.entry(on_any_port(check)).or_insert(next);
            let before = new.count;
            for backend in pool.backends.iter().filter(|it| it.value.enabled) {
                let address = backend.value.address();
                let port = (address.ip(), check.port.unwrap_or(address.port()));
                let has = self.ports.get(&port).map_or(&[][..], |it| it);
                let gains = new.ports.get(&port).map_or(&[][..], |it| it);
                if has.contains(&number) || gains.contains(&number) {
                    continue;
                }
                if has.len() + gains.len() >= MAX_MONITORS_ON_PORT {
                    new.full.get_or_insert(port.into());
                } else {
                    new.ports.entry(port).or_default().push(number);
                    new.count += 1;
                }
            }
            if self.probed_here {
                new.load = new.load + Load::of(new.count - before, check);
            }
        }
        new
    }

    fn add(&mut self, new: New) {
        self.count += new.count;
        self.announced.extend(new.announced);
        self.ports.reserve(new.ports.len());
        for (port, numbers) in new.ports {
            self.ports.entry(port).or_default().extend(numbers);
        }
    }
}

/// Checks that differ only in their `port` share a monitor where they come to the same port.
pub(crate) fn on_any_port(check: &Check) -> Check {
    Check {
        port: None,
        ..check.clone()
    }
}

/// The probing and announcing that a config asks of this host.
#[derive(Clone, Copy, Default)]
pub(crate) struct Load {
    pub monitors: usize,
    /// Probes in [`RATE_WINDOW`].
    rate: u128,
    announced: usize,
}

impl Load {
    pub fn of(monitors: usize, check: &Check) -> Self {
        let rate = monitors as u128 * RATE_WINDOW * 1_000_000_000 / check.interval.as_nanos();
        Self {
            monitors,
            rate,
            announced: 0,
        }
    }

    fn announces_too_many(self) -> bool {
        self.announced > MAX_ANNOUNCED
    }

    pub fn is_too_many(self) -> bool {
        self.monitors > MAX_MONITORS as usize
    }

    pub fn is_too_fast(self, max_rate: u32) -> bool {
        self.rate > u128::from(max_rate) * RATE_WINDOW
    }
}

impl Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            monitors: self.monitors + other.monitors,
            rate: self.rate + other.rate,
            announced: self.announced + other.announced,
        }
    }
}

impl Sub for Load {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            monitors: self.monitors - other.monitors,
            rate: self.rate - other.rate,
            announced: self.announced - other.announced,
        }
    }
}

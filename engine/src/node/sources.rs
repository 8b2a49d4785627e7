//! Which sources this host should advertise.

use std::collections::BTreeMap;
use std::iter::Sum;
use std::ops::{Add, Sub};

use crate::dataplane::WantedSource;
use crate::stream::{CLOSE_TIMEOUT, MAX_FRAMES_PER_CHECK};
use crate::{Check, Map, Tenant, TenantName, Time, Vni};

/// The filter lets through this many times the replies that a tenant's probes should bring, which
/// covers retries, several paths and checks brought forward.
const REPLY_HEADROOM: u32 = 4;
const LEAST_REPLY_RATE: u32 = 1000;

/// The checks that start in a second, at most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct CheckRate {
    without_data: u64,
    with_data: u64,
}

impl CheckRate {
    pub fn of(check: &Check, per_second: u64) -> Self {
        let (without_data, with_data) = match check.kind.data() {
            None => (per_second, 0),
            Some(_) => (0, per_second),
        };
        Self {
            without_data,
            with_data,
        }
    }

    pub fn is_zero(self) -> bool {
        self == Self::default()
    }

    fn replies_per_second(self, max_rate: u32) -> u32 {
        let sent = |rate| u32::try_from(rate).map_or(max_rate, |rate| rate.min(max_rate));
        LEAST_REPLY_RATE
            .saturating_add(sent(self.without_data).saturating_mul(REPLY_HEADROOM))
            .saturating_add(sent(self.with_data).saturating_mul(MAX_FRAMES_PER_CHECK))
    }
}

impl Add for CheckRate {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            without_data: self.without_data + other.without_data,
            with_data: self.with_data + other.with_data,
        }
    }
}

impl Sub for CheckRate {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            without_data: self.without_data - other.without_data,
            with_data: self.with_data - other.with_data,
        }
    }
}

impl Sum for CheckRate {
    fn sum<I: Iterator<Item = Self>>(rates: I) -> Self {
        rates.fold(Self::default(), Self::add)
    }
}

/// Holds a tenant's rate of checks that carry data for a moment after it falls, so that the source
/// and its place in the filter outlast the connections that are closing.
#[derive(Default)]
pub(super) struct DataRates {
    current: Map<TenantName, u64>,
    held: BTreeMap<TenantName, (Time, u64)>,
}

impl DataRates {
    /// Notes that the tenant's checks now have this `rate`.
    pub fn with_closing(&mut self, tenant: &TenantName, rate: CheckRate, now: Time) -> CheckRate {
        let before = match rate.with_data {
            0 => self.current.remove(tenant),
            with_data => self.current.insert(tenant.clone(), with_data),
        };
        let mut held = self.held.get(tenant).map_or(0, |&(_, held)| held);
        if let Some(before) = before.filter(|&before| before > rate.with_data) {
            held = held.max(before);
            (self.held).insert(tenant.clone(), (now + CLOSE_TIMEOUT, held));
        }
        let with_data = rate.with_data.max(held);
        CheckRate { with_data, ..rate }
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.held.values().map(|&(until, _)| until).min()
    }

    /// The tenants whose rate is held no longer.
    pub fn take_ended(&mut self, now: Time) -> impl Iterator<Item = TenantName> {
        let ended = self
            .held
            .extract_if(.., move |_, &mut (until, _)| until <= now);
        ended.map(|(tenant, _)| tenant)
    }
}

/// `None` if the tenant has no source on this host.
pub(super) fn wanted(tenant: &Tenant, rate: CheckRate, max_rate: u32) -> Option<WantedSource> {
    Some(WantedSource {
        tenant: tenant.name.clone(),
        source: tenant.source?,
        l3vni: tenant.l3vni,
        send: tenant.send,
        udp_port: tenant.udp_port,
        any_vtep: tenant.any_vtep,
        replies_per_second: rate.replies_per_second(max_rate),
        carries_data: rate.with_data > 0,
    })
}

/// The VNI in which each tenant was last given a source.
#[derive(Default)]
pub(super) struct SourceVnis(Map<TenantName, Vni>);

impl SourceVnis {
    /// Turns changes by tenant into changes by VNI. Two tenants may have swapped their VNIs.
    pub fn by_vni(
        &mut self,
        changes: Vec<(TenantName, Option<(Vni, WantedSource)>)>,
    ) -> BTreeMap<Vni, Option<WantedSource>> {
        let left = changes.iter().filter_map(|it| self.0.remove(&it.0));
        let mut by_vni: BTreeMap<_, _> = left.map(|vni| (vni, None)).collect();
        for (tenant, wanted) in changes {
            if let Some((vni, wanted)) = wanted {
                self.0.insert(tenant, vni);
                by_vni.insert(vni, Some(wanted));
            }
        }
        by_vni
    }
}

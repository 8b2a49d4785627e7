//! Which `snat` addresses this host advertises, and when it withdraws them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use evpulse_engine::{Family, Tenant, TenantName, Vni};
use evpulse_netlink::{HostDevices, RoutingDomain, SnatRow, SnatRows};

use super::conntrack;
use super::layout::usual_zone;

/// Looking for an address's last connections walks conntrack's whole table. It is done at most this
/// often, and takes about 1 part in this of a core.
const CONNECTIONS_INTERVAL: Duration = Duration::from_secs(1);
const CONNECTIONS_SHARE: u32 = 50;
/// How long the route to a new address is given to reach the other hosts.
const SPREAD_TIME: Duration = Duration::from_secs(1);

/// The addresses that the table gives to new connections, each with its tenant's VNI.
pub type Translations = BTreeSet<(Vni, IpAddr)>;

/// A tenant that has frontends, and where it is routed if its devices are there.
pub struct Claim<'a> {
    pub tenant: &'a Tenant,
    pub domain: Option<RoutingDomain>,
    /// Whether it had frontends before its first claim.
    pub was_balanced: bool,
}

#[derive(Default)]
struct OwnRow {
    /// The VNI of the tenant that last wanted it.
    tenant: Option<Vni>,
    /// `None` if an earlier run wrote it.
    written_at: Option<Instant>,
}

#[derive(Default)]
pub struct Snat {
    /// Whether the rows of an earlier run have been read.
    has_adopted: bool,
    rows: BTreeMap<SnatRow, OwnRow>,
    /// The addresses that each tenant was last given. It goes by the VNI, which outlasts a new name.
    sources: BTreeMap<Vni, Vec<IpAddr>>,
    spread_time: Option<Instant>,
    kernel: Option<SnatRows>,
    next_connections_check: Option<Instant>,
}

/// What one step works with, and what it has decided.
struct Step<'a> {
    kernel: SnatRows,
    devices: &'a HostDevices,
    errors: &'a mut Vec<String>,
    wanted: BTreeSet<SnatRow>,
    /// These go, whatever connections they have, unless they are also wanted.
    unwanted: Vec<SnatRow>,
}

enum Reach {
    /// The kernel has the row.
    Written,
    Refused,
    /// The kernel could not be asked, or did not take the row.
    Failed,
}

impl Snat {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// When the first of the addresses that the last step held back may be used.
    pub fn take_spread_time(&mut self) -> Option<Instant> {
        self.spread_time.take()
    }

    /// Brings the kernel's rows up to date, and gives the addresses for new connections.
    pub fn step<'a>(
        &mut self,
        claims: &[Claim<'a>],
        translations: Option<&Translations>,
        devices: &HostDevices,
        errors: &mut Vec<String>,
    ) -> Result<Vec<(&'a TenantName, IpAddr)>> {
        let mut step = Step {
            kernel: self.kernel.take().map_or_else(SnatRows::open, Ok)?,
            devices,
            errors,
            wanted: BTreeSet::new(),
            unwanted: Vec::new(),
        };
        if !self.has_adopted {
            let rows = step.kernel.list(devices)?.into_iter();
            self.rows.extend(rows.map(|row| (row, OwnRow::default())));
            self.has_adopted = true;
        }
        let (mut usable, mut known) = (Vec::new(), std::mem::take(&mut self.sources));
        for claim @ Claim { tenant, .. } in claims {
            let mut sources = known.remove(&tenant.vni);
            if let Some(domain) = &claim.domain {
                let former = sources.or(claim.was_balanced.then(Vec::new));
                let source = |&ip| self.source(tenant, domain, ip, former.as_deref(), &mut step);
                let new: Vec<_> = tenant.snat.iter().filter_map(source).collect();
                usable.extend(new.iter().map(|&ip| (&tenant.name, ip)));
                sources = Some(new);
            }
            self.sources.extend(sources.map(|it| (tenant.vni, it)));
        }
        if let Some(translations) = translations {
            let left_behind = self.left_behind(claims, translations, &mut step);
            match self.without_connections(left_behind, claims) {
                Ok(rows) => step.unwanted.extend(rows),
                Err(error) => step.errors.push(format!("{error:#}")),
            }
        }
        for &row in step.unwanted.iter().filter(|it| !step.wanted.contains(it)) {
            match step.kernel.remove(row, &step.wanted) {
                Ok(()) if self.rows.remove(&row).is_some() => {
                    tracing::info!("removed {row} for snat")
                }
                Ok(()) => {}
                Err(error) => step.errors.push(error.to_string()),
            }
        }
        self.kernel = step.errors.is_empty().then_some(step.kernel);
        Ok(usable)
    }

    /// What the tenant's new connections in the family of `ip` come from, where `None` leaves that
    /// to `masquerade`. `former` has its last addresses, unless it has not been balanced.
    fn source(
        &mut self,
        tenant: &Tenant,
        domain: &RoutingDomain,
        ip: IpAddr,
        former: Option<&[IpAddr]>,
        step: &mut Step<'_>,
    ) -> Option<IpAddr> {
        let row = SnatRow::new(ip, domain, step.devices)?;
        let was_written = self.rows.keys().any(|it| it.has_address_of(&row));
        let reach = self.make_reachable(tenant, row, step);
        let old = (former.into_iter().flatten()).find(|&&it| Family::of(it) == Family::of(ip));
        let spread_time = match reach {
            Reach::Refused => return None,
            // An address in use stays so, and no other is taken unchecked.
            _ if old == Some(&ip) => return Some(ip),
            Reach::Failed if former.is_none() => return was_written.then_some(ip),
            Reach::Failed => None,
            Reach::Written if former.is_none() || tenant.l3vni.is_none() => return Some(ip),
            Reach::Written => match self.rows[&row].written_at.map(|it| it + SPREAD_TIME) {
                Some(time) if Instant::now() < time => Some(time),
                _ => return Some(ip),
            },
        };
        self.spread_time = self.spread_time.into_iter().chain(spread_time).min();
        // An address that is no longer in the config is never written into another table.
        let old = SnatRow::new(*old?, domain, step.devices)?;
        let is_kept = self.rows.keys().any(|it| it.has_address_of(&old))
            && !matches!(self.make_reachable(tenant, old, step), Reach::Refused);
        is_kept.then_some(old.ip)
    }

    /// Writes the row, unless somebody else holds its address.
    fn make_reachable(&mut self, tenant: &Tenant, row: SnatRow, step: &mut Step<'_>) -> Reach {
        let (name, ip) = (&tenant.name, row.ip);
        let written = self.rows.keys().filter(|it| it.has_address_of(&row));
        let written: Vec<_> = written.copied().collect();
        let unused = || format!("tenant {name}: the `snat` address {ip} is not used");
        match step.kernel.holder(row, step.devices) {
            Ok(None) => {}
            Ok(Some(holder)) => {
                (step.errors).push(format!("{}, since {holder}; {}", unused(), holder.remedy()));
                step.unwanted.extend(written);
                return Reach::Refused;
            }
            Err(error) => {
                step.errors.push(format!("tenant {name}: {error}"));
                step.wanted.extend(written);
                return Reach::Failed;
            }
        }
        if let Some(svi) = row.svi_without_address(step.devices) {
            step.errors.push(format!(
                "{}, since it would be the only IPv4 address of {svi}, and removing that flushes \
                 the routes and neighbours there; give {svi} an IPv4 address of its own",
                unused()
            ));
            step.wanted.extend(written);
            return Reach::Refused;
        }
        step.wanted.insert(row);
        // The address may have needed another form before.
        step.unwanted.extend(written);
        let own = self.rows.entry(row).or_default();
        own.tenant = Some(tenant.vni);
        match step.kernel.add(row, step.devices) {
            Ok(true) => {
                own.written_at = Some(Instant::now());
                tracing::info!(tenant = %name, "added {row} for snat");
            }
            Ok(false) => {}
            Err(error) => {
                step.errors.push(format!("tenant {name}: {error}"));
                return Reach::Failed;
            }
        }
        Reach::Written
    }

    /// The rows that only their connections keep. Those that nothing keeps become unwanted.
    fn left_behind(
        &self,
        claims: &[Claim<'_>],
        translations: &Translations,
        step: &mut Step<'_>,
    ) -> Vec<SnatRow> {
        let mut left_behind = Vec::new();
        for (&row, own) in self.rows.iter().filter(|it| !step.wanted.contains(it.0)) {
            let claim = claims.iter().find(|it| Some(it.tenant.vni) == own.tenant);
            let is_routed_elsewhere =
                claim.is_some_and(|it| it.domain.is_some() && it.tenant.snat.contains(&row.ip));
            if is_routed_elsewhere || step.unwanted.contains(&row) {
                step.unwanted.push(row);
                continue;
            }
            if (own.tenant).is_some_and(|it| translations.contains(&(it, row.ip))) {
                continue;
            }
            let svi = row.svi_without_address(step.devices);
            match (step.kernel.holder(row, step.devices), svi) {
                (Ok(Some(_)), _) => step.unwanted.push(row),
                (Ok(None), Some(svi)) if row.is_assigned(step.devices) => step.errors.push(format!(
                    "the old `snat` address {} stays, since removing the only IPv4 address of {svi} \
                     flushes the routes and neighbours there; give {svi} an IPv4 address of its \
                     own, or delete this one with `ip address delete`",
                    row.ip
                )),
                (Ok(None), _) => left_behind.push(row),
                (Err(error), _) => step.errors.push(error.to_string()),
            }
        }
        left_behind
    }

    /// Those of `left_behind` whose connections have closed.
    fn without_connections(
        &mut self,
        mut left_behind: Vec<SnatRow>,
        claims: &[Claim<'_>],
    ) -> Result<Vec<SnatRow>> {
        let start = Instant::now();
        if left_behind.is_empty() || self.next_connections_check.is_some_and(|it| start < it) {
            return Ok(Vec::new());
        }
        let in_use = conntrack::sources_in_use(&left_behind.iter().map(|it| it.ip).collect());
        let pause = CONNECTIONS_INTERVAL.max(start.elapsed() * CONNECTIONS_SHARE);
        self.next_connections_check = Some(start + pause);
        let mut in_use = in_use.context(
            "cannot tell whether an old `snat` address has connections, which takes the kernel's \
             nf_conntrack_netlink",
        )?;
        // The same address in another VRF does not keep this one.
        for Claim { tenant, .. } in claims.iter().filter(|it| it.domain.is_some()) {
            for &ip in &tenant.snat {
                in_use.remove(&(ip, Some(usual_zone(tenant.vni))));
            }
        }
        left_behind.retain(|row| in_use.iter().all(|it| it.0 != row.ip));
        Ok(left_behind)
    }
}

//! Which `snat` addresses this host advertises, and when it withdraws them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use evpulse_engine::{Tenant, TenantName};
use evpulse_netlink::{HostDevices, RoutingDomain, SnatRow, SnatRows};

use super::conntrack;
use super::layout::usual_zone;

/// Looking for an address's last connections walks conntrack's whole table. It is done at most this
/// often, and takes about 1 part in this of a core.
const CONNECTIONS_INTERVAL: Duration = Duration::from_secs(1);
const CONNECTIONS_SHARE: u32 = 50;

/// The addresses that the table gives to new connections, each with its tenant.
pub type Translations = BTreeSet<(TenantName, IpAddr)>;

/// A tenant that has frontends, and where it is routed if its devices are there.
pub struct Claim<'a> {
    pub tenant: &'a Tenant,
    pub domain: Option<RoutingDomain>,
}

#[derive(Default)]
pub struct Snat {
    /// Whether the rows of an earlier run have been read.
    has_adopted: bool,
    /// The rows that are ours, each with the tenant that last wanted it.
    rows: BTreeMap<SnatRow, Option<TenantName>>,
    kernel: Option<SnatRows>,
    next_connections_check: Option<Instant>,
}

impl Snat {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Brings the kernel's rows up to date, and gives the addresses that nobody else holds.
    pub fn step<'a>(
        &mut self,
        claims: &[Claim<'a>],
        translations: Option<&Translations>,
        devices: &HostDevices,
        errors: &mut Vec<String>,
    ) -> Result<Vec<(&'a TenantName, IpAddr)>> {
        let mut kernel = self.kernel.take().map_or_else(SnatRows::open, Ok)?;
        if !self.has_adopted {
            (self.rows).extend(kernel.list(devices)?.into_iter().map(|row| (row, None)));
            self.has_adopted = true;
        }
        let (mut usable, mut wanted, mut unwanted) = (Vec::new(), BTreeSet::new(), Vec::new());
        for Claim { tenant, domain } in claims {
            let Some(domain) = domain else {
                continue;
            };
            let name = &tenant.name;
            for row in (tenant.snat.iter()).filter_map(|&ip| SnatRow::new(ip, domain, devices)) {
                let ip = row.ip;
                let written = self.rows.keys().filter(|it| it.has_address_of(&row));
                let written: Vec<_> = written.copied().collect();
                match kernel.holder(row, domain, devices) {
                    Ok(None) => {}
                    Ok(Some(holder)) => {
                        errors.push(format!(
                            "tenant {name}: the `snat` address {ip} is not used, since {holder}; \
                             give this host an address that nobody else has"
                        ));
                        unwanted.extend(written);
                        continue;
                    }
                    // An address in use stays so, and no other is taken unchecked.
                    Err(error) => {
                        errors.push(format!("tenant {name}: {error}"));
                        if written.is_empty() {
                            continue;
                        }
                    }
                }
                usable.push((name, ip));
                wanted.insert(row);
                if translations.is_some_and(|it| it.contains(&(name.clone(), ip))) {
                    self.rows.insert(row, Some(name.clone()));
                    match kernel.add(row, devices) {
                        Ok(true) => tracing::info!(tenant = %name, "added {row} for snat"),
                        Ok(false) => {}
                        Err(error) => errors.push(format!("tenant {name}: {error}")),
                    }
                    // The address may have needed another form before.
                    unwanted.extend(written);
                }
            }
        }
        if let Some(translations) = translations {
            match self.retired(claims, translations, &wanted) {
                Ok(rows) => unwanted.extend(rows),
                Err(error) => errors.push(format!("{error:#}")),
            }
        }
        for row in unwanted.into_iter().filter(|it| !wanted.contains(it)) {
            match kernel.remove(row) {
                Ok(()) if self.rows.remove(&row).is_some() => {
                    tracing::info!("removed {row} for snat")
                }
                Ok(()) => {}
                Err(error) => errors.push(error.to_string()),
            }
        }
        self.kernel = errors.is_empty().then_some(kernel);
        Ok(usable)
    }

    /// The rows whose key has gone, and those that have outlasted their tenant's frontends and
    /// connections.
    fn retired(
        &mut self,
        claims: &[Claim<'_>],
        translations: &Translations,
        wanted: &BTreeSet<SnatRow>,
    ) -> Result<Vec<SnatRow>> {
        let (mut retired, mut left_behind) = (Vec::new(), Vec::new());
        for (&row, name) in self.rows.iter().filter(|it| !wanted.contains(it.0)) {
            let claim = claims
                .iter()
                .find(|it| Some(&it.tenant.name) == name.as_ref());
            let is_translated =
                (name.clone()).is_some_and(|it| translations.contains(&(it, row.ip)));
            match claim.map(|it| (it.tenant.snat.contains(&row.ip), &it.domain)) {
                // Its tenant is routed elsewhere now.
                Some((true, Some(_))) => retired.push(row),
                _ if is_translated => {}
                Some((false, _)) => retired.push(row),
                Some((true, None)) | None => left_behind.push(row),
            }
        }
        let start = Instant::now();
        if left_behind.is_empty() || self.next_connections_check.is_some_and(|it| start < it) {
            return Ok(retired);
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
        Ok([retired, left_behind].concat())
    }
}

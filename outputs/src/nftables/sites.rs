//! The sites of the tenants that have frontends, as the thread that renews leases knows them.
//!
//! The site thread makes a `snat` address reachable before it puts it into a site. It is told when
//! the table has those sites, and only then withdraws an address that is in none.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use evpulse_engine::{PoolName, Tenant, TenantName, Vni};

use super::site::{Site, is_confined};
use super::site_thread::{Report, Request, SiteThread};
use super::snat::Translations;
use crate::warning::Warning;

pub enum Lookup {
    Pending,
    Found(Arc<Site>),
    /// Its L3VNI has no devices, so nothing says where its frontends belong.
    Missing,
}

struct Followed {
    tenant: Arc<Tenant>,
    pools: BTreeSet<PoolName>,
    is_pending: bool,
    /// Whether the table had frontends of its VNI when it began to be followed.
    was_balanced: bool,
    site: Option<Arc<Site>>,
}

#[derive(Default)]
pub struct Sites {
    /// Only those whose site depends on the host.
    tenants: BTreeMap<TenantName, Followed>,
    tenant_of: HashMap<PoolName, TenantName>,
    /// The last site of each of their VNIs, and the tenant that it was found for.
    found: HashMap<Vni, (Arc<Tenant>, Arc<Site>)>,
    /// Whether `tenants` differs from the last request's, and a site from its `translations`.
    has_new_tenants: bool,
    has_new_sites: bool,
    request: Request,
    /// The first request that had the tenants of the last.
    tenants_since: u64,
    report: Report,
    thread: Option<SiteThread>,
    start_failure: Option<String>,
}

/// Any name in `ingress` may be a VRF's.
fn depends_on_host(tenant: &Tenant) -> bool {
    tenant.l3vni.is_some() || !tenant.snat.is_empty() || !tenant.ingress.is_empty()
}

fn have_same_interfaces(a: &Tenant, b: &Tenant) -> bool {
    (a.vni, a.l3vni, &a.ingress, is_confined(a)) == (b.vni, b.l3vni, &b.ingress, is_confined(b))
}

fn have_one_site(a: &Tenant, b: &Tenant) -> bool {
    have_same_interfaces(a, b) && a.snat == b.snat
}

impl Sites {
    /// Notes the tenant of a pool that has frontends, or with `None` that it has none. `placed_in`
    /// is the VNI in which the pool is laid out so far.
    pub fn follow(
        &mut self,
        pool: &PoolName,
        tenant: Option<&Arc<Tenant>>,
        placed_in: Option<Vni>,
    ) {
        let tenant = tenant.filter(|it| {
            // One that has lost its last key stays, so that its `snat` is known to have gone with that.
            depends_on_host(it) || self.tenants.contains_key(&it.name)
        });
        let old = match tenant {
            Some(tenant) => self.tenant_of.insert(pool.clone(), tenant.name.clone()),
            None => self.tenant_of.remove(pool),
        };
        if let Some(old) = old.filter(|old| tenant.is_none_or(|it| it.name != *old))
            && let Some(followed) = self.tenants.get_mut(&old)
        {
            followed.pools.remove(pool);
            self.has_new_tenants |= followed.pools.is_empty();
        }
        let Some(tenant) = tenant else {
            return;
        };
        let was_balanced = placed_in == Some(tenant.vni);
        let known = self.tenants.get_mut(&tenant.name);
        match known {
            Some(known) if have_one_site(&known.tenant, tenant) => {
                known.pools.insert(pool.clone());
                known.was_balanced |= known.is_pending && was_balanced;
            }
            known => {
                let mut pools =
                    known.map_or_else(BTreeSet::new, |it| std::mem::take(&mut it.pools));
                pools.insert(pool.clone());
                // A tenant with a new name or `snat` is served as before until it is looked up.
                let found = self.found.get(&tenant.vni);
                let found = found.filter(|it| have_same_interfaces(&it.0, tenant));
                let followed = Followed {
                    tenant: tenant.clone(),
                    pools,
                    is_pending: true,
                    was_balanced,
                    site: found.map(|it| it.1.clone()),
                };
                self.tenants.insert(tenant.name.clone(), followed);
                self.has_new_tenants = true;
            }
        }
    }

    /// Asks for the sites that are new, and gives the pools whose site has been found or has changed.
    pub fn step(&mut self) -> BTreeSet<PoolName> {
        if std::mem::take(&mut self.has_new_tenants) || self.thread.is_none() {
            self.tenants.retain(|_, it| !it.pools.is_empty());
            let followed = self.tenants.values();
            let vnis: BTreeSet<_> = followed.clone().map(|it| it.tenant.vni).collect();
            self.found.retain(|vni, _| vnis.contains(vni));
            let balanced = followed.clone().filter(|it| it.was_balanced);
            self.request.balanced = Arc::new(balanced.map(|it| it.tenant.vni).collect());
            self.request.tenants = followed.map(|it| it.tenant.clone()).collect();
            self.request.translations = None;
            self.post();
            (self.tenants_since, self.has_new_sites) = (self.request.serial, true);
        }
        let mut moved = BTreeSet::new();
        let Some(report) = self.thread.as_ref().and_then(SiteThread::take_report) else {
            return moved;
        };
        if let Some(sites) = &report.sites
            && report.serial >= self.tenants_since
        {
            for (name, followed) in &mut self.tenants {
                // While its devices are being made anew, a tenant stays where it was.
                let site = sites.get(name).or(followed.site.as_ref()).cloned();
                if std::mem::take(&mut followed.is_pending) || site != followed.site {
                    moved.extend(followed.pools.iter().cloned());
                    if let Some(site) = &site {
                        let tenant = &followed.tenant;
                        self.found
                            .insert(tenant.vni, (tenant.clone(), site.clone()));
                    }
                    (followed.site, self.has_new_sites) = (site, true);
                }
            }
        }
        self.report = report;
        moved
    }

    pub fn of(&self, tenant: &Tenant) -> Lookup {
        let followed = self.tenants.get(&tenant.name);
        match followed.map(|it| (it.is_pending, &it.site)) {
            Some((_, Some(site))) => Lookup::Found(site.clone()),
            Some((true, None)) if depends_on_host(tenant) => Lookup::Pending,
            Some((false, None)) => Lookup::Missing,
            _ => Lookup::Found(Arc::new(Site::as_written(tenant))),
        }
    }

    /// Call it when the kernel has acknowledged every frontend as it is laid out.
    pub fn confirm_translation(&mut self) {
        if !self.has_new_sites || self.has_pending_lookups() {
            return;
        }
        self.has_new_sites = false;
        let mut translations = Translations::new();
        for followed in self.tenants.values() {
            let addresses = followed.site.iter().flat_map(|it| &it.snat);
            translations.extend(addresses.map(|&ip| (followed.tenant.vni, ip)));
        }
        if self.request.translations.as_deref() != Some(&translations) {
            self.request.translations = Some(Arc::new(translations));
            self.post();
        }
    }

    fn post(&mut self) {
        self.request.serial += 1;
        if self.thread.is_none() {
            let started = SiteThread::start();
            self.start_failure = started.as_ref().err().map(|error| format!("{error:#}"));
            self.thread = started.ok();
        }
        if let Some(thread) = &self.thread {
            thread.post(self.request.clone());
        }
    }

    pub fn has_pending_lookups(&self) -> bool {
        self.tenants.values().any(|it| it.is_pending)
    }

    /// Whether the site thread has yet to answer the last request, or to give out a `snat` address.
    pub fn is_working(&self) -> bool {
        self.thread.is_some()
            && (self.report.serial < self.request.serial || self.report.is_spreading)
    }

    pub fn is_any_missing(&self) -> bool {
        self.tenants.values().any(|it| it.site.is_none())
    }

    pub fn error(&self) -> Option<&String> {
        self.start_failure.as_ref().or(self.report.errors.first())
    }

    pub fn warnings(&self) -> &[Warning] {
        &self.report.warnings
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use evpulse_config::{Document, Draft};

    use super::*;

    fn tenant(name: &str, keys: &str) -> Arc<Tenant> {
        let text = format!(
            "[[tenant]]\nname = '{name}'\nvni = 100\nsource_mac = '02:65:76:00:00:01'\n\
             source_ips = ['198.18.0.250']\n{keys}"
        );
        let document = Document::new("test", text.into()).unwrap();
        Draft::config_of(&document).unwrap().tenants[0].clone()
    }

    /// The site thread only reads here, since it gets no `snat` and no translations.
    #[test]
    fn a_renamed_tenant_has_a_site_before_its_lookup_unless_its_interfaces_differ() {
        let (mut sites, start) = (Sites::default(), Instant::now());
        let old = tenant("old", "ingress = ['in0']");
        sites.follow(&"old".into(), Some(&old), None);
        while sites.step().is_empty() {
            assert!(start.elapsed() < Duration::from_secs(60));
            std::thread::sleep(Duration::from_millis(1));
        }
        sites.follow(&"old".into(), None, Some(old.vni));
        for (name, keys, has_site) in [
            ("same", "ingress = ['in0']", true),
            ("snat", "ingress = ['in0']\nsnat = '198.18.0.241'", true),
            ("ingress", "ingress = ['in1']", false),
            ("routed", "ingress = ['in0']\nl3vni = 500", false),
        ] {
            let new = tenant(name, keys);
            sites.follow(&name.into(), Some(&new), None);
            let is_found = matches!(sites.of(&new), Lookup::Found(_));
            assert_eq!(is_found, has_site, "{name}");
        }
    }
}

//! What this host runs in a fleet: the pools that it checks, shows, balances and writes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use evpulse_engine::{SendMode, Vni};
use serde_json::Value;

use super::{Control, Member};
use crate::api::Given;
use crate::config::{Config, Definition, Pool, Tenant, shape};
use crate::fleet::Ruling;
use crate::imports::Provider;

/// Marks the fleet's version of a pool that this host defines otherwise.
const TWIN: &str = " (fleet)";

#[derive(Default)]
pub struct Plan {
    /// One for each running pool: the fleet's pool whose verdicts hold for it.
    pub names: Vec<Option<Arc<str>>>,
    pub duties: BTreeMap<Arc<str>, Duty>,
    /// The duties are new, so some ballots may have lost theirs.
    pub fresh: bool,
    /// For local outputs, with the place of each of its pools among the running ones.
    pub local: Option<(Arc<Config>, Vec<usize>)>,
    /// For shared outputs. It has a pool for each ruling.
    pub shared: Option<Arc<Config>>,
    /// This host's pools that the fleet defines otherwise.
    pub differing: Vec<Arc<str>>,
    offered: Option<Vec<(Arc<Definition>, bool, bool)>>,
}

/// A pool that this host votes on.
pub struct Duty {
    pub place: usize,
    pub stamp: String,
    /// [`evpulse_engine::health_table::HealthTable::reviewed`] at the last look.
    pub reviewed: Option<u32>,
}

/// Adds a pool of the fleet to `config`, and a stand-in for its tenant if the host lacks that.
fn add(config: &mut Config, tenants: &mut HashMap<String, usize>, it: &Definition) {
    let tenant = *tenants.entry(it.tenant.clone()).or_insert_with(|| {
        config.tenants.push(Tenant {
            name: it.tenant.clone(),
            vni: Vni::new(0x00ff_ffff).expect("it has 24 bits"),
            source: None,
            send: SendMode::default(),
            udp_port: None,
            any_vtep: false,
            ingress: Vec::new(),
            mark: None,
        });
        config.tenants.len() - 1
    });
    config.pools.push(Pool {
        tenant,
        ..it.pool.clone()
    });
}

fn without_pools(config: &Config) -> (Config, HashMap<String, usize>) {
    let names = config.tenants.iter().map(|tenant| tenant.name.clone());
    let mut config = config.clone();
    config.pools = Vec::new();
    (config, names.zip(0..).collect())
}

impl Control {
    /// Makes the running config from the given one and the fleet's view. True if it has changed.
    pub(super) fn arrange(&mut self) -> bool {
        let running = match &mut self.member {
            Some(member) => {
                let writes = self.given.config.has_shared_output();
                let running = member.arrange(&self.given, writes);
                if let Some(pools) = member.offer(&self.given) {
                    self.importer.set(Provider::Fleet, pools);
                }
                Arc::new(running)
            }
            None => self.given.config.clone(),
        };
        let changed = self.member.is_none() || running != self.config;
        if changed {
            self.config = running;
        }
        changed
    }
}

impl Member {
    fn arrange(&mut self, given: &Given, writes: bool) -> Config {
        let rulings = &self.view.rulings;
        let (mut running, mut tenants) = without_pools(&given.config);
        let (mut local, mut places) = (running.clone(), Vec::new());
        let mut plan = Plan {
            fresh: true,
            offered: self.plan.offered.take(),
            ..Plan::default()
        };
        for tenant in &mut running.tenants {
            tenant
                .source
                .take_if(|_| self.withheld.contains(&tenant.vni));
        }
        for (place, pool) in given.config.pools.iter().enumerate() {
            let from_fleet = given.from_fleet.contains(&pool.name);
            let twin = pool.name.strip_suffix(TWIN).filter(|_| from_fleet);
            let found = rulings.get_key_value(twin.unwrap_or(&pool.name));
            let shape = shape(&given.config.tenants[pool.tenant].name, pool);
            let alike = found.filter(|it| it.1.entry.definition.shape == shape);
            if let Some((name, _)) = found.filter(|_| alike.is_none() && !from_fleet) {
                plan.differing.push(name.clone());
            }
            // Before the fleet has been read, only its frontends tell that it was applied.
            let applied = !pool.frontends.is_empty()
                || found.is_some_and(|it| twin.is_none() && it.1.entry.host.is_none());
            let balanced = (applied || !from_fleet) && given.config.balances(pool);
            if applied || !from_fleet {
                local.pools.push(pool.clone());
                places.push(place);
            }
            let mut pool = pool.clone();
            match alike {
                Some((name, ruling)) if ruling.duty => {
                    let duty = Duty {
                        place,
                        stamp: ruling.entry.stamp.clone(),
                        reviewed: None,
                    };
                    plan.duties.insert(name.clone(), duty);
                }
                Some((_, ruling)) if ruling.is_full() && !balanced => pool.check = None,
                _ => {}
            }
            plan.names.push(alike.map(|it| it.0.clone()));
            running.pools.push(pool);
        }
        plan.local = Some((Arc::new(local), places));
        if writes {
            let (mut shared, mut its_tenants) = without_pools(&given.config);
            let listed: HashSet<_> = given.config.pools.iter().map(|it| &*it.name).collect();
            for (name, ruling) in rulings.iter() {
                add(&mut shared, &mut its_tenants, &ruling.entry.definition);
                // A host shows what it may have to write.
                if !listed.contains(&**name) {
                    add(&mut running, &mut tenants, &ruling.entry.definition);
                    plan.names.push(Some(name.clone()));
                }
            }
            let shown = &mut running.pools[given.config.pools.len()..];
            shown.iter_mut().for_each(|pool| pool.check = None);
            plan.shared = Some(Arc::new(shared));
        }
        self.plan = plan;
        running
    }

    /// The fleet's pools that the editor should add to the config, if they have changed. It holds
    /// them to this host's limits, and keeps them across a restart.
    fn offer(&mut self, given: &Given) -> Option<Vec<Value>> {
        self.view.roster?;
        let config = &given.config;
        let names = config.pools.iter().map(|pool| &*pool.name);
        let own: HashSet<_> = names.filter(|it| !given.from_fleet.contains(*it)).collect();
        let differing: HashSet<_> = self.plan.differing.iter().collect();
        let tenants: HashSet<_> = config.tenants.iter().map(|it| &it.name).collect();
        let wanted = |(name, ruling): (&Arc<str>, &Arc<Ruling>)| {
            let it = &ruling.entry.definition;
            let twin = own.contains(&**name);
            let balanced = !twin && ruling.entry.host.is_none() && config.balances(&it.pool);
            let wanted = match twin {
                true => ruling.duty && differing.contains(name),
                // It must stay in the config for `evpulse undrain` to find it.
                false => ruling.duty || balanced || given.drains.contains_key(&**name),
            };
            (wanted && tenants.contains(&it.tenant)).then(|| (it.clone(), twin, balanced))
        };
        let offers: Vec<_> = self.view.rulings.iter().filter_map(wanted).collect();
        if self.plan.offered.as_ref() == Some(&offers) {
            return None;
        }
        let pools = offers.iter().filter_map(|(definition, twin, balanced)| {
            let mut it = Definition::clone(definition);
            it.pool.name += if *twin { TWIN } else { "" };
            it.pool.frontends.retain(|_| *balanced);
            serde_json::to_value(it.spec()).ok()
        });
        let pools = pools.collect();
        self.plan.offered = Some(offers);
        Some(pools)
    }
}

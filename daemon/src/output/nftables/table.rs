//! The loaded table: what we put in it, how it follows the selection, and whether it is intact.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use evpulse_engine::Time;
use evpulse_engine::selection::Target;

use super::kernel::{Batch, Definition, Element, Kernel};
use super::layout::{Endpoint, Layout, Service};
use super::lease::{Lease, MARGINS};
use super::script::{FALLBACK, LEASES, SERVING, Script};
use super::{nft, slots};
use crate::clock;
use crate::output::Snapshot;

/// The margin on the leases that nft writes. They are rewritten as soon as it is done.
const LOAD_MARGIN: Duration = Duration::from_millis(250);
/// While others keep committing to their own tables, audits take about 1 part in this of our time.
const AUDIT_SHARE: u32 = 50;
const LONGEST_AUDIT_PAUSE: Duration = Duration::from_millis(900);

pub enum Outcome {
    Current,
    /// The selection needs more slots than the rules draw from.
    Outgrown,
}

/// The slots of one service in one map.
struct Slots {
    map: &'static str,
    targets: Arc<[Target]>,
    backends: Vec<SocketAddr>,
}

/// What the kernel holds for one service.
struct Held {
    serving: Slots,
    fallback: Slots,
    lease: Lease,
}

/// After an error it no longer tells what the kernel holds: load another.
pub struct Table {
    kernel: Kernel,
    layout: Layout,
    /// One for each of `layout.services`.
    held: Vec<Held>,
    /// What was read back after the load.
    definition: Definition,
    fixed_sets: BTreeMap<String, Vec<Element>>,
    /// The ruleset's generation, if nobody else has committed since the last audit.
    generation: u32,
    next_audit: Time,
}

impl Table {
    /// Writes the rules and the selection in one transaction.
    pub fn load(snapshot: &Snapshot) -> Result<Self> {
        let layout = Layout::new(snapshot)?;
        let mut kernel = Kernel::open().context("this kernel has no nftables")?;
        let generation =
            (kernel.generation()).context("cannot read nftables, which takes CAP_NET_ADMIN")?;
        let existing = kernel.parts().unwrap_or_default();
        let mut script = Script::new(&layout);
        let held = (layout.services.iter())
            .map(|service| Held::write(service, snapshot, &mut script))
            .collect();
        // A refill fails if the table has a part of the same name as ours but of another type.
        if existing.is_none_or(|parts| nft::run(&script.refill(&parts)).is_err()) {
            nft::run(&script.replace())?;
        }
        let mut table = Self {
            kernel,
            layout,
            held,
            definition: Definition::default(),
            fixed_sets: BTreeMap::new(),
            generation: generation.wrapping_add(1),
            next_audit: Time::ZERO,
        };
        table.update(snapshot, Batch::new())?;
        table.read_back(&script)?;
        Ok(table)
    }

    fn read_back(&mut self, script: &Script) -> Result<()> {
        self.definition = self.kernel.definition()?;
        let mut whole = self.definition.rules.len() == script.rule_count();
        for (name, size) in script.fixed_sets() {
            let mut elements = self.kernel.elements(name)?;
            if elements.len() != size {
                // The kernel may still have been resizing the set.
                elements = self.kernel.elements(name)?;
            }
            whole &= elements.len() == size;
            self.fixed_sets.insert(name.into(), elements);
        }
        ensure!(whole, "someone changed it while it was being loaded");
        Ok(())
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Follows a snapshot whose config this table's layout covers.
    pub fn reconcile(&mut self, snapshot: &Snapshot) -> Result<Outcome> {
        let mut batch = Batch::new();
        for (service, held) in self.layout.services.iter().zip(&mut self.held) {
            let choice = service.choice(snapshot);
            for (slots, targets) in [
                (&mut held.serving, &choice.serving),
                (&mut held.fallback, &choice.fallback),
            ] {
                if slots.follow(service, targets, &mut batch)
                    && Some(&slots.backends.len()) > self.layout.capacity.get(&service.group)
                {
                    return Ok(Outcome::Outgrown);
                }
            }
        }
        self.update(snapshot, batch)?;
        self.audit()?;
        Ok(Outcome::Current)
    }

    /// Commits `batch` along with the leases that need it.
    fn update(&mut self, snapshot: &Snapshot, mut batch: Batch) -> Result<()> {
        let wanted = |service: &Service| service.choice(snapshot).lease;
        for (attempt, margin) in MARGINS.into_iter().enumerate() {
            let now = clock::now();
            let services = || self.layout.services.iter();
            for (service, held) in services().zip(&mut self.held) {
                let due = match attempt {
                    0 => held.lease.is_due(wanted(service), now),
                    _ => held.lease.overruns(wanted(service)),
                };
                if due {
                    held.renew(
                        service,
                        Lease::new(wanted(service), now, margin),
                        &mut batch,
                    );
                }
            }
            if batch.is_empty() {
                return Ok(());
            }
            (self.kernel.commit(&std::mem::take(&mut batch)))
                .context("the kernel refused a change of selection")?;
            self.generation = self.generation.wrapping_add(1);
            let now = clock::now();
            let mut overrun = false;
            for (service, held) in services().zip(&mut self.held) {
                held.lease.confirm(now);
                overrun |= held.lease.overruns(wanted(service));
            }
            if !overrun {
                return Ok(());
            }
        }
        bail!("this host is too busy to commit leases on time")
    }

    /// Fails if someone else has changed the table. It is read only after others' commits.
    fn audit(&mut self) -> Result<()> {
        let generation = self.kernel.generation()?;
        let start = clock::now();
        if generation == self.generation || start < self.next_audit {
            return Ok(());
        }
        // A dump can skip entries while others commit, so one mismatch proves nothing.
        let intact = self
            .intact()
            .and_then(|intact| Ok(intact || self.intact()?));
        ensure!(intact.unwrap_or(false), "someone else changed it");
        self.generation = generation;
        let pause = clock::now().since(start) * AUDIT_SHARE;
        self.next_audit = start + pause.min(LONGEST_AUDIT_PAUSE);
        Ok(())
    }

    fn intact(&mut self) -> Result<bool> {
        let mut intact = self.kernel.definition()? == self.definition;
        for (name, elements) in &self.fixed_sets {
            intact &= self.kernel.elements(name)? == *elements;
        }
        for &group in self.layout.capacity.keys() {
            let members = (self.layout.services.iter().zip(&self.held))
                .filter(|(service, _)| service.group == group)
                .flat_map(|(service, held)| service.frontends.iter().map(move |it| (it, held)));

            for map in [SERVING, FALLBACK] {
                let mut expected = Vec::new();
                for (frontend, held) in members.clone() {
                    let slots = if map == SERVING {
                        &held.serving
                    } else {
                        &held.fallback
                    };
                    let slots = slots.backends.iter().enumerate();
                    expected.extend(slots.map(|(at, to)| slot(frontend, at, Some(to))));
                }
                expected.sort_unstable();
                intact &= self.kernel.elements(&group.name(map))? == expected;
            }

            let from = clock::now();
            let leases = self.kernel.elements(&group.name(LEASES))?.into_iter();
            let to = clock::now();
            let mut seen: BTreeMap<_, _> = leases.map(|it| (it.key, it.timeout)).collect();
            for (frontend, held) in members {
                intact &= (held.lease).explains(seen.remove(&frontend.bytes()), from, to);
            }
            intact &= seen.is_empty();
        }
        Ok(intact)
    }
}

impl Held {
    /// Puts the service's selection in `script`.
    fn write(service: &Service, snapshot: &Snapshot, script: &mut Script) -> Self {
        let choice = service.choice(snapshot);
        let lease = Lease::new(choice.lease, clock::now(), LOAD_MARGIN);
        if lease != Lease::Absent {
            let timeout = lease.timeout().map_or_else(String::new, |timeout| {
                format!(
                    " timeout {}s{}ms",
                    timeout.as_secs(),
                    timeout.subsec_millis()
                )
            });
            for frontend in &service.frontends {
                script.element(
                    &service.group.name(LEASES),
                    frontend.to_string(),
                    timeout.clone(),
                );
            }
        }
        Self {
            serving: Slots::write(SERVING, service, &choice.serving, script),
            fallback: Slots::write(FALLBACK, service, &choice.fallback, script),
            lease,
        }
    }

    fn renew(&mut self, service: &Service, lease: Lease, batch: &mut Batch) {
        let old = std::mem::replace(&mut self.lease, lease);
        if old == lease {
            return;
        }
        let changes = batch.entry(service.group.name(LEASES)).or_default();
        for frontend in &service.frontends {
            let element = |timeout| Element {
                key: frontend.bytes(),
                data: None,
                timeout,
            };
            if old != Lease::Absent {
                changes.revive.push(element(None));
            }
            if lease != Lease::Absent {
                changes.add.push(element(lease.timeout()));
            }
        }
    }
}

impl Slots {
    fn write(
        map: &'static str,
        service: &Service,
        targets: &Arc<[Target]>,
        script: &mut Script,
    ) -> Self {
        let backends = slots::arrange(&[], targets, service.group.family);
        let name = service.group.name(map);
        for frontend in &service.frontends {
            for (at, &backend) in backends.iter().enumerate() {
                let backend = Endpoint::plain(backend);
                script.element(&name, format!("{frontend} . {at}"), format!(" : {backend}"));
            }
        }
        Self {
            map,
            targets: targets.clone(),
            backends,
        }
    }

    /// Adds to `batch` what turns these slots into `targets`, and says whether those are new.
    fn follow(&mut self, service: &Service, targets: &Arc<[Target]>, batch: &mut Batch) -> bool {
        let same = Arc::ptr_eq(&self.targets, targets) || self.targets == *targets;
        self.targets = targets.clone();
        if same {
            return false;
        }
        let backends = slots::arrange(&self.backends, targets, service.group.family);
        for at in 0..backends.len().max(self.backends.len()) {
            let (old, new) = (self.backends.get(at), backends.get(at));
            if old != new {
                let changes = batch.entry(service.group.name(self.map)).or_default();
                for frontend in &service.frontends {
                    changes.delete.extend(old.map(|_| slot(frontend, at, None)));
                    changes.add.extend(new.map(|_| slot(frontend, at, new)));
                }
            }
        }
        self.backends = backends;
        true
    }
}

fn slot(frontend: &Endpoint, at: usize, backend: Option<&SocketAddr>) -> Element {
    let mut key = frontend.bytes();
    key.extend((at as u32).to_ne_bytes());
    Element {
        key,
        data: backend.map(|&backend| Endpoint::plain(backend).bytes()),
        timeout: None,
    }
}

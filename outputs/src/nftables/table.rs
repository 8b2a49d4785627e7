//! The table as a whole: which frontends to write next, and when its rules need loading.
//!
//! Every step here is short, so that a withdrawal or a renewal never waits for a load. A table whose
//! contents are not known, after a restart or because someone changed it, is replaced frontend by
//! frontend: each moves to a staging copy of the sets, ahead of the old rules, and then to a
//! new main copy.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use anyhow::{Context, Result};
use evpulse_engine::Time;
use evpulse_engine::selection::Choice;

use super::audit::Audit;
use super::background::Background;
use super::contents::Contents;
use super::kernel::{Batch, Element, Kernel};
use super::layout::Layout;
use super::lease::MARGINS;
use super::loader::{self, Load, Loaded, Outcome};
use super::sets::{Frontend, Part, TableCopy};
use crate::output::Clock;
use crate::pools::Pools;

/// One transaction changes about this many elements, which takes the kernel a few milliseconds.
const ELEMENTS_PER_COMMIT: usize = 2048;
/// The least time from one attempt to replace the table to the next, and from a failed load to another.
const LOAD_RETRY: Duration = Duration::from_millis(900);

pub struct Table {
    clock: Clock,
    kernel: Option<Kernel>,
    /// The copy that is written to. `None` while no copy's contents are known.
    contents: Option<Contents>,
    /// The staging copy while frontends move from it to the main one, with those that it still serves.
    staged: Option<Contents>,
    needs_replacing: bool,
    loader: Background<Loaded>,
    next_load: Time,
    /// Counts the times that a copy was started afresh.
    pub replacements: u64,
    failure: Option<String>,
    audit: Audit,

    /// The frontends to write, from the most urgent to the least.
    renewed: BTreeSet<Frontend>,
    changed: BTreeSet<Frontend>,
    /// Those of the backlog whose lease has been renewed, which an earlier run's copy cannot learn of.
    expiring: BTreeSet<Frontend>,
    backlog: BTreeSet<Frontend>,
    /// Those that need rules which the copy does not have yet.
    awaiting_rules: BTreeSet<Frontend>,
    /// Those whose change the kernel refused. They get no further lease in this copy.
    unwritable: HashSet<Frontend>,
}

fn choice<'a>(frontend: Frontend, layout: &Layout, pools: &'a Pools) -> Option<&'a Choice> {
    let state = pools.get(&layout.service(frontend)?.pool)?;
    Some(state.selection.of(frontend.group().family))
}

impl Table {
    /// Touches nothing: a table that an earlier daemon left serves until each frontend is written.
    pub fn new(clock: Clock) -> Self {
        Self {
            clock,
            kernel: None,
            contents: None,
            staged: None,
            needs_replacing: true,
            loader: Background::default(),
            next_load: Time::ZERO,
            replacements: 0,
            failure: None,
            audit: Audit::new(clock),
            renewed: BTreeSet::new(),
            changed: BTreeSet::new(),
            expiring: BTreeSet::new(),
            backlog: BTreeSet::new(),
            awaiting_rules: BTreeSet::new(),
            unwritable: HashSet::new(),
        }
    }

    pub fn change(&mut self, frontends: &[Frontend]) {
        // At a start every frontend is new, and the first copy's backlog will have them all.
        if self.replacements > 0 {
            self.changed.extend(frontends);
        }
    }

    /// These go after the changed ones, of which some may be taking their place.
    pub fn remove(&mut self, frontends: &[Frontend]) {
        self.backlog.extend(frontends);
    }

    pub fn renew(&mut self, frontends: &[Frontend]) {
        self.renewed.extend(frontends);
    }

    /// Whether the next step has elements to write.
    pub fn has_writes(&self) -> bool {
        let queues = [&self.renewed, &self.changed, &self.expiring, &self.backlog];
        self.contents.is_some() && queues.iter().any(|it| !it.is_empty())
    }

    /// Whether every frontend has its last selection.
    fn is_current(&self) -> bool {
        let all_written = self.awaiting_rules.is_empty() && self.unwritable.is_empty();
        self.is_written() && all_written
    }

    /// Whether every frontend has its last selection, but for those that are held back.
    pub fn is_written(&self) -> bool {
        self.contents.is_some() && !self.has_writes()
    }

    /// Whether the frontend's last selection cannot be written until there has been a load.
    pub fn holds_back(&self, frontend: Frontend) -> bool {
        self.awaiting_rules.contains(&frontend) || self.unwritable.contains(&frontend)
    }

    /// Whether the copy that is written to has the frontend, and takes its leases.
    pub fn serves(&self, frontend: Frontend) -> bool {
        let service = self.contents.as_ref().and_then(|it| it.service(frontend));
        service.is_some() && !self.unwritable.contains(&frontend)
    }

    /// Whether a first load has been started.
    pub fn has_begun(&self) -> bool {
        self.replacements > 0 || self.is_loading()
    }

    pub fn is_loading(&self) -> bool {
        self.loader.is_running()
    }

    pub fn is_auditing(&self) -> bool {
        self.audit.is_running()
    }

    /// Whether it is all that `layout` asks for, and nothing more.
    pub fn is_settled(&self, layout: &Layout) -> bool {
        self.is_current() && !self.is_loading() && self.wanted_load(layout).is_none()
    }

    /// When a load that has been put off is due.
    pub fn load_due(&self, layout: &Layout) -> Option<Time> {
        (self.wanted_load(layout).filter(|_| !self.is_loading())).map(|_| self.next_load)
    }

    pub fn failure(&self) -> Option<&String> {
        self.failure.as_ref()
    }

    /// Waits for `nft`, so that it cannot bring back a table which is then deleted.
    pub fn stop(&mut self) {
        self.loader.wait();
    }

    /// Makes at most one transaction of elements, and starts the load that is due.
    pub fn step(&mut self, layout: &mut Layout, pools: &Pools) {
        match self.loader.finished() {
            Some(Ok(loaded)) => self.take_load(loaded, layout),
            Some(Err(error)) => {
                (self.failure, self.needs_replacing) = (Some(format!("{error:#}")), true);
                self.next_load = (self.clock)() + LOAD_RETRY;
            }
            None => {}
        }
        let is_filling = !self.backlog.is_empty();
        if let Err(error) = self.write(layout, pools) {
            tracing::warn!("reloading the nftables table: {error:#}");
            self.failure = self
                .failure
                .take()
                .or(is_filling.then(|| format!("{error:#}")));
            // The socket may hold stale answers.
            (self.kernel, self.needs_replacing) = (None, true);
        }
        if self.is_settled(layout) {
            self.failure = None;
            if let Some((contents, kernel)) = self.contents.as_ref().zip(self.kernel.as_mut())
                && let Err(error) = self.audit.step(contents, kernel)
            {
                tracing::warn!("reloading the nftables table: {error:#}");
                self.needs_replacing = true;
            }
        }
        if let Err(error) = self.start_load(layout) {
            self.failure = Some(format!("{error:#}"));
        }
    }

    fn wanted_load(&self, layout: &Layout) -> Option<Load> {
        let Some(contents) = self.contents.as_ref().filter(|_| !self.needs_replacing) else {
            return Some(Load::Stage);
        };
        match contents.copy {
            _ if !self.backlog.is_empty() => None,
            TableCopy::Staging(_) => Some(Load::Install(contents.copy, contents.shape.clone())),
            TableCopy::Main => {
                (self.staged.is_some() || contents.shape != layout.shape).then_some(Load::Refresh)
            }
        }
    }

    fn start_load(&mut self, layout: &mut Layout) -> Result<()> {
        let Some(load) = self.wanted_load(layout).filter(|_| !self.is_loading()) else {
            return Ok(());
        };
        if let Load::Stage = load {
            let now = (self.clock)();
            if now < self.next_load {
                return Ok(());
            }
            self.next_load = now + LOAD_RETRY;
            layout.shrink();
            let generation = self.kernel()?.generation();
            (self.audit)
                .restart(generation.context("cannot read nftables, which takes CAP_NET_ADMIN")?);
        }
        let shape = layout.shape.clone();
        self.loader.start("nft", move || loader::run(load, shape));
        Ok(())
    }

    fn take_load(&mut self, loaded: Loaded, layout: &Layout) {
        self.audit.committed();
        if let Some(definition) = loaded.definition {
            self.audit.loaded(definition, loaded.sets);
        }
        self.changed.append(&mut self.awaiting_rules);
        let old = self.contents.take();
        let copy = match (loaded.outcome, old) {
            (Outcome::Refreshed, old) => {
                self.contents = old.map(|old| old.with_shape(loaded.shape));
                self.staged = None;
                return;
            }
            (Outcome::Added(TableCopy::Main), None) => return,
            (Outcome::Added(TableCopy::Main), Some(old)) => {
                self.staged = Some(old);
                TableCopy::Main
            }
            (Outcome::Added(copy), _) => {
                self.staged = None;
                copy
            }
            (Outcome::Replaced, _) => {
                self.staged = None;
                TableCopy::Main
            }
        };
        (self.contents, self.needs_replacing) = (Some(Contents::empty(copy, loaded.shape)), false);
        self.unwritable.clear();
        self.backlog = layout.frontends().collect();
        self.replacements += 1;
    }

    fn kernel(&mut self) -> Result<&mut Kernel> {
        let kernel = self.kernel.take().map_or_else(Kernel::open, Ok);
        Ok(self
            .kernel
            .insert(kernel.context("this kernel has no nftables")?))
    }

    fn write(&mut self, layout: &Layout, pools: &Pools) -> Result<()> {
        self.renew_staged(layout, pools)?;
        let Some(mut contents) = self.contents.take() else {
            return Ok(());
        };
        let (mut batch, mut renewed, mut changed) = (Batch::default(), Vec::new(), Vec::new());
        for frontend in std::mem::take(&mut self.renewed) {
            if self.changed.contains(&frontend) || self.unwritable.contains(&frontend) {
                continue;
            }
            match choice(frontend, layout, pools).is_some_and(|it| contents.renew(frontend, it)) {
                true => renewed.push(frontend),
                false => drop(self.expiring.insert(frontend)),
            }
        }
        while batch.size() + contents.uncommitted() < ELEMENTS_PER_COMMIT
            && let Some(frontend) = self.next_to_write()
        {
            if !self.unwritable.contains(&frontend) {
                self.write_frontend(frontend, (layout, pools), &mut contents, &mut batch);
                changed.push(frontend);
            }
        }
        contents.write_fixed(&mut batch);
        let committed = self.commit(&mut contents, batch, [&renewed[..], &changed].concat());
        // A transaction fails whole, so the other frontends are as they were. If it had only
        // leases, the sets themselves have gone.
        if committed.is_err() {
            self.contents = (!changed.is_empty()).then_some(contents);
            self.unwritable.extend(changed);
            self.renewed.extend(renewed);
            return committed;
        }
        self.contents = Some(contents);
        Ok(())
    }

    /// Filling the main copy can take longer than a lease, since a frontend with affinity has thousands
    /// of elements.
    fn renew_staged(&mut self, layout: &Layout, pools: &Pools) -> Result<()> {
        let Some(mut staged) = self.staged.take() else {
            return Ok(());
        };
        // The copy has an older selection for these.
        let is_outdated = |it: &Frontend| self.changed.contains(it) || self.holds_back(*it);
        let mut renewed: Vec<_> = self.renewed.iter().copied().collect();
        renewed.retain(|it| {
            let choice = choice(*it, layout, pools).filter(|_| !is_outdated(it));
            choice.is_some_and(|choice| staged.renew(*it, choice))
        });
        let committed = self.commit(&mut staged, Batch::default(), renewed);
        if committed.is_err() {
            // Its leases are no longer known, and the table is about to be replaced.
            self.contents = None;
        }
        self.staged = self.contents.is_some().then_some(staged);
        committed
    }

    fn next_to_write(&mut self) -> Option<Frontend> {
        let mut queues = [&mut self.changed, &mut self.expiring, &mut self.backlog];
        let frontend = *queues.iter().find_map(|queue| queue.first())?;
        for queue in &mut queues {
            queue.remove(&frontend);
        }
        Some(frontend)
    }

    fn write_frontend(
        &mut self,
        frontend: Frontend,
        (layout, pools): (&Layout, &Pools),
        contents: &mut Contents,
        batch: &mut Batch,
    ) {
        self.awaiting_rules.remove(&frontend);
        match layout
            .service(frontend)
            .zip(choice(frontend, layout, pools))
        {
            // Its pool's new frontends, which await their rules, may be this one in another zone.
            None if self.has_successors(frontend, layout, contents) => {
                self.awaiting_rules.insert(frontend);
                return;
            }
            None => contents.remove(frontend, batch),
            Some((service, choice)) => {
                let depth = contents
                    .shape
                    .depth_for(frontend.group(), &service.features(frontend));
                if depth.is_none_or(|depth| depth < service.depth(frontend)) {
                    self.awaiting_rules.insert(frontend);
                }
                // Until its rules come, one that is in service goes on with what the copy can do.
                let held = contents.service(frontend).cloned();
                let Some((service, depth)) = depth
                    .map(|it| (service.clone(), it))
                    .or_else(|| held.zip(contents.shape.depth_for(frontend.group(), &[])))
                else {
                    return;
                };
                contents.put((frontend, &service), choice, depth, batch);
            }
        }
        if let Some(staged) = &mut self.staged
            && staged.frontends.remove(&frontend).is_some()
        {
            let changes = batch.set(staged.copy, frontend.set(Part::Frontends));
            changes.revive.push(Element::new(frontend.key(), None));
        }
    }

    fn has_successors(&self, frontend: Frontend, layout: &Layout, contents: &Contents) -> bool {
        let pool = contents
            .service(frontend)
            .and_then(|it| layout.pool(&it.pool));
        let mut frontends = pool.into_iter().flat_map(|it| &it.frontends);
        frontends.any(|it| it.address == frontend.address && self.awaiting_rules.contains(it))
    }

    /// Commits `batch` with the leases of `frontends`, and writes those again that took too long.
    fn commit(
        &mut self,
        contents: &mut Contents,
        mut batch: Batch,
        mut frontends: Vec<Frontend>,
    ) -> Result<()> {
        for margin in MARGINS {
            contents.write_leases(&frontends, margin, &mut batch, (self.clock)());
            if batch.size() == 0 {
                return Ok(());
            }
            let committed = self.kernel()?.commit(&std::mem::take(&mut batch));
            committed.context("the kernel refused a change of selection")?;
            self.audit.committed();
            contents.confirm_leases(&mut frontends, (self.clock)());
            if frontends.is_empty() {
                return Ok(());
            }
        }
        tracing::warn!("this host is too busy to commit nftables leases on time");
        self.renewed.extend(frontends);
        Ok(())
    }
}

//! One reading of the rows of some VNIs, while events keep arriving.
//!
//! Every row is first marked as suspect. An event is always at least as new as the dump, so the
//! dump fills in only what no event has told of, and rows still marked at the end are removed.
//!
//! The kernel resumes a dump by position and does not say when a deletion has shifted rows past
//! it. A dump that raced with one is therefore repeated, and the rows it still lacks are asked for
//! one by one before they are given up.

use std::collections::{BTreeSet, HashSet};
use std::future::pending;
use std::mem;
use std::ops::ControlFlow;

use evpulse_engine::Vni;
use tokio::sync::mpsc;

use crate::change::Changes;
use crate::error::{Context, Result};
use crate::requests::Requests;
use crate::thread::{Job, NetlinkThread};
use crate::view::{Key, Reading, View};
use crate::wire::{Entry, Nexthop, TableReader};

/// Rows handled before the follower yields to the runtime.
const CHUNK: usize = 512;
const MAX_DUMPS: u8 = 2;

pub(super) enum DumpPart {
    Nexthops(Vec<Nexthop>),
    Entries(Vec<Entry>),
    /// Whether the kernel took the dump to be whole.
    End(Result<bool>),
}

enum Phase {
    Receiving(mpsc::Receiver<DumpPart>, Job<bool>),
    /// Waiting for the events that were sent during the dump.
    Received,
    Sweeping(Vec<(Vni, Key)>),
}

pub(super) struct RowDump {
    phase: Phase,
    dumps: u8,
    /// Whether the last dump may have skipped rows.
    pub disturbed: bool,
    verified: bool,
    deleted: HashSet<(Vni, Key)>,
    newer_nexthops: BTreeSet<u32>,
    deleted_nexthops: BTreeSet<u32>,
}

/// The thread's end of the channel. It breaks off once the `RowDump` is dropped.
struct Outbox {
    parts: mpsc::Sender<DumpPart>,
    entries: Vec<Entry>,
}

impl Outbox {
    fn send(&self, part: DumpPart) -> ControlFlow<()> {
        match self.parts.blocking_send(part) {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        }
    }

    fn push(&mut self, entry: Entry) -> ControlFlow<()> {
        self.entries.push(entry);
        if self.entries.len() < CHUNK {
            return ControlFlow::Continue(());
        }
        self.flush()
    }

    fn flush(&mut self) -> ControlFlow<()> {
        let entries = mem::take(&mut self.entries);
        self.send(DumpPart::Entries(entries))
    }
}

impl Phase {
    fn receive(
        thread: &NetlinkThread,
        read: impl FnOnce(&mut Outbox) -> std::io::Result<bool> + Send + 'static,
    ) -> Self {
        let (parts, inbox) = mpsc::channel(4);
        let job = thread.run(move || {
            let entries = Vec::new();
            let mut outbox = Outbox { parts, entries };
            let whole = read(&mut outbox).to(|| "read the FDB and neighbours".into())?;
            Ok(outbox.flush().is_continue() && whole)
        });
        Self::Receiving(inbox, job)
    }

    fn dump(view: &View, thread: &NetlinkThread) -> Self {
        let read = || view.devices_in(Reading::Running);
        let bridge = only(read().map(|devices| devices.bridge.index));
        let svi = only(read().filter_map(|devices| Some(devices.svi.as_ref()?.index)));
        Self::receive(thread, move |outbox| {
            let mut tables = TableReader::open()?;
            let nexthops = DumpPart::Nexthops(tables.fdb_nexthops()?);
            if outbox.send(nexthops).is_break() {
                return Ok(true);
            }
            tables.stream_entries(bridge, svi, |entry| outbox.push(entry))
        })
    }

    fn verify(view: &View, thread: &NetlinkThread) -> Self {
        let suspects = view.suspects().into_iter();
        let rows: Vec<_> = suspects.filter_map(|row| view.selector(row)).collect();
        Self::receive(thread, move |outbox| {
            let mut requests = Requests::open()?;
            for row in rows {
                if (requests.entry(row)?).is_some_and(|entry| outbox.push(entry).is_break()) {
                    break;
                }
            }
            Ok(true)
        })
    }
}

/// A dump can be narrowed to one device, and to no more.
fn only(mut devices: impl Iterator<Item = u32>) -> Option<u32> {
    let first = devices.next()?;
    devices.all(|other| other == first).then_some(first)
}

impl RowDump {
    /// No event may be waiting: it would pass for newer than the dump.
    pub fn start(view: &mut View, thread: &NetlinkThread) -> Self {
        view.begin_reading();
        Self {
            phase: Phase::dump(view, thread),
            dumps: 1,
            disturbed: false,
            verified: false,
            deleted: HashSet::new(),
            newer_nexthops: BTreeSet::new(),
            deleted_nexthops: BTreeSet::new(),
        }
    }

    /// Takes note of an event, before the view has it.
    pub fn note_entry(&mut self, view: &View, entry: &Entry, deleted: bool) {
        let row = view.place(entry);
        // A new neighbour can make the kernel rehash its table.
        let is_new_neighbour = !entry.is_fdb && row.is_some_and(|row| !view.has(row));
        let shifts_rows = is_new_neighbour || deleted && (entry.is_fdb || row.is_some());
        let is_dumping = !self.verified && !matches!(self.phase, Phase::Sweeping(_));
        self.disturbed |= shifts_rows && is_dumping;
        if deleted || !entry.is_fdb && entry.resolved().is_none() {
            self.deleted.extend(row);
        }
    }

    pub fn note_nexthop(&mut self, id: u32, deleted: bool) {
        self.newer_nexthops.insert(id);
        if deleted {
            self.deleted_nexthops.insert(id);
            self.disturbed = true;
        }
    }

    /// Whether it has work to do without hearing from the thread.
    pub fn is_ready(&self) -> bool {
        !matches!(self.phase, Phase::Receiving(..))
    }

    pub async fn next_part(&mut self) -> DumpPart {
        let Phase::Receiving(inbox, job) = &mut self.phase else {
            return pending().await;
        };
        match inbox.recv().await {
            Some(part) => part,
            None => DumpPart::End(job.await),
        }
    }

    pub fn take(&mut self, part: DumpPart, view: &mut View, changes: &mut Changes) -> Result<()> {
        match part {
            DumpPart::Nexthops(nexthops) => view.set_nexthops(nexthops, &self.newer_nexthops),
            DumpPart::Entries(entries) => {
                for entry in &entries {
                    let orphan =
                        (entry.nexthop).is_some_and(|id| self.deleted_nexthops.contains(&id));
                    if let Some(row) = view.place(entry)
                        && !orphan
                        && !self.deleted.contains(&row)
                        && view.is_unconfirmed(row)
                    {
                        view.put(row, Some(entry), false, changes);
                    }
                }
            }
            DumpPart::End(whole) => {
                self.phase = Phase::Received;
                self.disturbed |= !whole?;
            }
        }
        Ok(())
    }

    /// Takes the next step, with no event waiting. Returns whether the dump is over.
    pub fn advance(
        &mut self,
        view: &mut View,
        thread: &NetlinkThread,
        changes: &mut Changes,
    ) -> bool {
        match &mut self.phase {
            Phase::Receiving(..) => {}
            Phase::Received if self.disturbed && self.dumps < MAX_DUMPS => {
                (self.dumps, self.disturbed) = (self.dumps + 1, false);
                self.phase = Phase::dump(view, thread);
            }
            Phase::Received if self.disturbed && !self.verified => {
                self.verified = true;
                self.phase = Phase::verify(view, thread);
            }
            Phase::Received => self.phase = Phase::Sweeping(view.suspects()),
            Phase::Sweeping(suspects) if suspects.is_empty() => return true,
            Phase::Sweeping(suspects) => {
                for row in suspects.drain(suspects.len().saturating_sub(CHUNK)..) {
                    if view.is_unconfirmed(row) {
                        view.put(row, None, false, changes);
                    }
                }
            }
        }
        false
    }
}

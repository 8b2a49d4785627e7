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
use crate::view::{Key, Reading, View};
use crate::wire::{Entry, Nexthop, Socket};
use crate::worker::{Job, Worker};

/// Rows handled between two turns of the runtime.
const CHUNK: usize = 512;
const MAX_DUMPS: u8 = 2;

pub(super) enum Piece {
    Nexthops(Vec<Nexthop>),
    Entries(Vec<Entry>),
    /// Whether the kernel took the dump to be whole.
    End(Result<bool>),
}

enum Phase {
    Receiving(mpsc::Receiver<Piece>, Job<bool>),
    /// Waiting for the events that were sent during the dump.
    Received,
    Sweeping(Vec<(Vni, Key)>),
}

pub(super) struct Round {
    phase: Phase,
    dumps: u8,
    /// Whether the last dump may have skipped rows.
    pub disturbed: bool,
    verified: bool,
    deleted: HashSet<(Vni, Key)>,
    newer_nexthops: BTreeSet<u32>,
    deleted_nexthops: BTreeSet<u32>,
}

/// The worker's end of the channel. It breaks off once the round is dropped.
struct Outbox {
    pieces: mpsc::Sender<Piece>,
    entries: Vec<Entry>,
}

impl Outbox {
    fn send(&self, piece: Piece) -> ControlFlow<()> {
        match self.pieces.blocking_send(piece) {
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
        self.send(Piece::Entries(entries))
    }
}

impl Phase {
    fn receive(
        worker: &Worker,
        read: impl FnOnce(&mut Socket, &mut Outbox) -> std::io::Result<bool> + Send + 'static,
    ) -> Self {
        let (pieces, inbox) = mpsc::channel(4);
        let job = worker.run(move |socket| {
            let entries = Vec::new();
            let mut outbox = Outbox { pieces, entries };
            let whole = read(socket, &mut outbox).to(|| "read the FDB and neighbours".into())?;
            Ok(outbox.flush().is_continue() && whole)
        });
        Self::Receiving(inbox, job)
    }

    fn dump(view: &View, worker: &Worker) -> Self {
        let segments = || view.segments(Reading::Running);
        let bridge = only(segments().map(|segment| segment.bridge.index));
        let svi = only(segments().filter_map(|segment| Some(segment.svi.as_ref()?.index)));
        Self::receive(worker, move |socket, outbox| {
            let nexthops = Piece::Nexthops(socket.fdb_nexthops()?);
            if outbox.send(nexthops).is_break() {
                return Ok(true);
            }
            socket.stream_entries(bridge, svi, |entry| outbox.push(entry))
        })
    }

    fn verify(view: &View, worker: &Worker) -> Self {
        let suspects = view.suspects().into_iter();
        let rows: Vec<_> = suspects.filter_map(|row| view.selector(row)).collect();
        Self::receive(worker, move |socket, outbox| {
            for row in rows {
                if (socket.entry(row)?).is_some_and(|entry| outbox.push(entry).is_break()) {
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

impl Round {
    /// No event may be waiting: it would pass for newer than the dump.
    pub fn start(view: &mut View, worker: &Worker) -> Self {
        view.begin_reading();
        Self {
            phase: Phase::dump(view, worker),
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

    /// Whether it has work to do without hearing from the worker.
    pub fn is_ready(&self) -> bool {
        !matches!(self.phase, Phase::Receiving(..))
    }

    pub async fn next_piece(&mut self) -> Piece {
        let Phase::Receiving(inbox, job) = &mut self.phase else {
            return pending().await;
        };
        match inbox.recv().await {
            Some(piece) => piece,
            None => Piece::End(job.await),
        }
    }

    pub fn take(&mut self, piece: Piece, view: &mut View, changes: &mut Changes) -> Result<()> {
        match piece {
            Piece::Nexthops(nexthops) => view.set_nexthops(nexthops, &self.newer_nexthops),
            Piece::Entries(entries) => {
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
            Piece::End(whole) => {
                self.phase = Phase::Received;
                self.disturbed |= !whole?;
            }
        }
        Ok(())
    }

    /// Takes the next step, with no event waiting. Returns whether the round is over.
    pub fn advance(&mut self, view: &mut View, worker: &Worker, changes: &mut Changes) -> bool {
        match &mut self.phase {
            Phase::Receiving(..) => {}
            Phase::Received if self.disturbed && self.dumps < MAX_DUMPS => {
                (self.dumps, self.disturbed) = (self.dumps + 1, false);
                self.phase = Phase::dump(view, worker);
            }
            Phase::Received if self.disturbed && !self.verified => {
                self.verified = true;
                self.phase = Phase::verify(view, worker);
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

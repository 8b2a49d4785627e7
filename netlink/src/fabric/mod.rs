//! Keeps the view current: events as they come, and dumps where events cannot tell.

mod round;
mod survey;

use std::collections::BTreeSet;
use std::future::pending;
use std::time::Duration;
use std::{io, mem};

use evpulse_engine::{FabricChange, Vni};
use tokio::time::{Instant, sleep_until};

use self::round::{Piece, Round};
use self::survey::Survey;
use crate::Kernel;
use crate::change::Changes;
use crate::error::{Context, Result};
use crate::owner::Owner;
use crate::view::{Reading, View};
use crate::wire::{Entry, Listener, Message, Nexthop, RTM_DELNEXTHOP, RTM_NEWNEXTHOP, RouteEntry};
use crate::worker::Worker;

/// Room for about 150,000 events. The kernel uses the memory only while they wait.
const RECEIVE_BUFFER: usize = 64 << 20;
/// Events handled between two turns of the runtime.
const EVENTS_PER_STEP: usize = 512;
/// The least time from one resync to the next, and the wait after a failed dump.
const RETRY: Duration = Duration::from_secs(1);
const MAX_AUDIT_DELAY: Duration = Duration::from_secs(3600);

const RTM_NEWVLAN: u16 = 112;
const RTM_DELVLAN: u16 = 113;

#[derive(Debug)]
pub enum Update {
    /// The view already has these changes.
    Changed(Vec<FabricChange>),
    /// The view has every write that the kernel had acknowledged at [`Follower::request_sync`],
    /// unless events were lost.
    Synced,
}

/// What a sync is waiting for.
#[derive(Clone, Copy, PartialEq)]
enum SyncStage {
    Events,
    /// The reading of the devices that covers this ticket.
    Devices(u64),
}

/// Follows the kernel's tables. It advances only while [`next`](Self::next) is polled.
pub struct Follower {
    listener: Listener,
    sync: Option<SyncStage>,
    /// Whether events may still be waiting.
    backlog: bool,
    /// Whether the runtime is owed a turn.
    worked: bool,
    tracker: Tracker,
}

/// Everything that events act on.
struct Tracker {
    view: View,
    changes: Changes,
    kernel: Kernel,
    survey: Survey,
    dumper: Worker,
    round: Option<Round>,
    next_round: Instant,
    last_resync: Option<Instant>,
    /// While the view is suspect: the survey that has to finish before it is not.
    lost: Option<u64>,
    /// The kernel reports a loss once, and drops events in silence until the socket is empty.
    congested: bool,
    audit: Audit,
}

/// VNIs whose dumps all raced and may lack a row. They are re-read, ever more rarely.
#[derive(Default)]
struct Audit {
    vnis: BTreeSet<Vni>,
    due: Option<Instant>,
    delay: Duration,
}

impl Follower {
    /// `owner` tells this daemon's monitor ports from another's, and must survive a restart.
    pub async fn open(owner: &str) -> Result<Self> {
        // Subscribing first leaves no gap between the dumps and the events.
        let listener = Listener::open().to(|| "subscribe to netlink events".into())?;
        let (survey, topology) = Survey::first().await?;
        let fabric = Self {
            listener,
            sync: None,
            backlog: true,
            worked: false,
            tracker: Tracker {
                view: View::new(Owner::new(owner), topology),
                changes: Changes::default(),
                kernel: Kernel::open(owner)?,
                survey,
                dumper: Worker::spawn("netlink-dump")?,
                round: None,
                next_round: Instant::now(),
                last_resync: None,
                lost: None,
                congested: false,
                audit: Audit::default(),
            },
        };
        fabric.set_receive_buffer(RECEIVE_BUFFER)?;
        Ok(fabric)
    }

    /// Sets how many bytes of events the kernel queues before it drops them.
    pub fn set_receive_buffer(&self, bytes: usize) -> Result<()> {
        (self.listener.set_buffer(bytes)).to(|| "size the netlink receive buffer".into())
    }

    /// Sets the VNIs whose rows are kept. A [`FabricChange::Devices`] follows for each new one.
    pub fn watch(&mut self, vnis: impl IntoIterator<Item = Vni>) {
        let Tracker { view, changes, .. } = &mut self.tracker;
        view.watch(&vnis.into_iter().collect(), changes);
    }

    pub fn view(&self) -> &View {
        &self.tracker.view
    }

    pub fn kernel(&self) -> Kernel {
        self.tracker.kernel.clone()
    }

    /// Waits for the next update. Cancel-safe.
    pub async fn next(&mut self) -> Update {
        loop {
            self.be_fair().await;
            if !self.tracker.changes.is_empty() {
                self.worked = true;
                return Update::Changed(self.tracker.changes.take_batch());
            }
            if self.has_synced() {
                return Update::Synced;
            }
            self.step().await;
        }
    }

    /// Asks for an [`Update::Synced`]. It takes the place of one that is still to come.
    pub fn request_sync(&mut self) {
        (self.sync, self.backlog) = (Some(SyncStage::Events), true);
    }

    /// Waits for what [`Update::Synced`] promises, and leaves the changes for [`Self::next`].
    pub async fn sync(&mut self) {
        self.request_sync();
        while !self.has_synced() {
            self.be_fair().await;
            self.step().await;
        }
    }

    fn has_synced(&mut self) -> bool {
        let survey = &self.tracker.survey;
        if self.sync == Some(SyncStage::Events) && !self.backlog {
            self.sync = Some(SyncStage::Devices(survey.ticket()));
        }
        let is_read =
            |it: &mut _| matches!(*it, SyncStage::Devices(ticket) if survey.covers(ticket));
        self.sync.take_if(is_read).is_some()
    }

    async fn be_fair(&mut self) {
        if mem::take(&mut self.worked) {
            tokio::task::yield_now().await;
        }
    }

    /// Waits until there is work, and does a bounded amount of it.
    async fn step(&mut self) {
        let tracker = &mut self.tracker;
        let ready = self.backlog || tracker.round.as_ref().is_some_and(Round::is_ready);
        let due = tracker.due();
        tokio::select! {
            biased;
            topology = tracker.survey.next() => {
                tracker.view.set_topology(topology, &mut tracker.changes);
            }
            piece = or_never(tracker.round.as_mut().map(Round::next_piece)) => tracker.take(piece),
            () = async {}, if ready => {}
            () = self.listener.wait() => {}
            () = or_never(due.map(sleep_until)) => {}
        }
        self.backlog = !self.read_events();
        let tracker = &mut self.tracker;
        if !self.backlog {
            tracker.advance();
        }
        tracker.view.settle(&mut tracker.changes);
        self.worked = true;
    }

    /// Returns whether it read all there were.
    fn read_events(&mut self) -> bool {
        for _ in 0..EVENTS_PER_STEP {
            match self.listener.receive() {
                Ok(messages) => messages.for_each(|message| self.tracker.handle(message)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return true,
                Err(error) => self.tracker.lose(&error),
            }
        }
        false
    }
}

async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}

impl Tracker {
    fn handle(&mut self, message: Message) {
        let underlay_changed = match message.kind {
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => Entry::parse(message.payload)
                .is_some_and(|entry| self.handle_entry(&entry, message.kind == libc::RTM_DELNEIGH)),
            RTM_NEWNEXTHOP | RTM_DELNEXTHOP => {
                Nexthop::parse(message.payload).is_some_and(|nexthop| {
                    self.handle_nexthop(nexthop, message.kind == RTM_DELNEXTHOP)
                })
            }
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE => (RouteEntry::new(message.payload).span())
                .is_some_and(|span| self.kernel.interest().has_vtep_in(span)),
            libc::RTM_NEWRULE | libc::RTM_DELRULE => true,
            libc::RTM_NEWLINK
            | libc::RTM_DELLINK
            | libc::RTM_NEWADDR
            | libc::RTM_DELADDR
            | RTM_NEWVLAN
            | RTM_DELVLAN => {
                self.survey.request();
                false
            }
            _ => false,
        };
        if underlay_changed {
            self.changes.push(FabricChange::Underlay);
        }
    }

    /// Returns whether it changes the underlay.
    fn handle_entry(&mut self, entry: &Entry, deleted: bool) -> bool {
        if let Some(round) = &mut self.round {
            round.note_entry(&self.view, entry, deleted);
        }
        let present = (!deleted).then_some(entry);
        if let Some(row) = self.view.place(entry) {
            self.view.put(row, present, true, &mut self.changes);
        }
        entry.ip.filter(|_| !entry.is_fdb).is_some_and(|ip| {
            let mac = present.and_then(Entry::resolved);
            self.kernel.interest().update(entry.device, ip, mac)
        })
    }

    /// Returns whether it changes the underlay.
    fn handle_nexthop(&mut self, nexthop: Nexthop, deleted: bool) -> bool {
        if !nexthop.is_fdb {
            return true;
        }
        if let Some(round) = &mut self.round {
            round.note_nexthop(nexthop.id, deleted);
        }
        if deleted {
            self.view.remove_nexthop(nexthop.id);
        } else {
            self.view.put_nexthop(nexthop);
        }
        false
    }

    fn lose(&mut self, cause: &io::Error) {
        self.congested = true;
        self.survey.request();
        if self.lost.replace(self.survey.ticket()).is_none() {
            tracing::warn!(%cause, "netlink events were lost; reading the kernel's tables again");
            self.changes.cancel(FabricChange::Resynced);
            self.changes.push(FabricChange::Lost);
        }
        self.round = None;
        self.audit = Audit::default();
        self.view.want_reading(|_, _| true);
        if let Some(last) = self.last_resync {
            self.next_round = self.next_round.max(last + RETRY);
        }
    }

    fn take(&mut self, piece: Piece) {
        if let Some(round) = &mut self.round
            && let Err(error) = round.take(piece, &mut self.view, &mut self.changes)
        {
            tracing::warn!(%error, "trying again");
            self.round = None;
            self.next_round = Instant::now() + RETRY;
            self.view
                .want_reading(|_, reading| reading == Reading::Running);
        }
    }

    /// When `advance` next has something to start.
    fn due(&self) -> Option<Instant> {
        match self.round {
            Some(_) => None,
            None if self.view.wants_reading() => Some(self.next_round),
            None => self.audit.due,
        }
    }

    /// Moves the dumps along. No event may be waiting.
    fn advance(&mut self) {
        if mem::take(&mut self.congested) {
            self.survey.request();
            self.lost = Some(self.survey.ticket());
        }
        if let Some(round) = &mut self.round {
            if !round.advance(&mut self.view, &self.dumper, &mut self.changes) {
                return;
            }
            let read = self.view.segments(Reading::Running);
            self.audit
                .record(read.map(|segment| segment.vni), round.disturbed);
            self.view.finish_reading(&mut self.changes);
            self.round = None;
        }
        let now = Instant::now();
        if self.audit.due.take_if(|due| *due <= now).is_some() {
            let vnis = mem::take(&mut self.audit.vnis);
            self.view.want_reading(|vni, _| vnis.contains(&vni));
        }
        if self.view.wants_reading() {
            if now >= self.next_round {
                self.round = Some(Round::start(&mut self.view, &self.dumper));
                self.last_resync = self.lost.map(|_| now).or(self.last_resync);
            }
        } else if self
            .lost
            .take_if(|ticket| self.survey.covers(*ticket))
            .is_some()
        {
            tracing::info!("the view of the kernel's tables is current again");
            self.changes.push(FabricChange::Underlay);
            self.changes.push(FabricChange::Resynced);
        }
    }
}

impl Audit {
    fn record(&mut self, read: impl Iterator<Item = Vni>, disturbed: bool) {
        if disturbed {
            self.vnis.extend(read);
            if self.due.is_none() {
                self.delay = (2 * self.delay).clamp(RETRY, MAX_AUDIT_DELAY);
                self.due = Some(Instant::now() + self.delay);
            }
        } else if self.vnis.is_empty() {
            *self = Self::default();
        }
    }
}

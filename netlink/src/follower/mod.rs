//! Keeps the view current: events as they come, and dumps where events cannot tell.

mod audit;
mod pacing;
mod route_reader;
mod row_dump;
mod topology_reader;

use std::future::pending;
use std::time::Duration;
use std::{io, mem};

use evpulse_engine::{DevicesError, FabricChange, FabricView, Vni};
use tokio::time::{Instant, sleep_until};

use self::audit::Audit;
use self::pacing::Pacing;
use self::route_reader::RouteReader;
use self::row_dump::{DumpPart, RowDump};
use self::topology_reader::{RETRY_DELAY, TopologyReader};
use crate::change::Changes;
use crate::error::{Context, Result};
use crate::kernel::Kernel;
use crate::owner::Owner;
use crate::routing::RoutingEvent;
use crate::thread::NetlinkThread;
use crate::view::{Reading, View};
use crate::wire::{
    Entry, Listener, MAIN_TABLE, Message, Nexthop, RTM_DELNEXTHOP, RTM_NEWNEXTHOP, route_span,
    route_table,
};

/// Room for about 150,000 events. The kernel uses the memory only while they wait.
const RECEIVE_BUFFER: usize = 64 << 20;
/// Events handled before the follower yields to the runtime.
const EVENTS_PER_STEP: usize = 512;
/// The least time from one resync to the next.
const RESYNC_INTERVAL: Duration = Duration::from_secs(1);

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
    /// A reading of the devices that includes this change.
    Devices(u64),
}

/// Follows the kernel's tables. It advances only while [`next`](Self::next) is polled.
pub struct Follower {
    listener: Listener,
    sync: Option<SyncStage>,
    /// Whether events may still be waiting.
    backlog: bool,
    /// Whether it has worked since it last yielded to the runtime.
    should_yield: bool,
    pacing: Pacing,
    state: FollowerState,
}

/// Everything that events act on.
struct FollowerState {
    view: View,
    changes: Changes,
    kernel: Kernel,
    topology_reader: TopologyReader,
    route_reader: RouteReader,
    /// The events of this step that bear on followed routes.
    routing_events: u32,
    dump_thread: NetlinkThread,
    dump: Option<RowDump>,
    next_dump: Instant,
    last_resync: Option<Instant>,
    /// After lost events: the change of devices that must be read before the view is current.
    lost: Option<u64>,
    /// The kernel reports a loss once, and drops events in silence until the socket is empty.
    congested: bool,
    audit: Audit,
}

impl Follower {
    /// `owner` tells this daemon's monitor ports from another's, and must survive a restart.
    pub async fn open(owner: &str) -> Result<Self> {
        // Subscribing first leaves no gap between the dumps and the events.
        let listener =
            Listener::open(RECEIVE_BUFFER).to(|| "subscribe to netlink events".into())?;
        let (topology_reader, topology) = TopologyReader::first().await?;
        Ok(Self {
            listener,
            sync: None,
            backlog: true,
            should_yield: false,
            pacing: Pacing::new(Instant::now()),
            state: FollowerState {
                view: View::new(Owner::new(owner), topology),
                changes: Changes::default(),
                kernel: Kernel::open(owner)?,
                topology_reader,
                route_reader: RouteReader::new(),
                routing_events: 0,
                dump_thread: NetlinkThread::spawn("netlink-dump")?,
                dump: None,
                next_dump: Instant::now(),
                last_resync: None,
                lost: None,
                congested: false,
                audit: Audit::default(),
            },
        })
    }

    /// Sets how many bytes of events the kernel queues before it drops them.
    pub fn set_receive_buffer(&self, bytes: usize) -> Result<()> {
        (self.listener.set_buffer(bytes)).to(|| "size the netlink receive buffer".into())
    }

    /// Sets the VNIs whose rows are kept, each with the L3VNI whose routes it needs. A
    /// [`FabricChange::Devices`] follows for each new one.
    pub fn watch(&mut self, tenants: impl IntoIterator<Item = (Vni, Option<Vni>)>) {
        let state = &mut self.state;
        (state.view).watch(tenants.into_iter().collect(), &mut state.changes);
        state.route_reader.follow(state.view.scope());
    }

    /// Watches these VNIs, and waits until their rows are read. The changes meanwhile are dropped.
    pub async fn read(&mut self, vnis: &[Vni]) {
        let tenants: Vec<_> = vnis.iter().map(|&vni| (vni, None)).collect();
        self.read_routed(&tenants).await;
    }

    /// The same for VNIs that each may have an L3VNI, whose routes it waits for too.
    pub async fn read_routed(&mut self, tenants: &[(Vni, Option<Vni>)]) {
        self.watch(tenants.iter().copied());
        let unread = |view: &View, vni| matches!(view.devices(vni), Err(DevicesError::NotRead(_)));
        while tenants.iter().any(|&(vni, _)| unread(self.view(), vni)) {
            self.next().await;
        }
    }

    pub fn view(&self) -> &View {
        &self.state.view
    }

    pub fn kernel(&self) -> Kernel {
        self.state.kernel.clone()
    }

    /// Waits for the next update. Cancel-safe.
    pub async fn next(&mut self) -> Update {
        loop {
            self.yield_after_work().await;
            if !self.state.changes.is_empty() {
                self.should_yield = true;
                return Update::Changed(self.state.changes.take_batch());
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
            self.yield_after_work().await;
            self.step().await;
        }
    }

    fn has_synced(&mut self) -> bool {
        let topology_reader = &self.state.topology_reader;
        if self.sync == Some(SyncStage::Events) && !self.backlog {
            self.sync = Some(SyncStage::Devices(topology_reader.last_change()));
        }
        let is_read = |it: &mut _| matches!(*it, SyncStage::Devices(change) if topology_reader.has_read(change));
        self.sync.take_if(is_read).is_some()
    }

    async fn yield_after_work(&mut self) {
        if mem::take(&mut self.should_yield) {
            tokio::task::yield_now().await;
        }
    }

    /// Waits until there is work, and does a bounded amount of it.
    async fn step(&mut self) {
        let state = &mut self.state;
        let ready = self.backlog || state.dump.as_ref().is_some_and(RowDump::is_ready);
        let due = state.due();
        tokio::select! {
            biased;
            topology = state.topology_reader.next() => {
                state.view.set_topology(topology, &mut state.changes);
                state.route_reader.follow(state.view.scope());
            }
            () = state.route_reader.dumped() => {}
            part = or_never(state.dump.as_mut().map(RowDump::next_part)) => state.take(part),
            () = async {}, if ready => {}
            () = async { self.pacing.pause().await; self.listener.wait().await } => {}
            () = or_never(due.map(sleep_until)) => {}
        }
        self.backlog = !self.read_events();
        let state = &mut self.state;
        (self.pacing).record(mem::take(&mut state.routing_events), Instant::now());
        if !self.backlog {
            state.advance();
        }
        state.view.settle(&mut state.changes);
        if let Some(tables) = state.view.take_doubted_tables() {
            state.route_reader.want(tables);
        }
        self.should_yield = true;
    }

    /// Returns whether it read all there were.
    fn read_events(&mut self) -> bool {
        for _ in 0..EVENTS_PER_STEP {
            match self.listener.receive() {
                Ok(messages) => messages.for_each(|message| self.state.handle(message)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return true,
                Err(error) => self.state.note_lost_events(&error),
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

impl FollowerState {
    fn handle(&mut self, message: Message) {
        if message.is_about_vip() {
            return;
        }
        let underlay_changed = match message.kind {
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => Entry::parse(message.payload)
                .is_some_and(|entry| self.handle_entry(&entry, message.kind == libc::RTM_DELNEIGH)),
            RTM_NEWNEXTHOP | RTM_DELNEXTHOP => {
                Nexthop::parse(message.payload).is_some_and(|nexthop| {
                    self.handle_nexthop(nexthop, message.kind == RTM_DELNEXTHOP)
                })
            }
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE => self.may_lead_to_vtep(message.payload),
            libc::RTM_NEWRULE | libc::RTM_DELRULE => true,
            libc::RTM_NEWLINK
            | libc::RTM_DELLINK
            | libc::RTM_NEWADDR
            | libc::RTM_DELADDR
            | RTM_NEWVLAN
            | RTM_DELVLAN => {
                self.topology_reader.request();
                false
            }
            _ => false,
        };
        if underlay_changed {
            self.changes.push(FabricChange::Underlay);
        }
        if let Some(event) = RoutingEvent::parse(message, self.view.scope()) {
            self.routing_events += 1;
            self.route_reader.note(&event);
            self.view.apply(event);
        }
    }

    /// A tenant's VRF can hold a VTEP's address, in its default route if in no other.
    fn may_lead_to_vtep(&self, route: &[u8]) -> bool {
        let is_tenants = |table| table != MAIN_TABLE && self.view.scope().tables.contains(&table);
        !route_table(route).is_some_and(is_tenants)
            && route_span(route).is_some_and(|span| self.kernel.interest().has_vtep_in(span))
    }

    /// Returns whether it changes the underlay.
    fn handle_entry(&mut self, entry: &Entry, deleted: bool) -> bool {
        if let Some(dump) = &mut self.dump {
            dump.note_entry(&self.view, entry, deleted);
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
            return !self.view.is_overlay(&nexthop);
        }
        if let Some(dump) = &mut self.dump {
            dump.note_nexthop(nexthop.id, deleted);
        }
        if deleted {
            self.view.remove_nexthop(nexthop.id);
        } else {
            self.view.put_nexthop(nexthop);
        }
        false
    }

    fn note_lost_events(&mut self, cause: &io::Error) {
        self.congested = true;
        self.topology_reader.request();
        if self
            .lost
            .replace(self.topology_reader.last_change())
            .is_none()
        {
            tracing::warn!(%cause, "netlink events were lost; reading the kernel's tables again");
            self.changes.cancel(FabricChange::Resynced);
            self.changes.push(FabricChange::Lost);
        }
        self.dump = None;
        self.audit = Audit::default();
        self.view.want_reading(|_, _| true);
        self.route_reader.note_lost_events();
        if let Some(last) = self.last_resync {
            self.next_dump = self.next_dump.max(last + RESYNC_INTERVAL);
        }
    }

    fn take(&mut self, part: DumpPart) {
        if let Some(dump) = &mut self.dump
            && let Err(error) = dump.take(part, &mut self.view, &mut self.changes)
        {
            tracing::warn!(%error, "a dump failed, and will be repeated");
            self.dump = None;
            self.next_dump = Instant::now() + RETRY_DELAY;
            self.view
                .want_reading(|_, reading| reading == Reading::Running);
        }
    }

    /// When `advance` next has something to start.
    fn due(&self) -> Option<Instant> {
        let rows = match self.dump {
            Some(_) => None,
            None if self.view.wants_reading() => Some(self.next_dump),
            None => self.audit.due,
        };
        rows.into_iter().chain(self.route_reader.due()).min()
    }

    /// Moves the dumps along. No event may be waiting.
    fn advance(&mut self) {
        if mem::take(&mut self.congested) {
            self.topology_reader.request();
            self.lost = Some(self.topology_reader.last_change());
        }
        if let Some(tables) = self.route_reader.advance() {
            self.view.install(tables);
        }
        if let Some(dump) = &mut self.dump {
            if !dump.advance(&mut self.view, &self.dump_thread, &mut self.changes) {
                return;
            }
            let read = self.view.devices_in(Reading::Running);
            self.audit
                .record(read.map(|devices| devices.vni), dump.disturbed);
            self.view.finish_reading(&mut self.changes);
            self.dump = None;
        }
        let now = Instant::now();
        if self.audit.due.take_if(|due| *due <= now).is_some() {
            let vnis = mem::take(&mut self.audit.vnis);
            self.view.want_reading(|vni, _| vnis.contains(&vni));
        }
        if self.view.wants_reading() {
            if now >= self.next_dump {
                self.dump = Some(RowDump::start(&mut self.view, &self.dump_thread));
                self.last_resync = self.lost.map(|_| now).or(self.last_resync);
            }
        } else if self
            .lost
            .take_if(|change| {
                self.topology_reader.has_read(*change) && !self.route_reader.is_behind()
            })
            .is_some()
        {
            tracing::info!("the view of the kernel's tables is current again");
            self.changes.push(FabricChange::Underlay);
            self.changes.push(FabricChange::Resynced);
        }
    }
}

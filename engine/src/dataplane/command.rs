//! What the dataplane asks of the daemon, and what comes back.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use super::{LinkQuery, LinkReading};
use crate::message::ProberCommand;
use crate::{L3vni, Nic, ReplyFrom, Source, UnderlayRoute, Vni, VniDevices, XdpMode};

/// To be carried out in order. Only jobs may wait for the kernel, and those complete later.
#[derive(Clone, Debug)]
pub enum Command {
    /// The filter must admit a [`ProberCommand::Session`]'s backend first, if it has the source.
    Prober(ProberCommand),
    /// Follow the rows of these VNIs and the routes of each one's L3VNI, and no others.
    Watch(BTreeMap<Vni, Option<Vni>>),
    Filter(FilterChange),
    /// The probe thread is to close the VNI's monitor port, or the sockets of a NIC.
    ClosePort(Vni),
    CloseNic(u32),
    /// A source has one job at a time.
    SourceJob(Vni, SourceJob),
    /// The filter has one job at a time.
    FilterJob(FilterJob),
    /// Finds the route to each VTEP, from this host's own VTEP address if that is known.
    LookUpRoutes(Vec<(IpAddr, Option<IpAddr>)>),
    /// It changes nothing, and completes with [`Completion::Link`].
    ReadLink(LinkQuery),
}

/// A write to the filter's tables. If one fails for a tenant, [`Completion::EntryRefused`] says so.
#[derive(Clone, Debug)]
pub enum FilterChange {
    /// Makes room for this many backends.
    Reserve(usize),
    /// Adds or updates a source. A new one comes with its backends.
    PutSource(Vni, SourceEntry, Vec<(SocketAddr, ReplyFrom)>),
    RemoveSource(Vni, Vec<SocketAddr>),
    RemoveBackend(Vni, SocketAddr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SourceEntry {
    pub source: Source,
    pub udp_port: u16,
    /// Where its routed replies arrive. If that is the tenant's own VNI, it has no bridged ones.
    pub routed: Option<L3vni>,
    pub replies_per_second: u32,
    /// Whether the filter takes ARP and neighbour discovery too.
    pub discovery: bool,
    /// Whether it takes the segments, datagrams and long frames of checks that carry data too.
    pub carries_data: bool,
}

/// Its completion must not be reported until the view of the fabric shows what it did, or a source
/// would take its own writes for somebody else's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SourceJob {
    /// Does nothing, so that its completion brings a view that is up to date.
    Reread,
    /// Opens the monitor port unless it is `open`, and puts it in the bridge. A failure removes it.
    SetUpPort {
        open: Option<u32>,
        source: Source,
        devices: Box<VniDevices>,
    },
    Advertise {
        port: u32,
        source: Source,
        devices: Box<VniDevices>,
    },
    Withdraw,
    /// Lets the prober send its last RSTs, withdraws the source, and removes its port.
    Remove,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SourceOutcome {
    Done,
    /// The monitor port has this interface index.
    PortReady(u32),
    /// Who else holds the source.
    Conflict(String),
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FilterJob {
    /// Loads the filter, with room for this many backends.
    Load(usize),
    /// Closes it, once it has been detached. An earlier run's pinned links stay.
    Unload,
    /// Binds a socket to each receive queue after the first `queues`, and attaches the filter.
    Attach {
        nic: Nic,
        queues: u32,
        mode: XdpMode,
        zero_copy: bool,
        /// Whether the sockets must take the long frames of checks that carry data.
        long_frames: bool,
        /// The filter is attached, and [`Command::CloseNic`] has just been given for the NIC, so the
        /// job waits for each queue to become free.
        rebinds: bool,
    },
    Detach(Nic),
    /// Finds the NICs that have this run's filter or an earlier one's: [`Completion::Attached`].
    ListAttached,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FilterOutcome {
    /// After [`FilterJob::Attach`], how many queues have a socket, also if it failed part of the way.
    pub queues: u32,
    /// After [`FilterJob::Attach`], whether the filter can send RSTs from the NIC.
    pub transmits: bool,
    /// The NIC's driver was asked for a change, so it may have restarted, even if it refused.
    pub asked_driver: bool,
    pub failure: Option<FilterFailure>,
    /// After [`FilterJob::Load`], the uplinks of the last run. One that is still restarting may
    /// have no routes to show it.
    pub last_uplinks: Vec<Nic>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FilterFailure {
    pub cause: String,
    /// Another program has the NIC's hook or one of its queues.
    pub taken: bool,
    /// Its cause may end with no change of settings, as a lack of memory does.
    pub may_pass: bool,
    /// The processes that use AF_XDP, if a queue is taken.
    pub users: Vec<String>,
}

#[derive(Clone, Debug)]
pub enum Completion {
    SourceJob(Vni, SourceOutcome),
    FilterJob(FilterOutcome),
    Attached(Vec<Nic>),
    Link(LinkReading),
    Routes(Vec<(IpAddr, Option<UnderlayRoute>)>),
    /// The filter did not take an entry of this tenant, and why.
    EntryRefused(Vni, String),
}

//! What the health table and the prober tell each other.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

pub use crate::health::Health;
pub use crate::loss::Loss;
use crate::{
    Check, Detail, Findings, Generation, Hop, L3vni, Mac, NextHops, Reason, ReplyFrom, SendMode,
    Source, Time, Vni, Vteps,
};

/// Heartbeats come each second, so after this long without one the probe loop has stalled.
pub const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);

/// The wait after each address probe for another holder of the source (RFC 5227).
pub(crate) const ADDRESS_PROBE_WAITS: [Duration; 2] =
    [Duration::from_millis(100), Duration::from_millis(150)];

/// A session is one monitor's probes over one path. A monitor has one session, except that in direct mode
/// it has one for each VTEP of its backend.
pub type SessionId = u32;

/// Drawn at random when the daemon starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instance(pub u64);

/// What a result was obtained under. It is void under any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub definition: Generation,
    pub path: Generation,
}

/// All that a session has found so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub health: Health,
    /// Of the last failure, until the backend is up again.
    pub detail: Option<Detail>,
    /// The number of completed checks. It wraps.
    pub sequence: u32,
    /// The last check's round trip in microseconds; zero if it had no reply.
    pub rtt_us: u32,
    /// Up to the check before the last.
    pub loss: Loss,
    /// When the last check completed, and when that stops counting; zero before the first.
    pub checked_at: Time,
    pub expires: Time,
}

// Each session has one in the prober and one in the health table.
const _: () = assert!(size_of::<Outcome>() <= 32);

impl Outcome {
    /// No check has completed; `health` holds what is remembered from before.
    pub fn fresh(health: Health) -> Self {
        Self {
            health,
            detail: None,
            sequence: 0,
            rtt_us: 0,
            loss: Loss::default(),
            checked_at: Time::ZERO,
            expires: Time::ZERO,
        }
    }

    /// The verdict as it stands at `now`.
    pub fn reason(&self, now: Time) -> Reason {
        match self.expiry() {
            Some(expiry) if expiry <= now => Reason::Stale,
            _ => self.health.reason(),
        }
    }

    pub fn expiry(&self) -> Option<Time> {
        (self.expires != Time::ZERO).then_some(self.expires)
    }

    /// The same result under another `max_age`. A shorter one runs from `now`, so that retiming a
    /// monitor does not expire it before the new interval has had a turn.
    #[must_use]
    pub fn retimed(mut self, max_age: Duration, now: Time) -> Self {
        if self.expires > now {
            self.expires = (self.checked_at + max_age).max(self.expires.min(now + max_age));
        }
        self
    }
}

#[derive(Clone, Debug)]
pub enum ProberCommand {
    /// Adds or updates a tenant.
    Tenant(Vni, Box<TenantSettings>),
    /// Stops all sending for a tenant. Its sessions wait for it to return.
    Suspend(Vni),
    /// Starts a session, or updates the path and `reply_from` of the one that has this id and identity.
    Session(SessionId, SessionSpec),
    /// The session is about to be retired, because its backend's route has gone. This host's gateway
    /// would now send its last packets by the default route, which may lead onto the underlay.
    RouteLost(SessionId),
    Retire(SessionId),
    /// Sends one ARP request or neighbour solicitation.
    Resolve(Vni, IpAddr),
    /// Asks whether anyone holds the source's addresses.
    AddressProbe(Vni),
    /// Tells the tenant's stations that the source has its addresses.
    Announce(Vni),
    /// Says how direct mode reaches a VTEP; with `None`, by the kernel's UDP stack.
    Route(IpAddr, Option<Route>),
    /// A fault of this host may have lost probes that are now in flight.
    LocalFault,
    /// The most probes a second.
    Limit(u32),
}

/// How far a tenant's source has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Listening for another holder of the source.
    Asking,
    /// Advertised, so probes may go. Other hosts may not have the route before this time.
    Probing { spread_by: Time },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TenantSettings {
    pub source: Source,
    pub stage: Stage,
    pub send: SendMode,
    pub udp_port: u16,
    /// This host's VTEP address.
    pub local: Option<IpAddr>,
    /// `None` unless the tenant is routed.
    pub l3vni: Option<L3vni>,
    /// The VTEPs that broadcasts go to.
    pub flood: Vteps,
    /// VTEPs that may reply for any remote backend.
    pub trusted: Vteps,
    /// If the kernel's VXLAN device may carry no traffic: the VTEPs with which the prober exchanges
    /// ARP and neighbour discovery by itself.
    pub peers: Option<Vteps>,
    /// Whether the filter covers every NIC, so that no reply from the fabric should reach the port.
    pub filtered: bool,
    /// Whether this host's own view or uplink is at fault, so that silence from afar means nothing.
    pub impaired: bool,
}

#[derive(Clone, Debug)]
pub struct SessionSpec {
    pub identity: Identity,
    pub vni: Vni,
    pub address: SocketAddr,
    /// Enforced by the filter, and again by the prober.
    pub reply_from: ReplyFrom,
    /// What probes go to in the tenant's bridge: the backend, or this host's gateway.
    pub to_mac: Mac,
    /// Empty for a backend on this host.
    pub vteps: Vteps,
    /// For a backend behind a route, one for each of `vteps`.
    pub next_hops: Option<NextHops>,
    /// The one of `vteps` that direct mode sends to.
    pub via: u8,
    pub check: Arc<Check>,
    pub seed: Seed,
    /// The first probe goes within this time, which is at most the interval.
    pub within: Duration,
}

/// What a new session starts from.
#[derive(Clone, Copy, Debug)]
pub enum Seed {
    Fresh(Health),
    /// The outcome of this session, retimed.
    Session(SessionId),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// The outer source address for a tenant whose VXLAN device names none.
    pub source: IpAddr,
    pub hops: Vec<Hop>,
    /// Whether the filter may answer this VTEP's SYN-ACKs by itself.
    pub resets_in_xdp: bool,
}

/// The results and notices that the prober hands over at one time.
#[derive(Clone, Debug)]
pub struct ReportBatch {
    pub instance: Instance,
    /// When it was made, if probes were leaving or none was overdue: the heartbeat.
    pub progress: Option<Time>,
    /// The tenants whose checks cannot be sent in time, with the factor by which that stretches their intervals.
    pub stretches: Vec<(Vni, f32)>,
    pub host_faults: Vec<HostFault>,
    pub reports: Vec<Report>,
    /// One for each of `reports` that is about a check which carries data, in the same order.
    pub findings: Vec<(SessionId, Findings)>,
    pub notices: Vec<Notice>,
    pub rejections: Vec<Rejection>,
    pub tally: Tally,
}

/// Something on this host that loses probes or replies, for as long as it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostFault {
    ConntrackFull,
    /// A capture has shown it for this backend. Others of the tenant are likely to fare the same.
    Dropped {
        vni: Vni,
        backend: SocketAddr,
        mac: Mac,
        point: DropPoint,
    },
    /// This station keeps using an address of the tenant's source, and does not answer for it.
    StrayClaims(Vni, Mac),
    /// The tenant's checks, or the host's, have as many connections, or as much memory, as they may.
    ConnectionLimit(Vni),
}

/// Where this host loses a probe or its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropPoint {
    /// The probe enters the bridge, and is neither bridged nor routed.
    Bridge,
    /// The firewall forbids the VXLAN packet that carries the probe.
    Output,
    /// The reply arrives, and does not reach the monitor port.
    Input,
    /// The filter should take the reply, lets it pass, and it does not reach the monitor port either.
    Filter,
}

/// A session's whole state, so that a later report makes up for one that could not be sent.
#[derive(Clone, Copy, Debug)]
pub struct Report {
    pub session: SessionId,
    pub identity: Identity,
    pub outcome: Outcome,
}

/// ARP or neighbour discovery says that this MAC has this address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NeighbourAdvert {
    pub vni: Vni,
    pub ip: IpAddr,
    pub mac: Mac,
    /// It may replace another MAC unasked.
    pub overrides: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    Heard(NeighbourAdvert),
    /// A [`ProberCommand::Resolve`] has left this host.
    Solicited(Vni, IpAddr),
    /// A station asks whether this address is free: an ARP probe, or Duplicate Address Detection.
    AddressProbed(Vni, IpAddr),
    /// This MAC claims one of the source's addresses, or with `None` spoke from the source's MAC.
    AddressConflict(Vni, Option<IpAddr>, Mac),
    /// This MAC used one of the source's addresses, and did not answer when asked for it.
    StrayClaim(Vni, IpAddr, Mac),
    /// A reply from the fabric got round the filter: a NIC or a queue is not covered.
    Bypassed,
}

/// Why the engine did not count a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reject {
    /// Not a SYN-ACK, an RST-ACK, an echo reply or an ICMP error about a probe, to a source.
    Malformed,
    Checksum,
    UnknownBackend,
    BackendMac,
    Vtep,
    /// It acknowledges, echoes or quotes nothing that was sent.
    Acknowledgement,
    /// Genuine, but its probe is over: late, or a copy.
    Late,
    /// From the fabric, and taken at the monitor port although the filter should have seen it.
    Bypassed,
}

impl Reject {
    pub const ALL: [Self; 8] = [
        Self::Malformed,
        Self::Checksum,
        Self::UnknownBackend,
        Self::BackendMac,
        Self::Vtep,
        Self::Acknowledgement,
        Self::Late,
        Self::Bypassed,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Malformed => "malformed",
            Self::Checksum => "checksum",
            Self::UnknownBackend => "unknown-backend",
            Self::BackendMac => "backend-mac",
            Self::Vtep => "vtep",
            Self::Acknowledgement => "acknowledgement",
            Self::Late => "late",
            Self::Bypassed => "bypassed",
        }
    }
}

/// A reply from a backend that is probed, which the engine did not count.
#[derive(Clone, Copy, Debug)]
pub struct Rejection {
    pub vni: Vni,
    pub backend: SocketAddr,
    pub reason: Reject,
    /// Where it came from. A monitor port does not show the VTEP.
    pub mac: Mac,
    pub vtep: Option<IpAddr>,
    pub at: Time,
}

/// The prober's running totals.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub probes: u64,
    /// Probes that were sent once more, for want of an answer. They are not among `probes`.
    pub resends: u64,
    /// Replies that counted, by where they were taken.
    pub nic_replies: u64,
    pub port_replies: u64,
    /// Those among `nic_replies` that the filter had reset.
    pub resets_in_xdp: u64,
    /// Indexed by [`Reject`].
    pub rejected: [u64; Reject::ALL.len()],
    /// Probes whose silence was held against their backend.
    pub timeouts: u64,
    /// Probes repeated because of a fault of this host.
    pub local_faults: u64,
    /// How long after their due time probes were sent, but for those of checks that carry data.
    pub lag: Lag,
}

/// A histogram of delays.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lag {
    /// How many fell in each of [`Lag::BOUNDS_MS`], and last how many beyond them.
    pub counts: [u64; Self::BOUNDS_MS.len() + 1],
    pub sum: Duration,
}

impl Lag {
    pub const BOUNDS_MS: [u64; 8] = [1, 2, 5, 10, 20, 50, 200, 1000];

    pub(crate) fn record(&mut self, delay: Duration) {
        let within = |&bound| delay <= Duration::from_millis(bound);
        let bucket = Self::BOUNDS_MS.iter().position(within);
        self.counts[bucket.unwrap_or(Self::BOUNDS_MS.len())] += 1;
        self.sum = self.sum.saturating_add(delay);
    }
}

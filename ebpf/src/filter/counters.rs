//! What the filter reports.

use std::fmt;
use std::net::SocketAddr;
use std::ops::Add;

use evpulse_engine::Time;

/// Why a would-be reply to a source was dropped. A frame counts under one reason only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DropReason {
    Fragment,
    Oversized,
    /// Cut short, or with an impossible version or length.
    Malformed,
    IpChecksum,
    /// Not to the source's address.
    SourceAddress,
    /// Not to a port that probes come from.
    SourcePort,
    /// Neither a SYN-ACK nor an RST, nor a later segment for a source whose checks carry data.
    TcpFlags,
    TcpChecksum,
    UdpChecksum,
    IcmpChecksum,
    /// From an address and port that this source does not probe.
    UnknownBackend,
    /// From another MAC than the backend's or its routers', or bridged in place of routed or the reverse.
    BackendMac,
    RateLimit,
    /// The same, for a datagram or a segment that follows a handshake.
    DataRateLimit,
}

impl DropReason {
    pub const ALL: [Self; 14] = [
        Self::Fragment,
        Self::Oversized,
        Self::Malformed,
        Self::IpChecksum,
        Self::SourceAddress,
        Self::SourcePort,
        Self::TcpFlags,
        Self::TcpChecksum,
        Self::UdpChecksum,
        Self::IcmpChecksum,
        Self::UnknownBackend,
        Self::BackendMac,
        Self::RateLimit,
        Self::DataRateLimit,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Fragment => "fragment",
            Self::Oversized => "oversized",
            Self::Malformed => "malformed",
            Self::IpChecksum => "ip-checksum",
            Self::SourceAddress => "source-address",
            Self::SourcePort => "source-port",
            Self::TcpFlags => "tcp-flags",
            Self::TcpChecksum => "tcp-checksum",
            Self::UdpChecksum => "udp-checksum",
            Self::IcmpChecksum => "icmp-checksum",
            Self::UnknownBackend => "unknown-backend",
            Self::BackendMac => "backend-mac",
            Self::RateLimit => "rate-limit",
            Self::DataRateLimit => "data-rate-limit",
        }
    }
}

impl fmt::Display for DropReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Frames counted since the filter was loaded or the source was added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub redirected: u64,
    pub(super) dropped: [u64; DropReason::ALL.len()],
}

impl Counters {
    pub fn dropped(&self, reason: DropReason) -> u64 {
        self.dropped[reason as usize]
    }
}

impl Add for Counters {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            redirected: self.redirected + other.redirected,
            dropped: DropReason::ALL.map(|reason| self.dropped(reason) + other.dropped(reason)),
        }
    }
}

/// A frame that was dropped. Under a flood, its fields may come from different frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rejected {
    /// Who it claimed to be from. The port is 0 if the frame showed none.
    pub backend: SocketAddr,
    pub reason: DropReason,
    pub time: Time,
}

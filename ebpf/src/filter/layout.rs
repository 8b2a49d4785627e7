//! The filter's map entries, as bpf/layout.h defines them.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU32, AtomicU64};

use aya::Pod;
use evpulse_engine::packet::{Ends, Flags, TcpSegment};
use evpulse_engine::prober::ResetReply;
use evpulse_engine::{Mac, Time, Vni};

use super::DropReason;

pub const MAX_SOURCES: usize = 4096;
pub const MAX_NICS: u32 = 32;
pub const MAX_QUEUES: u32 = 1024;

/// An address as the keys hold it, and its IP version.
fn pack(ip: IpAddr) -> ([u8; 16], u16) {
    match ip {
        IpAddr::V4(ip) => ((u128::from(ip.to_bits()) << 96).to_be_bytes(), 4),
        IpAddr::V6(ip) => (ip.octets(), 6),
    }
}

fn unpack(address: [u8; 16], ip_version: u32) -> IpAddr {
    match (ip_version, address) {
        (4, [a, b, c, d, ..]) => IpAddr::from([a, b, c, d]),
        (_, octets) => IpAddr::from(octets),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct SourceKey {
    pub vni: u32,
    pub udp_port: [u8; 2],
    pub mac: [u8; 6],
    pub ip_version: u32,
    pub address: [u8; 16],
}

impl SourceKey {
    pub fn bridged(vni: Vni, udp_port: u16, Mac(mac): Mac) -> Self {
        Self {
            vni: vni.get(),
            udp_port: udp_port.to_be_bytes(),
            mac,
            ip_version: 0,
            address: [0; 16],
        }
    }

    pub fn routed(l3vni: Vni, udp_port: u16, router_mac: Mac, to: IpAddr) -> Self {
        let (address, ip_version) = pack(to);
        Self {
            ip_version: ip_version.into(),
            address,
            ..Self::bridged(l3vni, udp_port, router_mac)
        }
    }

    pub fn routed_address(&self) -> Option<IpAddr> {
        (self.ip_version != 0).then(|| unpack(self.address, self.ip_version))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct SourceEntry {
    pub cost: u64,
    pub burst: u64,
    pub ipv6: [u8; 16],
    pub ipv4: [u8; 4],
    pub index: u32,
    pub discovery: u16,
    pub carries_data: u16,
    pub routed: u32,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct BackendKey {
    pub address: [u8; 16],
    pub source: u32,
    pub port: [u8; 2],
    pub ip_version: u16,
}

impl BackendKey {
    pub fn new(source: u32, backend: SocketAddr) -> Self {
        let (address, ip_version) = pack(backend.ip());
        let port = backend.port().to_be_bytes();
        Self {
            address,
            source,
            port,
            ip_version,
        }
    }

    pub fn from_words(words: [u64; 3]) -> Self {
        // SAFETY: the sizes match, and any bits are a valid key.
        unsafe { std::mem::transmute(words) }
    }

    pub fn backend(&self) -> SocketAddr {
        let ip = unpack(self.address, self.ip_version.into());
        SocketAddr::new(ip, u16::from_be_bytes(self.port))
    }
}

#[derive(Clone, Copy)]
pub enum Sender {
    Any,
    Station,
    Router,
    RouterSet,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct BackendEntry {
    /// For [`Sender::RouterSet`] it is a [`RouterSetId`].
    pub mac: [u8; 6],
    pub sender: u16,
}

/// The second slot of an IPv6 backend has the rest of its address in its first twelve bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct BackendSlot {
    /// The first four bytes of the address, the source in two, and the port.
    pub key: [u8; 8],
    pub entry: BackendEntry,
}

pub const BUCKET_SLOTS: usize = 16;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct BackendBucket {
    pub tags: [u8; BUCKET_SLOTS],
    pub slots: [BackendSlot; BUCKET_SLOTS],
}

const _: () = assert!(size_of::<BackendBucket>() == 17 * BUCKET_SLOTS);
const _: () = assert!(MAX_SOURCES <= 1 << u16::BITS);

pub type RouterSetId = [u8; 6];

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct RouterKey {
    pub set: RouterSetId,
    pub mac: [u8; 6],
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct NicEntry {
    pub first_socket: u32,
    pub software: u16,
    pub transmits: u16,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ResetRecord {
    address: [u8; 16],
    vtep: [u8; 16],
    mac: [u8; 6],
    port: [u8; 2],
    vni: u32,
    ip_version: u16,
    vtep_version: u16,
    at: u64,
    to: [u8; 16],
    to_mac: [u8; 6],
    to_port: [u8; 2],
    token: u32,
    padding: u32,
}

impl ResetRecord {
    #[inline]
    pub fn read(bytes: &[u8]) -> Option<ResetReply> {
        let bytes: [u8; size_of::<Self>()] = bytes.try_into().ok()?;
        // SAFETY: the sizes match, and any bits are a valid record.
        let record: Self = unsafe { std::mem::transmute(bytes) };
        let ip = |address| unpack(address, record.ip_version.into());
        Some(ResetReply {
            at: Time::from_nanos(record.at),
            vni: Vni::new(record.vni).ok()?,
            vtep: unpack(record.vtep, record.vtep_version.into()),
            segment: TcpSegment {
                from_mac: Mac(record.mac),
                to_mac: Mac(record.to_mac),
                ends: Ends::new(ip(record.address), ip(record.to))?,
                from_port: u16::from_be_bytes(record.port),
                to_port: u16::from_be_bytes(record.to_port),
                sequence: 0,
                acknowledgement: record.token.wrapping_add(1),
                flags: Flags::SynAck,
            },
        })
    }
}

// SAFETY: integers and arrays of them, without padding.
unsafe impl Pod for SourceKey {}
// SAFETY: as above.
unsafe impl Pod for SourceEntry {}
// SAFETY: as above.
unsafe impl Pod for BackendKey {}
// SAFETY: as above.
unsafe impl Pod for BackendEntry {}
// SAFETY: as above.
unsafe impl Pod for BackendBucket {}
// SAFETY: as above.
unsafe impl Pod for RouterKey {}
// SAFETY: as above.
unsafe impl Pod for NicEntry {}

#[repr(C)]
pub struct SourceState {
    pub dropped: [AtomicU64; DropReason::ALL.len()],
    pub redirected: AtomicU64,
    pub full_at: AtomicU64,
    pub discovery_full_at: AtomicU64,
    pub rejected_at: AtomicU64,
    pub rejected_for: AtomicU64,
    pub rejected: [AtomicU64; 3],
    pub replies: [AtomicU32; 16],
    pub discovery: AtomicU32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bitmap {
    SourceMacs,
    RouterMacs,
    SourceAddresses,
}

#[repr(C)]
pub struct Globals {
    pub unbound: AtomicU64,
    pub reading: AtomicU32,
    pub ring_share: AtomicU32,
    pub sockets_take_multi_buffer: AtomicU64,
    pub key: [AtomicU64; 2],
    pub epoch: AtomicU64,
    pub resets: AtomicU64,
    pub wants_wakeup: AtomicU64,
    pub bitmaps: [[AtomicU64; 65536 / 64]; 3],
}

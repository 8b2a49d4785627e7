//! The filter's map entries, as bpf/layout.h defines them.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU32, AtomicU64};

use aya::Pod;

use super::DropReason;

pub const MAX_SOURCES: usize = 4096;
pub const MAX_NICS: u32 = 32;
pub const MAX_QUEUES: u32 = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct SourceKey {
    pub vni: u32,
    pub udp_port: [u8; 2],
    pub mac: [u8; 6],
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct SourceEntry {
    pub cost: u64,
    pub burst: u64,
    pub ipv6: [u8; 16],
    pub ipv4: [u8; 4],
    pub index: u32,
    pub discovery: u32,
    pub carries_data: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct BackendKey {
    address: [u8; 16],
    pub source: u32,
    port: [u8; 2],
    ip_version: u16,
}

impl BackendKey {
    pub fn new(source: u32, backend: SocketAddr) -> Self {
        let (address, ip_version) = match backend.ip() {
            IpAddr::V4(ip) => ((u128::from(ip.to_bits()) << 96).to_be_bytes(), 4),
            IpAddr::V6(ip) => (ip.octets(), 6),
        };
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
        let ip = match (self.ip_version, self.address) {
            (4, [a, b, c, d, ..]) => IpAddr::from([a, b, c, d]),
            (_, octets) => IpAddr::from(octets),
        };
        SocketAddr::new(ip, u16::from_be_bytes(self.port))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct NicEntry {
    pub first_socket: u32,
    pub software: u32,
}

// SAFETY: integers and arrays of them, without padding.
unsafe impl Pod for SourceKey {}
// SAFETY: as above.
unsafe impl Pod for SourceEntry {}
// SAFETY: as above.
unsafe impl Pod for BackendKey {}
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

#[repr(C)]
pub struct Globals {
    pub unbound: AtomicU64,
    pub reading: AtomicU32,
    pub ring_share: AtomicU32,
    pub sockets_take_multi_buffer: AtomicU64,
    pub mac_endings: [AtomicU64; 65536 / 64],
}

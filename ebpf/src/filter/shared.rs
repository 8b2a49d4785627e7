//! The filter's state that is mapped into our memory, and so is read without a system call.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use aya::maps::MapData;
use evpulse_engine::{Time, Vni};
use rustix::io::Errno;
use rustix::net::xdp::{SocketAddrXdp, SocketAddrXdpFlags};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::layout::{BackendKey, Globals, MAX_SOURCES, SourceState};
use super::{Counters, DropReason, Rejected};
use crate::error::{Context, Result};
use crate::mapping::Mapping;

/// No VNI is zero.
const VACANT: u32 = 0;

pub struct Shared {
    globals: Mapping,
    states: Mapping,
    /// The VNI at each source index: an open-addressed table that any thread can search.
    owners: Vec<AtomicU32>,
    /// The most indices that any search has to try.
    reach: AtomicUsize,
}

/// Whether the kernel joins the buffers of a short frame as it copies them to a socket. Before Linux
/// 6.6 it drops such a frame. The socket needs no `XDP_USE_SG` for that, but both came together, and
/// a kernel that knows the flag goes on to find that no interface has the index zero.
fn sockets_take_multi_buffer() -> bool {
    let nowhere = SocketAddrXdp::new(SocketAddrXdpFlags::XDP_USE_SG, 0, 0);
    let flags = SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::XDP, SocketType::RAW, flags, None);
    socket.and_then(|socket| net::bind(socket, &nowhere)) == Err(Errno::NODEV)
}

impl Shared {
    pub fn map(globals: &MapData, states: &MapData) -> Result<Self> {
        let map = |map: &MapData, len| {
            Mapping::of(map.fd().as_fd(), 0, len).doing("map the filter's counters")
        };
        let shared = Self {
            globals: map(globals, size_of::<Globals>())?,
            states: map(states, size_of::<[SourceState; MAX_SOURCES]>())?,
            owners: (0..MAX_SOURCES).map(|_| VACANT.into()).collect(),
            reach: 0.into(),
        };
        let flag = &shared.globals().sockets_take_multi_buffer;
        flag.store(sockets_take_multi_buffer().into(), Relaxed);
        Ok(shared)
    }

    pub fn globals(&self) -> &Globals {
        // SAFETY: `at` checks bounds and alignment, and the type holds only atomics.
        unsafe { &*self.globals.at(0, 1) }
    }

    pub fn state(&self, index: u32) -> &SourceState {
        // SAFETY: `at` checks bounds and alignment, and the type holds only atomics.
        unsafe { &*self.states.at(index as usize * size_of::<SourceState>(), 1) }
    }

    /// Every index with its owner, in the order in which `vni` tries them.
    fn candidates(&self, vni: Vni) -> impl Iterator<Item = (u32, &AtomicU32)> {
        // Fibonacci hashing spreads both consecutive and evenly spaced VNIs.
        let first = vni.get().wrapping_mul(0x9e37_79b9) >> (u32::BITS - MAX_SOURCES.ilog2());
        (first as usize..)
            .take(MAX_SOURCES)
            .map(|index| index % MAX_SOURCES)
            .map(|index| (index as u32, &self.owners[index]))
    }

    /// Gives `vni` a source index, if one is left. Only the filter's owner claims and vacates.
    pub fn claim(&self, vni: Vni) -> Option<u32> {
        let mut candidates = self.candidates(vni).enumerate();
        let (tried, (index, owner)) =
            candidates.find(|(_, (_, owner))| owner.load(Relaxed) == VACANT)?;
        self.reach.fetch_max(tried + 1, Relaxed);
        owner.store(vni.get(), Relaxed);
        Some(index)
    }

    /// Frees an index, clears its state, and returns what it had counted.
    pub fn vacate(&self, index: u32) -> Counters {
        self.owners[index as usize].store(VACANT, Relaxed);
        self.state(index).rejected_at.store(0, Relaxed);
        self.state(index).read(|count| count.swap(0, Relaxed))
    }
}

impl SourceState {
    fn read(&self, read: impl Fn(&AtomicU64) -> u64) -> Counters {
        Counters {
            redirected: read(&self.redirected),
            dropped: self.dropped.each_ref().map(read),
        }
    }

    pub fn counters(&self) -> Counters {
        self.read(|count| count.load(Relaxed))
    }

    pub fn last_rejected(&self) -> Option<Rejected> {
        let time = Time::from_nanos(self.rejected_at.load(Relaxed));
        let reason = *DropReason::ALL.get(self.rejected_for.load(Relaxed) as usize)?;
        let words = self.rejected.each_ref().map(|word| word.load(Relaxed));
        let backend = BackendKey::from_words(words).backend();
        (time != Time::ZERO).then_some(Rejected {
            backend,
            reason,
            time,
        })
    }
}

/// The filter as the reader of its sockets sees it: how much it lets into them, and the valid
/// replies that it kept out. It takes no lock, allocates nothing and makes no system call.
#[derive(Clone)]
pub struct Intake(pub(super) Arc<Shared>);

impl Intake {
    /// Call this before emptying the rings. Until the next call, no source adds more than `share`
    /// replies to any one of them, and the rest count as over its rate. ARP and ND get half as much.
    pub fn begin_reading(&self, share: u32) {
        let globals = self.0.globals();
        globals.ring_share.store(share, Relaxed);
        globals.reading.fetch_add(1, Relaxed);
    }

    /// Replies dropped by the rate limit of the source in `vni`, since it was added; else zero.
    pub fn rate_limited(&self, vni: Vni) -> u64 {
        self.dropped(vni, DropReason::RateLimit)
    }

    /// The same for the segments and datagrams of checks that carry data.
    pub fn data_rate_limited(&self, vni: Vni) -> u64 {
        self.dropped(vni, DropReason::DataRateLimit)
    }

    fn dropped(&self, vni: Vni, reason: DropReason) -> u64 {
        let shared = &self.0;
        shared
            .candidates(vni)
            .take(shared.reach.load(Relaxed))
            .find(|(_, owner)| owner.load(Relaxed) == vni.get())
            .map_or(0, |(index, _)| {
                shared.state(index).dropped[reason as usize].load(Relaxed)
            })
    }

    /// Replies passed to the kernel because their queue had no socket.
    pub fn unbound(&self) -> u64 {
        self.0.globals().unbound.load(Relaxed)
    }
}

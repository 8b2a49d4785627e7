//! The single-producer, single-consumer rings of an AF_XDP socket.
//!
//! They are our own because the `xdp` crate gives every frame a chunk of 2 kB or more, eight
//! times what a probe needs, and cannot kick the kernel again for frames it left in the ring.

use std::io;
use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

use rustix::net::xdp::{XdpRingFlags, XdpRingOffset};

use crate::mapping::Mapping;

/// A ring entry: plain integers, for which any bits are valid.
pub trait Entry: Copy {}
impl Entry for u64 {}
impl Entry for libc::xdp_desc {}

/// Our end of a ring, which either only produces or only consumes. Positions wrap at 2^32.
pub struct Ring<T> {
    memory: Mapping,
    layout: XdpRingOffset,
    mask: u32,
    /// Where we write or read next. The kernel learns of it on `submit` or `drain`.
    position: u32,
    entries: PhantomData<T>,
}

impl<T: Entry> Ring<T> {
    /// Maps a new ring of `size` entries, a power of two.
    pub fn map(fd: BorrowedFd<'_>, at: u64, layout: XdpRingOffset, size: u32) -> io::Result<Self> {
        let len = layout.desc as usize + size as usize * size_of::<T>();
        Ok(Self {
            memory: Mapping::of(fd, at, len)?,
            layout,
            mask: size - 1,
            position: 0,
            entries: PhantomData,
        })
    }

    fn shared(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: `at` checks bounds and alignment, and both sides access positions atomically.
        unsafe { &*self.memory.at(offset as usize, 1) }
    }

    fn advance(&mut self) -> *mut T {
        let slot = (self.position & self.mask) as usize;
        self.position = self.position.wrapping_add(1);
        let offset = self.layout.desc as usize + slot * size_of::<T>();
        self.memory.at(offset, 1)
    }

    /// Adds an entry. There is always room, as a ring has a slot for every frame it can carry.
    pub fn push(&mut self, entry: T) {
        // SAFETY: the slot is in the mapping, and the kernel does not read it before `submit`.
        unsafe { self.advance().write(entry) }
    }

    pub fn submit(&self) {
        self.shared(self.layout.producer)
            .store(self.position, Release);
    }

    /// Whether the driver has stopped looking at this ring until a system call wakes it.
    pub fn needs_wakeup(&self) -> bool {
        // The driver sets the flag and then looks once more, so it must see what was submitted.
        fence(SeqCst);
        let flags = self.layout.flags.map(|at| self.shared(at).load(Relaxed));
        flags.is_none_or(|it| it & XdpRingFlags::XDP_RING_NEED_WAKEUP.bits() != 0)
    }

    /// How many pushed entries the kernel has yet to take.
    pub fn backlog(&self) -> u32 {
        let taken = self.shared(self.layout.consumer).load(Acquire);
        self.position.wrapping_sub(taken)
    }

    /// How many entries the kernel has produced that are not yet consumed.
    pub fn waiting(&self) -> u32 {
        let produced = self.shared(self.layout.producer).load(Acquire);
        produced.wrapping_sub(self.position)
    }

    /// Consumes up to `max` entries, and says how many.
    pub fn drain(&mut self, max: usize, mut each: impl FnMut(T)) -> usize {
        let count = max.min(self.waiting() as usize);
        for _ in 0..count {
            // SAFETY: the slot is in the mapping, and ours until the position is stored below.
            each(unsafe { self.advance().read() });
        }
        if count > 0 {
            self.shared(self.layout.consumer)
                .store(self.position, Release);
        }
        count
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

    use super::*;

    #[test]
    fn entries_keep_their_order_when_positions_wrap() {
        let memory = memfd_create("ring", MemfdFlags::CLOEXEC).unwrap();
        ftruncate(&memory, 4096).unwrap();
        let layout = XdpRingOffset {
            producer: 0,
            consumer: 64,
            desc: 128,
            flags: None,
        };
        let [mut producer, mut consumer] = [layout.producer, layout.consumer].map(|own| {
            let mut ring = Ring::<u64>::map(memory.as_fd(), 0, layout, 8).unwrap();
            ring.position = u32::MAX - 10;
            ring.shared(own).store(ring.position, Release);
            ring
        });

        let mut seen = Vec::new();
        for round in 0..4 {
            (0..8).for_each(|entry| producer.push(round * 8 + entry));
            assert_eq!(consumer.drain(8, |entry| seen.push(entry)), 0);
            producer.submit();
            assert_eq!(consumer.drain(5, |entry| seen.push(entry)), 5);
            assert_eq!(producer.backlog(), 3);
            assert_eq!(consumer.drain(8, |entry| seen.push(entry)), 3);
        }
        assert_eq!(seen, Vec::from_iter(0..32));
        assert_eq!(producer.position, 21);
    }
}

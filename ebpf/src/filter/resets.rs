//! The SYN-ACKs that the filter has answered with an RST by itself.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use aya::maps::{MapData, RingBuf};
use evpulse_engine::Time;
use evpulse_engine::prober::{ResetReply, Setup};

use super::layout::ResetRecord;
use super::shared::Shared;

/// It is readable while a record waits.
pub struct Resets {
    ring: RingBuf<MapData>,
    /// It was taken from the ring, and was not yet wanted.
    held: Option<ResetReply>,
    shared: Arc<Shared>,
}

impl Resets {
    pub(super) fn new(ring: RingBuf<MapData>, shared: Arc<Shared>) -> Self {
        let held = None;
        Self { ring, held, shared }
    }

    /// Lets the filter recognise the tokens of a prober. It must come before any NIC may transmit.
    pub fn set_secret(&self, setup: &Setup) {
        let globals = self.shared.globals();
        for (word, bytes) in globals.key.iter().zip(setup.key.as_chunks().0) {
            word.store(u64::from_le_bytes(*bytes), Relaxed);
        }
        globals.epoch.store(setup.epoch.as_nanos() as u64, Relaxed);
    }

    /// Says whether the next record should wake a `poll`, which costs the filter an interrupt.
    pub fn set_wakeup(&self, wanted: bool) {
        (self.shared.globals().wants_wakeup).store(wanted.into(), SeqCst);
    }

    /// The next one, unless it arrived after `time`. It then no longer makes this readable.
    #[inline]
    pub fn next_before(&mut self, time: Time) -> Option<ResetReply> {
        self.held = self.next();
        self.held.take_if(|reply| reply.at <= time)
    }

    /// How many there have been since the filter was loaded.
    pub fn total(&self) -> u64 {
        self.shared.globals().resets.load(Relaxed)
    }
}

/// It ends when no more are waiting, and can go on later.
impl Iterator for Resets {
    type Item = ResetReply;

    #[inline]
    fn next(&mut self) -> Option<ResetReply> {
        (self.held.take()).or_else(|| ResetRecord::read(&self.ring.next()?))
    }
}

impl AsFd for Resets {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

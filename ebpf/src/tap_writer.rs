//! Writing many frames to monitor ports in one system call.
//!
//! A tap takes one frame for each `write`. Between two of them the replies so far are received, so
//! nearly each reply costs a wake-up of its own. io_uring does the same writes without returning.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use evpulse_engine::stream::Batch;
use io_uring::{IoUring, opcode, types};

use crate::Tap;

/// The kernel may not be preempted during one call, and a frame takes it a few microseconds.
const FRAMES_PER_CALL: usize = 64;

pub struct TapWriter {
    ring: IoUring,
    queued: Batch<Arc<Tap>>,
}

impl TapWriter {
    /// It fails where io_uring is turned off or forbidden.
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            ring: IoUring::new(FRAMES_PER_CALL as u32)?,
            queued: Batch::default(),
        })
    }

    /// Queues a frame for the next [`Self::flush`], which must come first if it [is full](Self::is_full).
    pub fn push(&mut self, tap: &Arc<Tap>, frame: &[u8]) {
        assert!(!self.is_full());
        self.queued.push_with(Arc::clone(tap), frame);
    }

    pub fn is_full(&self) -> bool {
        self.queued.len() == FRAMES_PER_CALL
    }

    /// Writes the frames in order, and calls `refused` for each that its port did not take. After
    /// an error it is of no more use.
    pub fn flush(&mut self, mut refused: impl FnMut(&Tap)) -> io::Result<()> {
        let count = self.queued.len();
        for (place, (tap, frame)) in (0..).zip(self.queued.iter()) {
            let fd = types::Fd(tap.as_fd().as_raw_fd());
            let write = opcode::Write::new(fd, frame.as_ptr(), frame.len() as u32);
            // SAFETY: `queued` keeps the frame and its descriptor until the write has completed. The
            // descriptor does not block, so that happens within the call that submits the write.
            let pushed = unsafe { self.ring.submission().push(&write.build().user_data(place)) };
            pushed.map_err(io::Error::other)?;
        }
        while self.ring.completion().len() < count {
            match self.ring.submit_and_wait(count) {
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
        for write in self.ring.completion().filter(|it| it.result() < 0) {
            let frame = self.queued.iter().nth(write.user_data() as usize);
            frame.into_iter().for_each(|(tap, _)| refused(tap));
        }
        self.queued.clear();
        Ok(())
    }
}

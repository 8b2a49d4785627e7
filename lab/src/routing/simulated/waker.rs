//! Ends a wait of a host's thread from another thread.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::Result;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io;

#[derive(Clone)]
pub(super) struct Waker(pub Arc<OwnedFd>);

impl Waker {
    pub fn new() -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        Ok(Self(Arc::new(eventfd(0, flags)?)))
    }

    pub fn wake(&self) {
        // This fails only if the counter is full, and then the thread wakes anyway.
        let _ = io::write(&self.0, &1_u64.to_ne_bytes());
    }
}

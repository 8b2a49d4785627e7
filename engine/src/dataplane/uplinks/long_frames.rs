//! Sockets for the long frames of checks that carry data.
//!
//! They take more memory, so a host has them only from its first such check on. The sockets that it
//! has by then are closed and bound anew, one NIC at a time. The filter stays attached, so no NIC
//! restarts, and it passes replies on to the monitor port while a queue has no socket.

use super::Uplinks;

impl Uplinks {
    /// It holds until the daemon ends, so that checks which come and go replace no more sockets.
    pub(in crate::dataplane) fn want_long_frames(&mut self) {
        self.due |= !std::mem::replace(&mut self.has_carried_data, true);
    }

    /// Zero-copy sockets always have them, since replacing one would restart its queue.
    pub(super) fn needs_long_frames(&self) -> bool {
        self.has_carried_data || self.settings.zero_copy
    }

    /// Whether some NIC's sockets are being replaced, or are about to be. Meanwhile replies count at
    /// the monitor port, and timeouts count against no backend.
    pub(super) fn is_rebinding(&self) -> bool {
        let long_frames = self.needs_long_frames();
        !self.outdated && self.nics.values().any(|it| it.awaits_rebind(long_frames))
    }
}

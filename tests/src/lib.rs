//! What the end-to-end scenarios share, beyond the lab itself.

mod daemon;
mod frame;
mod host;

pub use daemon::{DaemonExt, QUICK, SEND_MODES, addresses, config_with};
pub use frame::{Flags, Segment, Tunnelled, tap_uplink};
pub use host::{Recorder, Snapshot};

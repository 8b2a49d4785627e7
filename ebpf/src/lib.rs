//! The XDP filter, AF_XDP sockets and monitor port I/O of evpulse.

mod capture;
mod classic;
mod discovery;
mod error;
mod filter;
mod mapping;
mod nic;
mod process;
mod socket;
mod tap;
mod tap_writer;

pub use capture::Capture;
pub use discovery::DiscoverySocket;
pub use error::{Error, REMEDY, Result};
pub use filter::{
    AttachMode, Attachments, Counters, DropReason, Entries, Filter, Intake, MAX_BACKENDS,
    MAX_SOURCES, PinnedLinks, Rejected, Resets, pin_dir,
};
pub use nic::drivers::Obstacle;
pub use nic::ethtool::receive_queues;
pub use nic::survey::{NicSettings, NicSurvey, XdpFeatures};
pub use process::{keep_heap_small, missing_capabilities, other_xdp_users, release_free_memory};
pub use socket::{FrameSize, LONG_FRAME, MAX_FRAME, Socket, SocketOptions};
pub use tap::Tap;
pub use tap_writer::TapWriter;

//! The frames that evpulse reads and writes. No input makes a parser panic.

mod discovery;
mod frame;
mod message;
mod tcp;
mod vxlan;

pub use discovery::Discovery;
pub use frame::{Ends, Frame};
pub use message::{Form, Message};
pub use tcp::{Checksum, Flags, Segment};
pub use vxlan::{Envelope, Outer};

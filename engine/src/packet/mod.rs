//! The frames that evpulse reads and writes. No input makes a parser panic.

mod discovery;
mod frame;
mod icmp_error;
mod payload;
mod tcp;
mod udp_icmp;
mod vxlan;

pub use discovery::Discovery;
pub use frame::{Ends, Frame, destination};
pub use icmp_error::{IcmpError, Quoted};
pub use payload::{LongFrame, Payload};
pub use tcp::{Checksum, Flags, TcpSegment};
pub use udp_icmp::{Form, Message};
pub use vxlan::{Envelope, Outer};

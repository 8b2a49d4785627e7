//! A host's session with its fleet's etcd.
//!
//! The session is one task on a thread of its own. It reads and writes records, and leaves every
//! decision to the engine's [`evpulse_engine::fleet::Membership`].

mod drains;
mod etcd;
pub mod key;
mod link;
mod message;
pub mod record;
mod requests;
mod session;

pub use self::link::FleetLink;
pub use self::requests::{Applied, PoolAction, PoolChange, Refusal, Request};

//! The decisions of evpulse, with no I/O and no clock: time, frames and changes go in, and frames
//! and actions come out.
//!
//! There are three state machines, one for each thread that decides anything:
//!
//! - [`node::Node`] is the control plane. It knows the pools and the fabric, commands the prober,
//!   decides whether a report still holds, and tells the outputs what to serve.
//! - [`prober::Prober`] sends probes, matches replies, and counts rise and fall.
//! - [`fleet::Membership`] counts a fleet's votes, and says what this host must write to etcd.

pub mod burst;
pub mod dataplane;
pub mod drains;
mod excerpt;
pub mod fleet;
mod health;
pub mod health_table;
mod loss;
pub mod message;
mod model;
pub mod node;
pub mod output;
pub mod packet;
pub mod prober;
mod rate;
pub mod selection;
pub mod stream;
mod tables;
pub mod timetable;
pub mod vip;

pub use excerpt::excerpt;
pub use model::*;

/// Keys come from the config and the kernel, and a fixed seed keeps simulations repeatable.
type Hasher = foldhash::fast::FixedState;
type Map<K, V> = hashbrown::HashMap<K, V, Hasher>;

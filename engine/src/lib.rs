//! The decisions of evpulse, with no I/O and no clock: time and frames go in, frames and results
//! come out.
//!
//! The engine has two halves, one for each thread. The [`board::Board`] knows the config and the
//! fabric, and sends the [`prober::Prober`] plans. The prober sends probes and returns reports. The
//! board decides whether a report still holds, so a prober that stalls cannot keep anything `up`.

pub mod board;
mod health;
pub mod message;
mod model;
pub mod packet;
pub mod prober;
mod rate;
pub mod selection;
mod tables;
mod timetable;

pub use model::*;

/// Keys come from the config and the kernel, and a fixed seed keeps simulations repeatable.
type Hasher = foldhash::fast::FixedState;
type Map<K, V> = hashbrown::HashMap<K, V, Hasher>;

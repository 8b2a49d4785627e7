//! The decisions of evpulse, with no I/O and no clock: time and frames go in, frames and results
//! come out.
//!
//! The engine has two halves, one for each thread. The [`health_table::HealthTable`] knows the config and the
//! fabric, and sends the [`prober::Prober`] plans. The prober sends probes and returns reports. The
//! health table decides whether a report still holds, so a prober that stalls cannot keep anything `up`.

mod health;
pub mod health_table;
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

//! The decisions of evpulse, with no I/O and no clock: time and frames go in, frames and results
//! come out.

mod model;
pub mod selection;

pub use model::*;

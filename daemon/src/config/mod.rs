//! The config file: reading it, checking it, and the result.

mod model;

pub use model::*;

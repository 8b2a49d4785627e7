//! The config: reading it, checking it, and the result.
//!
//! A [`Document`] is TOML or JSON text. Reading one checks each value by itself and gives specs,
//! which remember where they were written. A [`Draft`] gathers the specs, and assembling it checks
//! them against each other and gives the [`Config`] of this host.
//!
//! To add a key, give it a field in its spec and a line in that spec's `read`. To add a section,
//! do the same in `settings.rs`. Suggestions, locations and `validate --json` follow from that.

mod assemble;
mod check;
mod document;
mod draft;
mod duration;
mod error;
pub mod limits;
mod model;
mod overlap;
mod pool;
mod quota;
mod settings;
mod table;
mod tenant;
mod value;

use std::path::Path;

pub use document::Document;
pub use draft::Draft;
pub use error::{ConfigErrors, Problem};
pub use model::*;
pub use pool::PoolSpec;
pub use tenant::TenantSpec;

/// Reads and checks the file at `path` and those it includes.
pub fn load(path: &Path) -> Result<Config, ConfigErrors> {
    Draft::load(path).map(|(_, config)| config)
}

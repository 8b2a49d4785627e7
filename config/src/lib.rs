//! The config: reading it, checking it, and the result.
//!
//! A [`Document`] is TOML or JSON text. Reading one checks each value by itself and gives specs,
//! which remember where they were written. A [`Draft`] gathers the specs, and assembling it checks
//! them against each other and gives the [`Config`] of this host. A running daemon keeps a
//! [`Catalog`], which checks a change against only the objects that it could clash with.
//!
//! To add a key, give it a field in its spec and a line in that spec's `read`. To add a section,
//! do the same in `settings.rs`. Suggestions, locations and `validate --json` follow from that.

mod address;
mod announced;
mod assemble;
mod backups;
mod catalog;
mod check;
mod decode;
mod document;
mod draft;
mod duration;
mod error;
mod files;
pub mod fleet;
mod include;
pub mod limits;
mod load;
mod model;
mod node;
mod outputs;
mod overlap;
pub mod ovn;
mod pool;
mod quota;
mod reserved;
mod settings;
mod source;
mod spec;
mod syntax;
mod table;
mod tenant;
mod tls;
mod value;

pub use address::{BackendPattern, parse_endpoint};
pub use catalog::{Catalog, Proposal};
pub use check::{Inherited, Secrets, read_check};
pub use document::Document;
pub use draft::Draft;
pub use duration::parse_duration;
pub use error::{ConfigErrors, Problem};
pub use files::read_at_most;
pub use fleet::Fleet;
pub use load::{Loaded, load, load_with};
pub use model::*;
pub use outputs::*;
pub use ovn::Ovn;
pub use pool::PoolSpec;

pub use spec::{Kind, Restored, Spec, pool_json, read_fleet_pools, restore_pool};
pub use tenant::TenantSpec;
pub use tls::system_bundle;

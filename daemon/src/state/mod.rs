//! What the daemon keeps in files: the API's objects in the state directory, and what the next run
//! of this boot takes over in the run directory.

mod drains;
pub mod handover;
pub mod imports;
mod journal;
pub mod objects;
mod run_dir;
mod store;

pub use self::drains::DrainFile;
pub use self::run_dir::RunDir;
pub use self::store::{Store, Unusable};

//! The JSON that the API takes and gives, and that the commands print. The comments on these types
//! become the descriptions in docs/openapi.json.

mod bodies;
mod check_keys;
mod checks;
mod drains;
mod events;
mod fleet;
mod probe;
mod query;
mod route;
mod shortage;
mod status;
mod vips;

pub use self::bodies::*;
pub use self::checks::*;
pub use self::drains::*;
pub use self::events::*;
pub use self::fleet::*;
pub use self::probe::*;
pub use self::query::*;
pub use self::route::*;
pub use self::shortage::*;
pub use self::status::*;
pub use self::vips::*;

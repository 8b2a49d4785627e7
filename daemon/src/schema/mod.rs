//! The JSON that the API takes and gives, and that the commands print. The comments on these types
//! become the descriptions in docs/openapi.json.

mod bodies;
mod check_keys;
mod checks;
mod events;
mod probe;
mod query;
mod route;
mod status;

pub use self::bodies::*;
pub use self::checks::*;
pub use self::events::*;
pub use self::probe::*;
pub use self::query::*;
pub use self::route::*;
pub use self::status::*;

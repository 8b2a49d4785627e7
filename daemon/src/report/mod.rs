//! What the daemon tells of itself: the status, explanations, events, and the log of transitions.

mod detail;
pub mod explain;
mod feed;
mod fleet;
mod frontend;
pub mod host_faults;
mod outputs_link;
mod pool_log;
mod pools;
mod probes_link;
mod rejections;
pub mod remedy;
mod reporter;
pub mod route;
mod selection_link;
mod supply;
mod transitions;
mod vip_links;
mod vips;

pub use self::feed::Feed;
pub use self::reporter::{Reporter, RunStatus};
pub use self::transitions::TransitionLog;

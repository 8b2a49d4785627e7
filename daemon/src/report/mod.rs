//! What the daemon tells of itself: the status, explanations, events, and the log of transitions.

mod detail;
pub mod explain;
mod feed;
mod fleet;
pub mod host_faults;
mod outputs_link;
mod pools;
mod probes_link;
mod rejections;
pub mod remedy;
mod reporter;
pub mod route;
mod transitions;

pub use self::feed::Feed;
pub use self::reporter::{Reporter, RunStatus};
pub use self::transitions::TransitionLog;

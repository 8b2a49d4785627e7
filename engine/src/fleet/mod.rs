//! A fleet of hosts that check pools together. etcd settles who is alive, who holds a source or a VIP,
//! and who writes an output; every host works out the rest for itself, from the same records.
//!
//! ```text
//!       FleetCommand                  RecordWriter: what to write
//! Node --------------> Membership ----------------------------------> etcd
//!      <--------------            <-- VoteCounter <-- Mirror <-- watch -+
//!       FleetUpdate
//! ```

mod announcer;
pub mod assign;
mod batch;
mod candidates;
mod counter;
mod drains;
mod election;
mod features;
mod isolation;
mod membership;
mod message;
mod mirror;
mod quorum;
mod record;
mod shortfalls;
#[cfg(test)]
mod tests;
mod verdict;
mod writer;

pub use self::announcer::{
    AnnouncerRecord, Candidacy, RoutesRecord, Standing, TenantRoutes, TenantVips,
};
pub use self::election::VipHosts;
pub use self::features::CheckFeatures;
pub use self::isolation::PeerVteps;
pub(crate) use self::isolation::VtepPeak;
pub use self::membership::{Lease, Membership};
pub use self::message::{Abilities, Claim, FleetCommand, FleetStatus, FleetUpdate};
pub use self::mirror::{Meta, Mirror, Overfull, Stored};
pub use self::record::*;
pub use self::verdict::{Observer, PoolVerdict};

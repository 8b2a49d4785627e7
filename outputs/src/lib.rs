//! Outputs: each applies the selections to one kind of load balancer.
//!
//! To add one, implement [`Output`] in a module of its own, give it a section in the config, and
//! list it in `kinds.rs`. [`Outputs`] then runs it on a thread of its own.

pub mod announcer;
mod connections;
pub mod haproxy;
mod in_force;
mod kinds;
mod known_vrfs;
mod mailbox;
pub mod nftables;
pub mod octavia;
mod output;
pub mod ovn;
mod pools;
mod removal;
mod runner;
mod running;
pub mod sysctl;
#[cfg(test)]
mod testing;
pub mod unix;
mod warning;

pub use connections::{ConnectionCounter, Connections};
pub use kinds::{balancing, crosses_families, has_local_outputs, shared_outputs, unattended};
pub use mailbox::Mailbox;
pub use output::{Clock, Desired, Importer, Output, Progress};
pub use pools::{Changes, Pools};
pub use runner::Condition;
pub use running::{Outputs, Receipt};
pub use warning::Warning;

//! The announcer by itself against the running kernel, with routed tenants.

mod addresses;
mod conflicts;
mod reachability;
mod rig;
mod vrfs;

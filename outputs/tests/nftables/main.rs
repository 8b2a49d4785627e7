//! The nftables output against the kernel, with real connections across the lab's fabric.

mod affinity;
mod announced;
mod balancer;
mod balancing;
mod changes;
mod connections;
mod rig;
mod routed_rig;
mod site_changes;
mod snat;
mod stale_entries;
mod tenants;
mod vrfs;

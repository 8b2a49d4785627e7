//! The nftables output against the kernel, with real connections across the lab's fabric.

mod balancer;
mod balancing;
mod changes;
mod rig;
mod tenants;

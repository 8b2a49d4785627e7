//! A four-host EVPN fabric in network namespaces, for tests, the demo and the benchmark.
//!
//! ```no_run
//! use evpulse_lab::{Family, Lab};
//!
//! # fn main() -> anyhow::Result<()> {
//! let lab = Lab::simulated()?;
//! let backend = lab.add_backend(2, 11)?;
//! let address = backend.address(Family::V4, 80);
//! let daemon = lab.host(1).start_daemon(&evpulse_lab::config("web", &[address]))?;
//! daemon.wait_backend(address, "up", "ok")?;
//! backend.stop(address)?;
//! daemon.wait_backend(address, "down", "refused")?;
//! # Ok(())
//! # }
//! ```

mod backend;
pub mod bench;
mod bpffs;
mod bridging;
mod builder;
mod certificates;
mod claim;
mod client;
mod daemon;
pub mod etcd;
mod fabric;
pub mod haproxy;
mod host;
mod ifupdown2;
mod lab;
mod listener;
mod netns;
pub mod octavia;
pub mod openstack;
mod options;
pub mod ovn;
mod pair;
pub mod plan;
mod process;
pub mod routed;
mod routing;
pub mod servers;
mod shutdown;
pub mod soak;
mod status;
mod underlay;
mod uplink;
pub mod vips;
mod wait;
mod wire;

pub use backend::{Backend, BackendBuilder};
pub use bpffs::Bpffs;
pub use builder::LabBuilder;
pub use certificates::Certificates;
pub use claim::{Running, sweep};
pub use client::{Client, Connection};
pub use daemon::{Daemon, config, evpulse_binary, pool_config, tenant_config};
pub use host::Host;
pub use ifupdown2::Ifupdown2;
pub use lab::Lab;
pub use netns::Netns;
pub use options::{Bridging, Routing};
pub use pair::{LEAVES, Pair, Redundancy};
pub use plan::{Family, Mac, SOURCE_IPS, SOURCE_MAC, VNI};
pub use process::Process;
pub use routing::{MacRoute, Router, VrfSpec};
pub use rustix::process::Signal;
pub use status::{
    BackendStatus, CertificateStatus, FailedCheck, NextHop, PoolStatus, RouteStatus, Status,
    StepTimes, TenantStatus,
};
pub use uplink::Uplink;
pub use wait::{PATIENCE, WAIT_TIMEOUT, holds_for, wait_for, wait_until};
pub use wire::Wire;

/// Locks a mutex even if it is poisoned, so that a test that has panicked can still clean up.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

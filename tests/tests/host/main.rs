//! Healthy backends and the trouble of the host that checks them: its firewall, its conntrack table,
//! its CPU and its fabric.

mod fabric;
mod faults;
mod io_uring;
mod overload;
mod resets;

use std::net::SocketAddr;

use anyhow::Result;
use evpulse_lab::{Daemon, Lab};
use evpulse_tests::{add_firewall, config_with, enable_bridge_netfilter};

/// Starts evpulse on hv1 with these `dataplane` and tenant keys, and waits until all is up.
fn start(lab: &Lab, keys: [&str; 2], backends: &[SocketAddr], check: &str) -> Result<Daemon> {
    let [dataplane, tenant] = keys;
    let config = format!("[dataplane]\n{dataplane}\n") + &config_with(tenant, backends, check);
    let daemon = lab.host(1).start_daemon(&config)?;
    daemon.wait_all_up()?;
    Ok(daemon)
}

const NO_XDP: &str = r#"xdp_mode = "off""#;

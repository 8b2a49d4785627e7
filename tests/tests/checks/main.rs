//! Checking backends across the fabric: verdicts, the source, and what evpulse changes on its host.

mod advertisement;
mod fabric;
mod forgery;
mod host_route;
mod icmp_errors;
mod kinds;
mod lifecycle;
mod own_vtep;
mod ownership;
mod reply_macs;
mod source;
mod timing;
mod verdicts;

use std::net::SocketAddr;

use anyhow::Result;
use evpulse_lab::{Daemon, Lab};
use evpulse_tests::{QUICK, addresses, config_with};

/// The monitor port of the tenant `blue`.
const PORT: &str = "evp10100";

/// A lab that simulates BGP, with backend 12 on hv2, and that backend's listeners.
fn lab_with_backend() -> Result<(Lab, Vec<SocketAddr>)> {
    with_backend(Lab::simulated()?)
}

/// The same, with a routing daemon.
fn bgp_lab_with_backend() -> Result<(Lab, Vec<SocketAddr>)> {
    with_backend(Lab::new()?)
}

fn with_backend(lab: Lab) -> Result<(Lab, Vec<SocketAddr>)> {
    let web = addresses(&[&lab.add_backend(2, 12)?], 80);
    Ok((lab, web))
}

/// What `evpulse explain` prints, whatever its exit status.
fn explanation(daemon: &Daemon, address: SocketAddr) -> Result<String> {
    let mut command = daemon.command(&["explain", &address.to_string()]);
    Ok(String::from_utf8(command.output()?.stdout)?)
}

fn quick(backends: &[SocketAddr]) -> String {
    config_with("", backends, QUICK)
}

fn with_xdp_mode(mode: &str, config: &str) -> String {
    format!("[dataplane]\nxdp_mode = \"{mode}\"\n{config}")
}

/// Starts evpulse on hv1, and waits until all its backends are up.
fn start_healthy(lab: &Lab, config: &str) -> Result<Daemon> {
    let daemon = lab.host(1).start_daemon(config)?;
    daemon.wait_all_up()?;
    Ok(daemon)
}

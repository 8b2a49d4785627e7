//! A running daemon as operators and controllers meet it: the API, the commands, and the metrics.

mod api;
mod applications;
mod clients;
mod crowds;
mod diagnosis;
mod drains;
mod events;
mod fleet;
mod limits;
mod metrics;
mod objects;
mod openapi;
#[cfg(target_arch = "x86_64")]
mod panic;
mod refusals;
mod routed;
mod service;
mod store;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use evpulse_lab::{Daemon, Family, plan};

/// Makes a pool's verdicts quick.
const QUICK_CHECK: &str = "check = { interval = \"200ms\", rise = 1 }\n";
/// For a pool whose backends need not exist.
const UNCHECKED: &str = "check = { type = \"none\" }\n";

fn address(id: u8, port: u16) -> SocketAddr {
    (plan::backend_ip(Family::V4, id), port).into()
}

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Runs a command that must end with `code` and say each of `phrases`, and gives all it said.
#[track_caller]
fn expect(daemon: &Daemon, args: &[&str], code: i32, phrases: &[&str]) -> Result<String> {
    let output = daemon.command(args).output()?;
    let said = String::from_utf8([output.stdout, output.stderr].concat())?;
    assert_eq!(output.status.code(), Some(code), "{args:?} said:\n{said}");
    for phrase in phrases {
        assert!(said.contains(phrase), "no {phrase:?} in:\n{said}");
    }
    Ok(said)
}

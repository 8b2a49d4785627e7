//! The files in `tests/fixtures/ce8c78c`, and the configs that go with them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use evpulse_lab::etcd::observer_config;
use evpulse_tests::repository;
use serde_json::Value;

/// Stands in the fixtures for the boot id of the machine that recorded them.
pub const RECORDED_BOOT_ID: &str = "00000000-0000-0000-0000-000000000000";

pub fn path(name: &str) -> PathBuf {
    repository("tests/fixtures/ce8c78c").join(name)
}

pub fn read(name: &str) -> Result<String> {
    fs::read_to_string(path(name)).with_context(|| format!("cannot read the fixture {name}"))
}

pub fn read_json(name: &str) -> Result<Value> {
    Ok(serde_json::from_str(&read(name)?)?)
}

pub fn boot_id() -> Result<String> {
    let line = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    Ok(line.trim().to_owned())
}

/// The config of hv1, whose directories the fixtures hold. `fleet` is its `[fleet]` section.
pub fn hv1_config(southbound: &str, fleet: &str) -> Result<String> {
    Ok(format!(
        "{}{}\n[output.nftables]\n\
         [[ovn]]\nsouthbound = '{southbound}'\nzone = 'evpn'\ntenant = 'blue'\n{fleet}",
        observer_config(1),
        read("input/hv1.toml")?,
    ))
}

/// The config of a host that checks nothing. Its shared output makes it list all the fleet's pools,
/// whether or not anything listens on `socket`.
pub fn follower_config(socket: &Path, fleet: &str) -> String {
    format!("name = 'follower'\n[output.octavia]\nsocket = {socket:?}\n{fleet}")
}

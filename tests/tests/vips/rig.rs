//! What these tests need beyond [`VipLab`]: a usual pool, and what the status says of a VIP.
#![allow(dead_code)]

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use evpulse_lab::vips::VipLab;
use evpulse_lab::{Daemon, WAIT_TIMEOUT, wait_for};
use evpulse_tests::QUICK;
use serde_json::Value;

/// The pool `web` on port 80 of VIP 1, with every backend. Keys that are appended to it join the table.
pub fn web_pool(lab: &VipLab) -> String {
    lab.pool("web", 1, 80, &lab.backend_addresses(80)) + &format!("check = {QUICK}\n")
}

/// The entry of an address in the status's `vips`.
pub fn vip_status(daemon: &Daemon, vip: IpAddr) -> Result<Value> {
    let status: Value = serde_json::from_str(&daemon.get("/v1/status", WAIT_TIMEOUT)?)?;
    let mut vips = status["vips"].as_array().into_iter().flatten();
    let found = vips.find(|it| it["address"] == vip.to_string()).cloned();
    found.with_context(|| format!("{vip} is not in {:#}", status["vips"]))
}

/// Waits until an address has one of these words as its `status`, and returns its entry.
pub fn wait_vip(daemon: &Daemon, vip: IpAddr, words: &[&str]) -> Result<Value> {
    wait_for(&format!("{vip} to be {words:?}"), WAIT_TIMEOUT, || {
        let entry = vip_status(daemon, vip)?;
        let has = |word: &&str| entry["status"] == *word;
        ensure!(words.iter().any(has), "it is {entry:#}");
        Ok(entry)
    })
}

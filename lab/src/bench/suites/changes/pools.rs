//! The pools of each size, and the backends that the changes act on.
//!
//! Those backends are the same at every size. Each has an address that no other backend has, so a
//! drain or a withdrawal always takes one backend out of one pool.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::bench::backends::{BackendId, OPEN_PORT};
use crate::bench::checker::{CheckerKind, POOL_SIZE};
use crate::bench::evpulse::Evpulse;
use crate::plan::{self, Family, VNI};
use crate::pool_config;

/// Regular checks would cost far more than a change, and their noise would hide it.
pub const RARE_INTERVAL: Duration = Duration::from_secs(3600);
/// The lab drops some replies when all backends are checked at once. With this `fall` that costs a
/// retry, and never a verdict.
const FALL: u8 = 255;
/// The responder's refusing this port gives one backend a verdict, within one of these intervals.
pub const VERDICT_PORT: u16 = 90;
const VERDICT_CHECK: &str = "{ interval = '50ms', rise = 1, fall = 1, max_age = '1h' }";
const VERDICT_POOL_SIZE: u32 = 2;
/// No pool has this port.
const PROBED_PORT: u16 = 91;
const FIRST_SHARED_PORT: u16 = 1000;
const FIRST_NEW_POOL_PORT: u16 = 40_000;
const NEW_POOL_SIZE: u32 = 8;

pub struct Pools {
    /// The first addresses are each one backend. The others make up the size with many ports.
    single_addresses: u32,
    shared_addresses: u32,
}

impl Pools {
    pub fn new(addresses: u32, smallest_size: u32, largest_size: u32) -> Result<Self> {
        let single_addresses = addresses.min(smallest_size) / 4;
        let shared_addresses = addresses - single_addresses;
        ensure!(
            largest_size / shared_addresses < (FIRST_NEW_POOL_PORT - FIRST_SHARED_PORT).into(),
            "{addresses} addresses have too few ports for {largest_size} backends; raise --backends"
        );
        Ok(Self {
            single_addresses,
            shared_addresses,
        })
    }

    /// The `index`th backend on the shared addresses, whose ports count from `first_port`.
    fn shared(&self, index: u32, first_port: u16) -> SocketAddr {
        let id = BackendId(self.single_addresses + index % self.shared_addresses);
        id.address(first_port + (index / self.shared_addresses) as u16)
    }

    pub fn empty_config() -> String {
        "[output.nftables]\n".to_owned() + &Evpulse::tenant(CheckerKind::Direct, "blue", VNI)
    }

    /// A config with `size` backends in all, in pools that each have a frontend.
    pub fn config(&self, size: u32, interval: Duration) -> String {
        let single = (0..self.single_addresses).map(|id| BackendId(id).address(OPEN_PORT));
        let shared = 0..size - self.single_addresses - VERDICT_POOL_SIZE;
        let shared = shared.map(|index| self.shared(index, FIRST_SHARED_PORT));
        let backends: Vec<_> = single.chain(shared).collect();
        let check = format!("{{ interval = '{}s', fall = {FALL} }}", interval.as_secs());
        let verdict_pool: [_; VERDICT_POOL_SIZE as usize] =
            [self.verdict_backend(), self.shared(0, OPEN_PORT)];

        let pools = backends.chunks(POOL_SIZE).map(|pool| (pool, &*check));
        let pools = pools.chain([(&verdict_pool[..], VERDICT_CHECK)]);
        let mut config = Self::empty_config();
        for (index, (backends, check)) in (0..).zip(pools) {
            config += &pool_config(&format!("p{index}"), "blue", backends);
            config += &format!("frontends = ['{}']\ncheck = {check}\n", frontend(10, index));
        }
        config
    }

    pub fn verdict_backend(&self) -> SocketAddr {
        self.shared(0, VERDICT_PORT)
    }

    pub fn probed_address(&self) -> SocketAddr {
        self.shared(0, PROBED_PORT)
    }

    pub fn to_drain(&self, number: u32) -> SocketAddr {
        BackendId(number % self.single_addresses).address(OPEN_PORT)
    }

    /// One of two sets, 0 and 1, that together leave every pool half of its backends.
    pub fn to_withdraw(&self, half: u32) -> impl Iterator<Item = BackendId> {
        (2 * half..self.single_addresses).step_by(4).map(BackendId)
    }

    /// The JSON of a pool with a frontend and backends that no other pool has, and those backends.
    pub fn new_pool(&self, name: &str, number: u16) -> (String, Vec<SocketAddr>) {
        let first = u32::from(number) * NEW_POOL_SIZE;
        let backend = |index| self.shared(index, FIRST_NEW_POOL_PORT);
        let backends: Vec<_> = (first..first + NEW_POOL_SIZE).map(backend).collect();
        let pool = json!({
            "name": name,
            "tenant": "blue",
            "frontends": [frontend(11, number)],
            "backends": backends,
            "check": {"interval": format!("{}s", RARE_INTERVAL.as_secs()), "fall": FALL},
        });
        (pool.to_string(), backends)
    }
}

fn frontend(vip: u8, number: u16) -> SocketAddr {
    (plan::vip(Family::V4, vip), 1000 + number).into()
}

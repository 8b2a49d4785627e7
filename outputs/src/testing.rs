//! Pools and settings for the outputs' tests, which run in virtual time.

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use evpulse_config::{Document, Draft, HostSettings};
use evpulse_engine::output::{PoolState, PoolUpdate};
use evpulse_engine::selection::{MemberResult, Selector, Timing};
use evpulse_engine::{Pool, Reason, Time};

use crate::{Changes, Pools};

/// That of the default check.
pub const MAX_AGE: u64 = 5;

pub fn at(seconds: u64) -> Time {
    Time::ZERO + Duration::from_secs(seconds)
}

/// For the tests that talk to a socket.
pub fn real_clock() -> Time {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    Time::ZERO + START.elapsed()
}

pub fn host(text: &str) -> Arc<HostSettings> {
    let document = Document::new("test", text.into()).unwrap();
    Draft::config_of(&document).unwrap().host
}

/// Its backends are the ports of one host, from 1 up.
pub fn pool(name: &str, backends: u16) -> Pool {
    let backends = (1..=backends).map(|port| SocketAddr::from(([198, 18, 0, 1], port)));
    Pool::new(name.into(), "blue".into(), backends)
}

/// Puts `states` in `pools`, and gives the changes.
pub fn put(pools: &mut Pools, states: impl IntoIterator<Item = PoolState>, now: u64) -> Changes {
    let mut changes = Changes::default();
    for state in states {
        pools.apply(PoolUpdate::Put(state), &mut changes, at(now));
    }
    changes
}

/// One pool that the engine selects for, from time 0 on.
pub struct Script(pub Selector);

impl Script {
    pub fn new(name: &str, backends: u16) -> Self {
        Self::of(pool(name, backends))
    }

    pub fn of(pool: Pool) -> Self {
        Self(Selector::new(Arc::new(pool), Time::ZERO))
    }

    /// The lease lasts for [`MAX_AGE`].
    pub fn select(&mut self, reasons: &[Reason], now: u64) -> PoolState {
        let result = |&reason| MemberResult {
            reason,
            expires: None,
            check: None,
            is_doubted: false,
            drained: false,
        };
        let timing = Timing {
            cut_off: at(now),
            waits_from: at(now),
            horizon: Some(at(now + MAX_AGE)),
        };
        (self.0).select(&Vec::from_iter(reasons.iter().map(result)), timing);
        PoolState {
            pool: self.0.pool().clone(),
            tenant: None,
            selection: self.0.selection(),
        }
    }
}

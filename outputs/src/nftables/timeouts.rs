//! The conntrack timeouts of balanced TCP connections.
//!
//! A SYN's retries follow its conntrack entry to the backend that the first one drew. So an entry
//! that has had no answer expires before the next retry, which then draws again. The kernel does that
//! alone, so it costs no sweep, cannot hit an established connection, and outlasts evpulse.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use evpulse_engine::{Pool, Protocol};

/// Conntrack's least timeout, and the time after which a client first repeats its SYN (RFC 6298).
/// A repeated SYN does not renew it.
pub const SYN_TIMEOUT: Duration = Duration::from_secs(1);

const NAME_PREFIX: &str = "syn_timeout_";

/// A TCP state whose timeout is the host's to set.
struct State {
    /// The end of its sysctl's name.
    sysctl: &'static str,
    nft: &'static str,
    default_seconds: u32,
}

const fn state(sysctl: &'static str, nft: &'static str, default_seconds: u32) -> State {
    State {
        sysctl,
        nft,
        default_seconds,
    }
}

/// A policy replaces the timeouts of all states, so it must repeat the host's.
const OTHER_STATES: [State; 9] = [
    state("syn_recv", "syn_recv", 60),
    state("established", "established", 432_000),
    state("fin_wait", "fin_wait", 120),
    state("close_wait", "close_wait", 60),
    state("last_ack", "last_ack", 30),
    state("time_wait", "time_wait", 120),
    state("close", "close", 10),
    state("max_retrans", "retrans", 300),
    state("unacknowledged", "unack", 300),
];

/// Whether a healthy backend of this TCP pool may take longer than [`SYN_TIMEOUT`] to answer. It
/// could never be reached if each attempt expired first.
pub fn has_slow_backends(pool: &Pool) -> bool {
    pool.protocol == Protocol::Tcp && pool.check.is_some_and(|it| it.timeout > SYN_TIMEOUT)
}

/// A `ct timeout` object, with the seconds of each of [`OTHER_STATES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeoutPolicy([u32; OTHER_STATES.len()]);

impl TimeoutPolicy {
    /// For the calling thread's network namespace, which has no settings until conntrack is loaded.
    pub fn of_host() -> Self {
        Self(OTHER_STATES.map(|state| {
            let name = state.sysctl;
            let path = format!("/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_{name}");
            let text = fs::read_to_string(path).unwrap_or_default();
            text.trim().parse().unwrap_or(state.default_seconds)
        }))
    }

    /// The kernel cannot change such an object, so other timeouts take another name.
    pub fn name(self) -> String {
        let mut hasher = DefaultHasher::new();
        self.0.hash(&mut hasher);
        format!("{NAME_PREFIX}{:08x}", hasher.finish() as u32)
    }

    /// Whether [`Self::name`] could have given this.
    pub fn is_name(name: &str) -> bool {
        (name.strip_prefix(NAME_PREFIX)).is_some_and(|it| it.chars().all(|c| c.is_ascii_hexdigit()))
    }

    pub fn declaration(self) -> String {
        let mut policy = format!("syn_sent : {}", SYN_TIMEOUT.as_secs());
        for (state, seconds) in OTHER_STATES.iter().zip(self.0) {
            policy += &format!(", {} : {seconds}", state.nft);
        }
        let name = self.name();
        format!("ct timeout {name} {{\nprotocol tcp;\npolicy = {{ {policy} }};\n}}\n")
    }
}

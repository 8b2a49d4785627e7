//! What an operator chooses about checking and selecting.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How a backend is probed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CheckKind {
    /// A SYN: SYN-ACK is success, RST or silence is failure.
    Tcp,
    /// A datagram: "destination unreachable" is failure, and silence is success.
    Udp,
    /// An echo request: its reply is success, and silence is failure.
    Icmp,
}

/// A pool's health check, with every default filled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Check {
    pub kind: CheckKind,
    /// Probe this port instead of the backend's own.
    pub port: Option<u16>,
    /// Whether a UDP check's silence is success only if the host answers an echo request.
    pub echo: bool,
    pub interval: Duration,
    pub timeout: Duration,
    /// The wait after a failure that has not yet made the backend `down`.
    pub retry: Duration,
    pub rise: u8,
    pub fall: u8,
    /// How long a completed check stays valid.
    pub max_age: Duration,
}

impl Check {
    pub const MIN_INTERVAL: Duration = Duration::from_millis(10);
    pub const MAX_INTERVAL: Duration = Duration::from_secs(3600);
    /// A reply is tied to its probe by a source port, and those come round again after 135 s.
    pub const MAX_TIMEOUT: Duration = Duration::from_secs(60);

    /// A TCP check at `interval`, with the defaults that follow from it.
    pub fn tcp(interval: Duration) -> Self {
        let timeout = interval.min(Duration::from_millis(500));
        Self {
            kind: CheckKind::Tcp,
            port: None,
            echo: true,
            interval,
            timeout,
            retry: interval.min(Duration::from_millis(200)),
            rise: 2,
            fall: 3,
            max_age: Self::default_max_age(interval, timeout),
        }
    }

    pub fn default_max_age(interval: Duration, timeout: Duration) -> Duration {
        (3 * interval + timeout).max(Duration::from_secs(5))
    }

    /// Below this, a healthy backend's result could expire before the next one reached the outputs.
    pub fn min_max_age(interval: Duration, timeout: Duration) -> Duration {
        interval + timeout + Duration::from_secs(1)
    }
}

impl Default for Check {
    fn default() -> Self {
        Self::tcp(Duration::from_secs(1))
    }
}

/// Which way a tenant's probes leave this host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SendMode {
    /// From the monitor port, through the tenant's bridge and its policy.
    #[default]
    Port,
    /// As finished VXLAN frames, straight onto the NIC.
    Direct,
}

/// What a pool serves when no backend qualifies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Policy {
    #[default]
    Reject,
    All,
    /// The last selection that was not empty.
    Last,
}

/// How long the first probes of `count` new monitors are spread over.
pub(crate) fn first_round(count: usize) -> Duration {
    Duration::from_micros(250 * count.min(4000) as u64)
}

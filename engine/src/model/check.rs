//! What an operator chooses about checking and selecting.

use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::keywords::keywords;
use super::{Application, DataCheck, Protocol, TlsOptions};

/// How a backend is probed, with the settings that only that kind of check has.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum CheckKind {
    /// A SYN: SYN-ACK is success, RST or silence is failure.
    Tcp,
    /// A datagram: "destination unreachable" is failure, and silence is success.
    Udp {
        /// Whether silence is success only if the host answers an echo request.
        echo: bool,
    },
    /// An echo request: its reply is success, and silence is failure.
    Icmp,
    /// A request, whose answer decides.
    Data(Arc<DataCheck>),
}

keywords! {
    /// The word that names a kind of check in a config or a request.
    CheckType {
        Tcp = "tcp",
        Udp = "udp",
        Icmp = "icmp",
        Http = "http",
        Https = "https",
        Grpc = "grpc",
        Tls = "tls",
        Expect = "expect",
        Dns = "dns",
    }
}

impl CheckKind {
    pub fn check_type(&self) -> CheckType {
        match self {
            Self::Tcp => CheckType::Tcp,
            Self::Udp { .. } => CheckType::Udp,
            Self::Icmp => CheckType::Icmp,
            Self::Data(check) => check.check_type(),
        }
    }

    pub fn data(&self) -> Option<&Arc<DataCheck>> {
        match self {
            Self::Data(check) => Some(check),
            Self::Tcp | Self::Udp { .. } | Self::Icmp => None,
        }
    }

    /// Whether it starts with a SYN.
    pub fn is_over_tcp(&self) -> bool {
        match self {
            Self::Tcp => true,
            Self::Udp { .. } | Self::Icmp => false,
            Self::Data(check) => check.transport == Protocol::Tcp,
        }
    }
}

impl From<DataCheck> for CheckKind {
    fn from(check: DataCheck) -> Self {
        Self::Data(Arc::new(check))
    }
}

impl From<CheckType> for CheckKind {
    /// That type of check, with its default settings.
    fn from(check_type: CheckType) -> Self {
        let (application, uses_tls) = match check_type {
            CheckType::Tcp => return Self::Tcp,
            CheckType::Udp => return Self::Udp { echo: true },
            CheckType::Icmp => return Self::Icmp,
            CheckType::Http => (Application::Http(Default::default()), false),
            CheckType::Https => (Application::Http(Default::default()), true),
            CheckType::Grpc => (Application::Grpc(Default::default()), false),
            CheckType::Tls => (Application::Handshake, true),
            CheckType::Expect => (Application::Expect(Default::default()), false),
            CheckType::Dns => (Application::Dns(Default::default()), false),
        };
        Self::from(DataCheck {
            tls: uses_tls.then(TlsOptions::default),
            ..DataCheck::plain(application)
        })
    }
}

/// One of a pool's health checks, with every default filled in.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Check {
    pub kind: CheckKind,
    /// Probe this port instead of the backend's own.
    pub port: Option<u16>,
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
        Self::new(CheckKind::Tcp, interval)
    }

    /// A check of this kind at `interval`, with the defaults that follow from them.
    pub fn new(kind: CheckKind, interval: Duration) -> Self {
        let timeout = interval.min(match kind {
            CheckKind::Tcp | CheckKind::Udp { .. } | CheckKind::Icmp => Duration::from_millis(500),
            CheckKind::Data(_) => Duration::from_secs(2),
        });
        Self {
            kind,
            port: None,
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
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

/// Batches of more new sessions than this share one start-up window.
pub(crate) const LARGE_BATCH: usize = 64;

/// How long the first probes of `count` new monitors are spread over.
pub(crate) fn first_round(count: usize) -> Duration {
    Duration::from_micros(250 * count.min(4000) as u64)
}

//! The lines of `GET /v1/events`.

use std::time::SystemTime;

use evpulse_engine::{PoolStatus, Reason};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::shortage::Shortage;
use super::status::{BackendStatus, PoolReport, Serving, Status, TenantStatus};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Event {
    /// A change has the next number. Any other line has that of the last change before it.
    pub sequence: u64,
    /// Since 1970.
    pub time_ms: u64,
    #[serde(flatten)]
    pub body: EventBody,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum EventBody {
    Snapshot {
        status: Box<Status>,
    },
    Heartbeat {
        healthy: bool,
    },
    /// The reader fell behind, and lost this many changes. A snapshot follows.
    Lagged {
        missed: u64,
    },
    Config {
        generation: u64,
    },
    /// A tenant is new, or has changed.
    Tenant {
        tenant: TenantStatus,
    },
    TenantRemoved {
        name: String,
    },
    /// A pool is new, or has another definition.
    PoolDefined {
        pool: PoolReport,
    },
    Pool {
        name: String,
        status: PoolStatus,
        serving: Serving,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        shortages: Vec<Shortage>,
    },
    PoolRemoved {
        name: String,
    },
    /// A backend's reason, detail, failed check, selection, drain, MAC, route or VTEPs have changed.
    Backend {
        pool: String,
        was: Reason,
        backend: BackendStatus,
    },
}

impl Event {
    pub fn now(sequence: u64, body: EventBody) -> Self {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            sequence,
            time_ms: time.as_millis() as u64,
            body,
        }
    }
}

//! How large a config may be. docs/configuration.md lists the same figures.

use std::time::Duration;

/// Distinct probe streams on one host.
pub const MAX_MONITORS: u32 = 1 << 20;
pub const MAX_TENANTS: usize = 4096;
/// The config file and all that it includes, together.
pub const MAX_CONFIG_BYTES: usize = 128 << 20;
pub const MAX_NAME_BYTES: usize = 255;
/// `sun_path`, less the terminator.
pub const MAX_SOCKET_BYTES: usize = 107;
/// The highest weight that HAProxy and Octavia can express.
pub const MAX_WEIGHT: u16 = 256;
/// Probes a second.
pub const DEFAULT_MAX_RATE: u32 = 500_000;
pub const MAX_RESTART_GRACE: Duration = Duration::from_secs(3600);
pub const MAX_MAX_AGE: Duration = Duration::from_secs(24 * 3600);
/// Problems beyond these are only counted.
pub const MAX_PROBLEMS: usize = 40;

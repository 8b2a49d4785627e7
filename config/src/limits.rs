//! How large a config may be. docs/configuration.md lists the same figures.

use std::time::Duration;

/// Distinct probe streams on one host.
pub const MAX_MONITORS: u32 = 1 << 20;
/// On one port of one backend. They take turns, each in a slot of about 2 ms, so a round of this many
/// fits in the second that the shortest `max_age` has to spare. The engine searches them one by one.
pub const MAX_MONITORS_ON_PORT: usize = 256;
pub const MAX_TENANTS: usize = 4096;
/// Addresses that one host announces. The same address in two tenants counts twice.
pub const MAX_ANNOUNCED: usize = 1024;
/// The config file and all that it includes, together.
pub const MAX_CONFIG_BYTES: usize = 128 << 20;
/// What parsing one TOML document may take, by an estimate made beforehand.
pub const MAX_TOML_MEMORY: usize = 1 << 30;
/// In one list or table.
pub const MAX_ITEMS: usize = 1 << 20;
/// The names in folders that the patterns of `include` are compared with, all together.
pub const MAX_SEARCHED: usize = 100_000;
pub const MAX_NAME_BYTES: usize = 255;
/// `sun_path`, less the terminator.
pub const MAX_SOCKET_BYTES: usize = 107;
/// The highest weight that HAProxy and Octavia can express.
pub const MAX_WEIGHT: u16 = 256;
pub const MAX_RESTART_GRACE: Duration = Duration::from_secs(3600);
pub const MAX_MAX_AGE: Duration = Duration::from_secs(24 * 3600);
/// The path and the headers of an HTTP check together, or `send` over TCP.
pub const MAX_REQUEST_BYTES: usize = 8 << 10;
/// `send` over UDP. With its headers it fits the least MTU of IPv6.
pub const MAX_DATAGRAM_BYTES: usize = 1200;
/// Of one HTTP check.
pub const MAX_HEADERS: usize = 64;
/// `body`, `body_regex`, `expect` and `expect_hex`, each.
pub const MAX_PATTERN_BYTES: usize = 1 << 10;
pub const MAX_TLS_SECTIONS: usize = 256;
/// One file of a `[tls.NAME]` section.
pub const MAX_PEM_BYTES: usize = 4 << 20;
/// Problems beyond these are only counted.
pub const MAX_PROBLEMS: usize = 40;
/// Reading stops at this many, since what is wrong costs memory too.
pub const MAX_COUNTED: usize = 100_000;

//! The words that every part of evpulse shares.

mod address;
mod check;
mod dataplane;
mod fabric;
pub(crate) mod keywords;
mod path;
mod state;
mod time;

pub use address::{Family, Mac, MacError, PROBE_PORTS, Source, Vni, VniError};
pub(crate) use check::first_round;
pub use check::{Check, CheckKind, CheckType, Policy, SendMode};
pub use dataplane::{DataplaneSettings, Receive, SourceState, XdpMode};
pub use fabric::{
    DevicesError, FabricChange, Interface, Nic, SourceHolder, UnderlayRoute, VniDevices,
};
pub use path::{Hop, Location, Path, Vteps};
pub use state::{Generation, PoolStatus, Reason, State};
pub use time::Time;

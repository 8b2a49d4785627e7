//! The words that every part of evpulse shares.

mod address;
mod change;
mod check;
mod dataplane;
mod detail;
mod fabric;
pub(crate) mod keywords;
mod name;
mod path;
mod pool;
mod state;
mod tenant;
mod time;

pub use address::{Family, Mac, MacError, PROBE_PORTS, Source, Vni, VniError};
pub use change::{ConfigChange, Listing, PoolOffer};
pub use check::{Check, CheckKind, CheckType, Policy, SendMode};
pub(crate) use check::{LARGE_BATCH, first_round};
pub use dataplane::{DataplaneSettings, Receive, SourceState, XdpMode};
pub use detail::{Detail, IcmpCause};
pub use fabric::{
    DevicesError, Fabric, FabricChange, FabricView, Interface, Nic, SourceHolder, UnderlayRoute,
    VniDevices,
};
pub use name::{PoolName, TenantName};
pub use path::{Hop, Location, NextHop, Path, Vteps};
pub use pool::{Backend, Drained, Labels, Origin, Pool, Protocol};
pub use state::{Generation, PoolStatus, Reason, State};
pub use tenant::Tenant;
pub use time::Time;

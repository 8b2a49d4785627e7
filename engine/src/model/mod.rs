//! The words that every part of evpulse shares.

mod address;
mod change;
mod check;
mod data_check;
mod dataplane;
mod detail;
mod fabric;
mod findings;
pub(crate) mod keywords;
mod name;
mod path;
mod pool;
mod route;
mod state;
mod tenant;
mod time;

pub use address::{Endpoint, Family, Mac, MacError, PROBE_PORTS, Source, Vni, VniError};
pub use change::{ConfigChange, Listing, PoolOffer};
pub use check::{Check, CheckKind, CheckType, Policy, SendMode};
pub(crate) use check::{LARGE_BATCH, first_round};
pub use data_check::{
    Application, ClientCertificate, DataCheck, DnsCheck, ExpectCheck, Expected, GrpcCheck,
    HttpCheck, MAX_BODY_BYTES, MAX_HEADER_BYTES, MAX_REGEX_BYTES, ProxyProtocol, Rcode, RecordType,
    Secret, StatusCodes, TlsOptions, TlsProfile,
};
pub use dataplane::{DataplaneSettings, Receive, ResetBy, SourceState, XdpMode};
pub use detail::{Detail, IcmpCause};
pub use fabric::{
    DevicesError, Fabric, FabricChange, FabricView, Interface, Nic, SourceHolder, UnderlayRoute,
    VniDevices,
};
pub use findings::{DataFailure, Findings, Malformed, Step, StepTimes, TlsFailure};
pub use name::{PoolName, TenantName};
pub use path::{Hop, Location, Path, ReplyFrom, Vteps};
pub use pool::{Backend, Balance, Balancing, Drained, Labels, MinHealthy, Origin, Pool, Protocol};
pub use route::{L3vni, NextHop, NextHops, Prefix, RouteMatch, Routing};
pub use state::{Generation, PoolStatus, Reason, State};
pub use tenant::Tenant;
pub use time::Time;

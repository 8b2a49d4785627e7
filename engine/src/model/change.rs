//! Changes to what a host runs, one object at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Drained, Origin, Pool, PoolName, Tenant, TenantName};

/// Changes come in batches. A batch takes effect as a whole, whatever its order.
#[derive(Clone, Debug, PartialEq)]
pub enum ConfigChange {
    PutTenant(Arc<Tenant>, Listing),
    RemoveTenant(TenantName),
    /// A pool whose tenant this host lacks is only declared to the fleet.
    PutPool(Arc<Pool>, Listing),
    RemovePool(PoolName),
    /// Replaces a pool's drained backends. The pool need not exist yet.
    SetDrains(PoolName, Drained),
    /// The drains of the whole fleet that an earlier run knew. Only the first batch has it.
    InheritFleetDrains(Arc<BTreeMap<PoolName, Drained>>),
    /// Whether this host hands its announced addresses over, and takes none.
    SetHostDrained(bool),
}

/// Where an object is defined. The status lists objects in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Listing {
    pub origin: Origin,
    /// Orders the objects of one origin. Ranks need not be consecutive.
    pub rank: u64,
}

/// What OVN or the fleet says of the pools that it wants this host to run.
#[derive(Clone, Debug, PartialEq)]
pub enum PoolOffer {
    Put(Arc<Pool>),
    Withdraw(PoolName),
    /// Withdraws every pool but these, also those that were offered before a restart.
    KeepOnly(BTreeSet<PoolName>),
}

//! What goes into the node, and what comes out.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::manual::{ProbeEvent, ProbeId, ProbeRequest};
pub use crate::Balancing;
use crate::dataplane::{Command, Completion};
use crate::fleet::{FleetCommand, FleetUpdate};
use crate::health_table::Transition;
use crate::message::ReportBatch;
use crate::output::{Audience, PoolUpdate, WriterRole};
use crate::selection::PoolHandover;
use crate::vip::{FrontendsInForce, VipId, VipOrder, VipReport};
use crate::{ConfigChange, DataplaneSettings, FabricChange, PoolName, PoolOffer, Time};

pub enum Input<'a> {
    /// The changes take effect together, under the settings if there are new ones.
    Configure(Option<NodeSettings>, Vec<ConfigChange>),
    /// The view of the fabric already has these changes.
    Fabric(Vec<FabricChange>),
    Reports(&'a [ReportBatch]),
    Completed(Completion),
    Fleet(FleetUpdate),
    /// Whether each shared output works.
    SharedOutputs(BTreeMap<&'static str, bool>),
    /// What the announcer has found, or done.
    Vips(Vec<(VipId, VipReport)>),
    /// It replaces the last. Until the first, what an earlier run announced is left as it is.
    InForce(FrontendsInForce),
    StartProbe(ProbeId, ProbeRequest),
    StopProbe(ProbeId),
    /// [`super::Node::next_timer`] has come.
    Timer,
    /// Gives up every announced address, ahead of a stop. [`super::Node::hand_over_end`] says when that is done.
    HandOver,
    /// Gives the outputs their last selections. With a grace, those stand for that much longer.
    Stop(Option<Duration>),
}

#[derive(Clone, Debug)]
pub enum Action {
    Dataplane(Command),
    Output(Audience, PoolUpdate),
    /// What this host may do with a shared output.
    Role(&'static str, WriterRole),
    /// For the announcer. `None` is an address that no pool announces any more.
    Vip(VipId, Option<VipOrder>),
    /// For the next run of the daemon.
    Save(PoolName, HandoverChange),
    Fleet(FleetCommand),
    /// The fleet wants this host to run a pool. It comes back as a [`ConfigChange`] if it fits.
    Offer(PoolOffer),
    Probe(ProbeId, ProbeEvent),
    Transition(Transition),
    /// What the status says of this pool, or of some tenant, may have changed.
    PoolChanged(PoolName),
    TenantsChanged,
}

#[derive(Clone, Debug)]
pub enum HandoverChange {
    Put(Box<PoolHandover>),
    /// A new [`crate::selection::SavedSelection::until`].
    Renew(Option<Time>),
    Remove,
}

/// All of a config that concerns the node, but its tenants and pools.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeSettings {
    pub host: String,
    pub dataplane: DataplaneSettings,
    /// Whether any output is in [`Audience::Local`], and which pools those send traffic to.
    pub has_local_outputs: bool,
    pub balancing: Balancing,
    /// Whether a frontend's connections may go to backends of the other family.
    pub crosses_families: bool,
    /// The outputs in [`Audience::Shared`].
    pub shared_outputs: Vec<&'static str>,
    /// The names of the `[tls.NAME]` sections.
    pub tls_sections: Vec<String>,
    pub fleet: Option<FleetSettings>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FleetSettings {
    /// Another number is another session with etcd, which knows nothing of the last.
    pub session: u64,
    pub observers: u8,
    pub local_outputs: Follow,
    pub lease: Duration,
}

/// Whose view local outputs follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Follow {
    Host,
    Fleet,
}

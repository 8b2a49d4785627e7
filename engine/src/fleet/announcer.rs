//! What each host tells the fleet of its announced addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::TenantName;
use crate::vip::{VipId, VipMode};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AnnouncerRecord {
    /// `evpulse drain --host` is in force.
    pub drained: bool,
    pub tenants: BTreeMap<TenantName, TenantVips>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TenantVips {
    pub mode: VipMode,
    pub vtep: Option<IpAddr>,
    pub addresses: BTreeMap<IpAddr, Standing>,
}

/// The routed addresses that a host may announce. It has no lease, since a dead host's routes can outlast
/// its other records.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoutesRecord {
    pub tenants: BTreeMap<TenantName, TenantRoutes>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TenantRoutes {
    pub vtep: IpAddr,
    pub addresses: BTreeSet<IpAddr>,
}

/// One host at one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub candidacy: Candidacy,
    pub announces: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Candidacy {
    Able,
    /// It has backends, but is isolated or lacks something for clients to reach it. It is elected only
    /// if no host is able.
    LastResort,
    /// Its daemon is restarting, or it awaits the verdicts of new backends. It keeps what it was elected
    /// for, and is given nothing more.
    Returning,
    /// A word of a newer release is read as this.
    #[serde(other)]
    Unable,
}

impl AnnouncerRecord {
    pub fn standings(&self) -> impl Iterator<Item = (VipId, &TenantVips, Standing)> {
        self.tenants.iter().flat_map(|(tenant, vips)| {
            vips.addresses.iter().map(move |(&address, &standing)| {
                let tenant = tenant.clone();
                (VipId { tenant, address }, vips, standing)
            })
        })
    }

    pub(super) fn routes(&self) -> Option<RoutesRecord> {
        let routed = self
            .tenants
            .iter()
            .filter(|it| it.1.mode == VipMode::Routed);
        let tenants = BTreeMap::from_iter(routed.filter_map(|(tenant, vips)| {
            let (vtep, addresses) = (vips.vtep?, vips.addresses.keys().copied().collect());
            Some((tenant.clone(), TenantRoutes { vtep, addresses }))
        }));
        (!tenants.is_empty()).then_some(RoutesRecord { tenants })
    }

    /// What a daemon that leaves the fleet says for its successor. `None` if it goes on serving nothing.
    pub(super) fn for_restart(&self) -> Option<Self> {
        let mut record = self.clone();
        let tenants = record.tenants.values_mut();
        let mut is_needed = false;
        for standing in tenants.flat_map(|it| it.addresses.values_mut()) {
            let goes_on = standing.announces && standing.candidacy != Candidacy::Unable;
            standing.candidacy = match goes_on {
                true => Candidacy::Returning,
                false => Candidacy::Unable,
            };
            is_needed |= goes_on;
        }
        is_needed.then_some(record)
    }
}

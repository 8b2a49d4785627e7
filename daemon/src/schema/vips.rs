//! Announced addresses and frontends, in the status and in explanations.

use std::net::{IpAddr, SocketAddr};

use evpulse_engine::vip::{VipMode, VipStatus};
use evpulse_engine::{Mac, Protocol};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::bodies::ChainLink;

/// An address of a pool that has `announce`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Vip")]
pub struct VipSummary {
    pub tenant: String,
    pub address: IpAddr,
    pub mode: VipMode,
    /// Of a bridged one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mac: Option<Mac>,
    pub status: VipStatus,
    /// Why it has that status, where the word does not say it all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// The hosts that announce it. Outside a fleet, this host knows only its own name.
    pub announcers: Vec<String>,
    /// The other hosts of the fleet that could.
    pub standbys: Vec<String>,
    /// The other VTEPs that this host's routes or FDB rows for it lead to.
    pub other_vteps: Vec<IpAddr>,
    /// No host is known to announce it, by name or by its routes and answers.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unannounced: bool,
    /// What must be put right on this host before clients can reach it here.
    pub missing: Vec<String>,
    pub frontends: Vec<FrontendStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Frontend")]
pub struct FrontendStatus {
    pub address: SocketAddr,
    pub protocol: Protocol,
    pub pool: String,
    /// How many backends take its new connections on this host. With 0 it refuses them.
    pub serving: usize,
}

/// Whether clients can reach one frontend of one pool.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct FrontendExplanation {
    pub frontend: SocketAddr,
    pub protocol: Protocol,
    pub pool: String,
    pub tenant: String,
    /// How many backends take its new connections on this host.
    pub serving: usize,
    /// The status of its address, if evpulse announces that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<VipStatus>,
    /// The name of the first link that is broken.
    pub broken: Option<String>,
    pub chain: Vec<ChainLink>,
}

impl VipSummary {
    /// Every warning about VIPs starts with this.
    pub const WARNING_PREFIX: &str = "VIP ";

    pub fn is_announced_here(&self) -> bool {
        matches!(self.status, VipStatus::Announced | VipStatus::HandingOver)
    }

    /// Whether other hosts say that they announce it, and no route of theirs has come. A host that
    /// announces it too prefers its own, so its kernel does not show theirs.
    pub fn lacks_peers_routes(&self) -> bool {
        let is_settled = !matches!(self.status, VipStatus::Waiting | VipStatus::Failed);
        is_settled
            && !self.is_announced_here()
            && !self.announcers.is_empty()
            && self.other_vteps.is_empty()
    }

    /// Why this host does not announce it, and what changes that.
    pub fn hindrance(&self) -> Option<(String, String)> {
        let explain = format!("run `evpulse explain {}`", self.address);
        let (usual, remedy) = match self.status {
            VipStatus::Standby if self.unannounced => (
                "the host that is to hold it has not taken it",
                format!("{explain} on the other hosts"),
            ),
            VipStatus::Announced | VipStatus::HandingOver | VipStatus::Standby => return None,
            VipStatus::Waiting => (
                "it awaits first results, the search for another holder, or an election",
                "try again shortly".to_owned(),
            ),
            VipStatus::NoBackend => ("no pool at the address serves a backend", explain),
            VipStatus::NoOutput => ("the load balancer lacks its frontends", explain),
            VipStatus::Drained => (
                "this host is drained",
                "run `evpulse undrain --host`".to_owned(),
            ),
            VipStatus::Conflict => (
                "somebody else holds it",
                "remove the address there, or give the frontend another".to_owned(),
            ),
            VipStatus::Failed => (
                "the kernel has refused it",
                "run `evpulse doctor`".to_owned(),
            ),
        };
        Some((self.cause.as_deref().unwrap_or(usual).to_owned(), remedy))
    }

    /// What the operator must be warned of, and its remedy.
    pub fn fault(&self) -> Option<(String, String)> {
        let (cause, remedy) = self.hindrance()?;
        let what = match self.status {
            VipStatus::Conflict => "is in conflict",
            VipStatus::Failed => "cannot be announced by this host",
            VipStatus::Waiting => return None,
            _ if self.unannounced => "is announced by no host",
            _ => return None,
        };
        Some((format!("{} {what}: {cause}", self.title()), remedy))
    }

    /// `VIP 203.0.113.10 in tenant blue`.
    pub fn title(&self) -> String {
        let (prefix, address) = (Self::WARNING_PREFIX, self.address);
        format!("{prefix}{address} in tenant {}", self.tenant)
    }
}

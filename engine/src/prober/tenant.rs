//! What the prober keeps for each tenant.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use super::origin::{Arrival, Carrier};
use super::sessions::ProbeSession;
use crate::message::{Reject, Stage, TenantSettings};
use crate::rate::Rate;
use crate::{Mac, Time};

/// Stray packets that are this close together are one disturbance, which is named once it has lasted as long.
const STRAY_GAP: Duration = Duration::from_secs(3);

/// The time in which stray packets with the source's address may have diverted replies.
#[derive(Default)]
pub struct StrayPeriod {
    since: Time,
    until: Time,
    pub claimant: Option<Mac>,
}

impl StrayPeriod {
    pub fn extend(&mut self, until: Time) {
        if until.since(self.until) > STRAY_GAP {
            self.since = until;
        }
        self.until = self.until.max(until);
    }

    pub fn may_have_diverted(&self, sent_at: Time) -> bool {
        sent_at <= self.until
    }

    /// The station that keeps sending them.
    pub fn persistent_claimant(&self, now: Time) -> Option<Mac> {
        let lasts = self.until.since(self.since) > STRAY_GAP && now.since(self.until) <= STRAY_GAP;
        self.claimant.filter(|_| lasts)
    }
}

pub struct ProberTenant {
    pub settings: TenantSettings,
    /// The last count seen of frames that this host may have lost.
    losses: u64,
    /// Probes sent up to this time are not blamed for silence.
    pub local_fault_until: Time,
    /// The same two for the frames of streams, whose loss excuses no other probe.
    stream_losses: u64,
    pub stream_fault_until: Time,
    /// VTEPs that have shown, by a reply, that the source's route has reached them.
    pub reached: BTreeSet<IpAddr>,
    pub answers: Rate,
    /// Answers that may go to every VTEP of the tenant.
    pub broadcasts: Rate,
    pub notices: Rate,
    /// Notices of other stations' questions, which must not use up those of answers.
    pub overheard: Rate,
    pub next_stray_report: Time,
    pub strays: StrayPeriod,
    /// Each is two broadcasts on one host.
    pub cache_repairs: Rate,
}

impl ProberTenant {
    pub fn new(settings: TenantSettings) -> Self {
        Self {
            settings,
            losses: 0,
            local_fault_until: Time::ZERO,
            stream_losses: 0,
            stream_fault_until: Time::ZERO,
            reached: BTreeSet::new(),
            answers: Rate::new(5000, 4096),
            broadcasts: Rate::new(5, 10),
            notices: Rate::new(2000, 1024),
            overheard: Rate::new(100, 256),
            next_stray_report: Time::ZERO,
            strays: StrayPeriod::default(),
            cache_repairs: Rate::new(20, 64),
        }
    }

    pub fn count_losses(&mut self, losses: u64, now: Time) {
        if std::mem::replace(&mut self.losses, losses) != losses {
            self.local_fault_until = now;
        }
    }

    pub fn count_stream_losses(&mut self, losses: u64, now: Time) {
        if std::mem::replace(&mut self.stream_losses, losses) != losses {
            self.stream_fault_until = now;
        }
    }

    /// Whether a frame is addressed to the source.
    #[inline]
    pub fn check_destination(&self, mac: Mac, ip: IpAddr, arrival: Arrival) -> Result<(), Reject> {
        let TenantSettings { source, l3vni, .. } = &self.settings;
        let own_mac = match arrival {
            Arrival::Nic(.., Carrier::L3vni) => l3vni.map(|l3vni| l3vni.router_mac),
            _ => Some(source.mac),
        };
        (own_mac == Some(mac) && source.has(ip))
            .then_some(())
            .ok_or(Reject::Malformed)
    }

    pub fn is_probing(&self) -> bool {
        matches!(self.settings.stage, Stage::Probing { .. })
    }

    pub fn is_spreading(&self, at: Time) -> bool {
        matches!(self.settings.stage, Stage::Probing { spread_by } if at < spread_by)
    }

    /// Whether this host may be the reason that the session's probe had no reply.
    pub fn has_local_fault(&self, session: &ProbeSession) -> bool {
        let unreached = || {
            !session
                .path
                .vteps
                .iter()
                .any(|vtep| self.reached.contains(vtep))
        };
        let underlay_suspect =
            self.settings.impaired || (self.is_spreading(session.sent_at) && unreached());
        session.sent_at <= self.local_fault_until
            || !self.is_probing()
            || (!session.path.vteps.is_empty() && underlay_suspect)
    }
}

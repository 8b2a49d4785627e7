//! Correcting the neighbour cache of a backend that has just fallen silent.
//!
//! With `neigh_suppress`, a stray announcement of the source's address stays on its own host. The
//! backends there send their replies to that station, and all that the prober sees is a timeout. So
//! it asks on that host whether anybody holds the address, and if not, announces it to those backends.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::Prober;
use super::claims::announcement;
use super::wire::{Egress, Peer, Wire, tunnel};
use crate::message::{ADDRESS_PROBE_WAITS, SessionId, TenantSettings};
use crate::packet::Discovery;
use crate::{Family, Mac, Time, Vni};

/// An address of a source, as the stations of one host see it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Site {
    vni: Vni,
    ip: IpAddr,
    /// `None` is this host.
    vtep: Option<IpAddr>,
}

#[derive(Default)]
pub struct CacheRepairs {
    /// The MACs of the silent backends at each site that is being asked.
    backends: BTreeMap<Site, BTreeSet<Mac>>,
    /// When each site's next step is due, and how many address probes it has had by then.
    steps: BTreeSet<(Time, Site, usize)>,
}

impl CacheRepairs {
    pub fn earliest(&self) -> Option<Time> {
        self.steps.first().map(|step| step.0)
    }
}

impl Prober {
    /// The session's backend is up, and has not answered a check.
    pub(super) fn repair_cache(&mut self, id: SessionId, now: Time) {
        let session = &self.sessions[id];
        // It answers through its gateway, and has no entry for the source.
        if session.is_routed() {
            return;
        }
        let Some(tenant) = self.tenants.get_mut(&session.vni) else {
            return;
        };
        let Some(ip) = tenant.settings.source.ip(Family::of(session.ip)) else {
            return;
        };
        let site = Site {
            vni: session.vni,
            ip,
            vtep: session.vtep(),
        };
        let CacheRepairs { backends, steps } = &mut self.cache_repairs;
        if let Some(macs) = backends.get_mut(&site) {
            macs.insert(session.mac);
        } else if tenant.cache_repairs.take(now) {
            backends.insert(site, [session.mac].into());
            steps.insert((now, site, 0));
        }
    }

    pub(super) fn advance_cache_repairs(&mut self, now: Time, wire: &mut impl Wire) {
        let CacheRepairs { backends, steps } = &mut self.cache_repairs;
        while steps.first().is_some_and(|step| step.0 <= now)
            && let Some((_, site, sent)) = steps.pop_first()
        {
            // An answer is a claim, and what follows that takes over.
            let is_ours = !self.claims.is_contested((site.vni, site.ip));
            let tenant = self.tenants.get(&site.vni);
            let tenant =
                tenant.filter(|it| is_ours && it.is_probing() && it.settings.source.has(site.ip));
            let Some(settings) = tenant.map(|it| &it.settings) else {
                backends.remove(&site);
                continue;
            };
            if let Some(&wait) = ADDRESS_PROBE_WAITS.get(sent) {
                let probe = Discovery::probe(settings.source.mac, site.ip);
                site.send(probe, None, settings, wire);
                steps.insert((now + wait, site, sent + 1));
                continue;
            }
            for mac in backends.remove(&site).unwrap_or_default() {
                let message = announcement(settings.source.mac, site.ip);
                site.send(message, Some(mac), settings, wire);
            }
        }
    }
}

impl Site {
    /// Sends a broadcast to the site's stations, or to the one that has the MAC `only_to` (RFC 6085).
    fn send(
        self,
        message: Discovery,
        only_to: Option<Mac>,
        settings: &TenantSettings,
        wire: &mut impl Wire,
    ) {
        let mut frame = message.frame();
        let inner_length = frame.len();
        let egress = self.vtep.map_or(Egress::Port(self.vni), |vtep| {
            frame.prepend_vxlan(self.vni);
            tunnel(settings, Peer::Bridge(vtep))
        });
        let mut bytes = frame.to_vec();
        if let Some(Mac(mac)) = only_to {
            bytes[frame.len() - inner_length..][..mac.len()].copy_from_slice(&mac);
        }
        wire.send(egress, &bytes);
    }
}

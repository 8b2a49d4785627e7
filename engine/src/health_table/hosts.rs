//! From a backend's address to its path: Type-2 routes, the config, the tenant's routing table, then
//! ARP and neighbour discovery.

use std::net::IpAddr;
use std::time::Duration;

use smallvec::SmallVec;

use super::{HealthTable, HostId, MonitorId};
use crate::message::{NeighbourAdvert, ProberCommand};
use crate::{Fabric, Mac, Path, Pool, Prefix, Reason, RouteMatch, Time, Vni};

/// A new MAC restarts every monitor of the address, so adverts change it no more often than this.
const MAC_HOLD_DOWN: Duration = Duration::from_secs(1);

/// The MAC that the config gives an address.
pub(super) struct ConfiguredMac {
    mac: Mac,
    /// How many backends of all pools say so.
    uses: u32,
}

pub(super) struct BackendAddress {
    pub vni: Vni,
    pub ip: IpAddr,
    configured: Option<Mac>,
    /// The last MAC that a route or an answer gave.
    learnt: Option<Mac>,
    keeps_mac_until: Time,
    /// A Type-2 route gives its MAC now.
    has_neighbour: bool,
    /// It is outside the tenant's own VNI, so only a route can lead to it.
    is_routed: bool,
    /// `None` if it is routed.
    pub mac: Option<Mac>,
    pub path: Option<Path>,
    /// Its Type-2 route was withdrawn, or resolution failed.
    lost: bool,
    /// It is on this host, or was when its route was last withdrawn.
    pub was_local: bool,
    pub withdrawn_at: Option<Time>,
    /// It has a path, but the MAC may be out of date.
    mac_is_stale: bool,
    awaits_answer: bool,
    /// Sorted by the port that they probe.
    pub monitors: SmallVec<[(u16, MonitorId); 2]>,
}

impl BackendAddress {
    /// Whether it has no path, and that is a verdict.
    pub fn has_no_route(&self) -> bool {
        self.path.is_none() && (self.lost || self.is_routed)
    }

    /// Whether `new` leads to it only by a shorter prefix than its path does. The route that it had
    /// is then withdrawn, whatever the one that covers it may still reach.
    fn is_withdrawn_by(&self, new: Option<&Path>) -> bool {
        let length = |path: &Path| path.prefix_len().unwrap_or(Prefix::host(self.ip).length());
        (self.path.as_ref()).is_some_and(|old| new.is_none_or(|new| length(new) < length(old)))
    }

    /// Its MAC, if neither a route nor the config would give that again after a restart.
    pub fn discovered_mac(&self) -> Option<Mac> {
        self.learnt.filter(|_| self.needs_discovery())
    }

    /// Whether only ARP or neighbour discovery can give its MAC.
    fn needs_discovery(&self) -> bool {
        !self.has_neighbour && !self.is_routed && self.configured.is_none()
    }

    pub fn monitors_of(&self, port: u16) -> impl Iterator<Item = MonitorId> {
        let first = self.monitors.partition_point(|entry| entry.0 < port);
        let rest = self.monitors[first..].iter();
        rest.map_while(move |entry| (entry.0 == port).then_some(entry.1))
    }
}

fn macs_of(pool: &Pool) -> impl Iterator<Item = (IpAddr, Mac)> {
    let backends = pool.backends.iter();
    backends.filter_map(|backend| Some((backend.address().ip(), backend.mac?)))
}

impl HealthTable {
    pub fn neighbour_changed(&mut self, vni: Vni, ip: IpAddr, fabric: &impl Fabric, now: Time) {
        if let Some(id) = self.find_host(vni, ip) {
            self.resolve(id, fabric, now);
        }
    }

    pub fn mac_changed(&mut self, vni: Vni, mac: Mac, fabric: &impl Fabric, now: Time) {
        let [first, last] = [0, u32::MAX].map(|id| (vni, mac, HostId::from(id)));
        let with_mac = self.hosts_by_mac.range(first..=last);
        for id in with_mac.map(|entry| entry.2).collect::<SmallVec<[_; 4]>>() {
            self.resolve(id, fabric, now);
        }
    }

    pub fn route_changed(&mut self, vni: Vni, prefix: Prefix, fabric: &impl Fabric, now: Time) {
        let hosts = self.hosts_by_ip.get(&vni).into_iter();
        let within = hosts.flat_map(|hosts| hosts.range(prefix.addresses()));
        for id in within.map(|(_, &id)| id).collect::<SmallVec<[_; 4]>>() {
            self.resolve(id, fabric, now);
        }
    }

    /// Looks up every host of the tenant again.
    pub fn tenant_changed(&mut self, vni: Vni, fabric: &impl Fabric, now: Time) {
        for id in self.hosts_of(vni) {
            self.resolve(id, fabric, now);
        }
    }

    /// Netlink events were lost. Until [`HealthTable::resynced`], no path is taken to be withdrawn.
    pub fn suspect(&mut self) {
        self.suspect = true;
    }

    pub fn resynced(&mut self, fabric: &impl Fabric, now: Time) {
        self.suspect = false;
        for vni in self.hosts_by_ip.keys().copied().collect::<Vec<_>>() {
            self.tenant_changed(vni, fabric, now);
        }
    }

    /// Takes what ARP or neighbour discovery says of an address. A route overrules it.
    pub fn take_advert(&mut self, advert: NeighbourAdvert, fabric: &impl Fabric, now: Time) {
        let Some(id) = self.find_host(advert.vni, advert.ip) else {
            return;
        };
        let host = &mut self.hosts[id];
        if host.learnt.is_some_and(|known| known != advert.mac) {
            if !(advert.overrides || host.awaits_answer) {
                return;
            }
            if now < host.keeps_mac_until {
                self.solicitations.end_back_off(id, now);
                return self.mark_mac_stale(id, now);
            }
            host.keeps_mac_until = now + MAC_HOLD_DOWN;
        }
        (host.learnt, host.mac_is_stale, host.awaits_answer) = (Some(advert.mac), false, false);
        self.resolve(id, fabric, now);
    }

    /// The prober has sent a solicitation. Only those count towards `no-route`.
    pub fn solicitation_sent(&mut self, vni: Vni, ip: IpAddr) {
        if let Some(id) = self.find_host(vni, ip) {
            self.solicitations.confirm(id);
        }
    }

    /// A station is about to take this address, and may never announce that it has.
    pub fn address_probed(&mut self, vni: Vni, ip: IpAddr, now: Time) {
        if let Some(id) = self.find_host(vni, ip) {
            self.solicitations.end_back_off(id, now);
        }
    }

    /// Says whether the tenant's source is advertised. Results outlive the source until they expire.
    pub fn set_ready(&mut self, vni: Vni, ready: bool, now: Time) {
        let changed = match ready {
            true => self.ready.insert(vni),
            false => self.ready.remove(&vni),
        };
        if !changed {
            return;
        }
        for id in self.hosts_of(vni) {
            self.hosts[id].lost = false;
            self.solicitations.cancel(id);
            self.solicit_soon(id, now);
            self.update_verdicts(id, now);
        }
    }

    pub(super) fn find_host(&self, vni: Vni, ip: IpAddr) -> Option<HostId> {
        self.hosts_by_ip.get(&vni)?.get(&ip).copied()
    }

    pub(super) fn hosts_of(&self, vni: Vni) -> Vec<HostId> {
        let hosts = self.hosts_by_ip.get(&vni).into_iter();
        let mut hosts: Vec<_> = hosts.flat_map(|hosts| hosts.values().copied()).collect();
        hosts.sort_unstable();
        hosts
    }

    /// Counts the MACs that `pool` gives. The config allows an address only one, so the newest holds.
    pub(super) fn add_macs(&mut self, vni: Vni, pool: &Pool, fabric: &impl Fabric, now: Time) {
        for (ip, mac) in macs_of(pool) {
            let known = self.configured_macs.get(&(vni, ip));
            let uses = known.map_or(1, |known| known.uses + 1);
            (self.configured_macs).insert((vni, ip), ConfiguredMac { mac, uses });
            self.configure_mac((vni, ip), Some(mac), fabric, now);
        }
    }

    pub(super) fn remove_macs(&mut self, vni: Vni, pool: &Pool, fabric: &impl Fabric, now: Time) {
        for (ip, _) in macs_of(pool) {
            match self.configured_macs.get_mut(&(vni, ip)) {
                Some(known) if known.uses > 1 => known.uses -= 1,
                _ => {
                    self.configured_macs.remove(&(vni, ip));
                    self.configure_mac((vni, ip), None, fabric, now);
                }
            }
        }
    }

    fn configure_mac(
        &mut self,
        (vni, ip): (Vni, IpAddr),
        mac: Option<Mac>,
        fabric: &impl Fabric,
        now: Time,
    ) {
        if let Some(id) = self.find_host(vni, ip)
            && std::mem::replace(&mut self.hosts[id].configured, mac) != mac
        {
            self.resolve(id, fabric, now);
        }
    }

    /// The host with this address. A new one starts with `learnt`, the MAC that an earlier run found.
    pub(super) fn host(
        &mut self,
        (vni, ip): (Vni, IpAddr),
        learnt: Option<Mac>,
        fabric: &impl Fabric,
        now: Time,
    ) -> HostId {
        if let Some(id) = self.find_host(vni, ip) {
            return id;
        }
        let id = self.hosts.insert(BackendAddress {
            vni,
            ip,
            configured: self.configured_macs.get(&(vni, ip)).map(|it| it.mac),
            learnt,
            keeps_mac_until: Time::ZERO,
            has_neighbour: false,
            is_routed: false,
            mac: None,
            path: None,
            lost: false,
            was_local: false,
            withdrawn_at: None,
            mac_is_stale: false,
            awaits_answer: false,
            monitors: SmallVec::new(),
        });
        self.hosts_by_ip.entry(vni).or_default().insert(ip, id);
        self.resolve(id, fabric, now);
        id
    }

    pub(super) fn remove_host(&mut self, id: HostId) {
        let host = self.hosts.remove(id);
        self.solicitations.cancel(id);
        if let Some(mac) = host.mac {
            self.hosts_by_mac.remove(&(host.vni, mac, id));
        }
        if let Some(hosts) = self.hosts_by_ip.get_mut(&host.vni) {
            hosts.remove(&host.ip);
            if hosts.is_empty() {
                self.hosts_by_ip.remove(&host.vni);
            }
        }
    }

    /// Finds the host's path afresh, and moves its monitors to it.
    pub(super) fn resolve(&mut self, id: HostId, fabric: &impl Fabric, now: Time) {
        let host = &mut self.hosts[id];
        let neighbour = fabric.neighbour(host.vni, host.ip);
        let route = match neighbour.or(host.configured) {
            Some(_) => RouteMatch::OwnVni,
            None => fabric.route(host.vni, host.ip),
        };
        let is_routed = route != RouteMatch::OwnVni;
        let mac = neighbour.or(host.configured).or(host.learnt);
        let mac = mac.filter(|_| !is_routed);
        let path = match route {
            RouteMatch::Routed(path) => Some(path),
            _ => mac.and_then(|mac| Some(Path::new(mac, fabric.locate(host.vni, mac)?))),
        };
        let is_withdrawn = host.is_withdrawn_by(path.as_ref());
        if self.suspect && is_withdrawn {
            return;
        }
        host.mac_is_stale |= host.has_neighbour && neighbour.is_none();
        host.has_neighbour = neighbour.is_some();
        host.learnt = neighbour.or(host.learnt);

        let was_routed = std::mem::replace(&mut host.is_routed, is_routed);
        let old_mac = std::mem::replace(&mut host.mac, mac);
        let old_path = std::mem::replace(&mut host.path, path);
        if old_mac != mac {
            if let Some(old_mac) = old_mac {
                self.hosts_by_mac.remove(&(host.vni, old_mac, id));
            }
            self.hosts_by_mac.extend(mac.map(|mac| (host.vni, mac, id)));
        }
        if host.path != old_path {
            // A new MAC whose own route has yet to come is no withdrawal.
            host.lost = host.path.is_none() && (old_mac == mac || was_routed);
            match &host.path {
                Some(path) if !is_withdrawn => host.was_local = path.vteps().is_empty(),
                _ => host.withdrawn_at = Some(now),
            }
            let cause = match is_withdrawn && host.path.is_some() {
                true => Reason::NoRoute,
                false => Reason::PathChanged,
            };
            self.solicitations.cancel(id);
            for (_, monitor) in host.monitors.clone() {
                self.follow(monitor, old_path.as_ref(), cause, now);
            }
        } else if is_routed != was_routed {
            self.update_verdicts(id, now);
        }
        self.solicit_soon(id, now);
    }

    /// A probe timed out, or another MAC was advertised. If only ARP gave the MAC, the address may
    /// have a new owner.
    pub(super) fn mark_mac_stale(&mut self, id: HostId, now: Time) {
        let host = &mut self.hosts[id];
        if host.needs_discovery() {
            host.mac_is_stale = true;
            self.solicit_soon(id, now);
        }
    }

    fn needs_soliciting(&self, host: &BackendAddress) -> bool {
        let lacks_mac = !host.is_routed && (host.path.is_none() || host.mac_is_stale);
        lacks_mac && self.ready.contains(&host.vni)
    }

    fn solicit_soon(&mut self, id: HostId, now: Time) {
        let host = &self.hosts[id];
        if self.needs_soliciting(host) {
            self.solicitations.request(id, host.vni, now);
        }
    }

    /// It is the host's turn: ask if there is still cause.
    pub(super) fn solicit(&mut self, id: HostId, now: Time) {
        if !self.needs_soliciting(&self.hosts[id]) {
            return self.solicitations.pause(id, now);
        }
        let BackendAddress { vni, ip, .. } = self.hosts[id];
        self.command(ProberCommand::Resolve(vni, ip));
        let host = &mut self.hosts[id];
        let failed = self.solicitations.ask(id, now) && host.path.is_none() && !self.suspect;
        (host.mac_is_stale, host.awaits_answer) = (false, true);
        if failed && !host.lost {
            host.lost = true;
            self.update_verdicts(id, now);
        }
    }

    fn update_verdicts(&mut self, id: HostId, now: Time) {
        for (_, monitor) in self.hosts[id].monitors.clone() {
            self.update_verdict(monitor, now);
        }
    }
}

//! From a backend's address to its path: Type-2 routes, the config, then ARP and neighbour discovery.

use std::net::IpAddr;
use std::time::Duration;

use smallvec::SmallVec;

use super::{Fabric, HealthTable, HostId, MonitorId, Order};
use crate::message::{NeighbourAdvert, ProberCommand};
use crate::{Location, Mac, Path, Time, Vni};

/// The wait after the first question. It doubles with each one, `MAX_DOUBLINGS` times. It is below
/// the second of RFC 4861 7.2.2 on purpose, so that one lost frame does not delay a first verdict.
const FIRST_WAIT: Duration = Duration::from_millis(200);
const MAX_DOUBLINGS: u8 = 5;
/// Resolution has failed when this many questions have had their wait: 3 s.
const PATIENCE: u8 = 4;
/// A new MAC replans every monitor of the address, so hearsay changes it no more often than this.
const MAC_REST: Duration = Duration::from_secs(1);

pub struct Host {
    pub vni: Vni,
    pub ip: IpAddr,
    pub configured: Option<Mac>,
    /// The last MAC that a route or an answer gave.
    learnt: Option<Mac>,
    keeps_mac_until: Time,
    /// A Type-2 route gives its MAC now.
    routed: bool,
    pub mac: Option<Mac>,
    pub location: Option<Location>,
    /// It has no path, and that is a verdict: its route was withdrawn, or resolution failed.
    pub lost: bool,
    /// It has a path, but the MAC may be out of date.
    doubted: bool,
    asked: u8,
    awaits_answer: bool,
    /// Sorted by the port that they probe.
    pub monitors: SmallVec<[(u16, MonitorId); 2]>,
}

impl Host {
    pub fn path(&self) -> Option<Path> {
        Some(Path {
            mac: self.mac?,
            location: self.location.clone()?,
        })
    }

    pub fn monitors_of(&self, port: u16) -> impl Iterator<Item = MonitorId> {
        let first = self.monitors.partition_point(|entry| entry.0 < port);
        let rest = self.monitors[first..].iter();
        rest.map_while(move |entry| (entry.0 == port).then_some(entry.1))
    }
}

impl HealthTable {
    pub fn neighbour_changed(&mut self, vni: Vni, ip: IpAddr, fabric: &impl Fabric, now: Time) {
        if let Some(id) = self.find_host(vni, ip) {
            self.resolve(id, fabric, now);
        }
    }

    pub fn mac_changed(&mut self, vni: Vni, mac: Mac, fabric: &impl Fabric, now: Time) {
        let with_mac = self
            .hosts_by_mac
            .range((vni, mac, 0)..=(vni, mac, HostId::MAX));
        for id in with_mac.map(|entry| entry.2).collect::<SmallVec<[_; 4]>>() {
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

    /// Takes an answer of ARP or neighbour discovery. A route overrules it.
    pub fn heard(&mut self, news: NeighbourAdvert, fabric: &impl Fabric, now: Time) {
        let Some(id) = self.find_host(news.vni, news.ip) else {
            return;
        };
        let host = &mut self.hosts[id as usize];
        if host.learnt.is_some_and(|known| known != news.mac) {
            if !(news.overrides || host.awaits_answer) {
                return;
            }
            if now < host.keeps_mac_until {
                return self.doubt(id, now);
            }
            host.keeps_mac_until = now + MAC_REST;
        }
        (host.learnt, host.doubted, host.awaits_answer) = (Some(news.mac), false, false);
        self.resolve(id, fabric, now);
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
            let host = &mut self.hosts[id as usize];
            (host.lost, host.asked) = (false, 0);
            self.questions.cancel(id);
            self.ask_soon(id, now);
            self.judge_host(id, now);
        }
    }

    fn find_host(&self, vni: Vni, ip: IpAddr) -> Option<HostId> {
        self.hosts_by_ip.get(&vni)?.get(&ip).copied()
    }

    pub(super) fn hosts_of(&self, vni: Vni) -> Vec<HostId> {
        let hosts = self.hosts_by_ip.get(&vni).into_iter();
        let mut hosts: Vec<_> = hosts.flat_map(|hosts| hosts.values().copied()).collect();
        hosts.sort_unstable();
        hosts
    }

    /// The host with this address, made if need be, with the MAC that the config now gives it.
    pub(super) fn host(
        &mut self,
        (vni, ip): (Vni, IpAddr),
        configured: Option<Mac>,
        fabric: &impl Fabric,
        now: Time,
    ) -> HostId {
        if let Some(id) = self.find_host(vni, ip) {
            return id;
        }
        let id = self.hosts.insert(Host {
            vni,
            ip,
            configured,
            learnt: None,
            keeps_mac_until: Time::ZERO,
            routed: false,
            mac: None,
            location: None,
            lost: false,
            doubted: false,
            asked: 0,
            awaits_answer: false,
            monitors: SmallVec::new(),
        }) as HostId;
        self.hosts_by_ip.entry(vni).or_default().insert(ip, id);
        self.resolve(id, fabric, now);
        id
    }

    pub(super) fn remove_host(&mut self, id: HostId) {
        let host = self.hosts.remove(id as usize);
        self.questions.cancel(id);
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
        let host = &mut self.hosts[id as usize];
        let routed = fabric.neighbour(host.vni, host.ip);
        let mac = routed.or(host.configured).or(host.learnt);
        let location = mac.and_then(|mac| fabric.locate(host.vni, mac));
        if self.suspect && location.is_none() && host.location.is_some() {
            return;
        }
        host.doubted |= host.routed && routed.is_none();
        host.routed = routed.is_some();
        host.learnt = routed.or(host.learnt);

        let (old_mac, old_path) = (host.mac, host.path());
        (host.mac, host.location) = (mac, location);
        if old_mac != mac {
            if let Some(old_mac) = old_mac {
                self.hosts_by_mac.remove(&(host.vni, old_mac, id));
            }
            self.hosts_by_mac.extend(mac.map(|mac| (host.vni, mac, id)));
        }
        if host.path() != old_path {
            // A new MAC whose own route has yet to come is no withdrawal.
            host.lost = host.location.is_none() && old_mac == mac;
            host.asked = 0;
            self.questions.cancel(id);
            for (_, monitor) in host.monitors.clone() {
                self.follow(monitor, old_path.as_ref(), now);
            }
        }
        self.ask_soon(id, now);
    }

    /// A probe timed out, or another MAC spoke up. If only ARP vouches for the MAC, the address may
    /// have a new owner.
    pub(super) fn doubt(&mut self, id: HostId, now: Time) {
        let host = &mut self.hosts[id as usize];
        if !host.routed && host.configured.is_none() {
            host.doubted = true;
            self.ask_soon(id, now);
        }
    }

    fn needs_asking(&self, host: &Host) -> bool {
        (host.location.is_none() || host.doubted) && self.ready.contains(&host.vni)
    }

    fn ask_soon(&mut self, id: HostId, now: Time) {
        if self.questions.get(id).is_none() && self.needs_asking(&self.hosts[id as usize]) {
            self.questions.set(id, now);
        }
    }

    /// The host's timer has run out: ask again if there is still cause, and wait longer.
    pub(super) fn question(&mut self, id: HostId, now: Time) {
        let needed = self.needs_asking(&self.hosts[id as usize]);
        let host = &mut self.hosts[id as usize];
        if !needed {
            return;
        }
        self.question_limit.take(now);
        self.orders
            .push(Order::ProberCommand(ProberCommand::Resolve(
                host.vni, host.ip,
            )));
        let wait = FIRST_WAIT * (1 << host.asked.min(MAX_DOUBLINGS));
        self.questions
            .set(id, (now + wait).rounded_up(Duration::from_millis(10)));
        let failed = host.location.is_none() && host.asked >= PATIENCE && !self.suspect;
        host.asked = host.asked.saturating_add(1);
        (host.doubted, host.awaits_answer) = (false, true);
        if failed && !host.lost {
            host.lost = true;
            self.judge_host(id, now);
        }
    }

    fn judge_host(&mut self, id: HostId, now: Time) {
        for (_, monitor) in self.hosts[id as usize].monitors.clone() {
            self.judge(monitor, now);
        }
    }
}

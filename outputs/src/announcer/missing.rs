//! What the host lacks for clients to reach an announced address, in either mode.

use std::net::SocketAddr;
use std::time::Duration;

use evpulse_engine::vip::{VipId, VipOrder, VipReport};
use evpulse_engine::{Family, Protocol, Time};
use evpulse_netlink::Listeners;

use super::Balancers;
use super::sites::Site;
use crate::sysctl;

/// The kernel tells of no change to these, so they are read this often.
const READ_INTERVAL: Duration = Duration::from_secs(2);
const ACCEPT_FROM_VRFS: &str = "net.ipv4.tcp_l3mdev_accept";

#[derive(Default)]
pub struct HostFacts {
    read: Option<(Time, Balancers)>,
    /// The families that nftables would have to forward, and the host does not.
    unforwarded: Vec<Family>,
    /// `None` unless HAProxy alone takes the connections, and the kernel lists its sockets.
    listeners: Option<Listeners>,
    accepts_from_vrfs: bool,
}

impl HostFacts {
    pub fn refresh(&mut self, balancers: Balancers, now: Time) {
        if (self.read).is_some_and(|it| it.1 == balancers && now.since(it.0) < READ_INTERVAL) {
            return;
        }
        let is_off =
            |&it: &Family| balancers.nftables && sysctl::read(sysctl::forwarding(it)) == Some(0);
        let accepts_here = balancers.haproxy && !balancers.nftables;
        *self = Self {
            read: Some((now, balancers)),
            unforwarded: Family::BOTH.into_iter().filter(is_off).collect(),
            listeners: accepts_here.then(Listeners::read).and_then(Result::ok),
            accepts_from_vrfs: sysctl::read(ACCEPT_FROM_VRFS) == Some(1),
        };
    }

    /// Adds a sentence for each thing to put right. One port without a listener, as while a pool is rolled
    /// out, does not impair an address whose other ports are served.
    pub fn add_faults(&self, id: &VipId, order: &VipOrder, site: &Site, report: &mut VipReport) {
        let (mut faults, family) = (Vec::from_iter(site.fault.clone()), Family::of(id.address));
        if self.unforwarded.contains(&family) {
            let setting = sysctl::forwarding(family);
            faults.push(format!(
                "this host does not forward {family}; set {setting} to 1"
            ));
        }
        let ports = order.ports.iter().filter(|it| it.0 == Protocol::Tcp);
        let frontends = ports.map(|it| SocketAddr::new(id.address, it.1));
        let unaccepted =
            Vec::from_iter(frontends.clone().filter_map(|it| self.unaccepted(it, site)));
        let accepts_none = !unaccepted.is_empty() && unaccepted.len() == frontends.count();
        report.is_impaired |= !faults.is_empty() || accepts_none;
        report.missing.extend(faults.into_iter().chain(unaccepted));
    }

    fn unaccepted(&self, frontend: SocketAddr, site: &Site) -> Option<String> {
        let devices = Vec::from_iter(self.listeners.as_ref()?.on(frontend));
        if devices.is_empty() {
            return Some(format!(
                "nothing listens on {frontend}; give HAProxy `bind {frontend} transparent`"
            ));
        }
        let vrf = site.domain.vrf.as_ref()?;
        // A socket that is bound to a device is taken to be bound to the right one.
        let is_outside = !self.accepts_from_vrfs && devices.iter().all(Option::is_none);
        is_outside.then(|| {
            format!(
                "what listens on {frontend} is not in VRF {0}; add `interface {0}` to HAProxy's `bind`",
                vrf.name
            )
        })
    }
}

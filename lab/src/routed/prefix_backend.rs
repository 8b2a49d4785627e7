//! A backend behind a Type-5 route: a namespace with a routed link to each host that announces it.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};

use super::plan::{L3VNI, Prefix, type5_ip, type5_prefix};
use super::vrf::Vrf;
use crate::listener::Service;
use crate::lock;
use crate::netns::Netns;
use crate::plan::{self, Family};

/// The backend's own address in its prefix.
const ID: u8 = 10;

/// A handle to the backend 198.19.N.10, which has the prefixes [`type5_prefix`] to itself.
#[derive(Clone)]
pub struct PrefixBackend(Arc<Inner>);

struct Inner {
    vrf: Vrf,
    netns: Netns,
    service: Arc<Service>,
    number: u8,
    /// The hosts that it has a link to.
    cabled: Mutex<BTreeSet<u8>>,
    /// The hosts that announce its prefixes, oldest first.
    announcers: Mutex<Vec<u8>>,
}

impl PrefixBackend {
    pub(crate) fn new(vrf: &Vrf, number: u8) -> Result<Self> {
        let name = match vrf.l3vni() {
            L3VNI => format!("p{number}"),
            l3vni => format!("p{number}-{l3vni}"),
        };
        let backend = Self(Arc::new(Inner {
            vrf: vrf.clone(),
            netns: vrf.fabric.claim.add_netns(&name)?,
            service: Service::new(&name),
            number,
            cabled: Mutex::default(),
            announcers: Mutex::default(),
        }));
        for family in Family::BOTH {
            let own = Prefix::host(backend.ip(family));
            (backend.netns()).ip(&plan::add_address(own.network, own.length, "lo"))?;
        }
        Ok(backend)
    }

    /// What it answers to each request: `p1`, or `p1-5001` in the L3VNI 5001.
    pub fn name(&self) -> &str {
        self.0.netns.role()
    }

    pub fn netns(&self) -> &Netns {
        &self.0.netns
    }

    pub fn prefix(&self, family: Family) -> Prefix {
        type5_prefix(family, self.0.number)
    }

    pub fn ip(&self, family: Family) -> IpAddr {
        type5_ip(family, self.0.number, ID)
    }

    pub fn address(&self, family: Family, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip(family), port)
    }

    /// The interface by which a host reaches it.
    pub fn host_port(&self) -> String {
        self.name().to_owned()
    }

    pub fn listen(&self, address: SocketAddr) -> Result<()> {
        self.0.service.listen(self.netns(), address)
    }

    /// Stops a listener, so that new connections are refused. Established ones live on.
    pub fn stop(&self, address: SocketAddr) -> Result<()> {
        self.0.service.stop(address)
    }

    /// Answers each datagram to `address` with its name.
    pub fn listen_udp(&self, address: SocketAddr) -> Result<()> {
        self.0.service.listen_udp(self.netns(), address)
    }

    /// Closes a UDP port, so that datagrams to it are refused.
    pub fn stop_udp(&self, address: SocketAddr) -> Result<()> {
        self.0.service.stop_udp(address)
    }

    /// Has one more host announce its prefixes, and waits until the other hosts use that one too.
    pub fn announce(&self, host: u8) -> Result<()> {
        ensure!(
            !self.announcers().contains(&host),
            "hv{host} announces {} already",
            self.name()
        );
        if lock(&self.0.cabled).insert(host) {
            self.cable(host)?;
        }
        if self.announcers().is_empty() {
            self.reply_through(host)?;
        }
        lock(&self.0.announcers).push(host);
        self.route("replace", host)?;
        self.advertise(host, true)
    }

    /// Has a host withdraw its prefixes, and waits until the other hosts have followed.
    pub fn withdraw(&self, host: u8) -> Result<()> {
        ensure!(
            self.announcers().contains(&host),
            "hv{host} does not announce {}",
            self.name()
        );
        lock(&self.0.announcers).retain(|&other| other != host);
        if let Some(&next) = self.announcers().first() {
            self.reply_through(next)?;
        }
        self.advertise(host, false)?;
        self.route("delete", host)?;
        self.wait_routes(None)
    }

    /// Makes `host` the only one to announce it. There is a route at every moment.
    pub fn move_to(&self, host: u8) -> Result<()> {
        if !self.announcers().contains(&host) {
            self.announce(host)?;
        }
        let mut others = self.announcers().into_iter().filter(|&it| it != host);
        others.try_for_each(|other| self.withdraw(other))
    }

    /// Whether a host drops all that it should forward to the backend, while its route stays.
    pub fn black_hole(&self, host: u8, on: bool) -> Result<()> {
        let (table, port) = (format!("inet black-hole-{}", self.name()), self.host_port());
        let chain = format!("type filter hook postrouting priority 0; oifname \"{port}\" drop;");
        let script = match on {
            true => format!("table {table} {{ chain out {{ {chain} }}; }}"),
            false => format!("delete table {table}"),
        };
        self.host_netns(host).nft(&script).map(drop)
    }

    /// Sends all its packets through this host, wherever a request came from. At first, and after
    /// each withdrawal, that is the host that has announced it for longest.
    pub fn reply_through(&self, host: u8) -> Result<()> {
        let route = |family| {
            let [gateway, _] = self.link_ips(family, host);
            format!("route replace default via {gateway} dev eth{host}\n")
        };
        self.netns().ip(&Family::BOTH.map(route).concat()).map(drop)
    }

    pub(crate) fn close_sockets(&self) {
        self.0.service.close_sockets();
    }

    fn announcers(&self) -> Vec<u8> {
        lock(&self.0.announcers).clone()
    }

    fn host_netns(&self, host: u8) -> &Netns {
        self.0.vrf.fabric.host(host).netns()
    }

    /// The host's end, and the backend's.
    fn link_ips(&self, family: Family, host: u8) -> [IpAddr; 2] {
        plan::client_ips(family, u16::from_be_bytes([host, self.0.number]))
    }

    fn cable(&self, number: u8) -> Result<()> {
        let (fabric, port) = (&self.0.vrf.fabric, self.host_port());
        let (host, mtu) = (fabric.host(number), fabric.options.tenant_mtu());
        let interface = format!("eth{number}");
        let master = (self.0.vrf.device()).map_or(String::new(), |vrf| format!("master {vrf}"));
        host.netns().ip(&format!(
            "link add {port} up mtu {mtu} {master} type veth peer name {interface} mtu {mtu} netns {}",
            self.netns().name()
        ))?;
        host.router().wait_interface(&port)?;
        let (mut near, mut far) = (String::new(), format!("link set {interface} up\n"));
        for family in Family::BOTH {
            let [gateway, own] = self.link_ips(family, number);
            near += &plan::add_link_address(gateway, &port);
            far += &plan::add_link_address(own, &interface);
        }
        self.netns().ip(&far)?;
        host.netns().ip(&near)?;
        if !fabric.options.backend_offload {
            (self.netns()).tool(&format!("ethtool -K {interface} tx off"), "")?;
        }
        Ok(())
    }

    /// Changes a host's own route to the backend.
    fn route(&self, verb: &str, host: u8) -> Result<()> {
        let (port, table) = (self.host_port(), self.0.vrf.table());
        let line = |family| {
            let (prefix, [_, own]) = (self.prefix(family), self.link_ips(family, host));
            format!("route {verb} {prefix} via {own} dev {port} table {table} proto boot\n")
        };
        let script = Family::BOTH.map(line).concat();
        self.host_netns(host).ip(&script).map(drop)
    }

    fn advertise(&self, host: u8, on: bool) -> Result<()> {
        for family in Family::BOTH {
            self.0.vrf.advertise(host, self.prefix(family), on)?;
        }
        self.wait_routes(Some(host))
    }

    /// Waits until the hosts, apart from `except`, route its prefixes to those that announce them.
    fn wait_routes(&self, except: Option<u8>) -> Result<()> {
        let (vrf, via) = (&self.0.vrf, self.announcers());
        let wait = |family| vrf.wait_route_except(self.prefix(family), &via, except);
        Family::BOTH.into_iter().try_for_each(wait)
    }
}

//! Backends: each a namespace with its own TCP stack, plugged into a tenant's bridge.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};

use crate::fabric::Fabric;
use crate::host::Host;
use crate::listener::Service;
use crate::lock;
use crate::netns::Netns;
use crate::plan::{self, Family, Mac, VNI};
use crate::routed::{L3VNI, Prefix, Subnet};
use crate::wait::{WAIT_TIMEOUT, wait_for, wait_until};

/// IEEE 802's EtherType for local experiments, which no stack acts on.
const EXPERIMENTAL_ETHERTYPE: [u8; 2] = [0x88, 0xb5];
const MIN_FRAME_LENGTH: usize = 60;

/// Linux reports its IPv6 multicast groups unasked, so the fabric would learn a silent backend.
const DROP_MLD_REPORTS: &str = "table ip6 silent {
    chain output {
        type filter hook output priority 0
        icmpv6 type { mld-listener-report, mld2-listener-report } drop
    }
}";

/// Chooses how a backend starts; see [`Lab::backend`](crate::Lab::backend).
#[must_use]
pub struct BackendBuilder<'a> {
    fabric: &'a Arc<Fabric>,
    /// The lab's backends, which this one joins.
    started: &'a Mutex<Vec<Backend>>,
    host: u8,
    id: u8,
    vni: u32,
    subnet: Option<Subnet>,
    name: Option<String>,
    mac: Mac,
    ports: Vec<u16>,
    silent: bool,
}

impl<'a> BackendBuilder<'a> {
    pub(crate) fn new(
        fabric: &'a Arc<Fabric>,
        started: &'a Mutex<Vec<Backend>>,
        host: u8,
        id: u8,
    ) -> Self {
        let mac = plan::backend_mac(id);
        Self {
            fabric,
            started,
            host,
            id,
            vni: VNI,
            subnet: None,
            name: None,
            mac,
            ports: vec![80],
            silent: false,
        }
    }

    /// Puts it into another tenant than [`VNI`].
    pub fn tenant(mut self, vni: u32) -> Self {
        self.vni = vni;
        self
    }

    /// Puts it into a subnet of a routed lab, with default routes through the gateway.
    pub fn subnet(mut self, subnet: &Subnet) -> Self {
        self.vni = subnet.vni();
        self.subnet = Some(subnet.clone());
        self
    }

    /// Its name, unique in the lab. Default: `b11` for backend 11, or `b11-10200` in VNI 10200.
    /// In every subnet of the first VRF it is `b11`.
    pub fn name(mut self, name: &str) -> Self {
        self.name = Some(name.to_owned());
        self
    }

    /// Default: [`plan::backend_mac`].
    pub fn mac(mut self, mac: Mac) -> Self {
        self.mac = mac;
        self
    }

    /// The ports it listens on, in both families. Default: 80.
    pub fn ports(mut self, ports: &[u16]) -> Self {
        self.ports = ports.to_vec();
        self
    }

    /// It sends no frame until it receives one, so the fabric has no route for it.
    pub fn silent(mut self) -> Self {
        self.silent = true;
        self
    }

    /// Starts it and, unless it is silent, waits until every host has its routes.
    pub fn start(self) -> Result<Backend> {
        let in_first_vrf = (self.subnet.as_ref()).is_some_and(|it| it.vrf().l3vni() == L3VNI);
        let name = self.name.unwrap_or_else(|| match self.vni {
            vni if vni == VNI || in_first_vrf => format!("b{}", self.id),
            vni => format!("b{}-{vni}", self.id),
        });
        let attachment = Attachment::new(self.host, 0, self.mac);
        let backend = Backend(Arc::new(Inner {
            fabric: Arc::clone(self.fabric),
            netns: self.fabric.claim.add_netns(&name)?,
            service: Service::new(&name),
            id: self.id,
            vni: self.vni,
            subnet: self.subnet,
            attachment: Mutex::new(attachment.clone()),
        }));
        lock(self.started).push(backend.clone());
        if self.silent {
            backend.netns().nft(DROP_MLD_REPORTS)?;
        }
        backend.plug_in(&attachment)?;
        for port in self.ports {
            for family in Family::BOTH {
                backend.listen(backend.address(family, port))?;
            }
        }
        if !self.silent {
            backend.announce()?;
        }
        Ok(backend)
    }
}

/// A handle to a backend. Backend `id` has the addresses [`plan::backend_ip`], or
/// [`Subnet::ip`] in a subnet.
#[derive(Clone)]
pub struct Backend(Arc<Inner>);

struct Inner {
    fabric: Arc<Fabric>,
    netns: Netns,
    service: Arc<Service>,
    id: u8,
    vni: u32,
    subnet: Option<Subnet>,
    attachment: Mutex<Attachment>,
}

/// How a backend is plugged in at present.
#[derive(Clone)]
struct Attachment {
    host: u8,
    moves: u32,
    host_port: String,
    mac: Mac,
}

impl Attachment {
    fn new(host: u8, moves: u32, mac: Mac) -> Self {
        static PORTS: AtomicU32 = AtomicU32::new(0);
        let host_port = format!("vm{}", PORTS.fetch_add(1, Ordering::Relaxed));
        Self {
            host,
            moves,
            host_port,
            mac,
        }
    }

    fn interface(&self) -> String {
        format!("eth{}", self.moves)
    }
}

impl Backend {
    /// What it answers to each request.
    pub fn name(&self) -> &str {
        self.0.netns.role()
    }

    pub fn netns(&self) -> &Netns {
        &self.0.netns
    }

    pub fn host(&self) -> &Host {
        self.0.fabric.host(self.attachment().host)
    }

    pub fn mac(&self) -> Mac {
        self.attachment().mac
    }

    pub fn ip(&self, family: Family) -> IpAddr {
        match &self.0.subnet {
            Some(subnet) => subnet.ip(family, self.0.id),
            None => plan::backend_ip(family, self.0.id),
        }
    }

    pub fn address(&self, family: Family, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip(family), port)
    }

    /// Its own interface: `eth0`, then `eth1` after a move, and so on.
    pub fn interface(&self) -> String {
        self.attachment().interface()
    }

    /// Its port on the host's bridge.
    pub fn host_port(&self) -> String {
        self.attachment().host_port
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

    /// How many connections its listeners have accepted.
    pub fn accepted(&self) -> usize {
        self.0.service.accepted()
    }

    /// Drops all that arrives for a TCP port, in both families.
    pub fn filter(&self, port: u16) -> Result<()> {
        self.netns().nft(&format!(
            "table inet port{port} {{
                chain input {{ type filter hook input priority 0; tcp dport {port} drop; }}
            }}"
        ))?;
        Ok(())
    }

    pub fn unfilter(&self, port: u16) -> Result<()> {
        self.netns().nft(&format!("delete table inet port{port}"))?;
        Ok(())
    }

    /// Makes its host advertise its MAC and addresses, and waits until the other living hosts
    /// have installed them.
    pub fn announce(&self) -> Result<()> {
        let (home, mac, vni) = (self.host(), self.mac(), self.0.vni);
        let ips = Family::BOTH.map(|family| self.ip(family));

        // The bridge learns the MAC from a frame. The addresses are entered as a cloud would.
        let mut frame = [&[0xff; 6], &mac.0, &EXPERIMENTAL_ETHERTYPE[..]].concat();
        frame.resize(MIN_FRAME_LENGTH, 0);
        let wire = self.netns().wire(&self.interface())?;
        wait_for(
            &format!("{} to learn {mac}", home.name()),
            WAIT_TIMEOUT,
            || {
                wire.send(&frame)?;
                let rows = home
                    .netns()
                    .bridge(&format!("fdb show dev {}", self.host_port()))?;
                ensure!(rows.contains(&format!("{mac} ")), "the port has {rows}");
                Ok(())
            },
        )?;
        let bridge = home.bridge(vni);
        // On a busy machine the kernel removes entries that are not permanent, and their routes.
        let neighbour =
            |ip| format!("neighbour replace {ip} lladdr {mac} dev {bridge} nud permanent\n");
        home.netns().ip(&ips.map(neighbour).concat())?;

        let fabric = &self.0.fabric;
        if home.is_dead() {
            return Ok(());
        }
        if let Some(subnet) = &self.0.subnet {
            for ip in ips {
                subnet
                    .vrf()
                    .wait_route(Prefix::host(ip), &[home.number()])?;
            }
        }
        let reachable = |host: &&Host| {
            host.number() != home.number() && !host.is_dead() && self.is_bridged_on(host)
        };
        fabric.hosts.iter().filter(reachable).try_for_each(|host| {
            wait_for(
                &format!("{} to learn {}", host.name(), self.name()),
                WAIT_TIMEOUT,
                || {
                    let vteps = host.vteps_of(vni, mac)?;
                    ensure!(vteps == [home.vtep()], "it sends {mac} to {vteps:?}");
                    for ip in ips
                        .into_iter()
                        .filter(|_| fabric.options.routing.advertises_ips())
                    {
                        ensure!(
                            host.has_neighbour(vni, ip, mac)?,
                            "it has no neighbour {ip} at {mac}"
                        );
                    }
                    Ok(())
                },
            )
        })
    }

    /// Migrates it, with its listeners and connections. The new route replaces the old one with
    /// no withdrawal in between, if [`moves_without_a_gap`](crate::Routing::moves_without_a_gap).
    pub fn move_to(&self, host: u8) -> Result<()> {
        let old = self.attachment();
        let new = Attachment::new(host, old.moves + 1, old.mac);
        // The old port stays for now, and a last frame on it must not pull the MAC back.
        let stop_learning = format!(
            "link set dev {} learning off flood off mcast_flood off",
            old.host_port
        );
        self.host().netns().bridge(&stop_learning)?;
        if !self.0.fabric.options.routing.moves_without_a_gap() {
            self.withdraw()?;
        }
        self.netns()
            .ip(&format!("address flush dev {}", old.interface()))?;
        self.plug_in(&new)?;
        *lock(&self.0.attachment) = new;
        self.announce()?;
        self.netns()
            .ip(&format!("link delete {}", old.interface()))?;
        Ok(())
    }

    /// Gives it another MAC without advertising it; [`announce`](Self::announce) does that.
    pub fn set_mac(&self, mac: Mac) -> Result<()> {
        self.netns()
            .ip(&format!("link set {} address {mac}", self.interface()))?;
        lock(&self.0.attachment).mac = mac;
        Ok(())
    }

    /// Unplugs it for good, so that its host withdraws its routes.
    pub fn remove(&self) -> Result<()> {
        let host = self.host();
        let bridge = host.bridge(self.0.vni);
        let forget = |family| {
            format!(
                "neighbour flush to {} dev {bridge} nud all\n",
                self.ip(family)
            )
        };
        let forget = Family::BOTH.map(forget).concat();
        host.netns()
            .ip(&format!("link delete {}\n{forget}", self.host_port()))?;
        self.close_sockets();
        Ok(())
    }

    pub(crate) fn close_sockets(&self) {
        self.0.service.close_sockets();
    }

    /// Makes its host forget its MAC, and waits until the others have too.
    fn withdraw(&self) -> Result<()> {
        let (port, mac) = (self.host_port(), self.mac());
        self.host()
            .netns()
            .ip(&format!("link set {port} nomaster"))?;
        self.0.fabric.hosts.iter().try_for_each(|host| {
            wait_until(
                &format!("{} to forget {mac}", host.name()),
                WAIT_TIMEOUT,
                || Ok(host.is_dead() || host.vteps_of(self.0.vni, mac)?.is_empty()),
            )
        })
    }

    fn is_bridged_on(&self, host: &Host) -> bool {
        (self.0.subnet.as_ref()).is_none_or(|subnet| subnet.is_on(host.number()))
    }

    fn attachment(&self) -> Attachment {
        lock(&self.0.attachment).clone()
    }

    fn plug_in(&self, attachment: &Attachment) -> Result<()> {
        let Attachment { host_port, mac, .. } = attachment;
        let (host, interface) = (self.0.fabric.host(attachment.host), attachment.interface());
        let options = &self.0.fabric.options;
        let mtu = options.tenant_mtu();
        ensure!(
            self.is_bridged_on(host),
            "{} does not have the subnet of {}",
            host.name(),
            self.name()
        );
        let address = |family| plan::add_tenant_address(self.ip(family), &interface);
        let addresses = match &self.0.subnet {
            Some(subnet) => subnet.configure_station(self.0.id, &interface),
            None => Family::BOTH.map(address).concat(),
        };
        self.netns().ip(&format!(
            "link add {interface} up address {mac} mtu {mtu} type veth peer name {host_port} mtu {mtu} netns {}\n{addresses}",
            host.netns().name(),
        ))?;
        if !options.backend_offload {
            self.netns()
                .tool(&format!("ethtool -K {interface} tx off"), "")?;
        }
        host.attach(host_port, self.0.vni)
    }
}

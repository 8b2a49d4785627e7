//! A balancer with L3VNIs, whose routes and neighbours the test writes itself.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Instant;

use anyhow::{Result, ensure};
use evpulse_engine::Protocol;
use evpulse_lab::{Family, Lab, Netns, WAIT_TIMEOUT, plan, wait_until};
use evpulse_outputs::{Output, Progress};
use rustix::net::{self, AddressFamily, SocketType, sockopt};

use crate::rig::*;

/// Addresses in each of [`Family::BOTH`]. Every tenant has the same.
pub type Ips = [&'static str; 2];

pub const GATEWAY: Ips = ["198.18.1.1", "2001:db8:101::1"];
pub const NEAR_CLIENT: Ips = ["198.18.1.50", "2001:db8:101::50"];
pub const FAR_CLIENT: Ips = ["198.18.0.50", "2001:db8:100::50"];
/// One is in the subnet of the balancer's SVI, and one in none.
pub const SNAT_INSIDE: Ips = ["198.18.1.241", "2001:db8:101::241"];
pub const SNAT_OUTSIDE: Ips = ["198.18.99.241", "2001:db8:199::241"];

pub fn ip(ips: Ips, family: Family) -> IpAddr {
    ips[family as usize].parse().expect("an address")
}

pub fn both(ips: Ips) -> Vec<IpAddr> {
    Family::BOTH.map(|family| ip(ips, family)).into()
}

pub fn kinds() -> impl Iterator<Item = (Protocol, Family)> {
    let families = |protocol| Family::BOTH.map(|family| (protocol, family));
    [Protocol::Tcp, Protocol::Udp]
        .into_iter()
        .flat_map(families)
}

pub struct RoutedRig {
    pub host: Netns,
    pub balancer: Balancer,
    pub sides: Vec<Side>,
    pub config: Config,
    _lab: Lab,
}

/// Tenant N has the SVI `brN`, and the L3VNI's SVI `l3brN`, both perhaps in `vrfN`.
pub struct Side {
    /// A station on the SVI.
    pub near: Netns,
    /// Another VTEP, which has backend 11 and a client.
    pub far: Netns,
    listeners: Listeners,
}

/// Those of port 80 in each of [`Family::BOTH`].
pub type Listeners = Vec<(TcpListener, UdpSocket)>;

pub fn listen(netns: &Netns, ips: [IpAddr; 2]) -> Result<Listeners> {
    let listen = |ip| {
        let sockets = (TcpListener::bind((ip, 80))?, UdpSocket::bind((ip, 80))?);
        sockopt::set_socket_timeout(&sockets.0, sockopt::Timeout::Recv, Some(WAIT_TIMEOUT))?;
        sockets.1.set_read_timeout(Some(WAIT_TIMEOUT))?;
        Ok(sockets)
    };
    netns.enter(|| ips.map(listen).into_iter().collect())
}

impl RoutedRig {
    /// One tenant, in the main table.
    pub fn new() -> Result<Self> {
        Self::build(1, false)
    }

    /// Two tenants, each in a VRF. The main table has no default route.
    pub fn with_vrfs() -> Result<Self> {
        Self::build(2, true)
    }

    fn build(tenants: u8, has_vrfs: bool) -> Result<Self> {
        let lab = Lab::simulated_builder().hosts(1).build()?;
        let host = lab.add_netns("balancer")?;
        host.sysctl(&[("ipv4/ip_forward", "1"), ("ipv6/conf/all/forwarding", "1")])?;
        host.disable_bridge_netfilter()?;
        host.ip("link add underlay up type bridge\naddress add 192.0.2.1/24 dev underlay")?;
        let (mut config, mut sides) = (web(), Vec::new());
        let (tenant, pool) = (config.tenants.remove(0), config.pools.remove(0));
        for n in 0..tenants {
            sides.push(Side::new(&lab, &host, n, has_vrfs)?);
            let mut tenant = tenant.clone();
            tenant.name = format!("tenant{n}").into();
            tenant.vni = (100 + u32::from(n)).try_into()?;
            tenant.l3vni = Some((500 + u32::from(n)).try_into()?);
            tenant.snat = both(SNAT_OUTSIDE);
            for protocol in [Protocol::Tcp, Protocol::Udp] {
                let mut pool = pool.clone();
                pool.name = format!("{protocol}{n}").into();
                (pool.tenant, pool.protocol) = (tenant.name.clone(), protocol);
                config.pools.push(pool);
            }
            config.tenants.push(tenant);
        }
        Ok(Self {
            balancer: Balancer::new(),
            host,
            sides,
            config,
            _lab: lab,
        })
    }

    pub fn reconcile(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.host.enter(|| self.balancer.reconcile(snapshot))
    }

    /// Has every pool serve backend 11.
    pub fn serve(&mut self) -> Result<()> {
        self.reconcile(&serving(&self.config, &[(11, 1)]))
    }

    pub fn warnings(&mut self) -> Result<String> {
        self.host.enter(|| self.balancer.finish())?;
        Ok(self.balancer.warnings())
    }

    /// The addresses and host routes that the host has for `ips`, one a line.
    pub fn rows(&self, ips: Ips) -> Result<Vec<String>> {
        let listing = self
            .host
            .run("ip -oneline address; ip route show table all proto 229 type unicast")?;
        let has_one = |line: &&str| line.split([' ', '/']).any(|word| ips.contains(&word));
        Ok(listing.lines().filter(has_one).map(Into::into).collect())
    }

    pub fn wait_rows(&self, ips: Ips, count: usize) -> Result<()> {
        wait_until("the snat rows", WAIT_TIMEOUT, || {
            Ok(self.rows(ips)?.len() == count)
        })
    }

    /// Runs the output until its error has `text`, or with `None` until it has no error.
    pub fn wait_error(&mut self, text: Option<&str>) -> Result<()> {
        let balancer = &mut self.balancer;
        self.host.enter(|| {
            wait_until("the output's error", WAIT_TIMEOUT, || {
                Ok(match (balancer.step(), text) {
                    (Err(error), Some(text)) => error.to_string().contains(text),
                    (Ok(Progress::Done), None) => true,
                    _ => false,
                })
            })
        })
    }

    /// Serves the config until the output's error has `text`.
    pub fn serve_with_error(&mut self, text: &str) -> Result<()> {
        self.balancer.set(&serving(&self.config, &[(11, 1)]));
        self.wait_error(Some(text))
    }

    /// Like [`Self::serve`], with `check` after each of the output's steps.
    pub fn serve_checking(&mut self, check: impl Fn(&Self) -> Result<()>) -> Result<()> {
        self.balancer.set(&serving(&self.config, &[(11, 1)]));
        // `wait_until` would take a failed check as a reason to try again.
        let start = Instant::now();
        loop {
            let progress = self.host.enter(|| self.balancer.step())?;
            check(self)?;
            if progress == Progress::Done {
                return Ok(());
            }
            ensure!(start.elapsed() < WAIT_TIMEOUT, "the output does not finish");
            std::thread::sleep(self.balancer.output.next_call().unwrap_or_default());
        }
    }

    /// Fails unless every kind of connection from the near client reaches the backend from `ips`.
    pub fn comes_from(&self, ips: Ips) -> Result<()> {
        for (protocol, family) in kinds() {
            let side = &self.sides[0];
            let flow = side.accept(side.near_client(protocol, family, 0)?)?;
            assert_eq!(flow.source.ip(), ip(ips, family), "{protocol}");
        }
        Ok(())
    }
}

impl Side {
    fn new(lab: &Lab, host: &Netns, n: u8, in_vrf: bool) -> Result<Self> {
        let near = lab.add_netns(&format!("near{n}"))?;
        let far = lab.add_netns(&format!("far{n}"))?;
        let (vtep, vxlan) = (format!("192.0.2.1{n}"), "dstport 4789 nolearning");
        let (near_mac, far_mac) = ("02:00:00:00:00:01", "02:00:00:00:00:02");
        let (vrf, master, table) = match in_vrf {
            true => (
                format!("link add vrf{n} up type vrf table 10{n}"),
                format!("master vrf{n}"),
                format!("table 10{n}"),
            ),
            false => Default::default(),
        };
        let ([gateway4, gateway6], [near4, near6]) = (GATEWAY, NEAR_CLIENT);
        host.ip(&format!(
            "{vrf}
             link add br{n} up {master} type bridge
             link add l3br{n} up address {near_mac} {master} type bridge
             link add vx{n} up master br{n} type vxlan id 10{n} {vxlan}
             link add l3vx{n} up master l3br{n} type vxlan id 50{n} remote {vtep} {vxlan}
             link add near{n} up master br{n} type veth peer name eth0 netns {}
             link add far{n} up master underlay type veth peer name eth0 netns {}
             address add {gateway4}/24 dev br{n}
             address add {gateway6}/64 dev br{n} nodad
             address add fe80::1/64 dev br{n} nodad
             neighbour add {vtep} dev l3br{n} lladdr {far_mac}
             neighbour add fe80::2 dev l3br{n} lladdr {far_mac}
             route add 198.18.0.0/24 via {vtep} dev l3br{n} onlink {table}
             route add 2001:db8:100::/64 via fe80::2 dev l3br{n} {table}",
            near.name(),
            far.name()
        ))?;
        near.ip(&format!(
            "link set eth0 up
             address add {near4}/24 dev eth0
             address add {near6}/64 dev eth0 nodad
             route add default via {gateway4}
             route add default via {gateway6}"
        ))?;
        let backends = Family::BOTH.map(|family| plan::backend_ip(family, 11));
        let ([backend4, backend6], [far4, far6]) = (backends, FAR_CLIENT);
        far.ip(&format!(
            "link set eth0 up
             address add {vtep}/24 dev eth0
             link add vx up address {far_mac} type vxlan id 50{n} remote 192.0.2.1 {vxlan}
             address add {backend4} dev vx
             address add {backend6} dev vx nodad
             address add {far4} dev vx
             address add {far6} dev vx nodad
             neighbour add 192.0.2.1 dev vx lladdr {near_mac}
             neighbour add fe80::1 dev vx lladdr {near_mac}
             route add default via 192.0.2.1 dev vx onlink
             route add default via fe80::1 dev vx"
        ))?;
        let listeners = listen(&far, backends)?;
        Ok(Self {
            near,
            far,
            listeners,
        })
    }

    pub fn near_client(&self, protocol: Protocol, family: Family, port: u16) -> Result<Attempt> {
        let source = (ip(NEAR_CLIENT, family), port).into();
        Attempt::begin(&self.near, protocol, source, None)
    }

    pub fn far_client(&self, protocol: Protocol, family: Family, port: u16) -> Result<Attempt> {
        let source = (ip(FAR_CLIENT, family), port).into();
        Attempt::begin(&self.far, protocol, source, None)
    }

    /// Waits for the attempt at this side's backend, and answers it.
    pub fn accept(&self, attempt: Attempt) -> Result<Flow> {
        attempt.accept_at(&self.listeners)
    }
}

/// A client's socket that has sent one byte to frontend 1. A UDP one reads and writes alike.
pub struct Attempt {
    socket: TcpStream,
    protocol: Protocol,
    family: Family,
}

impl Attempt {
    /// Binding to a VRF is what `ip vrf exec` does to each socket.
    pub fn begin(
        netns: &Netns,
        protocol: Protocol,
        source: SocketAddr,
        vrf: Option<&str>,
    ) -> Result<Self> {
        let (family, domain) = match source.is_ipv4() {
            true => (Family::V4, AddressFamily::INET),
            false => (Family::V6, AddressFamily::INET6),
        };
        let kind = match protocol {
            Protocol::Tcp => SocketType::STREAM,
            Protocol::Udp => SocketType::DGRAM,
        };
        let socket = netns.enter(|| Ok(net::socket(domain, kind, None)?))?;
        for direction in [sockopt::Timeout::Send, sockopt::Timeout::Recv] {
            sockopt::set_socket_timeout(&socket, direction, Some(WAIT_TIMEOUT))?;
        }
        if let Some(vrf) = vrf {
            let option = nix::sys::socket::sockopt::BindToDevice;
            nix::sys::socket::setsockopt(&socket, option, &vrf.into())?;
        }
        net::bind(&socket, &source)?;
        net::connect(&socket, &frontend(family, 1)).map_err(io::Error::from)?;
        let mut socket = TcpStream::from(socket);
        match socket.write_all(b"?") {
            // That is what a sender is told when its own host's rules drop a datagram.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied && vrf.is_some() => {}
            written => written?,
        }
        Ok(Self {
            socket,
            protocol,
            family,
        })
    }

    /// Waits for it at one of `listeners`, and answers it.
    pub fn accept_at(self, listeners: &Listeners) -> Result<Flow> {
        let (tcp, udp) = &listeners[self.family as usize];
        let (server, source) = match self.protocol {
            Protocol::Tcp => tcp.accept().map(|(it, from)| (Server::Tcp(it), from))?,
            Protocol::Udp => (Server::Udp(udp.try_clone()?), udp.peek_from(&mut [0])?.1),
        };
        let mut flow = Flow {
            client: self.socket,
            server,
            source,
        };
        flow.answer()?;
        Ok(flow)
    }
}

pub fn is_refused(attempt: Result<Attempt>) -> Result<()> {
    refused(attempt.and_then(|mut it| {
        it.socket.read_exact(&mut [0])?;
        Ok("a backend".into())
    }))
}

enum Server {
    Tcp(TcpStream),
    Udp(UdpSocket),
}

/// Both ends of a balanced connection.
pub struct Flow {
    client: TcpStream,
    server: Server,
    /// Where the backend last saw it come from.
    pub source: SocketAddr,
}

impl Flow {
    /// Sends a byte each way.
    pub fn exchange(&mut self) -> Result<()> {
        self.client.write_all(b"?")?;
        self.answer()
    }

    fn answer(&mut self) -> Result<()> {
        let mut byte = [0];
        match &mut self.server {
            Server::Tcp(stream) => {
                stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
                stream.read_exact(&mut byte)?;
                stream.write_all(b"!")?;
            }
            Server::Udp(socket) => {
                self.source = socket.recv_from(&mut byte)?.1;
                socket.send_to(b"!", self.source)?;
            }
        }
        self.client.read_exact(&mut byte)?;
        ensure!(byte == *b"!");
        Ok(())
    }
}

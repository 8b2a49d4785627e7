//! Thousands of backends, each with its own MAC, address, listener and BGP routes.
//!
//! Those on one host share a TCP stack, since thousands of namespaces would take minutes to make.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use aya::maps::{Array, MapData};
use aya::programs::xdp::XdpLinkId;
use aya::programs::{Xdp, XdpMode};
use rustix::event::epoll;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{CHECKER, bpf};
use crate::plan::{self, Family, Mac, SOURCE_IPS, SOURCE_MAC, VNI};
use crate::{Lab, Netns, WAIT_TIMEOUT, lock, wait_for};

pub const OPEN_PORT: u16 = 80;
pub const CLOSED_PORT: u16 = 81;
pub const SILENT_PORT: u16 = 82;
/// The hosts that have backends.
pub const BACKEND_HOSTS: [u8; 3] = [2, 3, 4];
/// How many addresses `NETWORK`/18 has.
pub const MAX_BACKENDS: u32 = 1 << 14;

/// The start of the /18 that has every backend's address.
pub const NETWORK: Ipv4Addr = Ipv4Addr::new(198, 18, 64, 0);
const STACK_MAC: Mac = Mac([2, 0xfa, 0, 0, 0, 0]);
/// The port of a host's bridge that its backends are behind.
pub const PORT: &str = "backends";

/// A backend, by its number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct BackendId(pub u32);

impl BackendId {
    pub fn ip(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(NETWORK.to_bits() + self.0)
    }

    pub fn address(self, port: u16) -> SocketAddr {
        (self.ip(), port).into()
    }

    pub fn mac(self) -> Mac {
        let mut mac = STACK_MAC;
        mac.0[4..].copy_from_slice(&self.ip().octets()[2..]);
        mac
    }

    pub fn host(self) -> u8 {
        BACKEND_HOSTS[self.0 as usize % BACKEND_HOSTS.len()]
    }

    /// Has its host withdraw its routes, until the next [`Backends::advertise`].
    pub fn withdraw(self, lab: &Lab) -> Result<()> {
        let netns = lab.host(self.host()).netns();
        netns.bridge(&self.fdb("delete")).map(drop)
    }

    fn fdb(self, verb: &str) -> String {
        format!("fdb {verb} {} dev {PORT} master static\n", self.mac())
    }
}

/// What the backends have seen.
#[derive(Clone, Copy)]
pub struct Counts {
    pub syns: u64,
    /// SYN-ACKs and RSTs that they sent.
    pub answers: u64,
}

pub struct Backends {
    size: u32,
    /// The namespace with the TCP stack of each of [`BACKEND_HOSTS`].
    pub stacks: Vec<Netns>,
    programs: Ebpf,
    responder: Option<XdpLinkId>,
    refused_port: Mutex<Array<MapData, u32>>,
    /// The thread that serves them ends when they are gone.
    _listeners: Arc<[TcpListener]>,
}

impl Backends {
    pub fn start(lab: &Lab, size: u32) -> Result<Self> {
        let maximum = getrlimit(Resource::Nofile).maximum;
        let current = maximum;
        setrlimit(Resource::Nofile, Rlimit { current, maximum })?;
        let mut programs = bpf::compile(include_str!("backends.c"), &lab.dir().join("backends.o"))?;
        for name in ["arrive", "leave", "respond"] {
            bpf::program::<Xdp>(&mut programs, name)?.load()?;
        }

        let (mut listeners, mut stacks) = (Vec::new(), Vec::new());
        for host_number in BACKEND_HOSTS {
            let (host, stack) = (lab.host(host_number), add_stack(lab, host_number)?);
            attach(&mut programs, "arrive", &stack, "eth0")?;
            attach(&mut programs, "leave", host.netns(), PORT)?;
            let ids = || {
                (0..size)
                    .map(BackendId)
                    .filter(|id| id.host() == host_number)
            };
            stack.enter(|| {
                for id in ids() {
                    listeners.push(TcpListener::bind(id.address(OPEN_PORT))?);
                }
                Ok(())
            })?;
            // Permanent entries do not count against the machine's limit on neighbours.
            let neighbour = |id: BackendId| {
                let (ip, mac, bridge) = (id.ip(), id.mac(), host.bridge(VNI));
                format!("neighbour add {ip} lladdr {mac} dev {bridge} nud permanent\n")
            };
            (host.netns()).ip(&ids().map(neighbour).collect::<String>())?;
            stacks.push(stack);
        }
        let refused_port = programs.take_map("refused_port").context("no such map")?;
        let backends = Self {
            size,
            refused_port: Mutex::new(refused_port.try_into()?),
            stacks,
            programs,
            responder: None,
            _listeners: serve(listeners)?,
        };
        backends.advertise(lab)?;
        Ok(backends)
    }

    pub fn ids(&self) -> impl Iterator<Item = BackendId> + use<> {
        (0..self.size).map(BackendId)
    }

    /// `count` targets: every backend at `port`, then every backend at the next port, and so on.
    pub fn targets(&self, count: u32, port: u16) -> Vec<SocketAddr> {
        let target =
            |index| BackendId(index % self.size).address(port + (index / self.size) as u16);
        (0..count).map(target).collect()
    }

    /// Has the hosts advertise every backend, and waits until the checking host has the routes.
    pub fn advertise(&self, lab: &Lab) -> Result<()> {
        for host_number in BACKEND_HOSTS {
            let ids = self.ids().filter(|id| id.host() == host_number);
            let script: String = ids.map(|id| id.fdb("replace")).collect();
            lab.host(host_number).netns().bridge(&script)?;
        }
        let checker = lab.host(CHECKER);
        let prefix = &STACK_MAC.to_string()[..12];
        wait_for("the backends' routes", 3 * WAIT_TIMEOUT, || {
            let show = format!("neighbour show dev {} nud noarp", checker.bridge(VNI));
            let ips = checker.netns().ip(&show)?.matches(prefix).count();
            ensure!(ips == self.size as usize, "{ips} have come");
            Ok(())
        })
    }

    /// Puts the XDP responder, on the spine, in the place of all listeners, or takes it away.
    pub fn use_responder(&mut self, lab: &Lab, on: bool) -> Result<()> {
        if let Some(link) = self.responder.take() {
            bpf::program::<Xdp>(&mut self.programs, "respond")?.detach(link)?;
        }
        if on {
            let port = &lab.host(CHECKER).uplinks()[0].spine_port;
            self.responder = Some(attach(&mut self.programs, "respond", lab.spine(), port)?);
        }
        Ok(())
    }

    /// Has the responder refuse one port of every backend, or none.
    pub fn refuse_port(&self, port: Option<u16>) -> Result<()> {
        let port = u32::from(port.unwrap_or(0));
        Ok(lock(&self.refused_port).set(0, port, 0)?)
    }

    pub fn counts(&self) -> Result<Counts> {
        let total =
            |index| bpf::read::<u64>(&self.programs, "counts", index).map(|all| all.iter().sum());
        Ok(Counts {
            syns: total(0)?,
            answers: total(1)?,
        })
    }
}

/// Makes a namespace that takes all the backends' addresses for its own, behind a host's bridge.
fn add_stack(lab: &Lab, host_number: u8) -> Result<Netns> {
    let (host, stack) = (
        lab.host(host_number),
        lab.add_netns(&format!("backends{host_number}"))?,
    );
    let (tenant, length) = plan::tenant_network(Family::V4);
    let mtu = lab.fabric.options.tenant_mtu();
    // It speaks no ARP, which would give its own MAC away.
    stack.ip(&format!(
        "link add eth0 up address {STACK_MAC} mtu {mtu} type veth peer name {PORT} mtu {mtu} netns {}
         route add local {NETWORK}/18 dev lo
         route add {tenant}/{length} dev eth0
         neighbour add {} lladdr {SOURCE_MAC} dev eth0
         neighbour add {} lladdr {} dev eth0",
        host.netns().name(),
        SOURCE_IPS[0],
        plan::svi_ip(Family::V4, CHECKER),
        plan::bridge_mac(CHECKER, VNI),
    ))?;
    stack.tool("ethtool -K eth0 tx off", "")?;
    host.attach(PORT, VNI)?;
    // A reply must not bring back a route that has been withdrawn.
    (host.netns()).bridge(&format!("link set dev {PORT} learning off"))?;
    Ok(stack)
}

/// Generic XDP runs after RPS has moved the frame to the backends' core.
pub fn attach(
    programs: &mut Ebpf,
    name: &str,
    netns: &Netns,
    interface: &str,
) -> Result<XdpLinkId> {
    let program = bpf::program::<Xdp>(programs, name)?;
    netns.enter(|| Ok(program.attach(interface, XdpMode::Skb)?))
}

/// Accepts and closes whatever connects, on one thread.
fn serve(listeners: Vec<TcpListener>) -> Result<Arc<[TcpListener]>> {
    let ready = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    for (index, listener) in (0..).zip(&listeners) {
        listener.set_nonblocking(true)?;
        let index = epoll::EventData::new_u64(index);
        epoll::add(&ready, listener, index, epoll::EventFlags::IN)?;
    }
    let listeners: Arc<[_]> = listeners.into();
    let weak = Arc::downgrade(&listeners);
    let timeout = std::time::Duration::from_secs(1).try_into()?;
    std::thread::spawn(move || {
        let mut events = Vec::with_capacity(256);
        while let Some(listeners) = weak.upgrade() {
            let room = rustix::buffer::spare_capacity(&mut events);
            // An interrupted wait has no events.
            let _ = epoll::wait(&ready, room, Some(&timeout));
            for event in events.drain(..) {
                drop(listeners[event.data.u64() as usize].accept());
            }
        }
    });
    Ok(listeners)
}

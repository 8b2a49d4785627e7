//! The descriptors that the probe thread reads and writes.

use std::collections::btree_map::{BTreeMap, Entry};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use evpulse_ebpf::{Capture, Intake, Socket};
use evpulse_engine::prober::{CapturedFrame, Egress, Wire};
use evpulse_engine::{Source, Vni};
use tokio::runtime::Handle;

use super::conntrack::ConntrackTable;
use super::ports::{Port, Ports};

/// An AF_XDP socket.
pub struct NicQueue {
    pub nic: u32,
    pub socket: Box<Socket>,
    pub frames: u32,
    /// It has been given frames since the last flush.
    used: bool,
}

impl NicQueue {
    pub fn new(nic: u32, socket: Box<Socket>, frames: u32) -> Self {
        let used = false;
        Self {
            nic,
            socket,
            frames,
            used,
        }
    }
}

pub struct Devices {
    pub ports: Ports,
    /// Each NIC's first queue is the one that sends.
    pub queues: Vec<NicQueue>,
    pub intake: Option<Intake>,
    /// UDP sockets, by the address that they are bound to.
    tunnels: BTreeMap<IpAddr, UdpSocket>,
    /// A frame was lost since the last flush.
    lost: bool,
    conntrack: ConntrackTable,
    capture: Option<Capture>,
    runtime: Handle,
}

impl Devices {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            ports: Ports::new()?,
            queues: Vec::new(),
            intake: None,
            tunnels: BTreeMap::new(),
            lost: false,
            conntrack: ConntrackTable::default(),
            capture: None,
            runtime: Handle::current(),
        })
    }

    pub fn close_port(&mut self, vni: Vni) {
        if let Some(port) = self.ports.remove(vni) {
            self.close_later(port);
        }
    }

    pub fn close_nic(&mut self, nic: u32) {
        let queues: Vec<_> = self
            .queues
            .extract_if(.., |queue| queue.nic == nic)
            .collect();
        self.close_later(queues);
    }

    /// Closing a tap or a socket waits for the kernel's network lock, which probes must not.
    fn close_later(&self, descriptors: impl Send + 'static) {
        self.runtime.spawn_blocking(move || drop(descriptors));
    }

    /// How much of a receive ring one tenant may fill: half of the smallest.
    pub fn ring_share(&self) -> u32 {
        let halves = self.queues.iter().map(|queue| queue.frames / 2);
        halves.min().unwrap_or(0)
    }

    /// Sends the frames queued on ports and sockets; false if any did not leave.
    pub fn flush(&mut self) -> bool {
        self.lost |= !self.ports.flush();
        // A NIC that is down keeps its last frames, which is no fault of later batches.
        for queue in self.queues.iter_mut().filter(|queue| queue.used) {
            queue.used = false;
            self.lost |= queue.socket.flush().is_err();
        }
        !std::mem::take(&mut self.lost)
    }

    fn send_on_nic(&mut self, nic: u32, frame: &[u8]) -> bool {
        let Some(queue) = self.queues.iter_mut().find(|queue| queue.nic == nic) else {
            return false;
        };
        let write = |buffer: &mut [u8]| {
            buffer[..frame.len()].copy_from_slice(frame);
            frame.len()
        };
        queue.used = true;
        queue.socket.push(write) || {
            self.lost |= queue.socket.flush().is_err();
            queue.socket.push(write)
        }
    }

    fn send_by_udp(
        &mut self,
        from: Option<IpAddr>,
        to: SocketAddr,
        payload: &[u8],
    ) -> io::Result<()> {
        let from = from.unwrap_or(match to {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        });
        let socket = match self.tunnels.entry(from) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let socket = UdpSocket::bind((from, 0))?;
                socket.set_nonblocking(true)?;
                // Nothing is ever read from it.
                rustix::net::sockopt::set_socket_recv_buffer_size(&socket, 0)?;
                place.insert(socket)
            }
        };
        socket.send_to(payload, to).map(drop)
    }
}

impl Wire for Devices {
    fn send(&mut self, egress: Egress, frame: &[u8]) -> bool {
        match egress {
            Egress::Port(vni) => self.ports.send(vni, frame),
            Egress::Nic(nic) => self.send_on_nic(nic, frame),
            Egress::Tunnel { from, to } => match self.send_by_udp(from, to, frame) {
                Ok(()) => true,
                // The underlay has no way to that VTEP, which is no fault of this host's.
                Err(error) => matches!(
                    error.kind(),
                    io::ErrorKind::NetworkUnreachable | io::ErrorKind::HostUnreachable
                ),
            },
        }
    }

    fn longest_frame(&self, nic: u32) -> usize {
        let queue = self.queues.iter().find(|queue| queue.nic == nic);
        queue.map_or(0, |queue| queue.socket.frame_len())
    }

    fn stream_losses(&mut self, vni: Vni) -> u64 {
        (self.intake.as_ref()).map_or(0, |intake| intake.data_rate_limited(vni))
    }

    fn conntrack_is_full(&mut self) -> bool {
        self.conntrack.is_full()
    }

    fn conntrack_entries(&mut self, vni: Vni) -> Option<u64> {
        self.ports.write_queued();
        let mut has_rps = || self.ports.get_mut(vni).is_some_and(Port::has_rps);
        (self.conntrack.entries()).filter(|&count| count == 0 || !has_rps())
    }

    fn is_forbidden(&mut self, tunnel: Egress) -> bool {
        let Egress::Tunnel { from, to } = tunnel else {
            return false;
        };
        let sent = self.send_by_udp(from, to, &[]);
        sent.is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
    }

    fn start_capture(&mut self, source: &Source, backend: IpAddr) -> bool {
        let capture = Capture::start(source, backend);
        self.capture = capture.inspect_err(|error| tracing::debug!("{error}")).ok();
        self.capture.is_some()
    }

    fn end_capture(&mut self) -> Vec<CapturedFrame> {
        let capture = self.capture.take();
        let frames = capture.as_ref().map(Capture::frames);
        self.close_later(capture);
        frames.unwrap_or_default()
    }
}

//! The client's side of one TCP connection, by smoltcp.
//!
//! smoltcp sees nothing of the real network. Every connection has the same made-up IPv4 addresses and
//! ports, and a socket set of its own, so that no packet is compared with other connections' sockets.
//! The prober has sent the real SYN, so smoltcp's is dropped, and its sequence numbers are shifted to
//! follow from the real one.

use std::net::Ipv4Addr;
use std::time::Duration;

use evpulse_engine::Time;
use evpulse_engine::stream::MAX_SEGMENT_SIZE;
use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::phy::{ChecksumCapabilities, Device, DeviceCapabilities, Medium, RxToken, TxToken};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{
    HardwareAddress, IPV4_HEADER_LEN, IpCidr, IpProtocol, Ipv4Packet, Ipv4Repr, TCP_HEADER_LEN,
    TcpPacket, TcpSeqNumber,
};

const OWN: (Ipv4Addr, u16) = (Ipv4Addr::new(192, 0, 2, 1), 1);
const PEER: (Ipv4Addr, u16) = (Ipv4Addr::new(192, 0, 2, 2), 2);
/// What arrives is passed on at once, so this is only the window.
const RECEIVE_BUFFER: usize = 4 * MAX_SEGMENT_SIZE as usize;
const SEND_BUFFER: usize = MAX_SEGMENT_SIZE as usize;
const MAX_SPARE_SOCKETS: usize = 256;
/// smoltcp retransmits no sooner than this by its own clock, as RFC 6298 2.4 advises.
const LEAST_RETRANSMISSION_TIMEOUT: Duration = Duration::from_secs(1);

/// What all connections share.
pub struct Stack {
    interface: Interface,
    buffers: Buffers,
    /// Those of connections that have ended. New buffers would have to be cleared, all of their length.
    spare_sockets: Vec<(SocketSet<'static>, SocketHandle)>,
}

#[derive(Default)]
struct Buffers {
    /// An IP packet for smoltcp, or nothing.
    received: Vec<u8>,
    sent: Vec<u8>,
}

/// What smoltcp takes for a network device, for the length of one call.
struct Link<'a, F> {
    buffers: &'a mut Buffers,
    has_packet: bool,
    send: F,
}

struct Received<'a>(&'a [u8]);

struct Sending<'a, F>(&'a mut Vec<u8>, &'a mut F);

impl<F: FnMut(TcpPacket<&mut [u8]>)> Device for Link<'_, F> {
    type RxToken<'a>
        = Received<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Sending<'a, F>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Received<'_>, Sending<'_, F>)> {
        let Buffers { received, sent } = self.buffers;
        let tokens = (Received(received), Sending(sent, &mut self.send));
        std::mem::take(&mut self.has_packet).then_some(tokens)
    }

    fn transmit(&mut self, _: Instant) -> Option<Sending<'_, F>> {
        Some(Sending(&mut self.buffers.sent, &mut self.send))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit =
            IPV4_HEADER_LEN + TCP_HEADER_LEN + usize::from(MAX_SEGMENT_SIZE);
        // The prober has the real addresses, so it checks and fills in the checksums.
        capabilities.checksum = ChecksumCapabilities::ignored();
        capabilities
    }
}

impl RxToken for Received<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl<S: FnMut(TcpPacket<&mut [u8]>)> TxToken for Sending<'_, S> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        let Self(packet, send) = self;
        packet.resize(length, 0);
        let written = write(packet);
        send(TcpPacket::new_unchecked(&mut packet[IPV4_HEADER_LEN..]));
        written
    }
}

impl Buffers {
    fn link<F: FnMut(TcpPacket<&mut [u8]>)>(&mut self, send: F) -> Link<'_, F> {
        Link {
            buffers: self,
            has_packet: false,
            send,
        }
    }
}

impl Default for Stack {
    fn default() -> Self {
        let mut buffers = Buffers::default();
        let config = Config::new(HardwareAddress::Ip);
        let mut interface = Interface::new(config, &mut buffers.link(|_| {}), Instant::ZERO);
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(OWN.0.into(), 24)]));
        Self {
            interface,
            buffers,
            spare_sockets: Vec::new(),
        }
    }
}

fn new_socket() -> (SocketSet<'static>, SocketHandle) {
    let [receive, send] = [RECEIVE_BUFFER, SEND_BUFFER].map(|it| SocketBuffer::new(vec![0; it]));
    let mut socket = Socket::new(receive, send);
    // All that has come for a connection is read before anything is sent, so waiting gains nothing.
    socket.set_ack_delay(None);
    socket.set_nagle_enabled(false);
    let mut sockets = SocketSet::new(Vec::with_capacity(1));
    let handle = sockets.add(socket);
    (sockets, handle)
}

/// What has ended the backend's side of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerEnd {
    Closed,
    Reset,
}

pub struct TcpClient {
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    /// Added to smoltcp's sequence numbers to give the real ones.
    shift: i32,
    opened: Time,
    /// How many times faster than the real one its clock runs.
    speed: u32,
    peer_end: Option<PeerEnd>,
}

impl TcpClient {
    /// A connection whose SYN had the sequence number `syn`, and which is to be given the SYN-ACK next.
    /// A check is over long before smoltcp would retransmit, so its clock runs as much faster as
    /// makes that happen after `retransmit_after`.
    pub fn new(stack: &mut Stack, syn: u32, retransmit_after: Duration, now: Time) -> Self {
        let (mut sockets, handle) = stack.spare_sockets.pop().unwrap_or_else(new_socket);
        let socket = sockets.get_mut::<Socket>(handle);
        socket.abort();
        (socket.connect(stack.interface.context(), PEER, OWN))
            .expect("the socket is closed, and its addresses are constants");
        let mut shift = 0;
        let mut link =
            (stack.buffers).link(|own| shift = syn.cast_signed().wrapping_sub(own.seq_number().0));
        (stack.interface).poll_egress(Instant::ZERO, &mut link, &mut sockets);
        Self {
            sockets,
            handle,
            shift,
            opened: now,
            speed: LEAST_RETRANSMISSION_TIMEOUT.div_duration_f32(retransmit_after) as u32,
            peer_end: None,
        }
    }

    fn socket(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    fn clock(&self, now: Time) -> Instant {
        Instant::ZERO + (now.since(self.opened) * self.speed).into()
    }

    /// Takes a segment, which may draw an immediate answer for `send`.
    pub fn receive(
        &mut self,
        stack: &mut Stack,
        segment: &[u8],
        now: Time,
        send: impl FnMut(&[u8]),
    ) {
        let Ok(real) = TcpPacket::new_checked(segment) else {
            return;
        };
        let packet = &mut stack.buffers.received;
        packet.resize(IPV4_HEADER_LEN, 0);
        packet.extend_from_slice(segment);
        let header = Ipv4Repr {
            src_addr: PEER.0,
            dst_addr: OWN.0,
            next_header: IpProtocol::Tcp,
            payload_len: segment.len(),
            hop_limit: 1,
        };
        let mut packet = Ipv4Packet::new_unchecked(packet);
        header.emit(&mut packet, &ChecksumCapabilities::ignored());
        let mut shifted = TcpPacket::new_unchecked(packet.payload_mut());
        shifted.set_src_port(PEER.1);
        shifted.set_dst_port(OWN.1);
        shifted.set_ack_number(TcpSeqNumber(real.ack_number().0.wrapping_sub(self.shift)));

        let mut link = stack.buffers.link(shifting(self.shift, send));
        link.has_packet = true;
        (stack.interface).poll_ingress_single(self.clock(now), &mut link, &mut self.sockets);
        let end = match self.socket().state() {
            State::CloseWait | State::Closing | State::TimeWait => Some(PeerEnd::Closed),
            State::Closed => Some(PeerEnd::Reset),
            _ => None,
        };
        self.peer_end = self.peer_end.or(end);
    }

    /// Gives `take` the bytes that have come in order, and says whether more can follow.
    pub fn read(&mut self, mut take: impl FnMut(&[u8])) -> Option<PeerEnd> {
        let socket = self.socket();
        while socket.can_recv() && socket.recv(|bytes| (bytes.len(), take(bytes))).is_ok() {}
        self.peer_end
    }

    /// Takes what there is room for from the front of `bytes`, or all if they can never be sent.
    pub fn write(&mut self, bytes: &mut Vec<u8>) {
        if !bytes.is_empty() {
            bytes.drain(..self.socket().send_slice(bytes).unwrap_or(bytes.len()));
        }
    }

    pub fn has_unacknowledged_bytes(&mut self) -> bool {
        self.socket().send_queue() > 0
    }

    pub fn close(&mut self) {
        self.socket().close();
    }

    pub fn reset(&mut self) {
        self.socket().abort();
    }

    /// Sends what is due.
    pub fn transmit(&mut self, stack: &mut Stack, now: Time, send: impl FnMut(&[u8])) {
        let (mut link, now) = (
            stack.buffers.link(shifting(self.shift, send)),
            self.clock(now),
        );
        while stack
            .interface
            .poll_egress(now, &mut link, &mut self.sockets)
            != PollResult::None
        {}
    }

    /// When [`Self::transmit`] next has something to send again.
    pub fn next_timer(&self, stack: &mut Stack, now: Time) -> Option<Time> {
        let wait = stack.interface.poll_delay(self.clock(now), &self.sockets)?;
        Some(now + Duration::from(wait) / self.speed)
    }

    pub fn recycle(self, stack: &mut Stack) {
        if stack.spare_sockets.len() < MAX_SPARE_SOCKETS {
            stack.spare_sockets.push((self.sockets, self.handle));
        }
    }

    /// TIME-WAIT counts, since a source port rests for longer anyway.
    pub fn has_ended(&mut self) -> bool {
        !self.socket().is_open()
    }
}

/// Gives `send` each of smoltcp's segments with its real sequence number.
fn shifting(shift: i32, mut send: impl FnMut(&[u8])) -> impl FnMut(TcpPacket<&mut [u8]>) {
    move |mut segment| {
        segment.set_seq_number(TcpSeqNumber(segment.seq_number().0.wrapping_add(shift)));
        send(segment.into_inner());
    }
}

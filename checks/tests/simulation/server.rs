//! A backend with a TCP stack of its own, which checks every checksum and sequence number.

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::time::Duration;

use evpulse_engine::Time;
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{Device, DeviceCapabilities, Medium, RxToken, TxToken};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr, Ipv4Packet, TcpPacket};

/// Makes smoltcp retransmit after 200 ms, as Linux does.
const CLOCK_SPEED: u32 = 5;
pub const PORT: u16 = 80;

/// What the server does with each request.
#[derive(Clone)]
pub enum Behaviour {
    AnswerAndClose(Vec<u8>),
    AnswerAndWait(Vec<u8>),
    /// Answers a connection's first request, and resets it at the second.
    AnswerOnce(Vec<u8>),
    /// Sends this, and then these bytes after each pause, for ever.
    Repeat(Vec<u8>, Vec<u8>, Duration),
    /// Sends this as soon as a connection is made.
    Greet(Vec<u8>),
    Hang,
    Refuse,
}

#[derive(Default)]
struct Packets {
    received: VecDeque<Vec<u8>>,
    sent: Vec<Vec<u8>>,
}

struct Received(Vec<u8>);
struct Sending<'a>(&'a mut Vec<Vec<u8>>);

impl Device for Packets {
    type RxToken<'a> = Received;
    type TxToken<'a> = Sending<'a>;

    fn receive(&mut self, _: Instant) -> Option<(Received, Sending<'_>)> {
        Some((
            Received(self.received.pop_front()?),
            Sending(&mut self.sent),
        ))
    }

    fn transmit(&mut self, _: Instant) -> Option<Sending<'_>> {
        Some(Sending(&mut self.sent))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        (capabilities.medium, capabilities.max_transmission_unit) = (Medium::Ip, 1500);
        capabilities
    }
}

impl RxToken for Received {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl TxToken for Sending<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        let mut packet = vec![0; length];
        let written = write(&mut packet);
        self.0.push(packet);
        written
    }
}

#[derive(Default)]
struct Client {
    request: Vec<u8>,
    answer: Vec<u8>,
    answers: usize,
    next_repeat: Time,
    is_accepted: bool,
    has_closed: bool,
}

pub struct Server {
    pub behaviour: Behaviour,
    pub requests: Vec<Vec<u8>>,
    pub accepted: usize,
    /// Connections that the client has ended with an RST, and not with a FIN.
    pub resets: usize,
    interface: Interface,
    packets: Packets,
    sockets: SocketSet<'static>,
    clients: Vec<(SocketHandle, Client)>,
}

impl Server {
    pub fn new(ip: Ipv4Addr, behaviour: Behaviour) -> Self {
        let mut packets = Packets::default();
        let config = Config::new(HardwareAddress::Ip);
        let mut interface = Interface::new(config, &mut packets, Instant::ZERO);
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(ip.into(), 16)]));
        Self {
            behaviour,
            requests: Vec::new(),
            accepted: 0,
            resets: 0,
            interface,
            packets,
            sockets: SocketSet::new(Vec::new()),
            clients: Vec::new(),
        }
    }

    /// Those that are neither closed nor in TIME-WAIT.
    pub fn open_connections(&self) -> usize {
        self.clients.len()
    }

    /// A listening socket could take a second copy of a SYN, so there is one only for a new port.
    fn is_for_new_connection(&self, packet: &[u8]) -> bool {
        let segment = TcpPacket::new_unchecked(Ipv4Packet::new_unchecked(packet).payload());
        let mut sockets = (self.clients.iter()).map(|it| self.sockets.get::<Socket>(it.0));
        segment.syn() && sockets.all(|it| it.remote_endpoint().unwrap().port != segment.src_port())
    }

    /// Takes an IP packet, or only lets time pass, and gives the packets that it sends.
    pub fn poll(&mut self, packet: Option<&[u8]>, now: Time) -> Vec<Vec<u8>> {
        if packet.is_some_and(|it| self.is_for_new_connection(it))
            && !matches!(self.behaviour, Behaviour::Refuse)
        {
            let [receive, send] = [2048, 8192].map(|size| SocketBuffer::new(vec![0; size]));
            let mut socket = Socket::new(receive, send);
            socket.listen(PORT).unwrap();
            socket.set_nagle_enabled(false);
            (self.clients).push((self.sockets.add(socket), Client::default()));
        }
        self.packets.received.extend(packet.map(Vec::from));
        let clock = Instant::ZERO + (now.since(Time::ZERO) * CLOCK_SPEED).into();
        (self.interface).poll(clock, &mut self.packets, &mut self.sockets);
        for (handle, mut client) in std::mem::take(&mut self.clients) {
            self.serve(handle, &mut client, now);
            self.clients.push((handle, client));
        }
        (self.interface).poll(clock, &mut self.packets, &mut self.sockets);
        self.clients.retain(|&(handle, _)| {
            let socket = self.sockets.get::<Socket>(handle);
            let stays = socket.is_active();
            if !stays {
                self.sockets.remove(handle);
            }
            stays
        });
        std::mem::take(&mut self.packets.sent)
    }

    fn serve(&mut self, handle: SocketHandle, client: &mut Client, now: Time) {
        let socket = self.sockets.get_mut::<Socket>(handle);
        let state = socket.state();
        if socket.may_send() && !std::mem::replace(&mut client.is_accepted, true) {
            self.accepted += 1;
            if let Behaviour::Greet(greeting) = &self.behaviour {
                client.answer.extend(greeting);
            }
        }
        client.has_closed |= matches!(state, State::CloseWait | State::Closing | State::TimeWait);
        self.resets += usize::from(state == State::Closed && !client.has_closed);
        while socket.can_recv() {
            let take = |bytes: &mut [u8]| (bytes.len(), client.request.extend(&*bytes));
            socket.recv(take).unwrap();
        }
        if client.request.ends_with(b"\r\n\r\n") {
            self.requests.push(std::mem::take(&mut client.request));
            client.answers += 1;
            match &self.behaviour {
                Behaviour::AnswerOnce(_) if client.answers > 1 => socket.abort(),
                Behaviour::AnswerAndClose(answer)
                | Behaviour::AnswerAndWait(answer)
                | Behaviour::AnswerOnce(answer)
                | Behaviour::Repeat(answer, ..) => client.answer.extend(answer),
                Behaviour::Greet(_) | Behaviour::Hang | Behaviour::Refuse => {}
            }
        }
        let mut closes = client.has_closed;
        match &self.behaviour {
            Behaviour::AnswerAndClose(_) => closes |= client.answers > 0,
            Behaviour::Repeat(_, bytes, pause) => {
                closes = false;
                if client.answers > 0 && client.answer.is_empty() && client.next_repeat <= now {
                    client.answer.extend(bytes);
                    client.next_repeat = now + *pause;
                }
            }
            _ => {}
        }
        client
            .answer
            .drain(..socket.send_slice(&client.answer).unwrap_or(0));
        if closes && client.answer.is_empty() {
            socket.close();
        }
    }
}

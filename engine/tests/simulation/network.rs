//! The fabric: backends, the kernel's tables, and frames on their way back.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use evpulse_engine::Fabric;
use evpulse_engine::packet::{
    Discovery, Ends, Envelope, Flags, Form, Frame, Message, Outer, Quoted, TcpSegment,
};
use evpulse_engine::prober::{CapturedFrame, Egress, Wire};
use evpulse_engine::{Hop, IcmpCause, Location, Mac, RouteMatch, Source, Time, Vni};

use crate::router::L3VNI;

pub const VNI: Vni = match Vni::new(10100) {
    Ok(vni) => vni,
    Err(_) => unreachable!(),
};
pub const SOURCE: Source = Source {
    mac: Mac([2, 0x65, 0x76, 0, 0, 1]),
    ipv4: Some(Ipv4Addr::new(198, 19, 0, 250)),
    ipv6: Some(Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 0x250)),
};
pub const HOP: Hop = Hop {
    nic: 2,
    vlan: None,
    source_mac: Mac([2, 0, 0, 0, 0xaa, 1]),
    next_mac: Mac([2, 0, 0, 0, 0xaa, 2]),
};

/// Host 1 is the one that checks.
pub fn vtep(host: u8) -> IpAddr {
    Ipv4Addr::new(192, 0, 2, host).into()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listener {
    Open,
    Closed,
    Silent,
    /// A firewall answers whatever comes with an ICMP error, as far as the rate limit allows.
    Rejected,
}

pub struct Backend {
    pub address: SocketAddr,
    pub mac: Mac,
    pub hosts: Vec<u8>,
    pub listener: Listener,
    /// The length of its route, if it is in another subnet.
    pub prefix_len: Option<u8>,
    /// Whether the kernel has that route or a row for its MAC, and a neighbour entry for its address.
    pub routed: bool,
    pub announced: bool,
    pub loss: f32,
    pub duplication: f32,
    /// Replies take up to this long, so they overtake each other.
    pub delay: Duration,
    /// UDP ports that are closed although its listener is open.
    pub closed_ports: BTreeSet<u16>,
    /// It drops echo requests, whatever its listener does.
    pub ignores_echoes: bool,
    /// It sends ICMP errors this far apart, with bursts of six, as Linux does.
    pub error_spacing: Duration,
    pub errors_paid_until: Time,
    /// The share of errors that its global limit holds back.
    pub errors_lost: f32,
}

impl Backend {
    /// Even numbers are IPv4, odd ones IPv6.
    pub fn new(number: u16, host: u8) -> Self {
        let [high, low] = number.to_be_bytes();
        let ip: IpAddr = match number % 2 {
            0 => Ipv4Addr::new(198, 18, high, low).into(),
            _ => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, number).into(),
        };
        Self {
            address: SocketAddr::new(ip, 80),
            mac: Mac([2, 0, 0, 0, high, low]),
            hosts: vec![host],
            listener: Listener::Open,
            prefix_len: None,
            routed: true,
            announced: true,
            loss: 0.0,
            duplication: 0.0,
            delay: Duration::from_micros(200),
            closed_ports: BTreeSet::new(),
            ignores_echoes: false,
            error_spacing: Duration::from_secs(1),
            errors_paid_until: Time::ZERO,
            errors_lost: 0.0,
        }
    }
}

/// A frame for the prober, and the probe that it answers.
#[derive(Clone)]
pub struct Arrival {
    pub frame: Frame,
    pub at_nic: bool,
    pub answers: Option<(usize, TcpSegment)>,
}

/// This host's table, for the tests that let the prober read its size.
#[derive(Default)]
pub struct Conntrack {
    /// The places of the backends whose probes get an entry.
    pub tracked: BTreeSet<usize>,
    /// Those entries, by the backend's place and the probe's port.
    pub entries: BTreeSet<(usize, u16)>,
    pub others: u64,
    /// The share of readings before which another connection's entry is added.
    pub arrivals: f32,
}

pub struct Network {
    pub now: Time,
    pub random: fastrand::Rng,
    pub backends: Vec<Backend>,
    pub l3vni: Vni,
    /// The hosts that announce one.
    pub default_route: Option<Vec<u8>>,
    /// A host that drops every frame.
    pub black_hole: Option<u8>,
    /// A host that the kernel refuses to send datagrams to, as with a blackhole route.
    pub unroutable: Option<u8>,
    /// An uplink that drops every frame.
    pub broken_nic: Option<u32>,
    pub nics_used: BTreeSet<u32>,
    /// By time of arrival, then in the order made.
    pub arrivals: BTreeMap<(Time, u64), Arrival>,
    /// Every segment that the prober sent, with the place of its backend.
    pub sent: Vec<(Time, usize, TcpSegment)>,
    pub solicitations: usize,
    /// The ARP and neighbour discovery that the prober sent, each with its VTEP unless it went by the port.
    pub discovery: Vec<(Discovery, Option<IpAddr>)>,
    pub last_message: Option<Message>,
    pub refusals: usize,
    /// This host's bridge drops the probes to these ports.
    pub blocked_ports: BTreeSet<u16>,
    pub conntrack: Option<Conntrack>,
    pub conntrack_full: bool,
    /// It is read as full, and drops nothing.
    pub conntrack_nearly_full: bool,
    /// TCP replies pass the filter, and are lost before the monitor port.
    pub replies_miss_filter: bool,
    /// What they then come in, in place of the VNI and the MAC that lead to the source.
    pub misdirection: Option<(Vni, Mac)>,
    /// When each capture began, and the frames of the one that is running.
    pub captures: Vec<Time>,
    captured: Option<Vec<CapturedFrame>>,
    /// The way of each RST, and whether it is addressed to its backend.
    pub resets: Vec<(Egress, bool)>,
    made: u64,
}

impl Network {
    pub fn new(seed: u64, backends: Vec<Backend>) -> Self {
        Self {
            now: Time::ZERO + Duration::from_secs(100),
            random: fastrand::Rng::with_seed(seed),
            backends,
            l3vni: L3VNI,
            default_route: None,
            black_hole: None,
            unroutable: None,
            broken_nic: None,
            nics_used: BTreeSet::new(),
            arrivals: BTreeMap::new(),
            sent: Vec::new(),
            solicitations: 0,
            discovery: Vec::new(),
            last_message: None,
            refusals: 0,
            blocked_ports: BTreeSet::new(),
            conntrack: None,
            conntrack_full: false,
            conntrack_nearly_full: false,
            replies_miss_filter: false,
            misdirection: None,
            captures: Vec::new(),
            captured: None,
            resets: Vec::new(),
            made: 0,
        }
    }

    pub fn schedule(&mut self, at: Time, arrival: Arrival) {
        self.made += 1;
        self.arrivals.insert((at, self.made), arrival);
    }

    pub fn place_of(&self, ip: IpAddr) -> Option<usize> {
        let number = match ip {
            IpAddr::V4(ip) => ip.to_bits() as u16,
            IpAddr::V6(ip) => ip.to_bits() as u16,
        };
        Some(usize::from(number)).filter(|&place| place < self.backends.len())
    }

    fn track(&mut self, segment: &TcpSegment) {
        let place = self.place_of(segment.ends.to()).expect("a known backend");
        if let Some(table) = (self.conntrack.as_mut()).filter(|it| it.tracked.contains(&place)) {
            match segment.flags {
                Flags::Syn => table.entries.insert((place, segment.from_port)),
                _ => table.entries.remove(&(place, segment.from_port)),
            };
        }
    }

    /// Whether a frame from the monitor port leaves the bridge.
    fn crosses_bridge(&mut self, frame: &[u8]) -> bool {
        let dropped = match TcpSegment::parse(frame) {
            Some((it, _)) => {
                self.track(&it);
                self.conntrack_full
                    || it.to_mac == SOURCE.mac
                    || self.blocked_ports.contains(&it.to_port)
            }
            None => self.conntrack_full && Message::parse(frame).is_some(),
        };
        let sightings = [false].into_iter().chain((!dropped).then_some(true));
        if let Some(captured) = &mut self.captured {
            let bytes = frame.to_vec();
            captured.extend(sightings.map(|is_outgoing| CapturedFrame {
                bytes: bytes.clone(),
                is_outgoing,
            }));
        }
        !dropped
    }

    fn solicitation(&mut self, mac: Mac, ends: Ends) {
        self.solicitations += 1;
        let Some(place) = self.place_of(ends.to()) else {
            return;
        };
        let backend = &self.backends[place];
        if backend.routed && backend.address.ip() == ends.to() {
            let (to, ends) = (mac, ends.reversed());
            let frame = Discovery::answer(backend.mac, ends, to).frame();
            let arrival = Arrival {
                frame,
                at_nic: false,
                answers: None,
            };
            self.schedule(self.now + Duration::from_micros(300), arrival);
        }
    }

    fn message(&mut self, probe: Message) {
        self.last_message = Some(probe);
        let place = self.place_of(probe.ends.to()).expect("a known backend");
        let backend = &self.backends[place];
        let closed =
            backend.listener == Listener::Closed || backend.closed_ports.contains(&probe.to_port);
        let rejected = backend.listener == Listener::Rejected;
        let form = match probe.form {
            _ if backend.listener == Listener::Silent => return,
            _ if backend.loss > 0.0 && self.random.f32() < backend.loss => return,
            Form::EchoRequest if backend.ignores_echoes => return,
            Form::EchoRequest if rejected => {
                Form::error(Quoted::EchoRequest, IcmpCause::Prohibited)
            }
            Form::EchoRequest => Form::EchoReply,
            Form::Datagram if rejected => Form::error(Quoted::Datagram, IcmpCause::Prohibited),
            Form::Datagram if closed => Form::PORT_UNREACHABLE,
            Form::Datagram => return,
            other => panic!("the prober sent {other:?}"),
        };
        self.send_icmp(place, probe.reply(form));
    }

    fn send_icmp(&mut self, place: usize, message: Message) {
        let backend = &mut self.backends[place];
        if let Form::Error(_) = message.form {
            if self.random.f32() < backend.errors_lost
                || backend.errors_paid_until > self.now + backend.error_spacing * 5
            {
                return;
            }
            backend.errors_paid_until =
                backend.errors_paid_until.max(self.now) + backend.error_spacing;
            self.refusals += 1;
        }
        let delay = Duration::from_micros(20) + backend.delay.mul_f32(self.random.f32());
        let host = backend.hosts[0];
        let arrival = self.returned(place, message.frame(), host);
        self.schedule(self.now + delay, arrival);
    }

    /// `via` is the VTEP that direct mode chose; otherwise the bridge follows the route.
    fn segment(&mut self, probe: TcpSegment, via: Option<IpAddr>) {
        let place = self.place_of(probe.ends.to()).expect("a known backend");
        self.sent.push((self.now, place, probe));
        let backend = &self.backends[place];
        let mut hosts = backend.hosts.iter().copied();
        let host = hosts.find(|&host| via.is_none_or(|via| via == vtep(host)));
        let Some(host) = host.filter(|&host| Some(host) != self.black_hole) else {
            return;
        };
        let flags = match backend.listener {
            Listener::Rejected => {
                return self.send_icmp(place, Message::rejecting(&probe, IcmpCause::Prohibited));
            }
            _ if probe.flags != Flags::Syn || probe.to_mac != backend.mac => return,
            _ if self.random.f32() < backend.loss => return,
            Listener::Open => Flags::SynAck,
            Listener::Closed => Flags::RstAck,
            Listener::Silent => return,
        };
        let reply = probe.reply(flags, self.random.u32(..));
        let arrival = Arrival {
            answers: Some((place, reply)),
            ..self.returned(place, reply.frame(), host)
        };
        if self.replies_miss_filter {
            let arrival = self.misdirection.map_or(arrival, |(vni, to_mac)| {
                carried_in(vni, TcpSegment { to_mac, ..reply }.frame(), host)
            });
            let (bytes, is_outgoing) = (arrival.frame.to_vec(), false);
            if let Some(captured) = &mut self.captured {
                captured.push(CapturedFrame { bytes, is_outgoing });
            }
            return;
        }
        let (copies, delay) = (
            1 + u32::from(self.random.f32() < backend.duplication),
            backend.delay,
        );
        for _ in 0..copies {
            let delay = Duration::from_micros(20) + delay.mul_f32(self.random.f32());
            self.schedule(self.now + delay, arrival.clone());
        }
    }
}

/// A reply as it comes from `host`.
pub fn arrival(place: usize, reply: TcpSegment, host: u8) -> Arrival {
    Arrival {
        answers: Some((place, reply)),
        ..carried(reply.frame(), host)
    }
}

pub fn carried(frame: Frame, host: u8) -> Arrival {
    carried_in(VNI, frame, host)
}

pub fn carried_in(vni: Vni, mut frame: Frame, host: u8) -> Arrival {
    let at_nic = host != 1;
    if at_nic {
        frame.prepend_vxlan(vni);
        frame.prepend_outer(&Outer {
            hop: HOP,
            ends: Ends::new(vtep(host), vtep(1)).expect("one family"),
            udp_port: 4789,
            entropy: 7,
        });
    }
    Arrival {
        frame,
        at_nic,
        answers: None,
    }
}

impl Wire for Network {
    fn conntrack_is_full(&mut self) -> bool {
        self.conntrack_full || self.conntrack_nearly_full
    }

    fn conntrack_entries(&mut self, _: Vni) -> Option<u64> {
        let table = self.conntrack.as_mut()?;
        table.others += u64::from(self.random.f32() < table.arrivals);
        Some(table.others + table.entries.len() as u64)
    }

    fn start_capture(&mut self, _: &Source, _: IpAddr) -> bool {
        self.captures.push(self.now);
        self.captured.replace(Vec::new()).is_none()
    }

    fn end_capture(&mut self) -> Vec<CapturedFrame> {
        self.captured.take().expect("a capture")
    }

    fn send(&mut self, egress: Egress, frame: &[u8]) -> bool {
        let (tunnel, frame) = match egress {
            Egress::Port(_) => (None, frame),
            Egress::Tunnel { to, .. } if self.unroutable.map(vtep) == Some(to.ip()) => {
                return false;
            }
            Egress::Tunnel { to, .. } => {
                let vni = u32::from_be_bytes([0, frame[4], frame[5], frame[6]]);
                (Some((to.ip(), Vni::new(vni).expect("a VNI"))), &frame[8..])
            }
            Egress::Nic(nic) if Some(nic) == self.broken_nic => return true,
            Egress::Nic(nic) => {
                self.nics_used.insert(nic);
                let envelope = Envelope::parse(frame).expect("a VXLAN frame");
                (Some((envelope.to, envelope.vni)), envelope.inner)
            }
        };
        let via = tunnel.map(|(vtep, _)| vtep);
        let reset = TcpSegment::parse(frame).filter(|it| it.0.flags == Flags::Rst);
        (self.resets).extend(reset.map(|it| (egress, it.0.to_mac != SOURCE.mac)));
        if via.is_none() && !self.crosses_bridge(frame) {
            return true;
        }
        let discovery = Discovery::parse(frame);
        (self.discovery).extend(discovery.map(|it| (it, via)));
        match discovery {
            Some(Discovery::Solicitation { mac, ends }) => self.solicitation(mac, ends),
            Some(Discovery::Advertisement { .. }) => {}
            None => {
                let Some(frame) = self.routed(frame, tunnel) else {
                    return true;
                };
                match TcpSegment::parse(&frame) {
                    Some((segment, _)) => self.segment(segment, via),
                    None => self.message(Message::parse(&frame).expect("a probe").0),
                }
            }
        }
        true
    }
}

impl Fabric for Network {
    fn neighbour(&self, _: Vni, ip: IpAddr) -> Option<Mac> {
        let backend = &self.backends[self.place_of(ip)?];
        let is_bridged = backend.prefix_len.is_none();
        (is_bridged && backend.routed && backend.announced).then_some(backend.mac)
    }

    fn route(&self, _: Vni, ip: IpAddr) -> RouteMatch {
        let backend = self.place_of(ip).map(|place| &self.backends[place]);
        backend.map_or(RouteMatch::OwnVni, |backend| self.longest_match(backend))
    }

    fn locate(&self, _: Vni, mac: Mac) -> Option<Location> {
        let backend = self
            .backends
            .get(usize::from(u16::from_be_bytes([mac.0[4], mac.0[5]])))?;
        (backend.routed && backend.mac == mac).then(|| match backend.hosts[..] {
            [1] => Location::Local(5),
            _ => Location::Remote(backend.hosts.iter().map(|&host| vtep(host)).collect()),
        })
    }
}

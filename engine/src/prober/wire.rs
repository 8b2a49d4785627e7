//! Where frames go, and how a session's packets are addressed.

use std::net::{IpAddr, SocketAddr};

use super::sessions::{Probe, ProbeSession};
use super::tenant::ProberTenant;
use crate::message::{Route, TenantSettings};
use crate::packet::{Ends, Flags, Form, Frame, LongFrame, Message, Outer, Payload, TcpSegment};
use crate::{Family, Mac, Map, NextHop, Protocol, SendMode, Source, Vni};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Egress {
    /// An Ethernet frame, for the tenant's monitor port.
    Port(Vni),
    /// A finished VXLAN frame, for the NIC with this index.
    Nic(u32),
    /// The payload of a VXLAN datagram, for the kernel's UDP stack.
    Tunnel {
        from: Option<IpAddr>,
        to: SocketAddr,
    },
}

/// A frame as one of this host's interfaces received or sent it.
pub struct CapturedFrame {
    pub bytes: Vec<u8>,
    pub is_outgoing: bool,
}

/// The prober's way out, and what it can learn about that. A wire that cannot look finds no fault.
pub trait Wire {
    /// Sends or queues a frame; false if it was lost on this host.
    fn send(&mut self, egress: Egress, frame: &[u8]) -> bool;

    /// The longest frame that [`Egress::Nic`] takes. A stream's longer ones go by [`Egress::Tunnel`].
    fn longest_frame(&self, _nic: u32) -> usize {
        usize::MAX
    }

    /// A count that moves whenever the filter drops frames of the tenant's streams for want of room.
    fn stream_losses(&mut self, _vni: Vni) -> u64 {
        0
    }

    fn conntrack_is_full(&mut self) -> bool {
        false
    }

    /// How many entries conntrack has, once the frames so far have left. `None` if that is not known,
    /// if it has so many that none should be left to time out, or if a frame from this tenant's port
    /// may change it only later.
    fn conntrack_entries(&mut self, _vni: Vni) -> Option<u64> {
        None
    }

    /// Whether this host's firewall forbids datagrams to that VTEP. It may send an empty one.
    fn is_forbidden(&mut self, _tunnel: Egress) -> bool {
        false
    }

    /// Starts to capture the frames between a source and a backend; false if it cannot.
    fn start_capture(&mut self, _source: &Source, _backend: IpAddr) -> bool {
        false
    }

    fn end_capture(&mut self) -> Vec<CapturedFrame> {
        Vec::new()
    }
}

/// A VTEP, and what it does with a frame.
#[derive(Clone, Copy)]
pub enum Peer {
    Bridge(IpAddr),
    Router(NextHop),
}

impl Peer {
    pub fn vtep(self) -> IpAddr {
        match self {
            Self::Bridge(vtep) | Self::Router(NextHop { vtep, .. }) => vtep,
        }
    }

    /// This host's VTEP address and the UDP port, in the VNI that leads to it.
    #[inline]
    fn endpoint(self, settings: &TenantSettings) -> (Option<IpAddr>, u16) {
        match (self, &settings.l3vni) {
            (Self::Router(_), Some(l3vni)) => (l3vni.local, l3vni.udp_port),
            _ => (settings.local, settings.udp_port),
        }
    }
}

pub fn tunnel(settings: &TenantSettings, peer: Peer) -> Egress {
    let ((local, udp_port), vtep) = (peer.endpoint(settings), peer.vtep());
    Egress::Tunnel {
        from: local.filter(|&local| Family::of(local) == Family::of(vtep)),
        to: SocketAddr::new(vtep, udp_port),
    }
}

/// How the frames of one stream are addressed, and which way they go.
#[derive(Clone, Copy)]
pub struct Flow {
    pub vni: Vni,
    pub to_mac: Mac,
    pub ends: Ends,
    pub protocol: Protocol,
    pub from_port: u16,
    pub to_port: u16,
    /// `None` if they go through the bridge.
    pub peer: Option<Peer>,
    pub hop: u8,
    /// This host has routed its SYN and sees no more of it. The RST that frees its conntrack entry
    /// reaches the backend too, so it must wait until the connection has ended.
    pub holds_conntrack_entry: bool,
    token: u32,
}

/// Sends packets along sessions.
pub struct Sender<'a, W> {
    pub settings: &'a TenantSettings,
    pub routes: &'a Map<IpAddr, Route>,
    pub wire: &'a mut W,
}

impl<'a, W: Wire> Sender<'a, W> {
    pub fn new(tenant: &'a ProberTenant, routes: &'a Map<IpAddr, Route>, wire: &'a mut W) -> Self {
        Self {
            settings: &tenant.settings,
            routes,
            wire,
        }
    }

    pub fn syn(&mut self, session: &ProbeSession) -> bool {
        let syn = self.segment(session, session.own_port, session.sequence, Flags::Syn);
        syn.is_some_and(|syn| self.send(session, &mut syn.frame()))
    }

    /// The RST that ends an attempt. It carries no ACK, or the backend would ignore it and
    /// send its SYN-ACK again.
    fn reset(&self, session: &ProbeSession, attempt: Probe) -> Option<TcpSegment> {
        self.segment(
            session,
            attempt.port,
            attempt.sequence.wrapping_add(1),
            Flags::Rst,
        )
    }

    /// Ends an attempt whose SYN-ACK came `from` this VTEP, or by the monitor port. It is `repeated`
    /// if an earlier RST may have been lost. True if conntrack has seen neither SYN-ACK nor RST, and
    /// may still have the SYN's entry.
    ///
    /// This host's firewall has not seen a SYN-ACK that the filter took, and may drop the RST as the
    /// start of a flow. So the RST goes round the bridge, even in port mode.
    #[must_use]
    pub fn close(
        &mut self,
        session: &ProbeSession,
        attempt: Probe,
        from: Option<IpAddr>,
        repeated: bool,
    ) -> bool {
        let Some(reset) = self.reset(session, attempt) else {
            return false;
        };
        let Some(first) = session.vtep().filter(|_| self.uses_port(session)) else {
            self.send(session, &mut reset.frame());
            return false;
        };
        let known = from.filter(|vtep| session.path.vteps.contains(vtep));
        let mut frame = reset.frame();
        let egress = match from {
            Some(_) => self.encapsulate(&mut frame, session, known.unwrap_or(first)),
            // The underlay may be one that only the kernel can send on, as with IPsec.
            None => self.by_kernel(&mut frame, session, first),
        };
        let sent = self.wire.send(egress, &frame);
        if !sent || repeated || (known.is_none() && session.path.vteps.len() > 1) {
            self.send(session, &mut reset.frame());
        } else if from.is_none() {
            self.untrack(session, attempt);
        } else {
            return true;
        }
        false
    }

    /// Frees an attempt's conntrack entry on this host. The RST is addressed to the source's own
    /// MAC, so conntrack sees it enter the bridge, and the bridge then drops it. A routed attempt's
    /// entry is freed only by an RST that is routed too, which the backend ignores.
    pub fn untrack(&mut self, session: &ProbeSession, attempt: Probe) {
        if let Some(mut reset) = self.reset(session, attempt) {
            if !session.is_routed() {
                reset.to_mac = reset.from_mac;
            }
            self.wire.send(Egress::Port(session.vni), &reset.frame());
        }
    }

    /// Ends the session's latest attempt, which has timed out, by the way that its SYN took.
    pub fn give_up(&mut self, session: &ProbeSession) {
        if session.check.kind.is_over_tcp()
            && let Some(reset) = self.reset(session, session.latest())
        {
            self.send(session, &mut reset.frame());
        }
    }

    /// Ends the session's latest attempt, whose answer nobody will wait for.
    pub fn abandon(&mut self, session: &ProbeSession) {
        if session.check.kind.is_over_tcp() {
            let _ = self.close(session, session.latest(), None, true);
        }
    }

    /// Sends part of the session's latest UDP or ICMP probe.
    pub fn message(&mut self, session: &ProbeSession, form: Form) -> bool {
        let Some(ends) = self.ends(session) else {
            return false;
        };
        let message = Message {
            from_mac: self.settings.source.mac,
            to_mac: session.mac,
            ends,
            from_port: session.own_port,
            to_port: session.port,
            token: session.sequence & Message::TOKEN_BITS,
            form,
        };
        self.send(session, &mut message.frame())
    }

    /// The flow of a stream from this `port`, whose SYN-ACK came `from` this VTEP, or else by the
    /// monitor port. One whose SYN-ACK the filter took goes round the bridge, for the reason that
    /// [`Self::close`] gives.
    pub fn flow(
        &self,
        session: &ProbeSession,
        protocol: Protocol,
        port: u16,
        from: Option<IpAddr>,
    ) -> Option<Flow> {
        let vtep = match from {
            _ if !self.uses_port(session) => session.vtep(),
            Some(vtep) if session.path.vteps.contains(&vtep) => from,
            Some(_) => session.vtep(),
            None => None,
        };
        Some(Flow {
            vni: session.vni,
            to_mac: session.mac,
            ends: self.ends(session)?,
            protocol,
            from_port: port,
            to_port: session.port,
            peer: vtep.map(|vtep| session.peer(vtep)),
            hop: session.hop,
            holds_conntrack_entry: session.is_routed() && self.uses_port(session) && vtep.is_some(),
            token: session.sequence,
        })
    }

    /// Sends a segment, or a datagram with this data. It is built in `frame`.
    pub fn payload(&mut self, flow: &Flow, bytes: &[u8], frame: &mut LongFrame) -> bool {
        let payload = Payload {
            from_mac: self.settings.source.mac,
            to_mac: flow.to_mac,
            ends: flow.ends,
            protocol: flow.protocol,
            from_port: flow.from_port,
            to_port: flow.to_port,
            bytes,
        };
        payload
            .write(frame)
            .is_some_and(|frame| self.along(flow, frame))
    }

    pub fn reset_flow(&mut self, flow: &Flow, sequence: u32) {
        self.along(flow, &mut self.reset_of(flow, sequence).frame());
    }

    /// Frees the conntrack entry that a connection which has ended may hold.
    pub fn untrack_flow(&mut self, flow: &Flow) {
        if flow.holds_conntrack_entry && self.wire.conntrack_entries(flow.vni) != Some(0) {
            let reset = self.reset_of(flow, flow.token.wrapping_add(1));
            self.wire.send(Egress::Port(flow.vni), &reset.frame());
        }
    }

    fn reset_of(&self, flow: &Flow, sequence: u32) -> TcpSegment {
        TcpSegment {
            from_mac: self.settings.source.mac,
            to_mac: flow.to_mac,
            ends: flow.ends,
            from_port: flow.from_port,
            to_port: flow.to_port,
            sequence,
            acknowledgement: 0,
            flags: Flags::Rst,
        }
    }

    fn along<const N: usize>(&mut self, flow: &Flow, frame: &mut Frame<N>) -> bool {
        let Some(peer) = flow.peer else {
            return self.wire.send(Egress::Port(flow.vni), frame);
        };
        self.prepend_vxlan(frame, flow.vni, peer);
        let outer = self.outer(peer, flow.hop, flow.token);
        let fits =
            |outer: &Outer| frame.len() + Outer::MAX_LEN <= self.wire.longest_frame(outer.hop.nic);
        let egress = self.egress(peer, outer.filter(fits), frame);
        self.wire.send(egress, frame)
    }

    /// Whether the session's packets cross this host's bridge or routing, where conntrack may see them.
    pub fn uses_port(&self, session: &ProbeSession) -> bool {
        self.settings.send == SendMode::Port || session.path.vteps.is_empty()
    }

    fn ends(&self, session: &ProbeSession) -> Option<Ends> {
        Ends::new(self.settings.source.ip(Family::of(session.ip))?, session.ip)
    }

    fn segment(
        &self,
        session: &ProbeSession,
        from_port: u16,
        sequence: u32,
        flags: Flags,
    ) -> Option<TcpSegment> {
        Some(TcpSegment {
            from_mac: self.settings.source.mac,
            to_mac: session.mac,
            ends: self.ends(session)?,
            from_port,
            to_port: session.port,
            sequence,
            acknowledgement: 0,
            flags,
        })
    }

    fn send(&mut self, session: &ProbeSession, frame: &mut Frame) -> bool {
        let egress = match session.vtep() {
            Some(vtep) if !self.uses_port(session) => self.encapsulate(frame, session, vtep),
            _ => Egress::Port(session.vni),
        };
        self.wire.send(egress, frame)
    }

    fn by_kernel(&self, frame: &mut Frame, session: &ProbeSession, vtep: IpAddr) -> Egress {
        let peer = session.peer(vtep);
        self.prepend_vxlan(frame, session.vni, peer);
        tunnel(self.settings, peer)
    }

    fn encapsulate(&self, frame: &mut Frame, session: &ProbeSession, vtep: IpAddr) -> Egress {
        let peer = session.peer(vtep);
        self.prepend_vxlan(frame, session.vni, peer);
        self.egress(peer, self.outer(peer, session.hop, session.sequence), frame)
    }

    /// Takes a frame as it would enter the bridge of the tenant's `vni`.
    #[inline]
    fn prepend_vxlan<const N: usize>(&self, frame: &mut Frame<N>, vni: Vni, peer: Peer) {
        match (peer, &self.settings.l3vni) {
            (Peer::Router(next_hop), Some(l3vni)) => {
                frame.set_macs(l3vni.router_mac, next_hop.router_mac);
                frame.prepend_vxlan(next_hop.vni);
            }
            _ => frame.prepend_vxlan(vni),
        }
    }

    /// `None` if only the kernel knows the way to `peer`.
    #[inline]
    fn outer(&self, peer: Peer, hop: u8, token: u32) -> Option<Outer> {
        let ((local, udp_port), vtep) = (peer.endpoint(self.settings), peer.vtep());
        let route = self.routes.get(&vtep)?;
        let local = local.and_then(|local| Ends::new(local, vtep));
        Some(Outer {
            hop: route.hops[usize::from(hop).checked_rem(route.hops.len())?],
            ends: local.or_else(|| Ends::new(route.source, vtep))?,
            udp_port,
            entropy: token as u16 ^ (token >> 16) as u16,
        })
    }

    /// Finishes the payload of a VXLAN datagram for the NIC, or leaves it to the kernel's UDP stack.
    #[inline]
    fn egress<const N: usize>(
        &self,
        peer: Peer,
        outer: Option<Outer>,
        frame: &mut Frame<N>,
    ) -> Egress {
        match outer {
            Some(outer) => {
                frame.prepend_outer(&outer);
                Egress::Nic(outer.hop.nic)
            }
            None => tunnel(self.settings, peer),
        }
    }
}

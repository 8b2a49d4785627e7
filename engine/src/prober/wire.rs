//! Where frames go, and how a session's packets are addressed.

use std::net::{IpAddr, SocketAddr};

use super::sessions::ProbeSession;
use super::tuples::{Slot, Tuples};
use crate::message::{Route, TenantSettings};
use crate::packet::{Ends, Flags, Form, Frame, Message, Outer, TcpSegment};
use crate::{CheckKind, Family, Map, SendMode, Vni};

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

/// The prober's way out.
pub trait Wire {
    /// Sends or queues a frame; false if it was lost on this host.
    fn send(&mut self, egress: Egress, frame: &[u8]) -> bool;
}

pub fn tunnel(settings: &TenantSettings, vtep: IpAddr) -> Egress {
    let same_family = |&local: &IpAddr| Family::of(local) == Family::of(vtep);
    Egress::Tunnel {
        from: settings.local.filter(same_family),
        to: SocketAddr::new(vtep, settings.udp_port),
    }
}

/// Sends packets along sessions.
pub struct Sender<'a, W> {
    pub settings: &'a TenantSettings,
    pub routes: &'a Map<IpAddr, Route>,
    pub wire: &'a mut W,
}

impl<W: Wire> Sender<'_, W> {
    pub fn syn(&mut self, session: &ProbeSession) -> bool {
        self.segment(session, session.slot, session.sequence, Flags::Syn)
    }

    /// Ends the attempt whose SYN had this slot and sequence number. The RST carries no ACK, or the
    /// backend would ignore it and send its SYN-ACK again.
    pub fn reset(&mut self, session: &ProbeSession, slot: Slot, sequence: u32) {
        self.segment(session, slot, sequence.wrapping_add(1), Flags::Rst);
    }

    /// Ends the session's latest attempt, if it is of a kind that leaves something to end.
    pub fn give_up(&mut self, session: &ProbeSession) {
        if session.check.kind == CheckKind::Tcp {
            self.reset(session, session.slot, session.sequence);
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
            from_port: Tuples::port(session.slot),
            to_port: session.port,
            token: session.sequence & Message::TOKEN_BITS,
            form,
        };
        self.send(session, &mut message.frame())
    }

    /// Whether the session's packets cross this host's bridge, where conntrack may see them.
    pub fn uses_port(&self, session: &ProbeSession) -> bool {
        self.settings.send == SendMode::Port || session.vteps.is_empty()
    }

    fn ends(&self, session: &ProbeSession) -> Option<Ends> {
        Ends::new(self.settings.source.ip(Family::of(session.ip))?, session.ip)
    }

    fn segment(&mut self, session: &ProbeSession, slot: Slot, sequence: u32, flags: Flags) -> bool {
        let Some(ends) = self.ends(session) else {
            return false;
        };
        let segment = TcpSegment {
            from_mac: self.settings.source.mac,
            to_mac: session.mac,
            ends,
            from_port: Tuples::port(slot),
            to_port: session.port,
            sequence,
            acknowledgement: 0,
            flags,
        };
        self.send(session, &mut segment.frame())
    }

    fn send(&mut self, session: &ProbeSession, frame: &mut Frame) -> bool {
        let egress = match session.vtep() {
            Some(vtep) if !self.uses_port(session) => self.encapsulate(frame, session, vtep),
            _ => Egress::Port(session.vni),
        };
        self.wire.send(egress, frame)
    }

    fn encapsulate(&self, frame: &mut Frame, session: &ProbeSession, vtep: IpAddr) -> Egress {
        frame.prepend_vxlan(session.vni);
        let outer = self.routes.get(&vtep).and_then(|route| {
            let local = self.settings.local.and_then(|local| Ends::new(local, vtep));
            Some(Outer {
                hop: route.hops[usize::from(session.hop).checked_rem(route.hops.len())?],
                ends: local.or_else(|| Ends::new(route.source, vtep))?,
                udp_port: self.settings.udp_port,
                entropy: session.sequence as u16 ^ (session.sequence >> 16) as u16,
            })
        });
        match outer {
            Some(outer) => {
                frame.prepend_outer(&outer);
                Egress::Nic(outer.hop.nic)
            }
            None => tunnel(self.settings, vtep),
        }
    }
}

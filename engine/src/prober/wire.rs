//! Where frames go, and how a lane's packets are addressed.

use std::net::{IpAddr, SocketAddr};

use super::lanes::Lane;
use super::tuples::{Slot, Tuples};
use crate::message::{Route, TenantPlan};
use crate::packet::{Ends, Flags, Form, Frame, Message, Outer, Segment};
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

pub fn tunnel(plan: &TenantPlan, vtep: IpAddr) -> Egress {
    let same_family = |&local: &IpAddr| Family::of(local) == Family::of(vtep);
    Egress::Tunnel {
        from: plan.local.filter(same_family),
        to: SocketAddr::new(vtep, plan.udp_port),
    }
}

/// Sends packets along lanes.
pub struct Sender<'a, W> {
    pub plan: &'a TenantPlan,
    pub routes: &'a Map<IpAddr, Route>,
    pub wire: &'a mut W,
}

impl<W: Wire> Sender<'_, W> {
    pub fn syn(&mut self, lane: &Lane) -> bool {
        self.segment(lane, lane.slot, lane.sequence, Flags::Syn)
    }

    /// Ends the attempt whose SYN had this slot and sequence number. The RST carries no ACK, or the
    /// backend would ignore it and send its SYN-ACK again.
    pub fn reset(&mut self, lane: &Lane, slot: Slot, sequence: u32) {
        self.segment(lane, slot, sequence.wrapping_add(1), Flags::Rst);
    }

    /// Ends the lane's latest attempt, if it is of a kind that leaves something to end.
    pub fn give_up(&mut self, lane: &Lane) {
        if lane.check.kind == CheckKind::Tcp {
            self.reset(lane, lane.slot, lane.sequence);
        }
    }

    /// Sends part of the lane's latest UDP or ICMP probe.
    pub fn message(&mut self, lane: &Lane, form: Form) -> bool {
        let Some(ends) = self.ends(lane) else {
            return false;
        };
        let message = Message {
            from_mac: self.plan.source.mac,
            to_mac: lane.mac,
            ends,
            from_port: Tuples::port(lane.slot),
            to_port: lane.port,
            token: lane.sequence & Message::TOKEN_BITS,
            form,
        };
        self.send(lane, &mut message.frame())
    }

    /// Whether the lane's packets cross this host's bridge, where conntrack may see them.
    pub fn uses_port(&self, lane: &Lane) -> bool {
        self.plan.send == SendMode::Port || lane.vteps.is_empty()
    }

    fn ends(&self, lane: &Lane) -> Option<Ends> {
        Ends::new(self.plan.source.ip(Family::of(lane.ip))?, lane.ip)
    }

    fn segment(&mut self, lane: &Lane, slot: Slot, sequence: u32, flags: Flags) -> bool {
        let Some(ends) = self.ends(lane) else {
            return false;
        };
        let segment = Segment {
            from_mac: self.plan.source.mac,
            to_mac: lane.mac,
            ends,
            from_port: Tuples::port(slot),
            to_port: lane.port,
            sequence,
            acknowledgement: 0,
            flags,
        };
        self.send(lane, &mut segment.frame())
    }

    fn send(&mut self, lane: &Lane, frame: &mut Frame) -> bool {
        let egress = match lane.vtep() {
            Some(vtep) if !self.uses_port(lane) => self.encapsulate(frame, lane, vtep),
            _ => Egress::Port(lane.vni),
        };
        self.wire.send(egress, frame)
    }

    fn encapsulate(&self, frame: &mut Frame, lane: &Lane, vtep: IpAddr) -> Egress {
        frame.prepend_vxlan(lane.vni);
        let outer = self.routes.get(&vtep).and_then(|route| {
            let local = self.plan.local.and_then(|local| Ends::new(local, vtep));
            Some(Outer {
                hop: route.hops[usize::from(lane.hop).checked_rem(route.hops.len())?],
                ends: local.or_else(|| Ends::new(route.source, vtep))?,
                udp_port: self.plan.udp_port,
                entropy: lane.sequence as u16 ^ (lane.sequence >> 16) as u16,
            })
        });
        match outer {
            Some(outer) => {
                frame.prepend_outer(&outer);
                Egress::Nic(outer.hop.nic)
            }
            None => tunnel(self.plan, vtep),
        }
    }
}

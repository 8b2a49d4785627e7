//! ARP and neighbour discovery on behalf of the source.

use std::net::IpAddr;

use super::Prober;
use super::wire::{Egress, Wire, tunnel};
use crate::message::{NeighbourAdvert, Notice, Reject, TenantSettings};
use crate::packet::{Discovery, Ends};
use crate::{Family, Mac, Time, Vni};

impl Prober {
    pub(super) fn resolve(&mut self, vni: Vni, ip: IpAddr, wire: &mut impl Wire) {
        let Some(tenant) = self.tenants.get(&vni).filter(|tenant| tenant.is_probing()) else {
            return;
        };
        let source = tenant.plan.source;
        let from = source.ip(Family::of(ip));
        if let Some(ends) = from.and_then(|from| Ends::new(from, ip)) {
            let question = Discovery::Question {
                mac: source.mac,
                ends,
            };
            match tenant.plan.peers {
                Some(_) => broadcast(vni, &tenant.plan, question, wire),
                None => drop(wire.send(Egress::Port(vni), &question.frame())),
            }
        }
    }

    pub(super) fn challenge(&mut self, vni: Vni, wire: &mut impl Wire) {
        let Some(plan) = self.tenants.get(&vni).map(|tenant| &tenant.plan) else {
            return;
        };
        for ip in plan.source.ips() {
            broadcast(vni, plan, Discovery::probe(plan.source.mac, ip), wire);
        }
    }

    /// Takes the message in a `frame` from the monitor port, or that the filter took from `vtep`.
    pub(super) fn overhear(
        &mut self,
        vni: Vni,
        (message, frame): (Discovery, &[u8]),
        vtep: Option<IpAddr>,
        now: Time,
        wire: &mut impl Wire,
    ) {
        let Some(tenant) = self.tenants.get_mut(&vni) else {
            return;
        };
        let peers = tenant.plan.peers.as_deref().unwrap_or_default();
        // An answer goes back to it, so it must not be just anybody.
        if vtep.is_some_and(|vtep| peers.binary_search(&vtep).is_err()) {
            self.tally.rejected[Reject::Vtep as usize] += 1;
            return;
        }
        let source = tenant.plan.source;
        let (speaker, address) = message.speaker();
        let twin = speaker == source.mac;
        let notice = match message {
            _ if !twin && source.has(address) => {
                Some(Notice::AddressConflict(vni, Some(address), speaker))
            }
            // The first to hold the MAC keeps it, and tells the newcomer below.
            _ if twin => {
                (!tenant.is_probing()).then_some(Notice::AddressConflict(vni, None, speaker))
            }
            Discovery::Answer { overrides, .. } => Some(Notice::Heard(NeighbourAdvert {
                vni,
                ip: address,
                mac: speaker,
                overrides,
            })),
            // It is about to take the address, and would ignore our own question (RFC 5227 2.1.1).
            Discovery::Question { ends, .. } if address.is_unspecified() => {
                let contested = !tenant.is_probing() && source.has(ends.to());
                contested.then_some(Notice::AddressConflict(vni, Some(ends.to()), speaker))
            }
            Discovery::Question { .. } => None,
        };
        if let Some(notice) = notice {
            if tenant.notices.take(now) {
                self.outbox.notice(notice);
            }
            return;
        }

        let Discovery::Question { ends, .. } = message else {
            return;
        };
        if !tenant.is_probing() || !source.has(ends.to()) {
            return;
        }
        let (mac, ends) = (source.mac, ends.reversed());
        let to_everyone = twin || (address.is_ipv6() && address.is_unspecified());
        // The bridge may not know a MAC that is only stated, and would then flood the answer.
        let may_flood = to_everyone || frame.get(6..12) != Some(&speaker.0);
        let limit = match may_flood {
            true => &mut tenant.broadcasts,
            false => &mut tenant.answers,
        };
        if !limit.take(now) {
            return;
        }
        if to_everyone {
            let to = Mac::BROADCAST;
            broadcast(vni, &tenant.plan, Discovery::answer(mac, ends, to), wire);
        } else {
            let to = speaker;
            let mut frame = Discovery::answer(mac, ends, to).frame();
            let egress = vtep.map_or(Egress::Port(vni), |vtep| {
                frame.prepend_vxlan(vni);
                tunnel(&tenant.plan, vtep)
            });
            wire.send(egress, &frame);
        }
    }
}

/// With `neigh_suppress`, the bridge keeps ARP probes and unsolicited advertisements off its VXLAN
/// port. So these go to this host's stations by the port, and to each VTEP by a tunnel of our own.
fn broadcast(vni: Vni, plan: &TenantSettings, message: Discovery, wire: &mut impl Wire) {
    let mut frame = message.frame();
    wire.send(Egress::Port(vni), &frame);
    frame.prepend_vxlan(vni);
    for &vtep in plan.flood.iter() {
        wire.send(tunnel(plan, vtep), &frame);
    }
}

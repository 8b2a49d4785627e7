//! ARP and neighbour discovery on behalf of the source.

use std::net::IpAddr;

use super::Prober;
use super::wire::{Egress, Peer, Wire, tunnel};
use crate::message::{NeighbourAdvert, Notice, Reject, TenantSettings};
use crate::packet::{Discovery, Ends};
use crate::{Family, Mac, Time, Vni};

impl Prober {
    pub(super) fn resolve(&mut self, vni: Vni, ip: IpAddr, wire: &mut impl Wire) {
        let Some(tenant) = self.tenants.get(&vni).filter(|tenant| tenant.is_probing()) else {
            return;
        };
        let source = tenant.settings.source;
        let from = source.ip(Family::of(ip));
        if let Some(ends) = from.and_then(|from| Ends::new(from, ip)) {
            let solicitation = Discovery::Solicitation {
                mac: source.mac,
                ends,
            };
            let sent = match tenant.settings.peers {
                Some(_) => broadcast(vni, &tenant.settings, solicitation, wire),
                None => wire.send(Egress::Port(vni), &solicitation.frame()),
            };
            if sent && !tenant.settings.impaired {
                self.outbox.notice(Notice::Solicited(vni, ip));
            }
        }
    }

    pub(super) fn probe_own_addresses(&mut self, vni: Vni, wire: &mut impl Wire) {
        let Some(settings) = self.tenants.get(&vni).map(|tenant| &tenant.settings) else {
            return;
        };
        for ip in settings.source.ips() {
            broadcast(
                vni,
                settings,
                Discovery::probe(settings.source.mac, ip),
                wire,
            );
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
        let peers = tenant.settings.peers.as_deref().unwrap_or_default();
        // An answer goes back to it, so it must not be just anybody.
        if vtep.is_some_and(|vtep| peers.binary_search(&vtep).is_err()) {
            self.tally.rejected[Reject::Vtep as usize] += 1;
            return;
        }
        let source = tenant.settings.source;
        let (speaker, address) = message.speaker();
        let twin = speaker == source.mac;
        let notice = match message {
            _ if !twin && source.has(address) && tenant.is_probing() => {
                return self.take_claim((vni, source.mac), message, now, wire);
            }
            _ if !twin && source.has(address) => {
                Some(Notice::AddressConflict(vni, Some(address), speaker))
            }
            // The first to hold the MAC keeps it, and tells the newcomer below.
            _ if twin => {
                (!tenant.is_probing()).then_some(Notice::AddressConflict(vni, None, speaker))
            }
            Discovery::Advertisement { overrides, .. } => Some(Notice::Heard(NeighbourAdvert {
                vni,
                ip: address,
                mac: speaker,
                overrides,
            })),
            // It is about to take the address, and would ignore our own solicitation (RFC 5227 2.1.1).
            Discovery::Solicitation { ends, .. } if address.is_unspecified() => {
                let contested = !tenant.is_probing() && source.has(ends.to());
                contested.then_some(Notice::AddressConflict(vni, Some(ends.to()), speaker))
            }
            Discovery::Solicitation { .. } => None,
        };
        if let Some(notice) = notice {
            if tenant.notices.take(now) {
                self.outbox.notice(notice);
            }
            return;
        }

        let Discovery::Solicitation { ends, .. } = message else {
            return;
        };
        // A backend that returns may announce nothing, but it soon asks for something.
        if !twin && tenant.overheard.take(now) {
            self.outbox.notice(match address.is_unspecified() {
                true => Notice::AddressProbed(vni, ends.to()),
                false => Notice::Heard(NeighbourAdvert {
                    vni,
                    ip: address,
                    mac: speaker,
                    overrides: false,
                }),
            });
        }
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
            broadcast(
                vni,
                &tenant.settings,
                Discovery::answer(mac, ends, to),
                wire,
            );
        } else {
            let to = speaker;
            let mut frame = Discovery::answer(mac, ends, to).frame();
            let egress = vtep.map_or(Egress::Port(vni), |vtep| {
                frame.prepend_vxlan(vni);
                tunnel(&tenant.settings, Peer::Bridge(vtep))
            });
            wire.send(egress, &frame);
        }
    }
}

/// With `neigh_suppress`, the bridge keeps ARP probes and unsolicited advertisements off its VXLAN
/// port. So these go to this host's stations by the port, and to each VTEP by a tunnel of our own.
/// False if the port, or every VTEP, could not be sent to.
pub(super) fn broadcast(
    vni: Vni,
    settings: &TenantSettings,
    message: Discovery,
    wire: &mut impl Wire,
) -> bool {
    let mut frame = message.frame();
    let by_port = wire.send(Egress::Port(vni), &frame);
    frame.prepend_vxlan(vni);
    let mut by_tunnel = settings.flood.is_empty();
    for &vtep in settings.flood.iter() {
        by_tunnel |= wire.send(tunnel(settings, Peer::Bridge(vtep)), &frame);
    }
    by_port && by_tunnel
}

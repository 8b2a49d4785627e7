//! The elements that a frontend takes.

use std::net::SocketAddr;

use super::kernel::Element;
use super::layout::Service;
use super::netlink::octets;
use super::sets::{Frontend, Part, SetId, endpoint_bytes, padded};

/// `IFNAMSIZ`.
const INTERFACE_BYTES: usize = 16;

/// With no backend, it has only the key.
pub fn slot(frontend: Frontend, slot: u32, backend: Option<SocketAddr>) -> Element {
    let mut key = frontend.key();
    key.extend(slot.to_ne_bytes());
    Element::new(key, backend.map(endpoint_bytes))
}

fn interface_bytes(name: &str) -> Vec<u8> {
    let mut bytes = name.as_bytes().to_vec();
    bytes.resize(INTERFACE_BYTES, 0);
    bytes
}

/// Those that do not depend on the selection. Several frontends may need the same one.
pub fn fixed(frontend: Frontend, service: &Service) -> Vec<(SetId, Element)> {
    let described = Element {
        comment: Some(service.comment.clone()),
        ..Element::new(frontend.key(), None)
    };
    let mut elements = vec![(frontend.set(Part::Frontends), described)];
    let mut add = |set, key, data| elements.push((set, Element::new(key, data)));
    if service.is_announced {
        add(frontend.set(Part::Announced), frontend.key(), None);
    }
    let mark = service.mark.map(|mark| mark.to_ne_bytes().to_vec());
    if let Some(mark) = &mark {
        add(
            frontend.set(Part::Marks),
            frontend.key(),
            Some(mark.clone()),
        );
        add(SetId::Marks, mark.clone(), None);
    }
    if let Some(ip) = service.site.snat_of(frontend.group().family) {
        add(frontend.set(Part::Snat), frontend.key(), Some(octets(ip)));
    }
    if let Some((zone, vrf)) = frontend.zone.zip(service.site.vrf.as_ref()) {
        let in_zone = |rest: Vec<u8>| [&padded(zone.to_ne_bytes())[..], &rest].concat();
        if !service.is_announced {
            add(frontend.set(Part::VrfFrontends), frontend.key(), None);
        }
        let address = in_zone(octets(frontend.address.ip()));
        add(frontend.set(Part::VrfAddresses), address, None);
        for interface in &vrf.gateways[frontend.group().family as usize] {
            add(
                frontend.set(Part::VrfGateways),
                interface_bytes(interface),
                None,
            );
        }
        for interface in &vrf.egress {
            let key = in_zone(interface_bytes(interface));
            add(frontend.set(Part::VrfEgress), key, None);
        }
    }
    if let Some(zone) = frontend.zone {
        let zone = || Some(zone.to_ne_bytes().to_vec());
        let (to, ip) = (
            endpoint_bytes(frontend.address),
            octets(frontend.address.ip()),
        );
        let ingress = match service.is_announced {
            true => Part::AnnouncedIngress,
            false => Part::Ingress,
        };
        for interface in &service.site.ingress {
            let name = interface_bytes(interface);
            add(frontend.set(ingress), [&name[..], &to].concat(), None);
            add(
                frontend.set(Part::ZoneByInterface),
                [&name[..], &to].concat(),
                zone(),
            );
            add(
                frontend.set(Part::ZoneOfErrors),
                [&name[..], &ip].concat(),
                zone(),
            );
        }
        // The host's own connections leave by this while it has the address.
        if service.is_announced && service.site.vrf.is_none() {
            let key = [&interface_bytes("lo")[..], &to].concat();
            add(frontend.set(Part::ZoneByInterface), key, zone());
        }
        if let Some(mark) = mark {
            add(frontend.set(Part::ZoneByMark), [mark, to].concat(), zone());
        }
    }
    elements
}

//! The parser of the kernel's events, and of the tables that the view is filled from.
//!
//! Changes and lookups go through rtnetlink, in [`crate::requests`]. Events and tables do not:
//!
//! - rtnetlink queues whatever it reads, without a limit. In `benches/rows.rs` a dump of 90,000
//!   rows takes it 21 MiB, against 2.6 MiB here, and half as long again.
//!   An event takes it a quarter longer.
//! - rtnetlink drops a whole message, with no error, for one attribute that it cannot decode. A
//!   bridge whose alias is not UTF-8 would be missing from the list of devices.
//! - rtnetlink has no nexthop objects, which EVPN multihoming uses.

mod attributes;
mod fib;
pub mod framing;
mod link;
mod listener;
mod neighbour;
mod route;
mod sockets;
mod tables;

pub(crate) use fib::{Action, Delivery, Encap, MAIN_TABLE, Route, RouteHop, route_table};
pub(crate) use framing::{Message, errno, messages};
pub(crate) use link::{Address, Device, Kind, VIP_PROTOCOL, Vlans, Vxlan};
pub(crate) use listener::Listener;
pub(crate) use neighbour::{Entry, PROTOCOL, Selector, Target};
pub(crate) use route::{Gateway, Nexthop, RTM_DELNEXTHOP, RTM_NEWNEXTHOP, lookup, route_span};
pub(crate) use sockets::ListeningSocket;
pub(crate) use tables::TableReader;

#[cfg(test)]
mod tests {
    use evpulse_engine::Mac;
    use netlink_packet_core::{DefaultNla, Emitable};
    use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourState};

    use super::*;

    const MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);

    fn neighbour(link_address: &[u8]) -> Vec<u8> {
        let ip = [198, 18, 0, 1].into();
        let mut message = Selector::Neighbour { device: 7, ip }.message();
        message.header.state = NeighbourState::Permanent;
        message.attributes.extend([
            NeighbourAttribute::Other(DefaultNla::new(999, vec![1, 2, 3])),
            NeighbourAttribute::LinkLayerAddress(link_address.into()),
        ]);
        let mut bytes = vec![0; message.buffer_len()];
        message.emit(&mut bytes);
        bytes
    }

    fn resolved(payload: &[u8]) -> Option<Mac> {
        Entry::parse(payload)?.resolved()
    }

    #[test]
    fn an_unknown_attribute_hides_no_other() {
        assert_eq!(resolved(&neighbour(&MAC.0)), Some(MAC));
    }

    #[test]
    fn a_lookup_and_an_event_give_the_same_entry() {
        let ip = [198, 18, 0, 1].into();
        let vtep = NeighbourAddress::Other(vec![192, 0, 2, 2]);
        let nexthop = DefaultNla::new(neighbour::NDA_NH_ID, 5u32.to_ne_bytes().into());
        let (port, vlan, mac) = (7, Some(100), MAC);
        for (row, more) in [
            (
                Selector::Neighbour { device: 7, ip },
                vec![
                    NeighbourAttribute::LinkLayerAddress(MAC.0.into()),
                    NeighbourAttribute::Protocol(PROTOCOL.into()),
                ],
            ),
            (
                Selector::Bridged { port, vlan, mac },
                vec![
                    NeighbourAttribute::Controller(3),
                    NeighbourAttribute::Destination(vtep),
                    NeighbourAttribute::SourceVni(10100),
                    NeighbourAttribute::Other(nexthop),
                ],
            ),
        ] {
            let mut message = row.message();
            message.header.state = NeighbourState::Permanent;
            message.attributes.extend(more);
            let mut bytes = vec![0; message.buffer_len()];
            message.emit(&mut bytes);
            assert_eq!(Entry::parse(&bytes), Some(Entry::from(message)));
        }
    }

    #[test]
    fn a_link_address_of_another_length_is_no_mac() {
        for length in [0, 4, 16, 20] {
            assert_eq!(resolved(&neighbour(&vec![2; length])), None);
        }
    }

    #[test]
    fn a_truncated_message_gives_no_mac() {
        let whole = neighbour(&MAC.0);
        // The last two bytes are padding.
        for length in 0..whole.len() - 2 {
            assert_eq!(resolved(&whole[..length]), None);
        }
    }
}

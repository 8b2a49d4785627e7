//! The tables that let a host use a VIP's MAC although none of its interfaces has it.
//!
//! A frame that has nothing to do with a VIP meets three comparisons. What `nft list` prints of
//! them must load again, since operators save their rulesets so.

use evpulse_engine::vip::VIP_MAC_PREFIX;
use evpulse_netlink::{BRIDGE_PORT_PREFIX, HOLDER_MAC_PREFIX};

use crate::nftables::kernel::{ARP, BRIDGE, TABLE, TableId};
use crate::nftables::ruleset::Field::Bytes;
use crate::nftables::ruleset::Header::{Link, Network, Transport};
use crate::nftables::ruleset::Statement::{
    Accept, Drop, Goto, InMap, Is, Jump, Read, Return, Value, Within, Write, WriteChecksummed,
};
use crate::nftables::ruleset::{Chain, Field, Map, Meta, Ruleset, Statement, Type};

/// The MAC of each held VIP, and that of its SVI. The timeout is the lease.
pub const HELD: &str = "held";
/// A port and a held address, and its MAC. The timeout is the lease.
pub const ANSWERED: [&str; 2] = ["answered_ipv4", "answered_ipv6"];
/// An SVI and an address that this host may still have, and its MAC.
pub const LOCAL: &str = "local";

const INPUT: Field = Field::Meta(Meta::InputName);
const OUTPUT: Field = Field::Meta(Meta::OutputName);
const DESTINATION_MAC: Field = Bytes(Link, 0, 6);
const SOURCE_MAC: Field = Bytes(Link, 6, 6);
const ARP_OPERATION: Field = Bytes(Network, 6, 2);
const ARP_SENDER_MAC: Field = Bytes(Network, 8, 6);
const ARP_SENDER: Field = Bytes(Network, 14, 4);
const IPV6_SOURCE: Field = Bytes(Network, 8, 16);
const ICMP_TYPE: Field = Bytes(Transport, 0, 1);
const ICMP_CHECKSUM_OFFSET: u32 = 2;
/// Linux puts the link-layer address first among a message's options, if it gives one. It is written
/// in two parts, since `nft` would not load a rule that writes a MAC to plain bytes.
const ND_OPTION_PREFIX: Field = Bytes(Transport, 26, 2);
const ND_OPTION_REST: Field = Bytes(Transport, 28, 4);
const SOURCE_MAC_REST: Field = Bytes(Link, 8, 4);

const IS_FOR_VIP: Statement = Is(Bytes(Link, 0, 2), &VIP_MAC_PREFIX);
const IS_ARP: Statement = Is(Field::Meta(Meta::EtherType), &[0x08, 0x06]);
const IS_IPV6: Statement = Is(Field::Meta(Meta::EtherType), &[0x86, 0xdd]);
const IS_ICMPV6: Statement = Is(Field::Meta(Meta::TransportProtocol), &[58]);
const IS_ND: Statement = Within(ICMP_TYPE, 135, 136);
const IS_MLD_QUERY: Statement = Is(ICMP_TYPE, &[130]);
const PACKET_HOST: u8 = 0;

const READDRESS: &[Statement] = &[
    InMap(&[DESTINATION_MAC], HELD),
    Write(DESTINATION_MAC),
    Value(&[PACKET_HOST]),
    Write(Field::Meta(Meta::PacketType)),
    Accept,
];

const fn map_to_mac(name: &'static str, key: &'static [Type]) -> Map {
    let value = Type::Mac;
    Map { name, key, value }
}

const fn chain(name: &'static str, rules: &'static [&'static [Statement]]) -> Chain {
    let hook = None;
    Chain { name, hook, rules }
}

pub const BRIDGE_RULES: Ruleset = Ruleset {
    table: TableId {
        family: BRIDGE,
        name: TABLE,
    },
    maps: &[
        map_to_mac(HELD, &[Type::Mac]),
        map_to_mac(ANSWERED[0], &[Type::InterfaceName, Type::Ipv4Address]),
        map_to_mac(ANSWERED[1], &[Type::InterfaceName, Type::Ipv6Address]),
    ],
    chains: &[
        Chain {
            name: "prerouting",
            // Ahead of bridge netfilter, which has priority 0.
            hook: Some((0, -300)),
            rules: &[
                &[
                    Is(INPUT, BRIDGE_PORT_PREFIX.as_bytes()),
                    Goto("from_holder"),
                ],
                &[IS_FOR_VIP, Jump("to_vip")],
            ],
        },
        Chain {
            name: "postrouting",
            hook: Some((4, 300)),
            rules: &[&[Is(OUTPUT, BRIDGE_PORT_PREFIX.as_bytes()), Goto("to_holder")]],
        },
        // Questions follow the MAC's row to the holder device, and all else goes to the SVI.
        chain(
            "to_vip",
            &[
                &[IS_ARP, Is(ARP_OPERATION, &[0, 1]), Return],
                &[IS_IPV6, IS_ICMPV6, IS_ND, Return],
                // Before Linux 6.17, a lookup during a renewal can miss both elements.
                READDRESS,
                READDRESS,
            ],
        ),
        // The holder device answers with the VIP's MAC, and only while the lease holds. Its multicast
        // reports have no source address.
        chain(
            "from_holder",
            &[
                &[
                    IS_ARP,
                    InMap(&[INPUT, ARP_SENDER], ANSWERED[0]),
                    Write(SOURCE_MAC),
                    Write(ARP_SENDER_MAC),
                    Accept,
                ],
                &[
                    IS_IPV6,
                    IS_ICMPV6,
                    IS_ND,
                    InMap(&[INPUT, IPV6_SOURCE], ANSWERED[1]),
                    Write(SOURCE_MAC),
                    Value(&VIP_MAC_PREFIX),
                    WriteChecksummed(ND_OPTION_PREFIX, ICMP_CHECKSUM_OFFSET),
                    Read(SOURCE_MAC_REST),
                    WriteChecksummed(ND_OPTION_REST, ICMP_CHECKSUM_OFFSET),
                    Accept,
                ],
                // A message with no option has failed that rule after getting its source.
                &[Is(Bytes(Link, 6, 2), &VIP_MAC_PREFIX), Accept],
                &[IS_IPV6, Is(IPV6_SOURCE, &[0; 16]), Accept],
                &[Drop],
            ],
        ),
        // Nothing else reaches the host this way: a router advertisement would give it routes.
        chain(
            "to_holder",
            &[
                &[IS_FOR_VIP, Value(&[0xff; 6]), Write(DESTINATION_MAC)],
                // An answer to our probe is for the packet socket. The kernel would try to forward it.
                &[
                    Is(Bytes(Link, 0, 2), &HOLDER_MAC_PREFIX),
                    Value(&[0; 6]),
                    Write(DESTINATION_MAC),
                ],
                &[IS_ARP, Accept],
                &[IS_IPV6, IS_ICMPV6, IS_ND, Accept],
                &[IS_IPV6, IS_ICMPV6, IS_MLD_QUERY, Accept],
                &[Drop],
            ],
        ),
    ],
};

/// An SVI answers ARP for any address of its host, and asks from the source of the packet that waits.
/// Either would teach clients its own MAC for the VIP.
const SPEAK_AS_VIP: &[Statement] = &[
    InMap(&[OUTPUT, ARP_SENDER], LOCAL),
    Write(ARP_SENDER_MAC),
    Goto("from_vip"),
];

pub const ARP_RULES: Ruleset = Ruleset {
    table: TableId {
        family: ARP,
        name: TABLE,
    },
    maps: &[map_to_mac(LOCAL, &[Type::InterfaceName, Type::Ipv4Address])],
    chains: &[
        Chain {
            name: "output",
            hook: Some((1, 0)),
            rules: &[SPEAK_AS_VIP, SPEAK_AS_VIP],
        },
        chain("from_vip", &[&[Is(ARP_OPERATION, &[0, 2]), Drop]]),
    ],
};

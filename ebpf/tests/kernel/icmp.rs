//! What the filter does with echo replies and ICMP errors, and with ARP and ND.

use std::net::IpAddr;

use evpulse_ebpf::DropReason;
use evpulse_engine::packet::{Discovery, Ends, Form, IcmpError, Message, Quoted};
use evpulse_engine::{Family, IcmpCause, Mac, PROBE_PORTS, Source};

use crate::support::frame::{BACKEND_MAC, Reply, SOURCE, UDP_PORT, VNI, backend};
use crate::support::rig::Verdict::{self, Drop, Pass, Redirect};
use crate::support::rig::{Rig, in_every_layout};

/// Runs `test` in all four pairings, with the way from the backend to the source and a run_filter of
/// inner frames.
fn in_every_pairing(rig: &Rig, test: impl Fn(Ends, &dyn Fn(&[u8]) -> Verdict)) {
    for (outer, inner) in Family::BOTH
        .into_iter()
        .flat_map(|it| Family::BOTH.map(|other| (it, other)))
    {
        let tunnel = Reply::new(outer, inner).with(|reply| reply.vlan = Some(100));
        let ends = Ends::new(tunnel.inner.from, tunnel.inner.to).unwrap();
        test(ends, &|frame| rig.verdict_on(&tunnel.around(frame)));
    }
}

fn message(ends: Ends, form: Form) -> Message {
    Message {
        from_mac: BACKEND_MAC,
        to_mac: SOURCE.mac,
        ends,
        from_port: backend(Family::of(ends.from())).port(),
        to_port: *PROBE_PORTS.start(),
        token: 0x1234_5678,
        form,
    }
}

const ERRORS: [Form; 3] = [
    Form::PORT_UNREACHABLE,
    Form::error(Quoted::TcpSegment, IcmpCause::Prohibited),
    Form::error(Quoted::EchoRequest, IcmpCause::TimeExceeded),
];

fn next_to(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(ip) => IpAddr::V4((ip.to_bits() ^ 1).into()),
        // It is in the same solicited-node group.
        IpAddr::V6(ip) => IpAddr::V6((ip.to_bits() ^ 1 << 40).into()),
    }
}

/// Where the ICMP header starts.
fn icmp_offset(ends: Ends) -> usize {
    if ends.to().is_ipv4() { 34 } else { 54 }
}

fn echo_replies_and_refusals_get_the_checks_that_tcp_gets(rig: Rig) {
    in_every_pairing(&rig, |ends, run_filter| {
        for form in ERRORS.into_iter().chain([Form::EchoReply]) {
            let good = message(ends, form);
            assert_eq!(run_filter(&good.frame()), Redirect);
            let between = |from, to| Message {
                ends: Ends::new(from, to).unwrap(),
                ..good
            };
            for (wrong, reason) in [
                (
                    Message {
                        from_mac: Mac([2; 6]),
                        ..good
                    },
                    DropReason::BackendMac,
                ),
                (
                    Message {
                        from_port: 1,
                        ..good
                    },
                    DropReason::UnknownBackend,
                ),
                (
                    Message {
                        to_port: good.to_port - 1,
                        ..good
                    },
                    DropReason::SourcePort,
                ),
                (
                    between(next_to(ends.from()), ends.to()),
                    DropReason::UnknownBackend,
                ),
                (
                    between(ends.from(), next_to(ends.to())),
                    DropReason::SourceAddress,
                ),
            ] {
                assert_eq!(run_filter(&wrong.frame()), Drop(reason), "{wrong:?}");
            }
            let frame = good.frame();
            for at in icmp_offset(ends) + 1..frame.len() {
                let mut damaged = frame.to_vec();
                damaged[at] ^= 0x80;
                // Damage to the quote's version, protocol or ICMP type makes it about something else.
                let in_quote = at.wrapping_sub(icmp_offset(ends) + 8);
                let (telling, icmp_type) = match ends.to().is_ipv4() {
                    true => (&[0, 9][..], 20),
                    false => (&[6][..], 40),
                };
                let expected = match form {
                    Form::Error(_) if telling.contains(&in_quote) => Pass,
                    Form::Error(it)
                        if (it.quoted, in_quote) == (Quoted::EchoRequest, icmp_type) =>
                    {
                        Pass
                    }
                    _ => Drop(DropReason::IcmpChecksum),
                };
                assert_eq!(run_filter(&damaged), expected, "byte {at} of {good:?}");
            }
            for length in 14..frame.len() {
                assert_ne!(run_filter(&frame[..length]), Redirect, "{length} bytes");
            }
            assert_eq!(
                run_filter(&[&frame[..], &[0; 200]].concat()),
                Drop(DropReason::Oversized)
            );
        }
    });
}

fn an_error_from_another_address_is_held_to_the_backend_that_it_quotes(rig: Rig) {
    in_every_pairing(&rig, |ends, run_filter| {
        let firewall = next_to(ends.from());
        for form in ERRORS {
            let Form::Error(error) = form else {
                unreachable!()
            };
            let from = |sender, ends| message(ends, Form::Error(IcmpError { sender, ..error }));
            let good = from(Some(firewall), ends);
            assert_eq!(run_filter(&good.frame()), Redirect);

            let from_mac = Mac([2; 6]);
            let verdict = run_filter(&Message { from_mac, ..good }.frame());
            assert_eq!(verdict, Drop(DropReason::BackendMac));
            let rejected = rig.filter.entries.last_rejected(VNI).unwrap();
            assert_eq!(rejected.backend, backend(Family::of(ends.from())));

            let about_another = from(Some(ends.from()), Ends::new(firewall, ends.to()).unwrap());
            let verdict = run_filter(&about_another.frame());
            assert_eq!(verdict, Drop(DropReason::UnknownBackend));
        }
    });
}

fn other_icmp_and_datagrams_for_the_source_pass(rig: Rig) {
    in_every_pairing(&rig, |ends, run_filter| {
        assert_eq!(run_filter(&message(ends, Form::Datagram).frame()), Pass);
        let ours = if ends.to().is_ipv4() {
            [0, 3, 11, 12]
        } else {
            [129, 1, 3, 4]
        };
        let mut frame = message(ends, Form::PORT_UNREACHABLE).frame().to_vec();
        for kind in (0..=u8::MAX).filter(|kind| !ours.contains(kind)) {
            frame[icmp_offset(ends)] = kind;
            assert_eq!(run_filter(&frame), Pass, "type {kind}");
        }
    });
}

fn arp_and_nd_are_taken_only_on_request_and_only_for_the_source(mut rig: Rig) {
    let expect = |rig: &Rig, verdict: Verdict| {
        in_every_pairing(rig, |ends, run_filter| {
            let mac = BACKEND_MAC;
            let answer = |to| Discovery::answer(mac, ends, to).frame();
            assert_eq!(
                run_filter(&Discovery::Solicitation { mac, ends }.frame()),
                verdict
            );
            assert_eq!(run_filter(&answer(SOURCE.mac)), verdict);
            assert_eq!(run_filter(&answer(Mac([2; 6]))), Pass);
            let other = Ends::new(ends.from(), next_to(ends.to())).unwrap();
            assert_eq!(
                run_filter(&Discovery::Solicitation { mac, ends: other }.frame()),
                Pass
            );
            // A holder defends an address by telling everyone.
            let defence = |ends| Discovery::answer(mac, ends, Mac::BROADCAST).frame();
            assert_eq!(run_filter(&defence(ends.reversed())), verdict);
            assert_eq!(run_filter(&defence(other.reversed())), Pass);
            let asks = Discovery::Solicitation {
                mac,
                ends: ends.reversed(),
            };
            assert_eq!(run_filter(&asks.frame()), Pass);
            // A group's MAC admits nothing else, and the source's own admits what it did.
            let reply = message(ends, Form::EchoReply);
            assert_eq!(
                run_filter(
                    &Message {
                        to_mac: Mac::BROADCAST,
                        ..reply
                    }
                    .frame()
                ),
                Pass
            );
            assert_eq!(run_filter(&reply.frame()), Redirect);
        });
    };
    expect(&rig, Pass);
    rig.filter.entries.set_discovery(VNI, true).unwrap();
    expect(&rig, Redirect);
    rig.filter.entries.set_discovery(VNI, false).unwrap();
    expect(&rig, Pass);

    rig.filter.entries.set_discovery(VNI, true).unwrap();
    let solicitations_pass = |rig: &Rig| {
        in_every_pairing(rig, |ends, run_filter| {
            let mac = BACKEND_MAC;
            assert_eq!(
                run_filter(&Discovery::Solicitation { mac, ends }.frame()),
                Pass
            );
        });
    };
    let moved = Source {
        ipv4: None,
        ipv6: "fd00:1::1:251".parse().ok(),
        ..SOURCE
    };
    rig.filter
        .entries
        .set_source(VNI, UDP_PORT, &moved, u32::MAX)
        .unwrap();
    solicitations_pass(&rig);
    rig.filter
        .entries
        .set_source(VNI, UDP_PORT, &SOURCE, u32::MAX)
        .unwrap();
    expect(&rig, Redirect);
    rig.filter.entries.remove_source(VNI).unwrap();
    solicitations_pass(&rig);
}

fn many_solicitations_leave_the_allowance_for_replies_alone(mut rig: Rig) {
    rig.filter
        .entries
        .set_source(VNI, UDP_PORT, &SOURCE, 1)
        .unwrap();
    rig.filter.entries.set_discovery(VNI, true).unwrap();
    let reply = Reply::new(Family::V4, Family::V4);
    let ends = Ends::new(reply.inner.from, reply.inner.to).unwrap();
    let solicitation = reply.around(
        &Discovery::Solicitation {
            mac: BACKEND_MAC,
            ends,
        }
        .frame(),
    );
    let taken = |frame: &[u8], count| {
        let redirected = (0..count).filter(|_| rig.verdict_on(frame) == Redirect);
        redirected.count()
    };
    rig.filter.entries.intake().begin_reading(20);
    assert_eq!(
        (taken(&solicitation, 30), taken(&reply.bytes(), 30)),
        (10, 20)
    );

    rig.filter.entries.intake().begin_reading(10_000);
    let taken = 30 + taken(&solicitation, 2000);
    assert!((1024..1200).contains(&taken), "{taken}");
    rig.expect(&reply, Redirect);
}

in_every_layout!(
    echo_replies_and_refusals_get_the_checks_that_tcp_gets,
    an_error_from_another_address_is_held_to_the_backend_that_it_quotes,
    other_icmp_and_datagrams_for_the_source_pass,
    arp_and_nd_are_taken_only_on_request_and_only_for_the_source,
    many_solicitations_leave_the_allowance_for_replies_alone,
);

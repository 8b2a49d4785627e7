//! The monitor port, on a bridge that floods to it whatever `far` sends.

use std::fs;
use std::net::UdpSocket;
use std::sync::Arc;

use etherparse::{SlicedPacket, TransportSlice};
use evpulse_ebpf::{Socket, Tap, TapWriter};
use evpulse_engine::{Family, Mac, Source};

use crate::support::frame::{BACKEND_MAC, Reply, SOURCE, backend};
use crate::support::host::{SMALL, isolate};
use crate::support::{FAR, add_veth, bind, bring_up, good_reply, run, send, wait_until};

fn bridged_tap() -> (Tap, Socket) {
    isolate();
    add_veth("");
    let tap = Tap::open("monitor", &SOURCE).unwrap();
    run("ip link add br0 type bridge mcast_snooping 0");
    for port in ["monitor", "near"] {
        run(&format!("ip link set {port} master br0"));
    }
    bring_up("monitor");
    bring_up("br0");
    wait_until_forwarding();
    (tap, bind(FAR, 0, SMALL))
}

fn wait_until_forwarding() {
    wait_until("both ports forward", || {
        run("bridge link").matches("forwarding").count() == 2
    });
}

fn next_frame(tap: &Tap) -> Vec<u8> {
    let (mut buffer, mut len) = ([0; 2048], None);
    wait_until("a frame arrives", || {
        len = tap.receive(&mut buffer).unwrap();
        len.is_some()
    });
    buffer[..len.unwrap()].to_vec()
}

fn tcp_to(mac: Mac) -> Vec<u8> {
    good_reply().with(|reply| reply.to_mac = mac).inner_frame()
}

/// A multicast IPv6 packet whose payload starts with `first_byte`.
fn ipv6_multicast(protocol: u8, first_byte: u8) -> Vec<u8> {
    let packet = Reply::new(Family::V4, Family::V6).with(|reply| {
        reply.to_mac = Mac([0x33, 0x33, 0xff, 0, 2, 0x50]);
        reply.inner.protocol = protocol;
        reply.from_port = u16::from(first_byte) << 8;
    });
    packet.inner_frame()
}

/// A request from 10.1.0.`from` for 10.1.0.`target`.
fn arp_request(Mac(mac): Mac, from: u8, target: u8) -> Vec<u8> {
    let header = [0x08, 0x06, 0, 1, 0x08, 0, 6, 4, 0, 1];
    let addresses = [10, 1, 0, from, 0, 0, 0, 0, 0, 0, 10, 1, 0, target];
    [&Mac::BROADCAST.0[..], &mac, &header, &mac, &addresses].concat()
}

#[test]
fn only_frames_for_the_source_and_address_resolution_are_queued() {
    let (tap, mut far) = bridged_tap();
    let unwanted = [
        tcp_to(Mac::BROADCAST),
        tcp_to(Mac([2, 0x65, 0x76, 0, 0, 2])),
        tcp_to(Mac([2, 0x65, 0x77, 0, 0, 1])),
        ipv6_multicast(58, 134),
        ipv6_multicast(58, 137),
        ipv6_multicast(17, 135),
    ];
    let wanted = [
        tcp_to(SOURCE.mac),
        arp_request(BACKEND_MAC, 11, 250),
        ipv6_multicast(58, 135),
        ipv6_multicast(58, 136),
    ];
    for frame in &wanted {
        unwanted
            .iter()
            .chain([frame])
            .for_each(|frame| send(&mut far, frame));
        assert_eq!(&next_frame(&tap), frame);
    }
    assert_eq!(tap.receive(&mut [0; 64]).unwrap(), None);
}

#[test]
fn the_kernel_answers_what_is_sent_and_finishes_its_checksums() {
    let (tap, _) = bridged_tap();
    // Or it would answer for the address too.
    run("ip link set far down");
    run("ip address add 10.1.0.1/24 dev br0");
    tap.send(&arp_request(SOURCE.mac, 250, 1)).unwrap();
    let answer = next_frame(&tap);
    assert_eq!(
        (&answer[..6], &answer[20..22]),
        (&SOURCE.mac.0[..], &[0, 2][..])
    );

    let (from, to) = ([10, 1, 0, 1], SOURCE.ipv4.unwrap());
    UdpSocket::bind("10.1.0.1:0")
        .unwrap()
        .send_to(b"hello", (to, 9))
        .unwrap();
    let frame = next_frame(&tap);
    let Some(TransportSlice::Udp(udp)) = SlicedPacket::from_ethernet(&frame).unwrap().transport
    else {
        panic!("{frame:?} is not UDP");
    };
    let finished = udp
        .to_header()
        .calc_checksum_ipv4_raw(from, to.octets(), b"hello");
    assert_eq!(udp.checksum(), finished.unwrap());
}

#[test]
fn what_the_kernel_routes_to_the_source_is_queued_but_not_its_redirects() {
    let (tap, _) = bridged_tap();
    run("ip link set far down");
    let gateway = Mac([2, 0, 0, 0, 0, 0xfe]);
    run(&format!("ip link set br0 address {gateway}"));
    for setting in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
        fs::write(format!("/proc/sys/net/{setting}"), "1").unwrap();
    }
    // The kernel sends an IPv6 redirect from its link-local address.
    for address in ["10.1.0.1/24", "fd00:1::1/64 nodad", "fe80::1/64 nodad"] {
        run(&format!("ip address add {address} dev br0"));
    }
    for family in Family::BOTH {
        let (source, backend) = (SOURCE.ip(family).unwrap(), backend(family).ip());
        for (ip, mac) in [(source, SOURCE.mac), (backend, BACKEND_MAC)] {
            run(&format!("ip neigh add {ip} lladdr {mac} dev br0"));
        }
        let reply = Reply::new(family, family).with(|it| it.to_mac = gateway);
        let probe = reply.with(|it| {
            (it.from_mac, it.inner.from, it.inner.to) = (SOURCE.mac, source, backend);
        });
        // It leaves by the interface that it came in on, which draws a redirect.
        wait_until("the kernel has sent a redirect", || {
            tap.send(&probe.inner_frame()).unwrap();
            let counter = ["IcmpOutRedirects", "Icmp6OutRedirects"][usize::from(source.is_ipv6())];
            let counts = run(&format!("nstat --ignore --noupdate {counter}"));
            counts.contains(counter)
        });
        tap.send(&reply.inner_frame()).unwrap();
        let frame = next_frame(&tap);
        assert_eq!(frame[..12], [SOURCE.mac.0, gateway.0].concat());
        assert!(frame.ends_with(&reply.segment()), "{frame:02x?}");
    }
}

#[test]
fn the_device_outlives_its_owner_and_takes_the_next_ones_filter() {
    let (tap, mut far) = bridged_tap();
    let index = tap.index();
    let taken = Tap::open("monitor", &SOURCE).unwrap_err().to_string();
    assert!(taken.contains("no other device or process"), "{taken}");
    drop(tap);

    let mac = Mac([2, 0, 0, 0, 9, 9]);
    let mut reopened = None;
    // Another test's child process may hold the descriptor between its fork and exec.
    wait_until("the device is free", || {
        reopened = Tap::open("monitor", &Source { mac, ..SOURCE }).ok();
        reopened.is_some()
    });
    let tap = reopened.unwrap();
    assert_eq!(tap.index(), index);
    wait_until("the port has carrier", || {
        run("ip link show monitor").contains("state UP")
    });
    wait_until_forwarding();
    send(&mut far, &tcp_to(SOURCE.mac));
    send(&mut far, &tcp_to(mac));
    assert_eq!(next_frame(&tap), tcp_to(mac));
}

#[test]
fn a_name_that_is_invalid_or_another_devices_is_refused() {
    isolate();
    add_veth("");
    let links = || run("ip -brief link").lines().count();
    let before = links();
    for name in ["near", "", "sixteen-letters!", "tap%d", "a/b", "a\0b"] {
        let error = Tap::open(name, &SOURCE).unwrap_err().to_string();
        assert!(error.contains("name"), "{error}");
    }
    assert_eq!(links(), before);
}

#[test]
fn a_queue_that_overflowed_is_told_from_one_that_did_not() {
    let (tap, mut far) = bridged_tap();
    let frame = tcp_to(SOURCE.mac);
    for (queue_len, sent, overflowed) in
        [(1000, 900, false), (2000, 1500, false), (2000, 2100, true)]
    {
        run(&format!("ip link set monitor txqueuelen {queue_len}"));
        (0..sent).for_each(|_| send(&mut far, &frame));
        for _ in 0..sent.min(queue_len - 32) {
            next_frame(&tap);
        }
        while tap.receive(&mut [0; 64]).unwrap().is_some() {}
        assert_eq!(
            tap.overflows() > 0,
            overflowed,
            "{sent} frames into {queue_len}"
        );
    }
}

#[test]
fn a_batch_leaves_in_order_and_only_a_port_that_is_down_is_named() {
    let (up, _) = bridged_tap();
    run("ip link set far down");
    run("ip address add 10.1.0.1/24 dev br0");
    let (up, down) = (Arc::new(up), Arc::new(Tap::open("down", &SOURCE).unwrap()));
    let mut writer = TapWriter::new().unwrap();
    for _ in 0..3 {
        let (mut askers, mut refused) = (Vec::new(), Vec::new());
        writer.push(&down, &tcp_to(BACKEND_MAC));
        while !writer.is_full() {
            askers.push(100 + askers.len() as u8);
            writer.push(&up, &arp_request(SOURCE.mac, askers[askers.len() - 1], 1));
        }
        writer.flush(|tap| refused.push(tap.index())).unwrap();
        assert_eq!(refused, [down.index()]);
        // The last byte of an answer is that of the address which asked.
        let answered = askers.iter().map(|_| next_frame(&up)[41]);
        assert_eq!(Vec::from_iter(answered), askers);
    }
}

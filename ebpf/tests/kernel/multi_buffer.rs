//! Replies that a driver hands over in several buffers, on their whole way to a socket.
//!
//! A test run stops at the verdict, and veth splits only frames that are longer than a page. So `near`
//! sends such a frame, which ends with the reply, and a program on `far` cuts off all the rest and
//! sends it back. That leaves only the reply's Ethernet header in the linear part.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::ptr;

use evpulse_ebpf::AttachMode;
use evpulse_engine::Family;
use libbpf_rs::libbpf_sys::{BPF_FUNC_xdp_adjust_head, XDP_FLAGS_DRV_MODE, XDP_TX, bpf_xdp_attach};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::support::frame::Reply;
use crate::support::host::{instruction, load_program};
use crate::support::test_run::kernel_version;
use crate::support::{FAR, NEAR, now, receive, serve, veth_and_filter, wait_until};

const ETHERNET: usize = 14;

fn return_frames_from_far() {
    let program = load_program(&[
        // r2 = ctx->data_end; r3 = ctx->data; r2 -= r3; r2 -= ETHERNET
        instruction(0x61, 2, 1, 4, 0),
        instruction(0x61, 3, 1, 0, 0),
        instruction(0x1f, 2, 3, 0, 0),
        instruction(0x17, 2, 0, 0, ETHERNET as i32),
        // bpf_xdp_adjust_head(ctx, r2); return XDP_TX
        instruction(0x85, 0, 0, 0, BPF_FUNC_xdp_adjust_head as i32),
        instruction(0xb7, 0, 0, 0, XDP_TX as i32),
        instruction(0x95, 0, 0, 0, 0),
    ]);
    let fd = program.as_raw_fd();
    // SAFETY: the options may be null.
    let result = unsafe { bpf_xdp_attach(FAR as i32, fd, XDP_FLAGS_DRV_MODE, ptr::null()) };
    assert_eq!(result, 0);
}

/// A packet socket on `near`. It sends frames of any length, and reads what the filter passes.
fn packet_socket() -> File {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None).unwrap();
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: NEAR as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let (start, len) = ((&raw const address).cast(), size_of_val(&address) as u32);
    // SAFETY: the address has that length.
    let result = unsafe { libc::bind(socket.as_raw_fd(), start, len) };
    assert_eq!(result, 0, "{}", io::Error::last_os_error());
    socket.into()
}

fn next_passed(mut socket: &File) -> Vec<u8> {
    let (mut buffer, mut len) = (vec![0; 9000], None);
    wait_until("a frame is passed to the kernel", || {
        len = socket.read(&mut buffer).ok();
        len.is_some()
    });
    buffer[..len.unwrap()].to_vec()
}

#[test]
fn a_reply_in_two_buffers_reaches_the_socket_whole_or_else_the_kernel() {
    let mut filter = veth_and_filter("mtu 9000");
    let mut socket = serve(&mut filter, AttachMode::Native);
    return_frames_from_far();
    let mut wire = packet_socket();

    let long = [0xee; 8000];
    wire.write_all(&long).unwrap();
    let returned = next_passed(&wire).len();
    assert!(returned > ETHERNET, "veth kept a long frame in one buffer");
    let padding = &long[returned..];

    for (family, count) in Family::BOTH.into_iter().zip(1..) {
        let (reply, before) = (Reply::new(family, family).bytes(), now());
        wire.write_all(&[padding, &reply].concat()).unwrap();
        let entries = &filter.entries;
        let counts = || (entries.counters().redirected, entries.intake().unbound());
        wait_until("the filter has seen the reply", || {
            counts().0 + counts().1 == count
        });
        if counts().0 == count {
            let (frame, stamp) = receive(&mut socket, 1).remove(0);
            assert_eq!(frame[8..], reply[8..]);
            assert!((before..=now()).contains(&stamp));
        } else {
            assert!(kernel_version() < (6, 6), "the reply was not redirected");
            assert_eq!(next_passed(&wire), reply);
        }
    }
}

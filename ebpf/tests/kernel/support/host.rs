//! A private network namespace, and the least that runs the filter in it.

use std::net::Ipv4Addr;
use std::os::fd::{FromRawFd, OwnedFd};

use evpulse_ebpf::{AttachMode, Filter, FrameSize, Socket, SocketOptions};
use evpulse_engine::{Family, Mac, NextHop, ReplyFrom};
use libbpf_rs::libbpf_sys::{self, bpf_insn, bpf_prog_load_opts};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::frame::{
    BACKEND_MAC, L3VNI, REMOTE_ROUTER, SOURCE, UDP_PORT, VNI, backend, routed_backend,
};

/// Test runs pretend that the frame came in on queue 0 of this interface.
pub const LOOPBACK: u32 = 1;
pub const SMALL: SocketOptions = SocketOptions {
    rx_frames: 64,
    tx_frames: 64,
    frame_size: FrameSize::Short,
    zero_copy: false,
};
pub const LONG: SocketOptions = SocketOptions {
    frame_size: FrameSize::Long,
    ..SMALL
};

/// Moves this thread, and what it starts, into new network and mount namespaces.
pub fn isolate() {
    // SAFETY: the descriptor table stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWNS) }.expect("this needs root");
}

/// Gives the filter the source and the backends of `Reply::new`, with no rate limit to speak of.
pub fn add_tenant(filter: &mut Filter) {
    filter
        .entries
        .set_source(VNI, UDP_PORT, &SOURCE, u32::MAX)
        .unwrap();
    for family in Family::BOTH {
        filter
            .entries
            .set_backend(VNI, backend(family), &ReplyFrom::Station(BACKEND_MAC))
            .unwrap();
    }
}

/// Gives that source the L3VNI and the backends of `Reply::as_routed`.
pub fn add_routing(filter: &mut Filter) {
    filter.entries.set_routed(VNI, Some(L3VNI)).unwrap();
    for backend in Family::BOTH.map(routed_backend) {
        let from = routers([REMOTE_ROUTER]);
        filter.entries.set_backend(VNI, backend, &from).unwrap();
    }
}

/// A route with a VTEP for each of these router MACs.
pub fn routers(macs: impl IntoIterator<Item = Mac>) -> ReplyFrom {
    let next_hop = |(router_mac, number)| NextHop {
        vtep: Ipv4Addr::from_bits(number).into(),
        router_mac,
        vni: L3VNI.vni,
    };
    ReplyFrom::Routers(macs.into_iter().zip(0x0aff_0001..).map(next_hop).collect())
}

/// Makes the filter ready to redirect in test runs, for as long as the socket lives.
pub fn serve_test_runs(filter: &mut Filter, options: SocketOptions) -> Socket {
    add_tenant(filter);
    filter
        .attachments
        .attach(LOOPBACK, false, AttachMode::Generic)
        .unwrap();
    let socket = Socket::bind(LOOPBACK, 0, options).unwrap();
    filter.attachments.register(LOOPBACK, 0, &socket).unwrap();
    socket
}

/// An XDP program called `bystander` that passes everything.
pub fn empty_program() -> OwnedFd {
    // r0 = XDP_PASS; exit
    load_program(&[instruction(0xb7, 0, 0, 0, 2), instruction(0x95, 0, 0, 0, 0)])
}

pub fn instruction(code: u8, destination: u8, source: u8, off: i16, imm: i32) -> bpf_insn {
    bpf_insn {
        code,
        _bitfield_1: bpf_insn::new_bitfield_1(destination, source),
        off,
        imm,
        ..bpf_insn::default()
    }
}

/// An XDP program called `bystander`, which takes frames in several buffers too.
pub fn load_program(code: &[bpf_insn]) -> OwnedFd {
    let (name, licence) = (c"bystander".as_ptr(), c"MIT".as_ptr());
    let kind = libbpf_sys::BPF_PROG_TYPE_XDP;
    let mut options = bpf_prog_load_opts {
        sz: size_of::<bpf_prog_load_opts>() as _,
        prog_flags: libbpf_sys::BPF_F_XDP_HAS_FRAGS,
        ..bpf_prog_load_opts::default()
    };
    let (start, len) = (code.as_ptr(), code.len() as _);
    // SAFETY: the strings end in NUL, and `code` has that many instructions.
    let fd = unsafe { libbpf_sys::bpf_prog_load(kind, name, licence, start, len, &mut options) };
    assert!(fd >= 0, "loading a test's program failed with {fd}");
    // SAFETY: the descriptor is new.
    unsafe { OwnedFd::from_raw_fd(fd) }
}

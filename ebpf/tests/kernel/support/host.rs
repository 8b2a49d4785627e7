//! A private network namespace, and the least that runs the filter in it.

use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;

use evpulse_ebpf::{AttachMode, Filter, Socket, SocketOptions};
use evpulse_engine::Family;
use libbpf_rs::libbpf_sys::{self, bpf_insn};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::frame::{BACKEND_MAC, SOURCE, UDP_PORT, VNI, backend};

/// Test runs pretend that the frame came in on queue 0 of this interface.
pub const LOOPBACK: u32 = 1;
pub const SMALL: SocketOptions = SocketOptions {
    rx_frames: 64,
    tx_frames: 64,
    zero_copy: false,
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
            .set_backend(VNI, backend(family), BACKEND_MAC)
            .unwrap();
    }
}

/// Makes the filter ready to redirect in test runs, for as long as the socket lives.
pub fn serve_test_runs(filter: &mut Filter) -> Socket {
    add_tenant(filter);
    filter
        .attachments
        .attach(LOOPBACK, false, AttachMode::Generic)
        .unwrap();
    let socket = Socket::bind(LOOPBACK, 0, SMALL).unwrap();
    filter.attachments.register(LOOPBACK, 0, &socket).unwrap();
    socket
}

/// An XDP program called `bystander` that passes everything.
pub fn empty_program() -> OwnedFd {
    let instruction = |code, imm| bpf_insn {
        code,
        imm,
        ..bpf_insn::default()
    };
    // r0 = XDP_PASS; exit
    let code = [instruction(0xb7, 2), instruction(0x95, 0)];
    let (name, licence) = (c"bystander".as_ptr(), c"MIT".as_ptr());
    let kind = libbpf_sys::BPF_PROG_TYPE_XDP;
    // SAFETY: the strings end in NUL, and `code` has two instructions.
    let fd = unsafe {
        libbpf_sys::bpf_prog_load(kind, name, licence, code.as_ptr(), 2, ptr::null_mut())
    };
    assert!(fd >= 0, "loading an empty program failed with {fd}");
    // SAFETY: the descriptor is new.
    unsafe { OwnedFd::from_raw_fd(fd) }
}

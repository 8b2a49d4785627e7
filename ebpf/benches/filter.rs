//! What the filter costs for each kind of frame, over an empty program. Needs root.

#[path = "../tests/kernel/support/frame.rs"]
mod frame;
#[path = "../tests/kernel/support/host.rs"]
mod host;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use evpulse_ebpf::Filter;
use evpulse_engine::{Family, Mac};
use libbpf_rs::libbpf_sys::{bpf_prog_test_run_opts, bpf_test_run_opts};

use self::frame::Reply;

const ROUNDS: usize = 11;
const REPEATS: i32 = 500_000;

/// The kernel's own mean over many runs, in nanoseconds.
fn mean_time(program: BorrowedFd<'_>, frame: &[u8]) -> i64 {
    let mut run = bpf_test_run_opts {
        sz: size_of::<bpf_test_run_opts>() as _,
        data_in: frame.as_ptr().cast(),
        data_size_in: frame.len() as u32,
        repeat: REPEATS,
        ..bpf_test_run_opts::default()
    };
    // SAFETY: `run` points only at `frame`, with its length.
    let result = unsafe { bpf_prog_test_run_opts(program.as_raw_fd(), &mut run) };
    assert_eq!(result, 0);
    run.duration.into()
}

fn main() {
    host::isolate();
    let empty = host::empty_program();
    let mut filter = Filter::load(None).unwrap();
    let _socket = host::serve_test_runs(&mut filter);

    let (ipv4, ipv6) = (
        Reply::new(Family::V4, Family::V4),
        Reply::new(Family::V6, Family::V6),
    );
    let frames = [
        ("not VXLAN", ipv4.with(|reply| reply.outer.protocol = 6)),
        (
            "someone else's VXLAN",
            ipv4.with(|reply| reply.to_mac = Mac([2; 6])),
        ),
        (
            "the same, to a MAC that ends like a source's",
            ipv4.with(|reply| reply.vni += 1),
        ),
        ("a valid reply, IPv4 in IPv4", ipv4),
        ("a valid reply, IPv6 in IPv6", ipv6),
    ];
    println!("Nanoseconds over an empty program: median (range) of {ROUNDS} rounds");
    for (name, reply) in frames {
        let frame = reply.bytes();
        let extra =
            |_| mean_time(filter.attachments.as_fd(), &frame) - mean_time(empty.as_fd(), &frame);
        let mut rounds: [i64; ROUNDS] = std::array::from_fn(extra);
        rounds.sort_unstable();
        let (least, median, most) = (rounds[0], rounds[ROUNDS / 2], rounds[ROUNDS - 1]);
        println!("{name:<46}{median:>4} ({least} to {most})");
    }
    assert_eq!(
        filter.entries.counters().redirected,
        2 * ROUNDS as u64 * REPEATS as u64
    );
}

//! What the filter costs for each kind of frame, over an empty program. Needs root.

#[path = "../tests/kernel/support/frame.rs"]
mod frame;
#[path = "../tests/kernel/support/host.rs"]
mod host;
#[path = "../tests/kernel/support/test_run.rs"]
mod test_run;

use std::os::fd::{AsFd, BorrowedFd};

use evpulse_ebpf::{Filter, LONG_FRAME};
use evpulse_engine::{Family, Mac};

use self::frame::Reply;
use self::test_run::Buffers;

const ROUNDS: usize = 11;
const REPEATS: i32 = 500_000;

/// The kernel's own mean over many runs, in nanoseconds.
fn mean_time(program: BorrowedFd<'_>, frame: &[u8], buffers: Buffers) -> i64 {
    let run = test_run::run(program, frame, buffers, REPEATS).unwrap();
    run.nanos.into()
}

fn main() {
    host::isolate();
    let empty = host::empty_program();
    let mut filter = Filter::load(None).unwrap();
    let _socket = host::serve_test_runs(&mut filter, host::LONG);
    (filter.entries.set_carries_data(frame::VNI, true)).unwrap();

    let (ipv4, ipv6) = (
        Reply::new(Family::V4, Family::V4),
        Reply::new(Family::V6, Family::V6),
    );
    host::add_routing(&mut filter);
    let (routed_ipv4, routed_ipv6) = (ipv4.as_routed(), ipv6.as_routed());
    let by_ecmp = routed_ipv4.with(|reply| reply.from_port += 1);
    let routers = host::routers((0..64).map(|last| Mac([2, 0x52, 0, 0, 0, last])));
    let backend = (by_ecmp.inner.from, by_ecmp.from_port).into();
    (filter.entries.set_backend(frame::VNI, backend, &routers)).unwrap();

    // The bitmaps leave out the UDP port, so a frame to another one is looked up.
    let others = [
        ("not VXLAN", ipv4.with(|reply| reply.outer.protocol = 6)),
        (
            "someone else's VXLAN",
            ipv4.with(|reply| reply.to_mac = Mac([2; 6])),
        ),
        (
            "the same, needing a lookup",
            ipv4.with(|reply| reply.udp_port += 1),
        ),
        (
            "other routed traffic, IPv4 in IPv4",
            routed_ipv4.with(|reply| reply.inner.to = frame::backend(Family::V4).ip()),
        ),
        (
            "other routed traffic, IPv6 in IPv6",
            routed_ipv6.with(|reply| reply.inner.to = frame::backend(Family::V6).ip()),
        ),
        (
            "the same, needing a lookup",
            routed_ipv6.with(|reply| reply.udp_port += 1),
        ),
    ];
    let valid = [
        ("a valid reply, IPv4 in IPv4", ipv4.clone()),
        ("a valid reply, IPv6 in IPv6", ipv6.clone()),
        ("a routed reply, IPv4 in IPv4", routed_ipv4),
        ("a routed reply, IPv6 in IPv6", routed_ipv6),
        ("a routed reply, with 64 router MACs", by_ecmp),
        (
            "a longest segment, IPv4 in IPv4",
            ipv4.as_data_segment().of_len(LONG_FRAME),
        ),
        (
            "a longest segment, IPv6 in IPv6",
            ipv6.as_data_segment().of_len(LONG_FRAME),
        ),
        (
            "a longest datagram, IPv4 in IPv4",
            ipv4.as_datagram().of_len(LONG_FRAME),
        ),
    ];
    let program = filter.attachments.as_fd();
    let mut layouts = vec![("All in the linear part", Buffers::One)];
    match test_run::can_split(program) && test_run::kernel_version() >= (6, 6) {
        true => layouts.push(("With an empty linear part", Buffers::SplitAt(0))),
        false => println!("Only linear frames are measured on this kernel"),
    }
    println!("Nanoseconds over an empty program: median (range) of {ROUNDS} rounds");
    for &(layout, buffers) in &layouts {
        println!("{layout}");
        for (name, reply) in others.iter().chain(&valid) {
            let frame = reply.bytes();
            let time = |program| mean_time(program, &frame, buffers);
            let mut rounds: [i64; ROUNDS] =
                std::array::from_fn(|_| time(program) - time(empty.as_fd()));
            rounds.sort_unstable();
            let (least, median, most) = (rounds[0], rounds[ROUNDS / 2], rounds[ROUNDS - 1]);
            println!("  {name:<46}{median:>4} ({least} to {most})");
        }
    }
    assert_eq!(
        filter.entries.counters().redirected,
        (valid.len() * layouts.len() * ROUNDS) as u64 * REPEATS as u64
    );
}

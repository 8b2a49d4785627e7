//! Long frames on their whole way over a veth pair, and sockets that are too small for them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use evpulse_ebpf::{AttachMode, Filter, LONG_FRAME, MAX_FRAME, Socket, SocketOptions};

use crate::support::frame::VNI;
use crate::support::host::{LONG, SMALL, add_tenant, isolate};
use crate::support::{
    FAR, NEAR, add_veth, bind, good_reply, push, receive, veth_and_filter, wait_until,
};

fn segment(len: usize, fill: u8) -> Vec<u8> {
    let segment = good_reply().as_data_segment().of_len(len);
    segment.with(|reply| reply.payload.fill(fill)).bytes()
}

/// A filter on these ends of a new veth pair, for a source whose checks carry data.
fn filter_on(nics: &[u32], mode: AttachMode) -> Filter {
    let mut filter = veth_and_filter("");
    add_tenant(&mut filter);
    filter.entries.set_carries_data(VNI, true).unwrap();
    for &nic in nics {
        filter.attachments.attach(nic, true, mode).unwrap();
    }
    filter
}

fn register(filter: &mut Filter, nic: u32, options: SocketOptions) -> Socket {
    let socket = bind(nic, 0, options);
    filter.attachments.register(nic, 0, &socket).unwrap();
    socket
}

#[test]
fn full_rings_of_long_frames_arrive_intact_in_both_directions() {
    // A ring need not have a frame for each of its slots.
    const FRAMES: u8 = 50;
    let options = SocketOptions {
        rx_frames: FRAMES.into(),
        ..LONG
    };
    for mode in [AttachMode::Native, AttachMode::Generic] {
        let mut filter = filter_on(&[NEAR, FAR], mode);
        let mut sockets = [NEAR, FAR].map(|nic| register(&mut filter, nic, options));
        for round in 0..4 {
            let [sender, receiver] = &mut sockets;
            let fills = round * FRAMES..(round + 1) * FRAMES;
            let frames = Vec::from_iter(fills.map(|fill| segment(LONG_FRAME, fill)));
            for frame in &frames {
                wait_until("there is room to send", || push(sender, frame));
            }
            sender.flush().unwrap();
            for (sent, (frame, _)) in frames.iter().zip(receive(receiver, frames.len())) {
                assert_eq!(frame[8..], sent[8..]);
            }
            assert_eq!(receiver.losses().unwrap(), 0);
            sockets.reverse();
        }
    }
}

#[test]
fn a_socket_refuses_to_send_a_frame_that_is_longer_than_its_own() {
    isolate();
    add_veth("");
    for (options, limit) in [(SMALL, MAX_FRAME), (LONG, LONG_FRAME)] {
        let mut socket = bind(FAR, 0, options);
        assert_eq!(socket.frame_len(), limit);
        assert!(!push(&mut socket, &segment(limit + 1, 0)));
        assert!(push(&mut socket, &segment(limit, 0)));
    }
}

/// Ends the other thread's loop, also when a test fails.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn no_long_frame_reaches_a_short_socket_while_sockets_are_replaced_under_traffic() {
    let mut filter = filter_on(&[NEAR], AttachMode::Native);
    let (short, long) = (segment(MAX_FRAME, 1), segment(LONG_FRAME, 2));
    let (mut far, stopped) = (bind(FAR, 0, LONG), AtomicBool::new(false));
    thread::scope(|scope| {
        let _stop = StopOnDrop(&stopped);
        scope.spawn(|| {
            while !stopped.load(Relaxed) {
                push(&mut far, &long);
                push(&mut far, &short);
                // The veth drops what its queue has no room for.
                let _ = far.flush();
                thread::yield_now();
            }
        });
        for options in [LONG, SMALL].repeat(5) {
            let mut near = register(&mut filter, NEAR, options);
            let (mut shorts, mut longs) = (0, 0);
            wait_until("frames of each size that fits have come", || {
                near.receive(64, |frame, _| match frame[8..] == long[8..] {
                    true => longs += 1,
                    false => {
                        assert_eq!(frame[8..], short[8..]);
                        shorts += 1;
                    }
                });
                shorts > 100 && (longs > 100 || options == SMALL)
            });
            assert!(options == LONG || longs == 0);
        }
    });
}

//! AF_XDP sockets on a veth pair, and on an emulated NIC.

use std::time::Duration;
use std::{fs, thread};

use evpulse_ebpf::{
    AttachMode, Error, Filter, LONG_FRAME, MAX_FRAME, Socket, SocketOptions, receive_queues,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::support::frame::VNI;
use crate::support::host::{LONG, LOOPBACK, SMALL, add_tenant, isolate};
use crate::support::{
    FAR, NEAR, add_veth, assert_delivers, bind, bring_up, good_reply, now, push, receive, run,
    send, serve, veth_and_filter, wait_until,
};

/// A reply of the greatest length, filled with `fill`.
fn longest_reply(fill: u8) -> Vec<u8> {
    let room = MAX_FRAME - good_reply().bytes().len();
    good_reply()
        .with(|reply| reply.payload = vec![fill; room])
        .bytes()
}

#[test]
fn full_rings_of_the_longest_frames_arrive_intact_and_stamped() {
    for mode in [AttachMode::Native, AttachMode::Generic] {
        let mut filter = veth_and_filter("");
        let (mut near, mut far) = (serve(&mut filter, mode), bind(FAR, 0, SMALL));
        for round in 0..4 {
            let frames: Vec<_> = (0..64)
                .map(|frame| longest_reply(round * 64 + frame))
                .collect();
            let before = now();
            for frame in &frames {
                wait_until("there is room to send", || push(&mut far, frame));
            }
            assert!(!push(&mut far, &frames[0]));
            far.flush().unwrap();
            for (sent, (frame, time)) in frames.iter().zip(receive(&mut near, 64)) {
                assert_eq!(frame[8..], sent[8..]);
                assert!((before..=now()).contains(&time));
            }
        }
        assert_eq!(near.losses().unwrap(), 0);
    }
}

#[test]
fn a_reply_makes_the_socket_readable() {
    let mut filter = veth_and_filter("");
    let near = serve(&mut filter, AttachMode::Native);
    let is_readable = |tv_sec| {
        let timeout = Timespec { tv_sec, tv_nsec: 0 };
        poll(&mut [PollFd::new(&near, PollFlags::IN)], Some(&timeout)).unwrap() == 1
    };
    assert!(!is_readable(0));
    send(&mut bind(FAR, 0, SMALL), &good_reply().bytes());
    assert!(is_readable(60));
}

#[test]
fn frames_that_find_the_ring_full_are_reported_lost() {
    let mut filter = veth_and_filter("");
    let (mut near, mut far) = (serve(&mut filter, AttachMode::Native), bind(FAR, 0, SMALL));
    (0..100).for_each(|frame| send(&mut far, &longest_reply(frame)));
    wait_until("the losses are counted", || near.losses().unwrap() == 36);
    assert_eq!(receive(&mut near, 64)[63].0[8..], longest_reply(63)[8..]);
    drop(far);
    assert_delivers(&mut near);
}

#[test]
fn jumbo_mtu_works() {
    let mut filter = veth_and_filter("mtu 9000");
    assert_delivers(&mut serve(&mut filter, AttachMode::Native));
}

#[test]
fn replies_on_a_queue_are_counted_until_it_has_a_socket() {
    let mut filter = veth_and_filter("numrxqueues 4 numtxqueues 4");
    let mut first = serve(&mut filter, AttachMode::Native);
    let mut far = bind(FAR, 2, SMALL);
    send(&mut far, &good_reply().bytes());
    wait_until("the reply is counted", || {
        filter.entries.intake().unbound() == 1
    });
    let mut third = bind(
        NEAR,
        2,
        SocketOptions {
            tx_frames: 0,
            ..SMALL
        },
    );
    filter.attachments.register(NEAR, 2, &third).unwrap();
    send(&mut far, &good_reply().bytes());
    receive(&mut third, 1);
    assert_eq!(first.receive(1, |_, _| ()), 0);
    assert!(!push(&mut third, &good_reply().bytes()));
}

#[test]
fn the_queue_count_follows_ethtool() {
    isolate();
    add_veth("numrxqueues 4 numtxqueues 4");
    for count in [1, 4, 3] {
        run(&format!("ethtool -L near rx {count}"));
        assert_eq!(receive_queues(NEAR).unwrap(), count);
    }
}

#[test]
fn a_nic_that_does_not_say_has_one_queue_and_a_missing_one_is_an_error() {
    isolate();
    assert_eq!(receive_queues(LOOPBACK).unwrap(), 1);
    assert!(receive_queues(NEAR).is_err());
}

#[test]
fn a_queue_is_busy_until_its_socket_is_closed() {
    isolate();
    add_veth("");
    let first = bind(NEAR, 0, SMALL);
    let error = Socket::bind(NEAR, 0, SMALL).err().unwrap();
    assert!(matches!(error, Error::Busy { .. }));
    assert_eq!(
        error.to_string(),
        "another AF_XDP socket holds queue 0 of near"
    );
    drop(first);
    bind(NEAR, 0, SMALL);
}

#[test]
fn zero_copy_is_refused_by_name_where_the_driver_lacks_it() {
    isolate();
    add_veth("");
    let error = Socket::bind(
        NEAR,
        0,
        SocketOptions {
            zero_copy: true,
            ..SMALL
        },
    )
    .err()
    .unwrap();
    assert!(
        error.to_string().contains("needs a driver with zero-copy")
            && error.to_string().contains("zero_copy = false"),
        "{error}"
    );
}

#[test]
fn flush_fails_while_frames_cannot_leave_and_then_recovers() {
    let mut filter = veth_and_filter("");
    let (mut near, mut far) = (serve(&mut filter, AttachMode::Native), bind(FAR, 0, SMALL));
    // Without carrier frames are dropped; on a link that is down they wait.
    for (link, waiting) in [("near", 0), ("far", 64)] {
        run(&format!("ip link set {link} down"));
        for _ in 0..64 {
            wait_until("there is room to send", || {
                push(&mut far, &longest_reply(0))
            });
        }
        assert!(far.flush().is_err(), "{link} is down");
        run(&format!("ip link set {link} up"));
        wait_until("the link is up", || {
            run("ip link show far").contains("state UP")
        });
        far.flush().unwrap();
        receive(&mut near, waiting);
        send(&mut far, &longest_reply(1));
        assert_eq!(receive(&mut near, 1)[0].0[8..], longest_reply(1)[8..]);
    }
}

#[test]
fn one_flush_sends_more_than_the_kernel_takes_in_one_call() {
    let mut filter = veth_and_filter("");
    add_tenant(&mut filter);
    // In native mode a veth could not queue this many.
    filter
        .attachments
        .attach(NEAR, true, AttachMode::Generic)
        .unwrap();
    let mut far = bind(
        FAR,
        0,
        SocketOptions {
            tx_frames: 512,
            ..SMALL
        },
    );
    let frame = good_reply().bytes();
    assert!((0..512).all(|_| push(&mut far, &frame)));
    far.flush().unwrap();
    wait_until("all have arrived", || {
        filter.entries.intake().unbound() == 512
    });
}

/// Takes the first NIC of `scripts/vm --nic` and its peer into a new namespace, as `near` and `far`.
fn take_vm_nic() {
    let address = fs::read_to_string("/sys/class/net/nic0/address").unwrap_or_default();
    assert!(address.starts_with("02:ee:"), "this needs scripts/vm --nic");
    isolate();
    let thread = rustix::thread::gettid().as_raw_nonzero();
    for (old, new) in [("nic0", "near"), ("peer0", "far")] {
        run(&format!(
            "nsenter --net --target 1 ip link set {old} netns {thread}"
        ));
        run(&format!("ip link set {old} name {new}"));
        bring_up(new);
    }
}

#[test]
#[ignore = "needs an emulated igb; `make matrix` runs it"]
fn on_igb_a_zero_copy_driver_rests_while_it_lacks_buffers_and_goes_on_when_it_gets_some() {
    take_vm_nic();
    let index = |name| run(&format!("ip -o link show {name}"));
    let [near, far] =
        ["near", "far"].map(|it| index(it).split(':').next().unwrap().parse().unwrap());
    let mut filter = Filter::load(None).unwrap();
    add_tenant(&mut filter);
    run("ethtool -L near combined 1");
    // Fewer frames than the NIC's ring holds.
    let zero_copy = SocketOptions {
        zero_copy: true,
        ..LONG
    };
    let (mut socket, mut sender) = (bind(near, 0, zero_copy), bind(far, 0, LONG));
    (filter.attachments.attach(near, false, AttachMode::Native)).unwrap();
    filter.attachments.register(near, 0, &socket).unwrap();
    wait_until("the link is up", || index("near").contains("state UP"));

    let mut frame = good_reply().bytes();
    frame[..6].fill(0xff);
    for _ in 0..4 {
        (0..48).for_each(|_| send(&mut sender, &frame));
        assert_eq!(receive(&mut socket, 48)[47].0[8..], frame[8..]);
        let polls = || {
            let counts = fs::read_to_string("/proc/softirqs").unwrap();
            counts
                .lines()
                .find(|it| it.contains("NET_RX"))
                .unwrap()
                .to_owned()
        };
        wait_until("the driver has stopped polling", || {
            let before = polls();
            thread::sleep(Duration::from_millis(200));
            polls() == before
        });
    }

    // The machine has one NIC to take, so long frames are tried here too, in every transmit frame.
    filter.entries.set_carries_data(VNI, true).unwrap();
    (filter.attachments.attach(far, true, AttachMode::Generic)).unwrap();
    filter.attachments.register(far, 0, &sender).unwrap();
    let mut long = good_reply().as_data_segment().of_len(LONG_FRAME).bytes();
    long[..6].fill(0xff);
    let count = LONG.tx_frames as usize;
    assert!((0..count).all(|_| push(&mut socket, &long)));
    socket.flush().unwrap();
    for (frame, _) in receive(&mut sender, count) {
        assert_eq!(frame[8..], long[8..]);
    }
    send(&mut sender, &long);
    assert_eq!(receive(&mut socket, 1)[0].0[8..], long[8..]);
}

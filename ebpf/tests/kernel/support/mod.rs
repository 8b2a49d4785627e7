//! What the tests share.

pub mod frame;
pub mod host;
pub mod rig;
pub mod test_run;

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use evpulse_ebpf::{AttachMode, Error, Filter, Socket, SocketOptions};
use evpulse_engine::{Family, Time};
use rustix::time::{ClockId, clock_gettime};

use self::frame::Reply;
use self::host::{SMALL, add_tenant, isolate};

/// The interface index of `near`, the end of a veth pair that gets the filter.
pub const NEAR: u32 = 100;
/// That of `far`, which sends to it.
pub const FAR: u32 = 101;

/// Runs a command whose words are split at spaces, and gives its output.
pub fn run(line: &str) -> String {
    let mut words = line.split_whitespace();
    let output = Command::new(words.next().unwrap())
        .args(words)
        .output()
        .expect(line);
    assert!(
        output.status.success(),
        "{line}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

pub fn now() -> Time {
    Time::ZERO + Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap()
}

pub fn good_reply() -> Reply {
    Reply::new(Family::V4, Family::V4)
}

/// Brings a link up with no address, so that the kernel sends nothing of its own on it.
pub fn bring_up(name: &str) {
    run(&format!("ip link set {name} addrgenmode none"));
    run(&format!("ip link set {name} up"));
}

/// Makes the veth pair, with `settings` at both ends.
pub fn add_veth(settings: &str) {
    run(&format!(
        "ip link add near index {NEAR} {settings} type veth peer name far index {FAR} {settings}"
    ));
    bring_up("near");
    bring_up("far");
}

/// Binds a socket once the last one on that queue has let go.
pub fn bind(nic: u32, queue: u32, options: SocketOptions) -> Socket {
    let mut socket = None;
    wait_until("the queue is free", || {
        match Socket::bind(nic, queue, options) {
            Err(Error::Busy { .. }) => false,
            bound => socket.replace(bound.unwrap()).is_none(),
        }
    });
    socket.unwrap()
}

pub fn push(socket: &mut Socket, frame: &[u8]) -> bool {
    socket.push(|buffer| {
        let fits = frame.len().min(buffer.len());
        buffer[..fits].copy_from_slice(&frame[..fits]);
        frame.len()
    })
}

pub fn send(socket: &mut Socket, frame: &[u8]) {
    wait_until("there is room to send", || push(socket, frame));
    socket.flush().unwrap();
}

/// Waits for `count` frames.
pub fn receive(socket: &mut Socket, count: usize) -> Vec<(Vec<u8>, Time)> {
    let mut frames = Vec::new();
    wait_until("the frames have arrived", || {
        socket.receive(count - frames.len(), |frame, time| {
            frames.push((frame.to_vec(), time))
        });
        frames.len() == count
    });
    frames
}

/// Attaches the filter to `near`, and gives it the tenant and a socket on queue 0.
pub fn serve(filter: &mut Filter, mode: AttachMode) -> Socket {
    add_tenant(filter);
    filter.attachments.attach(NEAR, true, mode).unwrap();
    let socket = bind(NEAR, 0, SMALL);
    filter.attachments.register(NEAR, 0, &socket).unwrap();
    socket
}

/// A new namespace with the veth pair, and a filter that is attached to nothing.
pub fn veth_and_filter(settings: &str) -> Filter {
    isolate();
    add_veth(settings);
    Filter::load(None).unwrap()
}

/// Asserts that a reply sent from `far` comes out of `socket`.
pub fn assert_delivers(socket: &mut Socket) {
    let frame = good_reply().bytes();
    send(&mut bind(FAR, 0, SMALL), &frame);
    assert_eq!(receive(socket, 1)[0].0[8..], frame[8..]);
}

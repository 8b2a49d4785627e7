//! A socket that sends ARP and ND on an interface, and reads the answers that come there.

use std::io;
use std::os::fd::OwnedFd;

use evpulse_engine::packet::Discovery;
use libc::{BPF_B, BPF_H};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send, sockopt};

use crate::capture::packet_socket;
use crate::classic::{self, Field};

const ARP_REPLY: [Field; 2] = [(BPF_H, 12, 0x0806), (BPF_H, 20, 2)];
const NEIGHBOUR_ADVERTISEMENT: [Field; 3] =
    [(BPF_H, 12, 0x86dd), (BPF_B, 20, 58), (BPF_B, 54, 136)];
const OUTGOING: [Field; 1] = [(
    BPF_B,
    (libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE).cast_unsigned(),
    libc::PACKET_OUTGOING as u32,
)];
/// It holds about 2,000 answers.
const RECEIVE_BUFFER: usize = 1 << 20;
const MAX_FRAMES: usize = 4096;
const MAX_FRAME_LEN: usize = 256;

/// Dropping it waits for the kernel.
pub struct DiscoverySocket(OwnedFd);

impl DiscoverySocket {
    pub fn open(interface: u32) -> io::Result<Self> {
        let filter = classic::any_of(&[&ARP_REPLY, &NEIGHBOUR_ADVERTISEMENT], &[&OUTGOING]);
        let socket = packet_socket(interface, filter)?;
        sockopt::set_socket_recv_buffer_size_force(&socket, RECEIVE_BUFFER)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, RECEIVE_BUFFER))?;
        Ok(Self(socket))
    }

    pub fn send(&self, message: Discovery) -> io::Result<()> {
        send(&self.0, &message.frame(), SendFlags::empty())?;
        Ok(())
    }

    /// The answers that have come since the last call.
    pub fn answers(&self) -> Vec<Discovery> {
        let (mut answers, mut buffer) = (Vec::new(), [0; MAX_FRAME_LEN]);
        for _ in 0..MAX_FRAMES {
            match recv(&self.0, &mut buffer, RecvFlags::empty()) {
                Ok((length, _)) => answers.extend(Discovery::parse(&buffer[..length])),
                // It says once that the interface has been down.
                Err(Errno::NETDOWN) => {}
                Err(_) => break,
            }
        }
        answers
    }
}

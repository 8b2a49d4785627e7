//! An AF_XDP socket on one queue of a NIC.

mod fragments;
mod ring;
mod umem;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{io, slice};

use evpulse_engine::Time;
use libc::xdp_desc;
use rustix::io::Errno;
use rustix::net::xdp::{self, SocketAddrXdp, SocketAddrXdpFlags, XdpDescOptions};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use self::fragments::Fragments;
use self::ring::Ring;
use self::umem::Umem;
pub use self::umem::{FrameSize, LONG_FRAME, MAX_FRAME};
use crate::error::{Context, Error, Result};
use crate::{NicSurvey, XdpFeatures, nic};

const MAX_FRAMES: u32 = 1 << 20;
/// What one system call sends on a kernel that cannot be told to send more.
const FRAMES_PER_KICK: u32 = 32;
/// How many kicks may be wasted on a NIC with a full queue before `flush` gives up.
const SPARE_KICKS: u32 = 3;

/// A frame takes as many bytes as `frame_size` says. With zero-copy it takes 4 kB to receive, and
/// the next power of two to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SocketOptions {
    pub rx_frames: u32,
    /// Zero for a socket that only receives. It is rounded up to a power of two.
    pub tx_frames: u32,
    pub frame_size: FrameSize,
    pub zero_copy: bool,
}

pub struct Socket {
    rx: Ring<xdp_desc>,
    fill: Ring<u64>,
    tx: Ring<xdp_desc>,
    completion: Ring<u64>,
    /// The addresses of the transmit frames that the kernel does not have.
    free: Vec<u64>,
    zero_copy: bool,
    rx_frames: u32,
    /// How often a zero-copy driver had almost no frame left to receive into.
    droughts: u64,
    fragments: Fragments,
    fd: OwnedFd,
    umem: Umem,
}

impl Socket {
    pub fn bind(nic: u32, queue: u32, options: SocketOptions) -> Result<Self> {
        let nic_name = nic::label(nic);
        let kind = if options.zero_copy {
            "a zero-copy"
        } else {
            "an"
        };
        let action = &format!("bind {kind} AF_XDP socket to queue {queue} of {nic_name}");
        let socket = Self::open(options, action)?;
        let flags = match options.zero_copy {
            true => zero_copy_flags(nic::survey::features(nic)),
            false => SocketAddrXdpFlags::XDP_COPY,
        };
        match net::bind(&socket.fd, &SocketAddrXdp::new(flags, nic, queue)) {
            Ok(()) => Ok(socket),
            Err(Errno::BUSY) => Err(Error::Busy {
                nic: nic_name,
                queue,
            }),
            Err(errno) if options.zero_copy => {
                let survey = NicSurvey::of(nic).doing(action)?;
                let obstacle = survey.explain_zero_copy_refusal(Some(errno.raw_os_error()));
                Err(Error::refused(
                    action,
                    survey.driver,
                    &errno.into(),
                    obstacle,
                ))
            }
            Err(errno) => Err(Error::system(action, &errno)),
        }
    }

    pub fn is_zero_copy(&self) -> bool {
        self.zero_copy
    }

    /// The longest frame that it receives or sends.
    pub fn frame_len(&self) -> usize {
        self.umem.frame_len
    }

    fn open(options: SocketOptions, action: &str) -> Result<Self> {
        if options.rx_frames.max(options.tx_frames) > MAX_FRAMES {
            let (what, limit) = ("frames in a ring", MAX_FRAMES as usize);
            return Err(Error::TooMany { what, limit });
        }
        // A ring that is not wanted has one slot, as the kernel allows no fewer.
        let rx_size = options.rx_frames.next_power_of_two();
        let tx_size = options.tx_frames.next_power_of_two();
        let rx_frames = options.rx_frames;
        let tx_frames = if options.tx_frames == 0 { 0 } else { tx_size };

        let fd = net::socket_with(
            AddressFamily::XDP,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            None,
        )
        .needing(
            action,
            "a kernel with CONFIG_XDP_SOCKETS",
            &[libc::EAFNOSUPPORT],
        )?;
        let umem =
            Umem::new(rx_frames, tx_frames, options.frame_size, options.zero_copy).doing(action)?;
        let locked_memory = "CAP_IPC_LOCK or a higher limit on locked memory";
        umem.register(fd.as_fd())
            .needing(action, locked_memory, &[libc::ENOBUFS])?;
        let mut socket = Self::with_rings(fd, umem, rx_size, tx_size).doing(action)?;
        (socket.zero_copy, socket.rx_frames) = (options.zero_copy, rx_frames);
        socket.free = (0..tx_frames)
            .rev()
            .map(|frame| socket.umem.tx_address(frame))
            .collect();
        (0..rx_frames).for_each(|frame| socket.fill.push(socket.umem.rx_address(frame)));
        socket.fill.submit();
        socket.allow_bursts(tx_size);
        Ok(socket)
    }

    fn with_rings(fd: OwnedFd, umem: Umem, rx_size: u32, tx_size: u32) -> io::Result<Self> {
        use xdp::{XDP_UMEM_PGOFF_COMPLETION_RING as COMPLETION, XDP_UMEM_PGOFF_FILL_RING as FILL};
        sockopt::set_xdp_rx_ring_size(&fd, rx_size)?;
        sockopt::set_xdp_umem_fill_ring_size(&fd, rx_size)?;
        sockopt::set_xdp_tx_ring_size(&fd, tx_size)?;
        sockopt::set_xdp_umem_completion_ring_size(&fd, tx_size)?;
        let layouts = sockopt::xdp_mmap_offsets(&fd)?;
        Ok(Self {
            rx: Ring::map(fd.as_fd(), xdp::XDP_PGOFF_RX_RING, layouts.rx, rx_size)?,
            fill: Ring::map(fd.as_fd(), FILL, layouts.fr, rx_size)?,
            tx: Ring::map(fd.as_fd(), xdp::XDP_PGOFF_TX_RING, layouts.tx, tx_size)?,
            completion: Ring::map(fd.as_fd(), COMPLETION, layouts.cr, tx_size)?,
            free: Vec::new(),
            zero_copy: false,
            rx_frames: rx_size,
            droughts: 0,
            fragments: Fragments::new(umem.frame_len),
            fd,
            umem,
        })
    }

    /// Lets one system call send a whole ring. Older kernels refuse, which is harmless.
    fn allow_bursts(&self, frames: u32) {
        const XDP_MAX_TX_SKB_BUDGET: i32 = 9;
        /// About what the kernel charges to the send buffer for a frame, beside its bytes.
        const FRAME_OVERHEAD: usize = 768;
        let charge = frames as usize * (self.frame_len() + FRAME_OVERHEAD);
        let _ = sockopt::set_socket_send_buffer_size_force(&self.fd, charge);
        let (fd, value) = (self.fd.as_raw_fd(), (&raw const frames).cast());
        // SAFETY: the option is read from the four bytes of `frames`.
        unsafe { libc::setsockopt(fd, libc::SOL_XDP, XDP_MAX_TX_SKB_BUDGET, value, 4) };
    }

    /// Hands over up to `max` frames, each with its time of arrival, and says how many.
    ///
    /// A frame starts at the outer Ethernet header, whose first eight bytes hold that time.
    pub fn receive(&mut self, max: usize, mut each: impl FnMut(&[u8], Time)) -> usize {
        // Such a driver drops before XDP, where the kernel counts nothing for this socket. Its count
        // of empty fill rings is no use, since that also moves while the NIC has buffers left.
        if self.zero_copy && self.rx.waiting() >= self.rx_frames - self.rx_frames / 8 {
            self.droughts += 1;
        }
        let mut count = 0;
        while count < max && self.rx.waiting() > 0 {
            self.rx.drain(max - count, |entry| {
                let buffer = entry.addr & xdp::XSK_UNALIGNED_BUF_ADDR_MASK;
                let start = buffer + (entry.addr >> xdp::XSK_UNALIGNED_BUF_OFFSET_SHIFT);
                let len = entry.len as usize;
                let start = self.umem.memory.at(start as usize, len);
                // SAFETY: the bytes are in the UMEM, and ours until the fill ring is submitted.
                let bytes: &[u8] = unsafe { slice::from_raw_parts(start, len) };
                let continues = entry.options & XdpDescOptions::XDP_PKT_CONTD.bits() != 0;
                self.fragments.take(bytes, continues, |frame| {
                    let stamp = frame.first_chunk().copied().unwrap_or_default();
                    each(frame, Time::from_nanos(u64::from_ne_bytes(stamp)));
                    count += 1;
                });
                self.fill.push(buffer);
            });
            self.fill.submit();
        }
        // Also with nothing to give back: the driver may have run dry just before the last refill.
        if self.zero_copy && self.fill.needs_wakeup() && self.fill.backlog() > 0 {
            // It fails while the NIC is down, and the driver refills by itself when that ends.
            let _ = net::recv(&self.fd, &mut [0_u8; 0], RecvFlags::DONTWAIT);
        }
        count
    }

    /// Queues the frame that `write` puts in a buffer of [`Self::frame_len`] stale bytes; it returns
    /// the length. False if there is no room until the next `flush`, or no such frame would fit.
    pub fn push(&mut self, write: impl FnOnce(&mut [u8]) -> usize) -> bool {
        if self.free.is_empty() {
            self.reap();
        }
        let Some(&addr) = self.free.last() else {
            return false;
        };
        let room = self.frame_len();
        let start = self.umem.memory.at(addr as usize, room);
        // SAFETY: the bytes are in the UMEM, and the kernel does not touch a free frame.
        let len = write(unsafe { slice::from_raw_parts_mut(start, room) });
        if !(1..=room).contains(&len) {
            return false;
        }
        self.free.pop();
        let (len, options) = (len as u32, 0);
        self.tx.push(xdp_desc { addr, len, options });
        true
    }

    /// Sends what was pushed, and fails if any of it did not leave.
    ///
    /// Frames that the kernel would not take (the NIC is down or its queue is full) stay queued,
    /// and go with the next flush. With nothing queued this makes no system call.
    pub fn flush(&mut self) -> io::Result<()> {
        self.tx.submit();
        let mut outcome = Ok(());
        // Older kernels show no progress until they have taken every frame, so rather than
        // watch for it, allow as many kicks as the frames can need.
        let mut allowance = self.tx.backlog() + SPARE_KICKS * FRAMES_PER_KICK;
        while self.tx.backlog() > 0 && (!self.zero_copy || self.tx.needs_wakeup()) {
            if allowance == 0 {
                outcome = Err(Errno::AGAIN);
                break;
            }
            let frames = match net::send(&self.fd, &[], SendFlags::DONTWAIT) {
                // The driver takes it from here.
                Ok(_) if self.zero_copy => break,
                Ok(_) | Err(Errno::AGAIN | Errno::INTR) => FRAMES_PER_KICK,
                // One frame was dropped, as it is without carrier. Others may follow it.
                Err(Errno::BUSY) => {
                    outcome = Err(Errno::BUSY);
                    1
                }
                Err(errno) => {
                    outcome = Err(errno);
                    break;
                }
            };
            allowance = allowance.saturating_sub(frames);
        }
        self.reap();
        Ok(outcome?)
    }

    fn reap(&mut self) {
        self.completion
            .drain(usize::MAX, |frame| self.free.push(frame));
    }

    /// How many redirected frames were lost for want of room, since the socket was bound. In
    /// zero-copy mode it also moves when some may have been.
    pub fn losses(&self) -> io::Result<u64> {
        let statistics = sockopt::xdp_statistics(&self.fd)?;
        Ok(statistics.rx_dropped + statistics.rx_ring_full.unwrap_or(0) + self.droughts)
    }
}

/// Without need-wakeup, some drivers poll for ever while the fill ring is empty. Multi-buffer is
/// asked for at any MTU, so that the MTU can grow, but only where it would not be refused.
fn zero_copy_flags(features: Option<XdpFeatures>) -> SocketAddrXdpFlags {
    let mut flags = SocketAddrXdpFlags::XDP_ZEROCOPY | SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP;
    let multi_buffer = features.is_some_and(|has| has.zero_copy_multi_buffer);
    flags.set(SocketAddrXdpFlags::XDP_USE_SG, multi_buffer);
    flags
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn multi_buffer_is_asked_for_only_where_the_kernel_says_that_the_driver_has_it() {
        let driver = |zero_copy_multi_buffer| XdpFeatures {
            native: true,
            redirect_target: true,
            multi_buffer: true,
            zero_copy: true,
            zero_copy_multi_buffer,
        };
        let flags = [None, Some(driver(false)), Some(driver(true))].map(zero_copy_flags);
        let asks = flags.map(|it| it.contains(SocketAddrXdpFlags::XDP_USE_SG));
        assert_eq!(asks, [false, false, true]);
    }
}

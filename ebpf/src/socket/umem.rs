//! The memory that holds a socket's frames, packed as tightly as the kernel allows.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::net::sockopt::set_xdp_umem_reg;
use rustix::net::xdp::{XdpUmemReg, XdpUmemRegFlags};

use crate::mapping::Mapping;

/// The longest frame of a probe or its reply, outer headers included.
pub const MAX_FRAME: usize = 256;
/// The same for a check that carries data. It holds an inner packet of 1,280 bytes in any tunnel.
pub const LONG_FRAME: usize = 1408;
/// The most that the kernel may write to one receive buffer, headroom included.
const CHUNK: usize = 4096;

/// The longest frame that a socket receives or sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameSize {
    /// [`MAX_FRAME`] bytes.
    Short,
    /// [`LONG_FRAME`] bytes.
    Long,
}

impl FrameSize {
    pub const fn bytes(self) -> usize {
        match self {
            Self::Short => MAX_FRAME,
            Self::Long => LONG_FRAME,
        }
    }
}

/// Transmit frames come first, several to a chunk, then the receive buffers.
pub struct Umem {
    pub memory: Mapping,
    pub frame_len: usize,
    len: usize,
    tx_stride: usize,
    rx_start: usize,
    rx_stride: usize,
}

impl Umem {
    pub fn new(
        rx_frames: u32,
        tx_frames: u32,
        size: FrameSize,
        zero_copy: bool,
    ) -> io::Result<Self> {
        let frame_len = size.bytes();
        // In copy mode the kernel writes only the frame, at a fixed offset, and the filter
        // redirects none above `frame_len`: chunks may overlap. A NIC would write anything, and
        // cannot send a frame that crosses from one chunk into the next.
        let (rx_stride, tx_stride) = match zero_copy {
            true => (CHUNK, frame_len.next_power_of_two()),
            false => (frame_len, frame_len),
        };
        let rx_start = (tx_frames as usize * tx_stride).next_multiple_of(CHUNK);
        let len = (rx_start + rx_frames as usize * rx_stride + CHUNK)
            .next_multiple_of(rustix::param::page_size());
        Ok(Self {
            memory: Mapping::zeroed(len)?,
            frame_len,
            len,
            tx_stride,
            rx_start,
            rx_stride,
        })
    }

    pub fn register(&self, socket: BorrowedFd<'_>) -> rustix::io::Result<()> {
        let mut flags = XdpUmemRegFlags::empty();
        flags.set(
            XdpUmemRegFlags::XDP_UMEM_UNALIGNED_CHUNK_FLAG,
            self.rx_stride < CHUNK,
        );
        let umem = XdpUmemReg {
            addr: self.memory.at::<u8>(0, self.len) as u64,
            len: self.len as u64,
            chunk_size: CHUNK as u32,
            headroom: 0,
            flags,
            tx_metadata_len: 0,
        };
        set_xdp_umem_reg(socket, umem)
    }

    pub fn rx_address(&self, frame: u32) -> u64 {
        (self.rx_start + frame as usize * self.rx_stride) as u64
    }

    pub fn tx_address(&self, frame: u32) -> u64 {
        u64::from(frame) * self.tx_stride as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_zero_copy_transmit_frame_crosses_into_another_chunk() {
        for size in [FrameSize::Short, FrameSize::Long] {
            let umem = Umem::new(1, 64, size, true).unwrap();
            for start in (0..64).map(|frame| umem.tx_address(frame) as usize) {
                assert!(start % CHUNK + size.bytes() <= CHUNK, "{size:?} at {start}");
                assert!(start + size.bytes() <= umem.rx_address(0) as usize);
            }
        }
    }
}

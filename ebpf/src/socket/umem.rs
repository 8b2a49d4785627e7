//! The memory that holds a socket's frames, packed as tightly as the kernel allows.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::net::sockopt::set_xdp_umem_reg;
use rustix::net::xdp::{XdpUmemReg, XdpUmemRegFlags};

use crate::mapping::Mapping;

/// The longest frame that the filter redirects or a socket sends, outer headers included.
pub const MAX_FRAME: usize = 256;
/// The most that the kernel may write to one receive buffer, headroom included.
const CHUNK: usize = 4096;

/// Transmit frames come first, several to a chunk, then the receive buffers.
pub struct Umem {
    pub memory: Mapping,
    len: usize,
    rx_start: usize,
    rx_stride: usize,
}

impl Umem {
    pub fn new(rx_frames: u32, tx_frames: u32, zero_copy: bool) -> io::Result<Self> {
        // In copy mode the kernel writes only the frame, at a fixed offset, and the filter
        // redirects none above MAX_FRAME: chunks may overlap. A NIC would write anything.
        let rx_stride = if zero_copy { CHUNK } else { MAX_FRAME };
        let rx_start = (tx_frames as usize * MAX_FRAME).next_multiple_of(CHUNK);
        let len = (rx_start + rx_frames as usize * rx_stride + CHUNK)
            .next_multiple_of(rustix::param::page_size());
        Ok(Self {
            memory: Mapping::zeroed(len)?,
            len,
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

    pub fn tx_address(frame: u32) -> u64 {
        u64::from(frame) * MAX_FRAME as u64
    }
}

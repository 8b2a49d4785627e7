//! Capturing and injecting Ethernet frames, with a packet socket.

use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::ifaddrs::getifaddrs;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::wait::{WAIT_TIMEOUT, wait_for};

const BUFFER_BYTES: usize = 16 << 20;
const MAX_FRAME_LENGTH: usize = 1 << 16;

/// A tap on one interface. It records both directions from the moment it is opened, except for
/// frames that it sent itself and those that XDP takes first: tap the spine's end to see these.
pub struct Wire(OwnedFd);

impl Wire {
    /// Opens an interface of the calling thread's namespace.
    pub(crate) fn open(interface: &str) -> Result<Self> {
        let address = getifaddrs()?
            .filter(|entry| entry.interface_name == interface)
            .find_map(|entry| entry.address?.as_link_addr().copied())
            .context("there is no such interface")?;
        let socket = net::socket_with(
            AddressFamily::PACKET,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            Some(net::eth::ALL),
        )?;
        net::sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER_BYTES)?;
        nix::sys::socket::bind(socket.as_raw_fd(), &address)?;
        let wire = Self(socket);
        // Until it was bound, the socket received from every interface.
        wire.frames()?;
        Ok(wire)
    }

    /// Transmits a whole Ethernet frame out of the interface.
    pub fn send(&self, frame: &[u8]) -> Result<()> {
        net::send(&self.0, frame, SendFlags::empty()).context("cannot send a frame")?;
        Ok(())
    }

    /// Takes the frames recorded so far.
    pub fn frames(&self) -> Result<Vec<Vec<u8>>> {
        std::iter::from_fn(|| self.next_frame().transpose()).collect()
    }

    /// Takes frames until `pick` returns a value for one.
    pub fn wait_frame<T>(&self, what: &str, mut pick: impl FnMut(&[u8]) -> Option<T>) -> Result<T> {
        let mut others = 0;
        wait_for(what, WAIT_TIMEOUT, || {
            while let Some(frame) = self.next_frame()? {
                match pick(&frame) {
                    Some(found) => return Ok(found),
                    None => others += 1,
                }
            }
            anyhow::bail!("{others} other frames went by")
        })
    }

    fn next_frame(&self) -> Result<Option<Vec<u8>>> {
        let mut buffer = [0; MAX_FRAME_LENGTH];
        match net::recv(&self.0, &mut buffer, RecvFlags::DONTWAIT) {
            Ok((length, _)) => Ok(Some(buffer[..length].to_vec())),
            Err(Errno::AGAIN) => Ok(None),
            Err(error) => Err(error).context("cannot capture"),
        }
    }
}

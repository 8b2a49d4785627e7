//! What ethtool would show of a NIC. None of it needs a privilege.

use std::io;
use std::os::fd::AsRawFd;

use super::netlink::{self, Generic};
use super::{control_socket, name, request};
use crate::error::checked;

/// In words. The longest answer is the list of features, at 8 words for each of about 64.
const ANSWER_LEN: usize = 4096;

/// The commands of `linux/ethtool.h` that are used here.
#[derive(Clone, Copy)]
enum Get {
    DriverInfo = 0x03,
    Strings = 0x1b,
    RxRings = 0x2d,
    Features = 0x3a,
    Channels = 0x3c,
}

/// Gives the command's structure as words. `arguments` are those after the command's own.
fn get(nic: u32, command: Get, arguments: &[u32]) -> io::Result<Vec<u32>> {
    let (socket, mut request) = (control_socket()?, request(&name(nic)?)?);
    let mut answer = [&[command as u32], arguments].concat();
    answer.resize(ANSWER_LEN, 0);
    request.ifr_ifru.ifru_data = answer.as_mut_ptr().cast();
    // SAFETY: `answer` outlives the call, and is several times what any of these commands writes.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) })?;
    Ok(answer)
}

fn text(words: &[u32]) -> String {
    let bytes = words.iter().flat_map(|word| word.to_ne_bytes());
    bytes.take_while(|&it| it != 0).map(char::from).collect()
}

pub fn driver(nic: u32) -> io::Result<String> {
    Ok(text(&get(nic, Get::DriverInfo, &[])?[1..9]))
}

/// The counts of `ethtool -l`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Channels {
    pub rx: u32,
    pub tx: u32,
    pub combined: u32,
    /// The most receive queues that it can have.
    pub most: u32,
}

pub fn channels(nic: u32) -> io::Result<Channels> {
    let words = get(nic, Get::Channels, &[])?;
    Ok(Channels {
        rx: words[5],
        tx: words[6],
        combined: words[8],
        most: words[1].max(words[4]),
    })
}

/// How many receive queues a NIC is using now. A driver that does not say has one.
pub fn receive_queues(nic: u32) -> io::Result<u32> {
    let by_channels = channels(nic).map(|it| it.rx + it.combined);
    // The two words are ethtool_rxnfc's `data`.
    let by_rings = || get(nic, Get::RxRings, &[]).map(|words| words[2] + words[3]);
    match by_channels {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Err(error),
        Ok(queues @ 1..) => Ok(queues),
        Ok(0) | Err(_) => Ok(by_rings().unwrap_or(0).max(1)),
    }
}

/// The features that are on, by the names that `ethtool -K` takes.
pub fn offloads(nic: u32) -> io::Result<Vec<String>> {
    const FEATURE_NAMES: u32 = 4;
    const BLOCKS: u32 = 8;
    let names = get(nic, Get::Strings, &[FEATURE_NAMES])?;
    let blocks = get(nic, Get::Features, &[BLOCKS])?;
    // A block has four words for 32 features, and the third says which are active.
    let is_on = |bit: usize| blocks[2 + bit / 32 * 4 + 2] >> (bit % 32) & 1 == 1;
    let names = names[3..].chunks_exact(8).take(names[2] as usize);
    let active = names.enumerate().filter(|&(bit, _)| is_on(bit));
    Ok(active.map(|(_, name)| text(name)).collect())
}

/// What `ethtool -g` shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rings {
    /// The buffers that each receive queue holds.
    pub rx: Option<u32>,
    /// Whether headers and payload go to separate buffers.
    pub tcp_data_split: bool,
}

/// The numbers are those of `linux/ethtool_netlink.h`.
pub fn rings(nic: u32) -> Option<Rings> {
    const RINGS_GET: u8 = 15;
    const NESTED_HEADER: u16 = 0x8001;
    const DEV_INDEX: u16 = 1;
    const RX: u16 = 6;
    const TCP_DATA_SPLIT: u16 = 11;
    const ENABLED: [u8; 1] = [2];

    let device = netlink::encode(DEV_INDEX, &nic.to_ne_bytes());
    let answer = Generic::query("ethtool", RINGS_GET, NESTED_HEADER, &device)?;
    Some(Rings {
        rx: answer.get(RX).map(u32::from_ne_bytes),
        tcp_data_split: answer.get(TCP_DATA_SPLIT) == Some(ENABLED),
    })
}

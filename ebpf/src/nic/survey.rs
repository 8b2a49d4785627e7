//! What can be learnt about a NIC's XDP without attaching anything to it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;

use super::ethtool::{self, Channels, Rings};
use super::netlink::Generic;
use super::{is_up, mtu, name, xdp_program};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NicSurvey {
    pub name: String,
    pub driver: Option<String>,
    pub queues: u32,
    pub settings: NicSettings,
    /// The id of the attached XDP program, and its name if we may see that.
    pub program: Option<(u32, Option<String>)>,
    /// `None` before Linux 6.3, which is the first to tell.
    pub features: Option<XdpFeatures>,
}

/// What an operator can set, and a driver may refuse XDP for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct NicSettings {
    /// As `ip link set` has it, whatever its carrier.
    pub is_up: bool,
    pub mtu: u32,
    pub channels: Channels,
    pub rings: Rings,
    /// Those that are on.
    pub offloads: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct XdpFeatures {
    /// Native XDP, with the redirection that AF_XDP needs.
    pub native: bool,
    /// Frames can be redirected to it.
    pub redirect_target: bool,
    /// It can spread a frame over several buffers.
    pub multi_buffer: bool,
    pub zero_copy: bool,
    /// It can do that for a zero-copy socket too, which no driver can before Linux 6.6.
    pub zero_copy_multi_buffer: bool,
}

impl NicSurvey {
    pub fn of(nic: u32) -> io::Result<Self> {
        Ok(Self {
            name: name(nic)?,
            driver: ethtool::driver(nic).ok(),
            queues: ethtool::receive_queues(nic)?,
            settings: NicSettings::of(nic)?,
            program: xdp_program(nic)?.map(|id| (id, program_name(id))),
            features: features(nic),
        })
    }
}

impl NicSettings {
    pub fn of(nic: u32) -> io::Result<Self> {
        Ok(Self {
            is_up: is_up(nic)?,
            mtu: mtu(nic)?,
            channels: ethtool::channels(nic).unwrap_or_default(),
            rings: ethtool::rings(nic).unwrap_or_default(),
            offloads: ethtool::offloads(nic).unwrap_or_default(),
        })
    }

    /// It is the same for the same settings, within one process.
    pub fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish()
    }
}

/// Only CAP_SYS_ADMIN may look at someone else's program.
pub fn program_name(id: u32) -> Option<String> {
    let mut programs = aya::programs::loaded_programs().flatten();
    let program = programs.find(|program| program.id() == id)?;
    program
        .name_as_str()
        .filter(|name| !name.is_empty())
        .map(str::to_owned)
}

/// The numbers are those of `linux/netdev.h`.
pub(crate) fn features(nic: u32) -> Option<XdpFeatures> {
    const GET_DEVICE: u8 = 1;
    const IFINDEX: u16 = 1;
    const XDP_FEATURES: u16 = 3;
    const ZERO_COPY_MAX_SEGMENTS: u16 = 4;
    const BASIC_AND_REDIRECT: u64 = 0b11;
    const NDO_XMIT: u64 = 1 << 2;
    const ZERO_COPY: u64 = 1 << 3;
    const RX_SG: u64 = 1 << 5;

    let device = Generic::query("netdev", GET_DEVICE, IFINDEX, &nic.to_ne_bytes())?;
    let bits = u64::from_ne_bytes(device.get(XDP_FEATURES)?);
    let segments = device.get(ZERO_COPY_MAX_SEGMENTS).map(u32::from_ne_bytes);
    Some(XdpFeatures {
        native: bits & BASIC_AND_REDIRECT == BASIC_AND_REDIRECT,
        redirect_target: bits & NDO_XMIT != 0,
        multi_buffer: bits & RX_SG != 0,
        zero_copy: bits & ZERO_COPY != 0,
        zero_copy_multi_buffer: segments > Some(1),
    })
}

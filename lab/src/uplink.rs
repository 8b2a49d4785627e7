//! The names of the links between a host and the spine.

use crate::options::Options;

/// The address plan has room for this many uplinks on a host.
pub(crate) const MAX_UPLINKS: u8 = 4;

/// A link between a host and the spine.
#[derive(Clone, Debug)]
pub struct Uplink {
    /// The interface on the host, such as `eth0`.
    pub name: String,
    /// The interface on the spine, such as `hv1-0`.
    pub spine_port: String,
}

impl Uplink {
    pub(crate) fn new(host: u8, index: u8) -> Self {
        Self {
            name: format!("eth{index}"),
            spine_port: format!("hv{host}-{index}"),
        }
    }

    pub(crate) fn bond(host: u8) -> Self {
        Self {
            name: "bond0".into(),
            spine_port: format!("hv{host}-b"),
        }
    }

    /// The interfaces that carry this link's addresses: its own, or a bond or VLAN on top.
    pub(crate) fn routed(&self, host: u8, options: &Options) -> Self {
        let lower = if options.bond {
            &Self::bond(host)
        } else {
            self
        };
        let tag = options.uplink_vlan.map(|id| format!(".{id}"));
        let tag = tag.unwrap_or_default();
        Self {
            name: format!("{}{tag}", lower.name),
            spine_port: format!("{}{tag}", lower.spine_port),
        }
    }
}

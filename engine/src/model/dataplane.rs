//! How this host sends probes and takes replies.

use serde::Serialize;

use super::keywords::keywords;

/// The `[dataplane]` section.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DataplaneSettings {
    /// The NICs that face the fabric; when empty they are found from the routes to the VTEPs.
    pub interfaces: Vec<String>,
    pub xdp_mode: XdpMode,
    /// Whether the filter may turn a SYN-ACK into its RST, where the NIC can send that.
    pub xdp_tx: bool,
    pub zero_copy: bool,
    /// The most probes a second that this host sends.
    pub max_rate: u32,
}

impl DataplaneSettings {
    /// Whether going from this to `other` takes a new filter.
    pub fn differs_in_filter(&self, other: &Self) -> bool {
        (&self.interfaces, self.xdp_mode, self.zero_copy)
            != (&other.interfaces, other.xdp_mode, other.zero_copy)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum XdpMode {
    /// Native where the NIC can, and otherwise off.
    Auto,
    Native,
    Generic,
    Off,
}

impl Default for DataplaneSettings {
    fn default() -> Self {
        Self {
            interfaces: Vec::new(),
            xdp_mode: XdpMode::Auto,
            xdp_tx: true,
            zero_copy: false,
            max_rate: 500_000,
        }
    }
}

keywords! {
    /// How far a tenant's source has come on this host.
    SourceState {
        Waiting = "waiting",
        Advertised = "advertised",
        Conflict = "conflict",
        /// `owner` or `sources` gives the tenant to other hosts.
        NotOwner = "not-owner",
        /// No pool uses it.
        Idle = "idle",
    }
}

keywords! {
    /// Where replies from the fabric are taken.
    Receive {
        XdpNative = "xdp-native",
        XdpGeneric = "xdp-generic",
        Port = "port",
    }
}

keywords! {
    /// What sends the RST for a SYN-ACK that arrives on a NIC.
    ResetBy {
        /// The filter, from the NIC's driver.
        XdpTx = "xdp-tx",
        /// The daemon, by its socket on the NIC.
        AfXdp = "af-xdp",
        /// The daemon, through the kernel's network stack.
        Kernel = "kernel",
    }
}

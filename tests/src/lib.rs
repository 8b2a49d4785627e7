//! What the end-to-end scenarios share, beyond the lab itself.

mod daemon;
mod fabric;
pub mod forgery;
mod frame;
mod guide;
mod host;
mod pause;

pub use daemon::{DaemonExt, QUICK, QUICK_MAX_AGE, SEND_MODES, addresses, config_with};
pub use fabric::{
    ONLY_A_SYN_BEGINS_A_FLOW, OWN_VTEP, add_firewall, disable_bridge_netfilter,
    enable_bridge_netfilter, lab_with_unused_vxlan_port, veth_has_xdp_tx,
};
pub use frame::{Flags, TcpSegment, Tunnelled, tap_uplink};
pub use guide::{Guide, relocate, repository};
pub use host::{Recorder, Snapshot};
pub use pause::{FrozenThread, freeze, named_thread, sleep_past};

//! evpulse on fabrics and NICs as operators build them.
//!
//! The ignored tests need a kernel with bonding, 802.1Q and bridge VLAN filtering, or emulated
//! NICs; `make matrix` boots such machines.

mod devices;
mod drivers;
mod nic;
mod redundancy;
mod rig;
mod uplinks;

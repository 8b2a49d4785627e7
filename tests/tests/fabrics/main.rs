//! evpulse on fabrics and NICs as operators build them.
//!
//! The ignored tests need a kernel with bonding, 802.1Q and bridge VLAN filtering; `make matrix`
//! boots one.

mod devices;
mod nic;
mod redundancy;
mod rig;
mod uplinks;

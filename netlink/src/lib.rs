//! The kernel's view of an EVPN fabric, and the probe source's place in it.

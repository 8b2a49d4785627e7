//! The XDP filter, AF_XDP sockets and monitor port I/O of evpulse.

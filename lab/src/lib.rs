//! A four-host EVPN fabric in network namespaces.

//! OVN in the lab.

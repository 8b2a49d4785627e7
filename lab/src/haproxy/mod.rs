//! HAProxy in the lab.

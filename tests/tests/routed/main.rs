//! Symmetric IRB, with the L3VNI in the main table. `tests/vrf` has real VRFs.

mod balancing;
mod checks;
mod forgery;
mod host;
mod routes;
mod source;
mod support;

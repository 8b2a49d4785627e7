//! The crate against the running kernel. Each test has its own network namespace, so needs root.

mod agreement;
mod attach;
mod capture;
mod data_checks;
mod icmp;
mod long_frames;
mod maps;
mod multi_buffer;
mod resets;
mod routed;
mod sockets;
mod support;
mod tap;
mod verdicts;

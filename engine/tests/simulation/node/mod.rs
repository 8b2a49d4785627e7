//! [`evpulse_engine::node::Node`] with a real prober, a simulated kernel and a simulated etcd.

mod backups;
mod changes;
mod cluster;
mod drains;
mod fleet;
mod host;
mod kernel;
mod links;
mod long_frames;
mod seeded;
mod sources;
mod uplinks;
mod vips;

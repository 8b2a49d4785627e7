//! A fleet on a three-member etcd, with Octavia for its shared output.

mod access;
mod etcd;
mod failover;
mod relay;
mod rig;
mod sharing;
mod shrinking;
mod votes;
mod watch;

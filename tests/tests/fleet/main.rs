//! A fleet on a three-member etcd, with Octavia for its shared output.

mod access;
mod checks;
mod drains;
mod etcd;
mod failover;
mod relay;
mod rig;
mod secrets;
mod sharing;
mod shrinking;
mod votes;
mod watch;

//! Announced addresses with real FRR, as clients on other hosts see them.

mod bridged;
mod dns;
mod drain_command;
mod failover;
mod haproxy;
mod maintenance;
mod migration;
mod routed;
mod services;
mod status;

mod rig;

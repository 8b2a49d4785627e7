//! Results steer real connections through `[output.nftables]`, and a stale one never does.

mod acceptance;
mod crowd;
mod datagrams;
mod incident;
mod policies;
mod reloads;
mod replies;
mod restarts;
mod stalls;
mod support;
mod table;
mod tenants;

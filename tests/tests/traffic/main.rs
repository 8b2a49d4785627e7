//! Results steer real connections through `[output.nftables]`, and a stale one never does.

mod acceptance;
mod datagrams;
mod incident;
mod independence;
mod mass_failure;
mod policies;
mod reloads;
mod replies;
mod restarts;
mod stalls;
mod standby;
mod support;
mod table;
mod tenants;
mod unanswered;

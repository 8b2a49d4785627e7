//! The whole engine in virtual time, against a simulated fabric.

mod adverts;
mod batches;
mod chaos;
mod findings;
mod host_faults;
mod icmp_errors;
mod invariants;
mod kinds;
mod lists;
mod loss;
mod network;
mod node;
mod outages;
mod overload;
mod resets;
mod routed;
mod router;
mod scripts;
mod solicitations;
mod world;

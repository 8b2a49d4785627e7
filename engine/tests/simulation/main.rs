//! The whole engine in virtual time, against a simulated fabric.

mod adverts;
mod chaos;
mod invariants;
mod kinds;
mod network;
mod node;
mod scripts;
mod world;

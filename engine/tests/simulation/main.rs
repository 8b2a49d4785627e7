//! The whole engine in virtual time, against a simulated fabric.

mod adverts;
mod chaos;
mod kinds;
mod network;
mod node;
mod referee;
mod scripts;
mod world;

//! The evpulse daemon and its commands. It carries messages between the engine and the world, and
//! decides nothing about health.

pub mod api;
mod cleanup;
pub mod cli;
pub mod clock;
mod control;
mod dataplane;
mod editor;
pub mod failure;
pub mod logging;
pub mod message;
pub mod metrics;
mod notify;
mod priority;
mod probe;
mod probe_request;
mod process;
mod report;
pub mod schema;
mod service;
pub mod state;
mod words;

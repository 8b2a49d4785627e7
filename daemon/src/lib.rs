//! The evpulse daemon and its commands.

pub mod api;
pub mod cli;
pub mod clock;
pub mod config;
pub mod logging;
pub mod output;
pub mod status;

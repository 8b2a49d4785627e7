//! The evpulse daemon and its commands.

pub mod clock;
pub mod config;
pub mod output;

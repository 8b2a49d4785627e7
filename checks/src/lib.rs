//! Checks that carry data.

pub mod conversation;

//! Checks that carry data, with no I/O: segments and time go in, and segments and verdicts come out.
//!
//! ```text
//! prober -- StreamCommand --> Runner -- one Connection for each stream
//!        <-- StreamEvent ----              Transport (TCP or UDP) <-- bytes --> Conversation
//! ```
//!
//! A backend is a tenant's machine, so all that it sends is untrusted and bounded.

mod connection;
pub mod conversation;
mod memory;
mod runner;
mod tcp;
mod transport;

pub use runner::Runner;

//! The checkers, and what each is asked to check.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;

/// The backends in a pool.
pub const POOL_SIZE: usize = 64;
/// What HTTP checks send as `Host`, and in SNI.
pub const HOST_NAME: &str = "web.example";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum CheckerKind {
    /// evpulse with send = "port"
    Port,
    /// evpulse with send = "direct"
    Direct,
    /// HAProxy, on one thread
    Haproxy,
}

impl CheckerKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Port => "evpulse port",
            Self::Direct => "evpulse direct",
            Self::Haproxy => "HAProxy",
        }
    }
}

/// What the targets of a job do with a SYN.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Accept,
    Refuse,
    Ignore,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CheckType {
    Tcp,
    Http,
    Https,
}

pub struct Job {
    pub targets: Vec<SocketAddr>,
    pub check: CheckType,
    pub answer: Answer,
    pub interval: Duration,
}

impl Job {
    /// Healthy targets, at the default interval.
    pub fn new(targets: Vec<SocketAddr>) -> Self {
        Self {
            targets,
            check: CheckType::Tcp,
            answer: Answer::Accept,
            interval: Duration::from_secs(1),
        }
    }

    /// The checks a second that it asks for.
    pub fn rate(&self) -> f64 {
        self.targets.len() as f64 / self.interval.as_secs_f64()
    }
}

/// A checker at work.
pub trait Checker {
    fn pid(&self) -> Result<u32>;

    /// How many checks it has made, by its own count. This is cheap to ask.
    fn checks(&self) -> Result<u64>;

    /// Its first rounds are over.
    fn warmed_up(&mut self, _job: &Job) -> Result<()> {
        Ok(())
    }

    /// How many results it has got wrong since it started. This takes the whole status.
    fn false_results(&self, job: &Job) -> Result<u64>;

    fn stop(&mut self) -> Result<()>;
}

//! The checkers, and what each is asked to check.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;

use crate::WAIT_TIMEOUT;

/// The backends in a pool.
pub const POOL_SIZE: usize = 64;
/// The most monitors that evpulse takes on a host.
const MAX_MONITORS: u32 = 1 << 20;
/// A wait is longer by its usual length for each so many targets.
const TARGETS_PER_TIMEOUT: usize = 1 << 18;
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

/// How evpulse reaches the targets of a job.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// In the L2VNI of its source.
    Bridged,
    /// Through the L3VNI, which only the routed fabric has.
    Routed,
}

pub struct Job {
    pub targets: Vec<SocketAddr>,
    pub check: CheckType,
    pub answer: Answer,
    pub interval: Duration,
    pub reach: Reach,
}

impl Job {
    /// Healthy targets, at the default interval.
    pub fn new(targets: Vec<SocketAddr>) -> Self {
        Self {
            targets,
            check: CheckType::Tcp,
            answer: Answer::Accept,
            interval: Duration::from_secs(1),
            reach: Reach::Bridged,
        }
    }

    /// How long to wait for what takes longer with more targets, such as a start or a whole status.
    pub fn wait_timeout(&self) -> Duration {
        2 * WAIT_TIMEOUT * self.targets.len().div_ceil(TARGETS_PER_TIMEOUT).max(1) as u32
    }

    /// The checks a second that it asks for.
    pub fn rate(&self) -> f64 {
        self.targets.len() as f64 / self.interval.as_secs_f64()
    }
}

/// evpulse's limit on monitors with 4,096 backends or more, and in proportion with fewer.
pub fn most_monitors(backends: u32) -> u32 {
    MAX_MONITORS.min(MAX_MONITORS / 4096 * backends)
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

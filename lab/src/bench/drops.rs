//! The frames that the lab itself loses, where no checker can see it happen.

use std::{fmt, fs};

use anyhow::{Context, Result};

use super::{Bench, CHECKER};

#[derive(Clone, Copy)]
pub struct Drops {
    /// On the checking host's uplink, whose veth has a ring of 256 frames each way.
    uplink: u64,
    /// In the queues between cores, for all of the machine.
    backlog: u64,
}

impl Drops {
    pub fn read(bench: &Bench) -> Result<Self> {
        let port = &bench.lab.host(CHECKER).uplinks()[0].spine_port;
        let script = format!("cat /sys/class/net/{port}/statistics/[rt]x_dropped");
        let counts = bench.lab.spine().run(&script)?;
        let uplink = counts
            .lines()
            .map(str::parse::<u64>)
            .sum::<Result<_, _>>()?;
        let mut backlog = 0;
        for core in fs::read_to_string("/proc/net/softnet_stat")?.lines() {
            let dropped = core.split(' ').nth(1).context("softnet_stat is short")?;
            backlog += u64::from_str_radix(dropped, 16)?;
        }
        Ok(Self { uplink, backlog })
    }

    pub fn total(self) -> u64 {
        self.uplink + self.backlog
    }

    pub fn since(self, earlier: Self) -> Self {
        Self {
            uplink: self.uplink.saturating_sub(earlier.uplink),
            backlog: self.backlog.saturating_sub(earlier.backlog),
        }
    }
}

impl fmt::Display for Drops {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { uplink, backlog } = self;
        write!(
            f,
            "the lab dropped {uplink} frames at the uplink's rings and {backlog} between cores"
        )
    }
}

//! Detecting lasting and temporary changes to a host.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use evpulse_lab::{Host, Netns, Process, VNI, WAIT_TIMEOUT, wait_for, wait_until};

/// A host's links with their XDP programs, addresses, FDB, tenant neighbours and nftables rules.
pub struct Snapshot(BTreeSet<String>);

impl Snapshot {
    pub fn take(host: &Host) -> Result<Self> {
        // The kernel makes neighbours for multicast groups at any time.
        let rows = host.netns().run(&format!(
            "ip -oneline link; ip -oneline address; bridge fdb; nft list ruleset
             ip neighbour show dev {} nud all | sed '/^ff02:/d; /^224[.]/d'",
            host.bridge(VNI)
        ))?;
        Ok(Self(rows.lines().map(String::from).collect()))
    }

    /// Waits until the host is as it was, apart from the rows that mention one of `allowed`.
    pub fn wait_same(&self, host: &Host, allowed: &[&str]) -> Result<()> {
        wait_for("the host to be as it was", WAIT_TIMEOUT, || {
            let now = Self::take(host)?;
            let only_in = |one: &Self, other: &Self| -> Vec<String> {
                let matters = |row: &&String| !allowed.iter().any(|word| row.contains(word));
                let rows = one.0.difference(&other.0);
                rows.filter(matters).cloned().collect()
            };
            let (lost, gained) = (only_in(self, &now), only_in(&now, self));
            ensure!(
                lost.is_empty() && gained.is_empty(),
                "it lost {lost:#?} and gained {gained:#?}"
            );
            Ok(())
        })
    }
}

/// Records every change to a host's links, FDB and neighbours.
pub struct Recorder {
    netns: Netns,
    monitor: Process,
    marks: u32,
}

impl Recorder {
    pub fn start(host: &Host) -> Result<Self> {
        let netns = host.netns().clone();
        let mut command = netns.command("ip");
        command.args(["-oneline", "monitor", "link", "neigh"]);
        let mut recorder = Self {
            monitor: netns.spawn("changes", &mut command)?,
            netns,
            marks: 100,
        };
        recorder.catch_up()?;
        Ok(recorder)
    }

    /// The changes so far that mention one of `words`. A removal starts with `Deleted`.
    pub fn changes(&mut self, words: &[&str]) -> Result<Vec<String>> {
        self.catch_up()?;
        let log = self.monitor.log();
        let wanted = |line: &&str| words.iter().any(|word| line.contains(word));
        Ok(log.lines().filter(wanted).map(String::from).collect())
    }

    /// Makes a change of its own, and waits until that is recorded.
    fn catch_up(&mut self) -> Result<()> {
        self.marks += 1;
        let mark = format!("group {} ", self.marks);
        wait_until("ip monitor to catch up", WAIT_TIMEOUT, || {
            self.netns
                .ip(&format!("link set lo {mark}\nlink set lo group default"))?;
            Ok(self.monitor.log().contains(&mark))
        })
    }
}

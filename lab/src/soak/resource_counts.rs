//! What evpulse holds when all is at rest, and whether that grows.

use std::fmt;
use std::fs;

use anyhow::{Context, Result};

use super::client::CONNECTIONS_PER_SECOND;
use crate::{Daemon, Host};

/// What warms up needs this many samples for a trend.
const MIN_SAMPLES: usize = 4;
const MEMORY_NOISE_KIB: u64 = 1024;
const CONNTRACK: &str = "Conntrack entries";
/// The entry of a probe or a connection outlives its RST by 10 s, and is collected some time after that.
const CONNTRACK_SECONDS: u64 = 20;

#[derive(Clone, Copy)]
struct Measure {
    name: &'static str,
    value: u64,
    /// What it may rise by, and not have grown.
    noise: u64,
    /// It starts afresh with each process.
    of_process: bool,
}

pub struct ResourceCounts {
    pid: u32,
    measures: Vec<Measure>,
}

impl ResourceCounts {
    pub fn take(host: &Host, daemon: &Daemon) -> Result<Self> {
        let (pid, netns) = (daemon.pid()?, host.netns());
        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        let field = |name: &str| -> Result<u64> {
            let line = status.lines().find_map(|line| line.strip_prefix(name));
            let number = line.and_then(|line| line.split_whitespace().next());
            Ok(number.with_context(|| format!("no {name}"))?.parse()?)
        };
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd"))?;
        let descriptors = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        let descriptors: Vec<_> = descriptors.collect();
        let bpf = (descriptors.iter()).filter(|it| it.to_string_lossy().contains(":bpf"));
        let udp = netns.run("ss --udp --all --numeric --processes")?;
        let tunnels = udp.matches(&format!("pid={pid},")).count() as u64;
        // The routing daemon's rows are not evpulse's.
        let rows = |script: &str| -> Result<u64> {
            let text = netns.run(script)?;
            Ok(text
                .lines()
                .filter(|it| !it.contains("extern_learn"))
                .count() as u64)
        };
        let conntrack = netns.run("cat /proc/sys/net/netfilter/nf_conntrack_count")?;
        let monitors = daemon.status()?.backends().count() as u64;
        let neighbours = format!(
            "ip neighbour show dev {} nud permanent",
            host.bridge(crate::VNI)
        );

        // Packets fill the dynamic sets, with one element for a backend or a frontend at most.
        let table = netns.run("nft list table inet evpulse")?;
        let (dynamic, written): (Vec<_>, Vec<_>) =
            (table.split("\n\n")).partition(|block| block.contains("flags dynamic"));
        let written_lines = written.iter().flat_map(|block| block.lines()).count() as u64;
        let added_by_packets = dynamic.concat().matches(" expires ").count() as u64;

        let of_process = [
            ("Memory, KiB", field("RssAnon:")?, MEMORY_NOISE_KIB),
            ("Threads", field("Threads:")?, 0),
            // The host has one VTEP address, whose socket is opened on first use.
            ("Tunnel sockets", tunnels, 1),
            ("Other descriptors", descriptors.len() as u64 - tunnels, 0),
            ("BPF descriptors", bpf.count() as u64, 0),
        ];
        let of_host = [
            ("Links", rows("ip -oneline link")?, 0),
            ("FDB rows", rows("bridge fdb")?, 0),
            ("Neighbours", rows(&neighbours)?, 0),
            ("Lines of nftables", written_lines, 0),
            ("Dynamic sets", dynamic.len() as u64, 0),
            ("Their elements", added_by_packets, 2 * monitors),
            (
                CONNTRACK,
                conntrack.trim().parse()?,
                CONNTRACK_SECONDS * (monitors + u64::from(CONNECTIONS_PER_SECOND)),
            ),
            (
                "Run files",
                fs::read_dir(daemon.run_dir())?.count() as u64,
                1,
            ),
        ];
        let kinds =
            (of_process.map(|it| (it, true)).into_iter()).chain(of_host.map(|it| (it, false)));
        let measures = kinds.map(|((name, value, noise), of_process)| Measure {
            name,
            value,
            noise,
            of_process,
        });
        let measures = measures.collect();
        Ok(Self { pid, measures })
    }
}

impl fmt::Display for ResourceCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kib = self.measures.first().map_or(0, |memory| memory.value);
        write!(f, "process {} has {kib} KiB", self.pid)
    }
}

pub struct Trend {
    pub name: &'static str,
    pub first: u64,
    pub most: u64,
    pub last: u64,
    /// `None` if the run was too short to tell.
    pub grew: Option<bool>,
}

/// A measure has grown if all its last quarter is above all its first half.
pub fn trends(samples: &[ResourceCounts]) -> Vec<Trend> {
    let Some(newest) = samples.last() else {
        return Vec::new();
    };
    let trend = |(index, measure): (usize, &Measure)| {
        let counts = |sample: &&ResourceCounts| !measure.of_process || sample.pid == newest.pid;
        let counted = samples.iter().filter(counts);
        let values: Vec<_> = counted.map(|it| it.measures[index].value).collect();
        let count = values.len();
        let early = values[..count / 2].iter().max();
        let late = values[count - count.div_ceil(4)..].iter().min();
        let warms_up = measure.of_process || measure.name == CONNTRACK;
        let enough = !warms_up || count >= MIN_SAMPLES;
        Trend {
            name: measure.name,
            first: values[0],
            most: values.iter().copied().fold(0, u64::max),
            last: measure.value,
            grew: (early.zip(late).filter(|_| enough)).map(|(a, b)| *b > a + measure.noise),
        }
    };
    newest.measures.iter().enumerate().map(trend).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grew(of_process: bool, series: &[(u32, u64)]) -> Option<bool> {
        let sample = |&(pid, value)| ResourceCounts {
            pid,
            measures: vec![Measure {
                name: "",
                value,
                noise: 2,
                of_process,
            }],
        };
        trends(&series.iter().map(sample).collect::<Vec<_>>())[0].grew
    }

    #[test]
    fn a_leak_is_growth_and_warming_up_or_a_spike_is_not() {
        let one = |values: [u64; 8]| grew(true, &values.map(|value| (1, value)));
        assert_eq!(one([10, 11, 12, 13, 14, 15, 16, 17]), Some(true));
        assert_eq!(one([10, 20, 30, 30, 31, 30, 32, 32]), Some(false));
        assert_eq!(one([10, 10, 10, 10, 10, 10, 10, 90]), Some(false));
    }

    #[test]
    fn a_restart_hides_no_leak_in_the_kernel_or_in_the_last_process() {
        assert_eq!(grew(false, &[(1, 10), (2, 13)]), Some(true));
        assert_eq!(grew(true, &[(1, 10), (2, 13)]), None);
        let series = [(1, 90), (2, 10), (2, 12), (2, 14), (2, 16)];
        assert_eq!(grew(true, &series), Some(true));
    }
}

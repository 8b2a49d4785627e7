//! The round trips that evpulse reports, against a capture of the same probes.

use std::collections::HashMap;
use std::fs;
use std::net::IpAddr;
use std::thread::sleep;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use etherparse::{NetSlice, SlicedPacket, TransportSlice};

use super::EVPULSE;
use crate::bench::backends::OPEN_PORT;
use crate::bench::checker::{Checker, Job};
use crate::bench::evpulse::Evpulse;
use crate::bench::figures::{Figures, percentile};
use crate::bench::trial::warm_up;
use crate::bench::{Bench, CHECKER};
use crate::plan::VXLAN_PORT;
use crate::{Signal, WAIT_TIMEOUT, wait_until};

/// Long enough to hold every backend's last reported check.
const CAPTURE: Duration = Duration::from_secs(2);
/// Ethernet, IPv4, UDP and VXLAN.
const OUTER_HEADERS: usize = 50;

/// When a SYN-ACK passed, since the epoch, and how long after its SYN.
type Exchange = (Duration, Duration);

pub fn against_capture(bench: &Bench, figures: &mut Figures) -> Result<()> {
    let job = Job::new(bench.backends.targets(bench.options.backends, OPEN_PORT));
    let spine = bench.lab.spine();
    let port = &bench.lab.host(CHECKER).uplinks()[0].spine_port;
    let file = spine.path("probes.pcap");
    bench.each(EVPULSE, |kind| {
        let mut evpulse = Evpulse::start(bench, &Evpulse::config(kind, &job))?;
        warm_up(&evpulse, &job)?;
        fs::write(&file, "")?;
        let mut command = spine.command("tcpdump");
        command.args("-Z root -U -s 128 -B 32768 --immediate-mode -i".split(' '));
        command.args([port, "-w"]).arg(&file);
        let mut tcpdump = spine.spawn("tcpdump", command.arg(format!("port {VXLAN_PORT}")))?;
        wait_until("the capture", WAIT_TIMEOUT, || {
            Ok(file.metadata()?.len() > 0)
        })?;
        sleep(CAPTURE);
        let now = SystemTime::now().duration_since(UNIX_EPOCH)?;
        let status = evpulse.daemon.status()?;
        tcpdump.end(Signal::TERM)?;
        evpulse.stop()?;

        let exchanges = exchanges(&fs::read(&file)?);
        let pairs = status.backends().filter_map(|backend| {
            let checked = now.saturating_sub(Duration::from_millis(backend.age_ms?));
            let seen = exchanges.get(&backend.address.ip())?.iter();
            let (_, captured) = seen.min_by_key(|(at, _)| at.abs_diff(checked))?;
            Some((backend.rtt_us? as f64, captured.as_micros() as f64))
        });
        let (reported, captured): (Vec<_>, Vec<_>) = pairs.unzip();
        let found = reported.len();
        ensure!(
            2 * found > job.targets.len(),
            "only {found} checks were captured"
        );
        let excess = reported.iter().zip(&captured).map(|(own, real)| own - real);
        let excess: Vec<_> = excess.collect();
        for (measure, values, rank) in [
            ("Reported, median", &reported, 50),
            ("Captured, median", &captured, 50),
            ("Excess, median", &excess, 50),
            ("Excess, 99th percentile", &excess, 99),
        ] {
            figures.record(kind.name(), (measure, "µs"), percentile(values, rank));
        }
        Ok(())
    })
}

/// Each backend's answered probes in a capture.
fn exchanges(pcap: &[u8]) -> HashMap<IpAddr, Vec<Exchange>> {
    let mut asked = HashMap::new();
    let mut exchanges = HashMap::<_, Vec<_>>::new();
    for (at, frame) in frames(pcap) {
        let inner = SlicedPacket::from_ethernet(frame.get(OUTER_HEADERS..).unwrap_or_default());
        let Ok((Some(NetSlice::Ipv4(ip)), Some(TransportSlice::Tcp(tcp)))) =
            inner.map(|inner| (inner.net, inner.transport))
        else {
            continue;
        };
        let (from, to) = (ip.header().source_addr(), ip.header().destination_addr());
        if tcp.syn() && !tcp.ack() {
            asked.insert((to, tcp.source_port()), at);
        } else if let Some(sent) = asked.remove(&(from, tcp.destination_port())) {
            let exchange = (at, at.saturating_sub(sent));
            exchanges.entry(from.into()).or_default().push(exchange);
        }
    }
    exchanges
}

/// The frames of a pcap file that this machine wrote, with their times.
fn frames(pcap: &[u8]) -> impl Iterator<Item = (Duration, &[u8])> {
    const FILE_HEADER: usize = 24;
    let mut rest = pcap.get(FILE_HEADER..).unwrap_or_default();
    std::iter::from_fn(move || {
        let (header, body) = rest.split_first_chunk::<16>()?;
        let word = |index: usize| u32::from_ne_bytes(header.as_chunks().0[index]);
        let frame;
        (frame, rest) = body.split_at_checked(word(2) as usize)?;
        Some((Duration::new(word(0).into(), 1000 * word(1)), frame))
    })
}

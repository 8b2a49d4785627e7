//! One tenant floods its source, from this host and from another, beside a quiet tenant that has the
//! same addresses.

mod absent;
mod frames;
mod strays;

use std::fs;
use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use etherparse::{SlicedPacket, TransportSlice};
use evpulse_lab::plan::HOSTS;
use evpulse_lab::{
    Backend, Daemon, Lab, Mac, SOURCE_IPS, SOURCE_MAC, VNI, WAIT_TIMEOUT, Wire, pool_config,
    tenant_config,
};
use evpulse_tests::{DaemonExt, Flags, QUICK, TcpSegment, addresses, config_with, tap_uplink};

use crate::frames::{NOBODY, Noise, is_answer};

const NOISY_VNI: u32 = 10200;
/// The start of the noisy stations' MACs.
const NOISY_MAC_PREFIX: [u8; 5] = [2, 0x6e, 0x6f, 0x69, 0x73];
const OPEN: u16 = 80;
const CLOSED: u16 = 81;
/// Open until the flood is under way.
const FAILING: u16 = 82;

/// A wave has 32 frames for each of its turns, and no pause.
const TURNS: u32 = 200;
const WARM_UP_WAVES: u32 = 6;
const MIN_WAVES: u32 = 30;
const MAX_WAVES: u32 = 1000;
/// A leak of four bytes for each frame after the warm-up would exceed this.
const MAX_MEMORY_GROWTH_KIB: u64 = 512;
/// Answers that go to every host: the burst, and the rate a second.
const BROADCASTS: (u64, u64) = (10, 5);

/// What the noisy tenant has sent, and what its source has.
#[derive(Debug, Default)]
struct FrameCounts {
    junk: u64,
    requests: u64,
    dad_probes: u64,
    probes: u64,
    resets: u64,
    answers: u64,
    broadcasts: u64,
}

struct Flood<'a> {
    stations: [(&'a Backend, Wire); 2],
    quiet_port: Wire,
    noisy_port: Wire,
    uplink: Wire,
    waves: u32,
    counts: FrameCounts,
}

impl Flood<'_> {
    fn wave(&mut self) -> Result<()> {
        let turns = self.waves * TURNS..(self.waves + 1) * TURNS;
        self.waves += 1;
        for (station, wire) in &self.stations {
            let noise = turns.clone().map(|turn| Noise::new(station, CLOSED, turn));
            // A full queue refuses a frame.
            let send = |frame: &Vec<u8>| u64::from(wire.send(frame).is_ok());
            for noise in noise.collect::<Result<Vec<_>>>()? {
                self.counts.junk += noise.junk.iter().map(send).sum::<u64>();
                self.counts.requests += noise.requests.iter().map(send).sum::<u64>();
                self.counts.dad_probes += send(&noise.dad_probe) + send(&noise.spoofed_request);
            }
        }
        self.listen()
    }

    /// Counts what the noisy tenant's source has sent, and fails if any noise has left its VNI.
    fn listen(&mut self) -> Result<()> {
        let mut quiet = self.quiet_port.frames()?;
        for frame in self.noisy_port.frames()?.iter().filter(|it| is_ours(it)) {
            match TcpSegment::parse(frame).map(|segment| segment.flags) {
                Some(Flags::SYN) => self.counts.probes += 1,
                Some(_) => self.counts.resets += 1,
                None if is_broadcast_answer(frame) => self.counts.broadcasts += 1,
                None => self.counts.answers += u64::from(is_answer(frame)),
            }
        }
        for frame in self.uplink.frames()? {
            match untunnel(&frame) {
                Some((NOISY_VNI, inner)) => {
                    self.counts.broadcasts += u64::from(is_broadcast_answer(inner));
                }
                Some((_, inner)) => quiet.push(inner.to_vec()),
                None => {}
            }
        }
        for frame in quiet {
            let marked = frame
                .windows(NOISY_MAC_PREFIX.len())
                .any(|bytes| bytes == NOISY_MAC_PREFIX);
            ensure!(
                !marked && !is_broadcast_answer(&frame),
                "this reached the quiet tenant: {frame:02x?}"
            );
        }
        Ok(())
    }
}

fn is_ours(frame: &[u8]) -> bool {
    frame.get(6..12) == Some(&SOURCE_MAC.0)
}

fn is_broadcast_answer(frame: &[u8]) -> bool {
    is_ours(frame) && is_answer(frame) && (frame[0] & 1 == 1 || frame[..6] == NOBODY.0)
}

fn untunnel(frame: &[u8]) -> Option<(u32, &[u8])> {
    let TransportSlice::Udp(udp) = SlicedPacket::from_ethernet(frame).ok()?.transport? else {
        return None;
    };
    let (&[.., a, b, c, _], inner) = udp.payload().split_first_chunk::<8>()?;
    Some((u32::from_be_bytes([0, a, b, c]), inner))
}

fn memory_kib(daemon: &Daemon) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.pid()?))?;
    let (_, rest) = status.split_once("RssAnon:").context("no RssAnon")?;
    Ok(rest.split_whitespace().next().unwrap_or("").parse()?)
}

#[test]
fn a_flood_changes_no_other_tenant_costs_no_memory_and_is_not_amplified() -> Result<()> {
    let lab = Lab::simulated()?;
    lab.add_tenant(NOISY_VNI)?;
    let quiet = |host, id| lab.backend(host, id).ports(&[OPEN, FAILING]).start();
    let noisy = |host, id| {
        let [a, b, c, d, e] = NOISY_MAC_PREFIX;
        let mac = Mac([a, b, c, d, e, id]);
        lab.backend(host, id).tenant(NOISY_VNI).mac(mac).start()
    };
    let quiet = [&quiet(1, 11)?, &quiet(2, 12)?];
    let noisy = [&noisy(1, 11)?, &noisy(2, 12)?];
    // Their kernels must send no ARP or ND requests beside those that are counted.
    for (station, ip) in noisy.iter().flat_map(|it| SOURCE_IPS.map(|ip| (it, ip))) {
        let row = format!("{ip} lladdr {SOURCE_MAC} dev {}", station.interface());
        station.netns().ip(&format!("neighbour replace {row}"))?;
    }
    // Otherwise hv2 would answer the requests in evpulse's place.
    let (near, far) = (lab.host(1), lab.host(2));
    let unsuppress = format!("link set dev {} neigh_suppress off", far.vxlan(NOISY_VNI));
    far.netns().bridge(&unsuppress)?;

    let [open, closed, failing] = [OPEN, CLOSED, FAILING].map(|port| addresses(&quiet, port));
    let config = config_with("", &[&open[..], &closed, &failing].concat(), QUICK)
        + &tenant_config("red", NOISY_VNI)
        + &pool_config("noisy", "red", &closed)
        + &format!("check = {QUICK}");
    let daemon = near.start_daemon(&config)?;
    let before = daemon.wait_status("every verdict", |status| {
        Ok(status.backends().all(|it| it.state != "unknown"))
    })?;
    daemon.wait_main_path()?;

    let station = |it: &'_ Backend| it.netns().wire(&it.interface());
    let mut flood = Flood {
        stations: [
            (noisy[0], station(noisy[0])?),
            (noisy[1], station(noisy[1])?),
        ],
        quiet_port: near.netns().wire(&format!("evp{VNI}"))?,
        noisy_port: near.netns().wire(&format!("evp{NOISY_VNI}"))?,
        uplink: tap_uplink(&lab, 1)?,
        waves: 0,
        counts: FrameCounts::default(),
    };
    let started = Instant::now();
    (0..WARM_UP_WAVES).try_for_each(|_| flood.wave())?;
    let (warm, logged) = (memory_kib(&daemon)?, daemon.log().lines().count());

    // One tenant's lost frames must not excuse another's silence.
    quiet.iter().try_for_each(|it| it.filter(FAILING))?;
    let is_out = |address: &SocketAddr| {
        daemon
            .backend(*address)
            .is_ok_and(|it| it.reason == "timeout")
    };
    while flood.waves < MIN_WAVES || !failing.iter().all(is_out) {
        ensure!(
            flood.waves < MIN_WAVES
                || (flood.waves < MAX_WAVES && started.elapsed() < 3 * WAIT_TIMEOUT),
            "silent backends outlasted the flood: {:#}",
            daemon.status_json()?
        );
        flood.wave()?;
    }
    let grown = memory_kib(&daemon)?.saturating_sub(warm);
    flood.listen()?;
    let (counts, seconds) = (&flood.counts, started.elapsed().as_secs() + 1);
    println!("{counts:?} in {seconds} s; memory grew by {grown} KiB");

    let after = daemon.status()?;
    for (then, now) in before.backends().zip(after.backends()) {
        let changes = u64::from(now.address.port() == FAILING);
        let same = now.transitions == then.transitions + changes && now.checks > then.checks;
        ensure!(same, "{then:?} became {now:?}");
    }
    daemon.ensure_always_up(&open)?;
    assert!(grown <= MAX_MEMORY_GROWTH_KIB);
    let lines = daemon.log().lines().count() - logged;
    assert!(lines < 50, "it logged {lines} lines");

    // The noise did get to the filter and to the engine.
    for reason in [
        "acknowledgement",
        "unknown-backend",
        "tcp-checksum",
        "malformed",
    ] {
        let count = daemon.count(&format!("/rejected/{reason}"))?;
        ensure!(count > 100, "{count} were rejected as {reason}");
    }
    // Each monitor may have had a probe in flight when the capture began.
    assert!(counts.resets <= counts.probes + closed.len() as u64);
    assert!((1..=counts.requests).contains(&counts.answers));
    // The kernel may flood the port's copy to each host too.
    let copies = 2 * u64::from(HOSTS) - 1;
    let most = (BROADCASTS.0 + BROADCASTS.1 * seconds) * copies;
    assert!((1..=most).contains(&counts.broadcasts) && counts.dad_probes > most);
    Ok(())
}

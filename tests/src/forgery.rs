//! Replies that are right in all but one field, and replays, against a live probe.
//!
//! Each flaw has its own monitors, with `rise` and `fall` at 1, so one reply that is wrongly taken
//! shows as a transition. A monitor first gets its verdict from the real backend. Then the backend
//! falls silent and the test answers in its place: once to reverse the verdict, which proves that its
//! frames are good, and from then on with a flawed frame for the first verdict, followed by a good one
//! for the second. That the good one still counts proves that the flawed one came in time.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::{Daemon, Family, Lab, Mac, Netns, WAIT_TIMEOUT, Wire, wait_for};

use crate::{DaemonExt, Flags, Tunnelled, add_firewall, tap_uplink};

/// The timeout is how long the test may be stalled before it has answered a probe.
pub const CHECK: &str =
    r#"{ interval = "3s", timeout = "3s", rise = 1, fall = 1, max_age = "60s" }"#;

/// What a reply has in place of the right value. Addresses are given for IPv4, then IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    None,
    Vni(u32),
    Vtep(IpAddr),
    FromMac(Mac),
    /// Whichever of these is not the right one.
    FromOtherMac([Mac; 2]),
    ToMac(Mac),
    VniAndToMac(u32, Mac),
    FromAddress([IpAddr; 2]),
    ToAddress([IpAddr; 2]),
    BackendPort,
    SourcePort,
    Acknowledgement,
    Flags,
    TcpChecksum,
    IpChecksum,
    Replay,
}

/// Those that are the same in any topology.
const COMMON_FLAWS: [Flaw; 8] = [
    Flaw::None,
    Flaw::BackendPort,
    Flaw::SourcePort,
    Flaw::Acknowledgement,
    Flaw::Flags,
    Flaw::TcpChecksum,
    Flaw::IpChecksum,
    Flaw::Replay,
];

/// The counters in which flaws must show up.
const REJECTIONS: [&str; 8] = [
    "vtep",
    "backend-mac",
    "unknown-backend",
    "acknowledgement",
    "tcp-flags",
    "tcp-checksum",
    "ip-checksum",
    "late",
];

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub flaw: Flaw,
    /// Whether the real port is open, so that the flawed frames are SYN-ACKs and not RSTs.
    pub open: bool,
    pub address: SocketAddr,
}

/// An open and a closed port of a backend, in each family, for these flaws and the common ones.
pub fn cases(flaws: &[Flaw], backend_ip: impl Fn(Family) -> IpAddr) -> Vec<Case> {
    let flaws = COMMON_FLAWS.iter().chain(flaws);
    let kinds = flaws.flat_map(|&flaw| [(flaw, true), (flaw, false)]);
    let in_both_families = |((flaw, open), port)| {
        Family::BOTH.map(|family| Case {
            flaw,
            open,
            address: SocketAddr::new(backend_ip(family), port),
        })
    };
    let cases = kinds.zip(8000..).flat_map(in_both_families);
    cases
        .filter(|case| case.flaw != Flaw::IpChecksum || case.address.is_ipv4())
        .collect()
}

fn answer_flags(open: bool) -> Flags {
    if open { Flags::SYN_ACK } else { Flags::RST_ACK }
}

/// Answers probes from the spine's end of hv1's uplink.
pub struct Forger<'a> {
    wire: Wire,
    vni: u32,
    cases: &'a [Case],
    /// The last frame that the real backend sent from each address.
    genuine: HashMap<SocketAddr, Vec<u8>>,
    reversed: HashSet<SocketAddr>,
}

impl<'a> Forger<'a> {
    /// Starts to record the probes and replies in `vni`, which must be before the daemon starts.
    pub fn new(lab: &Lab, vni: u32, cases: &'a [Case]) -> Result<Self> {
        Ok(Self {
            wire: tap_uplink(lab, 1)?,
            vni,
            cases,
            genuine: HashMap::new(),
            reversed: HashSet::new(),
        })
    }

    /// Silences the backend once it has given its verdicts, and answers in its place.
    pub fn ensure_only_good_frames_count(mut self, daemon: &Daemon, backend: &Netns) -> Result<()> {
        let (cases, done) = (self.cases, AtomicBool::new(false));
        wait_verdicts(daemon, cases, |case| case.open)?;
        add_firewall(backend, "inet", "input", "meta l4proto tcp drop")?;
        thread::scope(|scope| {
            let forging = scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    self.answer_probes()?;
                    thread::sleep(Duration::from_millis(5));
                }
                anyhow::Ok(())
            });
            let outcome = watch_verdicts(daemon, cases);
            done.store(true, Ordering::Relaxed);
            forging.join().expect("the forger panicked").and(outcome)
        })
    }

    /// Answers the probes that have gone by unanswered.
    fn answer_probes(&mut self) -> Result<()> {
        let mut probes = HashMap::new();
        for bytes in self.wire.frames()? {
            let Some(frame) = Tunnelled::parse(&bytes).filter(|it| it.vni == self.vni) else {
                continue;
            };
            if frame.inner.flags == Flags::SYN {
                probes.insert(frame.inner.to, frame);
            } else if frame.inner.flags.has(Flags::ACK) {
                probes.remove(&frame.inner.from);
                self.genuine.insert(frame.inner.from, bytes);
            }
        }
        for case in self.cases {
            let Some(probe) = probes.get(&case.address) else {
                continue;
            };
            if !self.reversed.insert(case.address) {
                self.wire.send(&self.flawed(case, probe)?)?;
            }
            self.wire
                .send(&probe.answer(answer_flags(!case.open)).frame(|_| ())?)?;
        }
        Ok(())
    }

    fn flawed(&self, case: &Case, probe: &Tunnelled) -> Result<Vec<u8>> {
        let mut reply = probe.answer(answer_flags(case.open));
        let (inner, family) = (&mut reply.inner, usize::from(case.address.is_ipv6()));
        match case.flaw {
            Flaw::None => {}
            Flaw::Vni(vni) => reply.vni = vni,
            Flaw::Vtep(vtep) => reply.from_vtep = vtep,
            Flaw::FromMac(mac) => inner.from_mac = mac,
            Flaw::FromOtherMac(macs) => {
                inner.from_mac = macs[usize::from(macs[0] == inner.from_mac)];
            }
            Flaw::ToMac(mac) => inner.to_mac = mac,
            Flaw::VniAndToMac(vni, mac) => (reply.vni, inner.to_mac) = (vni, mac),
            Flaw::FromAddress(ips) => inner.from.set_ip(ips[family]),
            Flaw::ToAddress(ips) => inner.to.set_ip(ips[family]),
            Flaw::BackendPort => inner.from.set_port(inner.from.port() + 1000),
            Flaw::SourcePort => inner.to.set_port(inner.to.port() ^ 1),
            Flaw::Acknowledgement => inner.acknowledgement ^= 1,
            Flaw::Flags if case.open => inner.flags = Flags::SYN,
            Flaw::Flags => inner.flags = Flags::RST,
            // Both count from the end of the frame, which is a TCP header of 20 bytes.
            Flaw::TcpChecksum => return reply.frame(|inner| corrupt(inner, 4)),
            Flaw::IpChecksum => return reply.frame(|inner| corrupt(inner, 30)),
            Flaw::Replay => return Ok(self.genuine[&case.address].clone()),
        }
        reply.frame(|_| ())
    }
}

fn corrupt(frame: &mut [u8], from_end: usize) {
    frame[frame.len() - from_end] ^= 1;
}

/// Waits until each monitor has the verdict of a port that is `open`, or else of a closed one.
fn wait_verdicts(daemon: &Daemon, cases: &[Case], open: fn(&Case) -> bool) -> Result<()> {
    wait_for("the verdicts", WAIT_TIMEOUT, || {
        let status = daemon.status()?;
        cases.iter().try_for_each(|case| {
            let seen = status.backend(case.address)?;
            let reason = if open(case) { "ok" } else { "refused" };
            ensure!(seen.reason == reason, "{case:?} left {seen:?}");
            Ok(())
        })
    })
}

fn watch_verdicts(daemon: &Daemon, cases: &[Case]) -> Result<()> {
    let (controls, flawed): (Vec<Case>, Vec<Case>) =
        cases.iter().partition(|case| case.flaw == Flaw::None);
    wait_verdicts(daemon, &flawed, |case| !case.open)?;
    let reversed = daemon.status()?;
    let status = daemon.wait_status("one more check of each", |status| {
        let mut pairs = status.backends().zip(reversed.backends());
        Ok(pairs.all(|(now, then)| now.checks > then.checks))
    })?;

    for case in &flawed {
        let seen = status.backend(case.address)?;
        ensure!(
            seen.transitions == 2 && seen.reason != "timeout",
            "{case:?} left {seen:?}"
        );
    }
    // The same frame with no flaw brings the first verdict back.
    daemon.wait_status("the flawless frames to count", |status| {
        let counted = |case: &Case| {
            status
                .backend(case.address)
                .is_ok_and(|seen| seen.transitions == 3)
        };
        Ok(controls.iter().all(counted))
    })?;
    wait_verdicts(daemon, &controls, |case| case.open)?;
    for reason in REJECTIONS {
        let count = daemon.count(&format!("/rejected/{reason}"))?;
        ensure!(count > 0, "nothing was rejected as {reason}");
    }
    daemon.wait_main_path()?;
    ensure!(
        daemon.count("/replies/port")? == 0,
        "a frame got round the filter"
    );
    Ok(())
}

//! Replies that are right in all but one field, and replays, against a live probe.
//!
//! Each flaw has its own monitors, with `rise` and `fall` at 1, so one reply that is wrongly taken
//! shows as a transition. A monitor first gets its verdict from the real backend. Then the backend
//! falls silent and the test answers in its place: once to reverse the verdict, which proves that its
//! frames are good, and from then on with a flawed frame for the first verdict, followed by a good one
//! for the second. That the good one still counts proves that the flawed one came in time.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::plan::{backend_ip, backend_mac};
use evpulse_lab::{
    Daemon, Family, Lab, VNI, WAIT_TIMEOUT, Wire, pool_config, tenant_config, wait_for,
};
use evpulse_tests::{DaemonExt, Flags, Tunnelled, config_with, tap_uplink};

/// The timeout is how long the test may be stalled before it has answered a probe.
const CHECK: &str = r#"{ interval = "3s", timeout = "3s", rise = 1, fall = 1, max_age = "60s" }"#;
/// A second tenant, with the same source and a backend with the same MAC and addresses.
const TWIN_VNI: u32 = 10200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flaw {
    None,
    UnknownVni,
    TwinVni,
    Vtep,
    BackendMac,
    SourceMac,
    BackendAddress,
    SourceAddress,
    BackendPort,
    SourcePort,
    Acknowledgement,
    Flags,
    TcpChecksum,
    IpChecksum,
    Replay,
}

const FLAWS: [Flaw; 15] = [
    Flaw::None,
    Flaw::UnknownVni,
    Flaw::TwinVni,
    Flaw::Vtep,
    Flaw::BackendMac,
    Flaw::SourceMac,
    Flaw::BackendAddress,
    Flaw::SourceAddress,
    Flaw::BackendPort,
    Flaw::SourcePort,
    Flaw::Acknowledgement,
    Flaw::Flags,
    Flaw::TcpChecksum,
    Flaw::IpChecksum,
    Flaw::Replay,
];

/// The counters in which those flaws must show up.
const REJECTIONS: [&str; 9] = [
    "vtep",
    "backend-mac",
    "unknown-backend",
    "source-address",
    "acknowledgement",
    "tcp-flags",
    "tcp-checksum",
    "ip-checksum",
    "late",
];

#[derive(Clone, Copy, Debug)]
struct Case {
    flaw: Flaw,
    family: Family,
    /// Whether the real port is open, so that the flawed frames are SYN-ACKs and not RSTs.
    open: bool,
    address: SocketAddr,
}

fn cases() -> Vec<Case> {
    let kinds = FLAWS
        .into_iter()
        .flat_map(|flaw| [(flaw, true), (flaw, false)]);
    let in_both_families = |((flaw, open), port)| {
        Family::BOTH.map(|family| Case {
            flaw,
            family,
            open,
            address: SocketAddr::new(backend_ip(family, 12), port),
        })
    };
    let cases = kinds.zip(8000..).flat_map(in_both_families);
    cases
        .filter(|case| (case.flaw, case.family) != (Flaw::IpChecksum, Family::V6))
        .collect()
}

fn answer_flags(open: bool) -> Flags {
    if open { Flags::SYN_ACK } else { Flags::RST_ACK }
}

/// Answers probes from the spine's end of hv1's uplink.
struct Forger<'a> {
    lab: &'a Lab,
    wire: Wire,
    cases: &'a [Case],
    /// The last frame that the real backend sent from each address.
    genuine: HashMap<SocketAddr, Vec<u8>>,
    reversed: HashSet<SocketAddr>,
}

impl Forger<'_> {
    /// Answers the probes that have gone by unanswered.
    fn answer_probes(&mut self) -> Result<()> {
        let mut probes = HashMap::new();
        for bytes in self.wire.frames()? {
            let Some(frame) = Tunnelled::parse(&bytes).filter(|frame| frame.vni == VNI) else {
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
        let (inner, stranger) = (&mut reply.inner, backend_ip(case.family, 13));
        match case.flaw {
            Flaw::None => {}
            Flaw::UnknownVni => reply.vni += 1,
            Flaw::TwinVni => reply.vni = TWIN_VNI,
            Flaw::Vtep => reply.from_vtep = self.lab.host(3).vtep(),
            Flaw::BackendMac => inner.from_mac = backend_mac(13),
            Flaw::SourceMac => inner.to_mac = backend_mac(13),
            Flaw::BackendAddress => inner.from.set_ip(stranger),
            Flaw::SourceAddress => inner.to.set_ip(stranger),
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

#[test]
fn a_reply_with_one_wrong_field_or_a_replay_neither_raises_nor_lowers_a_backend() -> Result<()> {
    let (lab, cases) = (Lab::simulated()?, cases());
    let all: Vec<_> = cases.iter().map(|case| case.address).collect();
    lab.add_tenant(TWIN_VNI)?;
    let backend = lab.add_backend(2, 12)?;
    let twin = lab.backend(2, 12).tenant(TWIN_VNI).start()?;
    for case in &cases {
        // A frame that strayed into the twin tenant would reverse the verdict there too.
        (if case.open { &backend } else { &twin }).listen(case.address)?;
    }
    let mut forger = Forger {
        lab: &lab,
        wire: tap_uplink(&lab, 1)?,
        cases: &cases,
        genuine: HashMap::new(),
        reversed: HashSet::new(),
    };
    let twin_config = tenant_config("red", TWIN_VNI) + &pool_config("twin", "red", &all);
    let config = config_with("", &all, CHECK) + &format!("{twin_config}check = {CHECK}");
    let daemon = lab.host(1).start_daemon(&config)?;
    wait_verdicts(&daemon, &cases, |case| case.open)?;

    backend.netns().nft(
        "table inet blocked {
            chain input { type filter hook input priority 0; meta l4proto tcp drop; }
        }",
    )?;
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let forging = scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                forger.answer_probes()?;
                thread::sleep(Duration::from_millis(5));
            }
            anyhow::Ok(())
        });
        let outcome = ensure_only_good_frames_count(&daemon, &cases);
        done.store(true, Ordering::Relaxed);
        forging.join().expect("the forger panicked").and(outcome)
    })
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

fn ensure_only_good_frames_count(daemon: &Daemon, cases: &[Case]) -> Result<()> {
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
        let twin = status.pool("twin")?.backend(case.address)?;
        ensure!(twin.transitions == 1, "{case:?} left the twin {twin:?}");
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

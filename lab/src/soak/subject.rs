//! The evpulse that is soaked: its config, its process, and all that is recorded of it.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ops::Range;
use std::process::Command;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::claims::Claims;
use super::referee::{Claim, Entry, Excuses, MARGIN, MAX_AGE};
use super::truth::Fact;
use super::{Options, herd, stalls};
use crate::plan::{self, Family, VNI};
use crate::{Daemon, Netns, WAIT_TIMEOUT, pool_config, process, tenant_config, wait_for};

const POOL_SIZE: usize = 64;
/// The default check's.
const TIMEOUT: Duration = Duration::from_millis(500);
/// A wait for a core this long can expire results by itself.
const STARVATION: Duration = Duration::from_secs(1);

/// What the config is made from.
pub struct Settings {
    backends: usize,
    check: String,
    pub unlisted: BTreeSet<usize>,
    direct: bool,
}

impl Settings {
    fn config(&self) -> String {
        let send = if self.direct { "direct" } else { "port" };
        let tenant = tenant_config("blue", VNI);
        let mut config = format!("[output.nftables]\n{tenant}send = \"{send}\"\n");
        let all: Vec<_> = (0..self.backends).collect();
        for (index, ids) in (0..).zip(all.chunks(POOL_SIZE)) {
            let listed = ids.iter().filter(|id| !self.unlisted.contains(id));
            let addresses: Vec<_> = listed.map(|&id| herd::address(id)).collect();
            let frontend = SocketAddr::new(plan::vip(Family::V4, 10), 1000 + index);
            config += &pool_config(&format!("p{index}"), "blue", &addresses);
            config += &format!("frontends = \"{frontend}\"\ncheck = {{ {} }}\n", self.check);
        }
        config
    }
}

enum Life {
    Dead(Instant),
    Running(Run),
}

struct Run {
    claims: Claims,
    waits: Receiver<(Range<Instant>, Duration)>,
    /// The status's `local_faults`, and when it was asked for.
    local_faults: (u64, Instant),
}

pub struct Subject {
    pub daemon: Daemon,
    pub settings: Settings,
    pub log: Vec<(Instant, Entry)>,
    pub excuses: Excuses,
    netns: Netns,
    life: Life,
}

impl Subject {
    pub fn start(netns: &Netns, options: &Options) -> Result<Self> {
        let settings = Settings {
            backends: options.backends as usize,
            check: options.check.clone(),
            unlisted: BTreeSet::new(),
            direct: false,
        };
        let mut subject = Self {
            daemon: Daemon::new(netns, "")?,
            settings,
            log: Vec::new(),
            excuses: Excuses::default(),
            netns: netns.clone(),
            life: Life::Dead(Instant::now()),
        };
        subject.launch()?;
        Ok(subject)
    }

    fn launch(&mut self) -> Result<()> {
        self.daemon.write_config(&self.settings.config())?;
        self.daemon.start(&[])?;
        // Results rightly expire if other work leaves it too little of a core to send its probes.
        let pid = self.daemon.pid()?.to_string();
        process::run(Command::new("chrt").args(["-a", "-r", "-p", "1", &pid]), "")?;
        self.life = Life::Running(Run {
            claims: Claims::follow(&self.daemon)?,
            waits: stalls::watch(self.daemon.pid()?),
            local_faults: (0, Instant::now()),
        });
        Ok(())
    }

    pub fn kill(&mut self) -> Result<()> {
        self.record()?;
        // What it said since the last event that was read is not known.
        if let Life::Running(run) = &self.life {
            let silence = (0..self.settings.backends).map(|id| Entry::Claim(id, Claim::Nothing));
            let entries = silence.chain([Entry::Fact(Fact::Started(false))]);
            (self.log).extend(entries.map(|entry| (run.claims.heard, entry)));
        }
        self.daemon.kill()?;
        self.life = Life::Dead(Instant::now());
        Ok(())
    }

    /// Starts it again. If its results have expired, the kernel must have let go of them.
    pub fn revive(&mut self) -> Result<()> {
        if matches!(self.life, Life::Dead(since) if since.elapsed() > MAX_AGE + MARGIN) {
            let leases = self.netns.nft("list set inet evpulse tcp4_leases")?;
            ensure!(!leases.contains("elements"), "leases outlast it: {leases}");
        }
        self.launch()
    }

    /// Has it read the config of the present settings, with `extra` at its end.
    pub fn reload(&mut self, extra: &str) -> Result<()> {
        match self.life {
            Life::Dead(_) => Ok(()),
            Life::Running(_) => self.daemon.reload(&(self.settings.config() + extra)),
        }
    }

    /// A probe in flight is sent again in the new mode, and what it had waited is lost.
    pub fn switch_send_mode(&mut self, direct: bool) -> Result<()> {
        self.record()?;
        let now = Instant::now();
        self.excuses.waits.push((now..now, TIMEOUT));
        self.settings.direct = direct;
        self.reload("")
    }

    /// Brings the log and the excuses up to date, and says up to when the log is whole.
    pub fn record(&mut self) -> Result<Instant> {
        let run = match &mut self.life {
            Life::Dead(since) => return Ok(*since),
            Life::Running(run) => run,
        };
        let asked = Instant::now();
        let status: Value = serde_json::from_str(&self.daemon.cli(&["status", "--json", "p0"])?)?;
        let count = status["local_faults"].as_u64().context("no local_faults")?;
        let (before, then) = std::mem::replace(&mut run.local_faults, (count, asked));
        if count != before {
            self.excuses.local_faults.push(then..Instant::now());
        }
        for (period, waited) in run.waits.try_iter() {
            if waited > STARVATION {
                let edges = [(period.start, true), (period.end, false)];
                (self.log).extend(edges.map(|(at, on)| (at, Entry::Fact(Fact::Starved(on)))));
            }
            self.excuses.waits.push((period, waited));
        }
        run.claims.take(&mut self.log)?;
        Ok(run.claims.heard)
    }

    /// Waits until it lists what its config does, and the kernel serves just what it selects.
    pub fn wait_in_force(&self) -> Result<()> {
        let expected = self.settings.backends - self.settings.unlisted.len();
        wait_for(
            "the config and the selection to be in force",
            WAIT_TIMEOUT,
            || {
                let status = self.daemon.status()?;
                let listed = status.backends().count();
                ensure!(listed == expected, "it lists {listed} backends");
                let selected = status.backends().filter(|backend| backend.selected);
                let selected: BTreeSet<_> = selected.map(|backend| backend.address.ip()).collect();
                let map = self.netns.nft("list map inet evpulse tcp4_serving")?;
                let backend = |after: &str| after.split(' ').next()?.parse().ok();
                let served = map.split(" : ").filter_map(backend).collect();
                let odd: Vec<_> = selected.symmetric_difference(&served).take(10).collect();
                ensure!(odd.is_empty(), "the table differs in {odd:?}");
                Ok(())
            },
        )
    }
}

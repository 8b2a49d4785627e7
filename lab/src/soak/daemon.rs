//! The evpulse that is soaked: its config, its process, and all that is recorded of it.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::allowances::Allowances;
use super::backends::POOL_SIZE;
use super::bounds::TIMEOUT;
use super::daemon_events::DaemonEvents;
use super::history::{Entry, Reported};
use super::lab_state::Fact;
use super::unit::Unit;
use super::{Options, backends, stalls};
use crate::{Daemon, Netns, VNI, WAIT_TIMEOUT, pool_config, tenant_config, wait_for};

/// A wait for a core this long can expire results by itself.
const LONG_STALL: Duration = Duration::from_secs(1);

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
        for (index, ids) in all.chunks(POOL_SIZE).enumerate() {
            let listed = ids.iter().filter(|id| !self.unlisted.contains(id));
            let addresses: Vec<_> = listed.map(|&id| backends::address(id)).collect();
            let frontend = backends::frontend(index);
            config += &pool_config(&format!("p{index}"), "blue", &addresses);
            config += &format!("frontends = \"{frontend}\"\ncheck = {{ {} }}\n", self.check);
        }
        config
    }
}

enum ProcessState {
    Dead(Instant),
    Running(Run),
}

struct Run {
    events: DaemonEvents,
    waits: Receiver<(Range<Instant>, Duration)>,
    /// The status's `local_faults`, and when it was asked for.
    local_faults: (u64, Instant),
}

pub struct SoakedDaemon {
    pub daemon: Daemon,
    pub settings: Settings,
    pub log: Vec<(Instant, Entry)>,
    pub allowances: Allowances,
    /// From each kill to the next start.
    pub outages: Vec<Range<Instant>>,
    netns: Netns,
    unit: Unit,
    state: ProcessState,
}

impl SoakedDaemon {
    pub fn start(netns: &Netns, options: &Options) -> Result<Self> {
        let settings = Settings {
            backends: options.backends as usize,
            check: options.check.clone(),
            unlisted: BTreeSet::new(),
            direct: false,
        };
        let mut daemon = Daemon::new(netns, "")?;
        let mut evpulse = Self {
            unit: Unit::install(netns, &mut daemon)?,
            daemon,
            outages: Vec::new(),
            settings,
            log: Vec::new(),
            allowances: Allowances::default(),
            netns: netns.clone(),
            state: ProcessState::Dead(Instant::now()),
        };
        evpulse.launch()?;
        Ok(evpulse)
    }

    fn launch(&mut self) -> Result<()> {
        self.daemon.write_config(&self.settings.config())?;
        self.unit.start(&mut self.daemon)?;
        self.state = ProcessState::Running(Run {
            events: DaemonEvents::follow(&self.daemon)?,
            waits: stalls::watch(self.daemon.pid()?),
            local_faults: (0, Instant::now()),
        });
        Ok(())
    }

    pub fn kill(&mut self) -> Result<()> {
        self.record()?;
        // What it said since the last event that was read is not known.
        if let ProcessState::Running(run) = &self.state {
            let unknown =
                (0..self.settings.backends).map(|id| Entry::Reported(id, Reported::Unknown));
            let entries = unknown.chain([Entry::Fact(Fact::Started(false))]);
            (self.log).extend(entries.map(|entry| (run.events.complete_until, entry)));
        }
        self.daemon.kill()?;
        self.state = ProcessState::Dead(Instant::now());
        Ok(())
    }

    pub fn restart(&mut self) -> Result<()> {
        if let ProcessState::Dead(since) = self.state {
            self.outages.push(since..Instant::now());
        }
        self.launch()
    }

    /// Has it read the config of the present settings, with `extra` at its end.
    pub fn reload(&mut self, extra: &str) -> Result<()> {
        match self.state {
            ProcessState::Dead(_) => Ok(()),
            ProcessState::Running(_) => self.daemon.reload(&(self.settings.config() + extra)),
        }
    }

    /// A probe in flight is sent again in the new mode, and what it had waited is lost.
    pub fn switch_send_mode(&mut self, direct: bool) -> Result<()> {
        self.record()?;
        let now = Instant::now();
        self.allowances.delays.push((now..now, TIMEOUT));
        self.settings.direct = direct;
        self.reload("")
    }

    /// Brings the log and the allowances up to date, and says up to when the log is whole.
    pub fn record(&mut self) -> Result<Instant> {
        let run = match &mut self.state {
            ProcessState::Dead(since) => return Ok(*since),
            ProcessState::Running(run) => run,
        };
        let asked = Instant::now();
        let status: Value = serde_json::from_str(&self.daemon.cli(&["status", "--json", "p0"])?)?;
        let count = status["local_faults"].as_u64().context("no local_faults")?;
        let (before, then) = std::mem::replace(&mut run.local_faults, (count, asked));
        if count != before {
            self.allowances.local_faults.push(then..Instant::now());
        }
        for (period, waited) in run.waits.try_iter() {
            if waited > LONG_STALL {
                self.allowances.long_stalls += waited;
                let edges = [(period.start, true), (period.end, false)];
                (self.log).extend(edges.map(|(at, on)| (at, Entry::Fact(Fact::Stalled(on)))));
            }
            self.allowances.delays.push((period, waited));
        }
        run.events.take(&mut self.log)?;
        Ok(run.events.complete_until)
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
                let selected: BTreeSet<_> = selected.map(|backend| backend.address).collect();
                let table = self.netns.nft("list table inet evpulse")?;
                let served = table.split(" : ").filter_map(leading_backend).collect();
                let odd: Vec<_> = selected.symmetric_difference(&served).take(10).collect();
                ensure!(odd.is_empty(), "the table differs in {odd:?}");
                Ok(())
            },
        )
    }
}

/// The backend that is the value of an element, from nft's text after the element's colon.
fn leading_backend(text: &str) -> Option<SocketAddr> {
    let (ip, rest) = text.split_once(" . ")?;
    let port = rest.split(|it: char| !it.is_ascii_digit()).next()?;
    Some(SocketAddr::new(ip.parse().ok()?, port.parse().ok()?))
}

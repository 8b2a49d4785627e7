//! Carrying out faults in the lab, and recording what they did.

use std::net::UdpSocket;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::Options;
use super::backends::{self, FaultyBackends};
use super::bounds::MAX_AGE;
use super::client::VipClient;
use super::connections::ConnectionCheck;
use super::daemon::SoakedDaemon;
use super::faults::{Fault, Kind};
use super::history::Entry;
use super::kernel_routes::KernelRoutes;
use super::lab_state::{Condition, Fact, LabState, LinkState, PortBehaviour};
use super::reasons::ReasonCheck;
use super::resource_counts::ResourceCounts;
use super::results::SoakResults;
use super::verdicts::VerdictCheck;
use crate::bench::CHECKER;
use crate::plan::SPINE;
use crate::{Lab, VNI, WAIT_TIMEOUT, wait_for};

/// How often the status is read.
const STATUS_INTERVAL: Duration = Duration::from_millis(500);
/// How long BGP gets before the backends that it has wrong are advertised again.
const READVERTISE_AFTER: Duration = Duration::from_secs(15);

pub struct Runner<'a> {
    pub results: SoakResults,
    /// How many have begun.
    pub faults: usize,
    lab: &'a Lab,
    options: &'a Options,
    origin: Instant,
    evpulse: SoakedDaemon,
    backends: FaultyBackends<'a>,
    routes: KernelRoutes,
    client: VipClient,
    verdicts: VerdictCheck,
    reasons: ReasonCheck,
    connections: ConnectionCheck,
    /// As of now. The check of verdicts has its own, which follows the log.
    lab_state: LabState,
}

impl<'a> Runner<'a> {
    pub fn start(lab: &'a Lab, options: &'a Options) -> Result<Self> {
        let (size, origin) = (options.backends as usize, Instant::now());
        let checker = lab.host(CHECKER);
        let routes = KernelRoutes::watch(lab, size)?;
        checker.add_svi(VNI)?;
        let mut runner = Self {
            results: SoakResults::new(origin),
            verdicts: VerdictCheck::new(size, origin),
            reasons: ReasonCheck::new(origin),
            connections: ConnectionCheck::default(),
            faults: 0,
            lab,
            options,
            origin,
            routes,
            backends: FaultyBackends::start(lab, options.backends)?,
            evpulse: SoakedDaemon::start(checker.netns(), options)?,
            client: VipClient::start(lab, size)?,
            lab_state: LabState::new(size),
        };
        runner.change(&Vec::from_iter(0..size), |_| Ok(()))?;
        // The check of verdicts has that from evpulse.
        runner.lab_state.learn(Fact::Started(true));
        Ok(runner)
    }

    /// Begins and ends each fault at its time, or as soon after as the others allow.
    pub fn run_round(&mut self, faults: &[Fault]) -> Result<()> {
        let begin = faults.iter().map(|it| (it.begins, it, true));
        let end = faults.iter().filter_map(|it| Some((it.ends?, it, false)));
        let mut steps: Vec<_> = begin.chain(end).collect();
        steps.sort_by_key(|step| step.0);
        let started = Instant::now();
        for (due, fault, on) in steps {
            self.watch_until(started + due)?;
            self.apply(fault, on)?;
        }
        self.converge()?;
        let mut lasting = faults.iter().filter(|fault| fault.ends.is_none());
        lasting.try_for_each(|fault| self.apply(fault, false))
    }

    /// Lets everything heal, checks all that has happened, and counts what evpulse holds.
    pub fn rest(&mut self) -> Result<ResourceCounts> {
        self.converge()?;
        let until = Instant::now();
        let sample = ResourceCounts::take(self.lab.host(CHECKER), &self.evpulse.daemon)?;
        wait_for("evpulse's events to catch up", WAIT_TIMEOUT, || {
            sleep(STATUS_INTERVAL);
            ensure!(self.record()? > until, "they have not");
            Ok(())
        })?;
        self.check_until(until)?;
        Ok(sample)
    }

    /// Checks the verdicts, reasons and connections before `until`, up to which the log is complete.
    fn check_until(&mut self, until: Instant) -> Result<()> {
        let (evpulse, results) = (&mut self.evpulse, &mut self.results);
        let allowances = &evpulse.allowances;
        (self.verdicts).check(&mut evpulse.log, until, allowances, results);
        let history = &mut self.verdicts.history;
        self.reasons.check(history, until, allowances, results);
        self.connections.unchecked.extend(self.client.take()?);
        (self.connections).check(history, until, allowances, &evpulse.outages, results);
        history.forget_before(until);
        results.long_stalls = allowances.long_stalls;
        Ok(())
    }

    /// Waits for the fabric to settle, and then until every bound has passed.
    fn converge(&mut self) -> Result<()> {
        let (started, mut readvertised) = (Instant::now(), Instant::now());
        loop {
            self.watch_until(Instant::now() + STATUS_INTERVAL)?;
            let all = 0..self.options.backends as usize;
            let misrouted = all.clone().filter(|&id| !self.lab_state.has_converged(id));
            let misrouted: Vec<_> = misrouted.collect();
            let unsettled = |id: &usize| self.lab_state.condition(*id) == Condition::Unsettled;
            let Some(id) = misrouted
                .first()
                .copied()
                .or(all.into_iter().find(unsettled))
            else {
                break;
            };
            ensure!(
                started.elapsed() < 3 * WAIT_TIMEOUT,
                "the fabric does not settle: {} routes are wrong, and {} is {:?}",
                misrouted.len(),
                backends::address(id),
                self.lab_state.condition(id)
            );
            // A move that races with a restart of FRR can leave it with the old place.
            if readvertised.elapsed() > READVERTISE_AFTER {
                self.log_step(&format!(
                    "{} backends are advertised again",
                    misrouted.len()
                ));
                self.change(&misrouted, |backends| backends.advertise_again(&misrouted))?;
                readvertised = Instant::now();
            }
        }
        self.watch_until(Instant::now() + MAX_AGE)?;
        self.evpulse.wait_in_force()
    }

    fn watch_until(&mut self, time: Instant) -> Result<()> {
        while let Some(left) = time.checked_duration_since(Instant::now()) {
            sleep(left.min(STATUS_INTERVAL));
            self.record()?;
        }
        Ok(())
    }

    fn record(&mut self) -> Result<Instant> {
        for (at, fact) in self.routes.take()? {
            self.note(at, fact);
        }
        self.evpulse.record()
    }

    fn note(&mut self, at: Instant, fact: Fact) {
        self.lab_state.learn(fact);
        self.evpulse.log.push((at, Entry::Fact(fact)));
    }

    fn log_step(&self, what: &str) {
        if self.options.verbose {
            eprintln!("{:.3?}: {what}", self.origin.elapsed());
        }
    }

    fn apply(&mut self, fault: &Fault, on: bool) -> Result<()> {
        let (kind, ids) = (fault.kind, &fault.backends);
        let verb = if on { "begins" } else { "ends" };
        self.log_step(&format!("{kind:?} {verb} for {} backends", ids.len()));
        self.faults += usize::from(on);
        match (kind, on) {
            (Kind::Close, _) => {
                self.change(ids, |backends| backends.set(ids, PortBehaviour::Closed, on))
            }
            (Kind::Silence, _) => {
                self.change(ids, |backends| backends.set(ids, PortBehaviour::Silent, on))
            }
            (Kind::Withdraw, _) => self.change(ids, |backends| {
                backends.set(ids, PortBehaviour::Leaving, on)
            }),
            (Kind::Move(steps), true) => self.change(ids, |backends| backends.migrate(ids, steps)),
            (Kind::Unlist, _) => {
                let unlisted = &mut self.evpulse.settings.unlisted;
                *unlisted = &*unlisted ^ &ids.iter().copied().collect();
                self.evpulse.reload("")
            }
            (Kind::SendDirect, _) => self.evpulse.switch_send_mode(on),
            (Kind::BadConfig, true) => self.evpulse.reload("no_such_key = 1\n"),
            (Kind::BadConfig, false) => self.evpulse.reload(""),
            (Kind::Cut(host), _) => self.cut(host, on),
            (Kind::RestartRouter(SPINE), true) => self.lab.spine_router().restart(),
            (Kind::RestartRouter(host), true) => self.lab.host(host).router().restart(),
            (Kind::Kill, true) => self.evpulse.kill(),
            (Kind::Kill, false) => self.evpulse.restart(),
            (Kind::Move(_) | Kind::RestartRouter(_), false) => Ok(()),
        }
    }

    /// While `work` runs, any result for these backends may be right.
    fn change(
        &mut self,
        ids: &[usize],
        work: impl FnOnce(&mut FaultyBackends<'a>) -> Result<()>,
    ) -> Result<()> {
        let describe = |runner: &mut Self, changing| {
            let now = Instant::now();
            (ids.iter()).for_each(|&id| runner.note(now, runner.backends.fact(id, changing)));
        };
        describe(self, true);
        work(&mut self.backends)?;
        describe(self, false);
        Ok(())
    }

    fn cut(&mut self, number: u8, on: bool) -> Result<()> {
        let host = self.lab.host(number);
        self.note(Instant::now(), Fact::Link(number, LinkState::Changing));
        if on {
            host.cut_uplink(&host.uplinks()[0])?;
        } else {
            host.mend_uplink(&host.uplinks()[0])?;
            self.wait_reachable(number)?;
        }
        let link = if on { LinkState::Cut } else { LinkState::Up };
        self.note(Instant::now(), Fact::Link(number, link));
        Ok(())
    }

    /// Waits until datagrams pass both ways between the spine and a host.
    fn wait_reachable(&self, number: u8) -> Result<()> {
        let host = self.lab.host(number);
        let family = self.lab.fabric.options.vtep_family;
        let spine = crate::plan::loopback(family, SPINE);
        let near = host
            .netns()
            .enter(|| Ok(UdpSocket::bind((host.vtep(), 0))?))?;
        let far = (self.lab.spine()).enter(|| Ok(UdpSocket::bind((spine, 0))?))?;
        for (from, to) in [(&near, &far), (&far, &near)] {
            to.set_read_timeout(Some(Duration::from_millis(20)))?;
            wait_for("a mended link to carry frames", WAIT_TIMEOUT, || {
                from.send_to(&[], to.local_addr()?)?;
                Ok(to.recv(&mut [])?)
            })?;
        }
        Ok(())
    }
}

//! Carrying out faults in the lab, and writing down the truth.

use std::net::UdpSocket;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::Options;
use super::census::Census;
use super::faults::{Fault, Kind};
use super::herd::{self, Herd};
use super::referee::{Entry, MAX_AGE, Referee};
use super::rows::Rows;
use super::subject::Subject;
use super::truth::{Condition, Fact, Link, Service, Truth};
use crate::bench::CHECKER;
use crate::plan::SPINE;
use crate::{Lab, VNI, WAIT_TIMEOUT, wait_for};

/// How often the status is read.
const TICK: Duration = Duration::from_millis(500);
/// How long BGP gets before the backends that it has wrong speak up again.
const REMINDER: Duration = Duration::from_secs(15);

pub struct Stage<'a> {
    pub referee: Referee,
    /// How many have begun.
    pub faults: usize,
    lab: &'a Lab,
    options: &'a Options,
    origin: Instant,
    subject: Subject,
    herd: Herd<'a>,
    rows: Rows,
    /// As of now. The referee has its own, which follows the log.
    truth: Truth,
}

impl<'a> Stage<'a> {
    pub fn set(lab: &'a Lab, options: &'a Options) -> Result<Self> {
        let (size, origin) = (options.backends as usize, Instant::now());
        let checker = lab.host(CHECKER);
        checker.add_svi(VNI)?;
        let mut stage = Self {
            referee: Referee::new(size, origin),
            faults: 0,
            lab,
            options,
            origin,
            rows: Rows::watch(lab, size)?,
            herd: Herd::start(lab, options.backends)?,
            subject: Subject::start(checker.netns(), options)?,
            truth: Truth::new(size),
        };
        stage.change(&Vec::from_iter(0..size), |_| Ok(()))?;
        // The referee has that from evpulse.
        stage.truth.learn(Fact::Started(true));
        Ok(stage)
    }

    /// Begins and ends each fault at its time, or as soon after as the others allow.
    pub fn play(&mut self, faults: &[Fault]) -> Result<()> {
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

    /// Lets everything heal, judges all that has happened, and counts what evpulse holds.
    pub fn rest(&mut self) -> Result<Census> {
        self.converge()?;
        let until = Instant::now();
        let census = Census::take(self.lab.host(CHECKER), &self.subject.daemon)?;
        wait_for("evpulse's events to catch up", WAIT_TIMEOUT, || {
            sleep(TICK);
            ensure!(self.record()? > until, "they have not");
            Ok(())
        })?;
        let Subject { log, excuses, .. } = &mut self.subject;
        self.referee.judge(log, until, excuses);
        Ok(census)
    }

    /// Waits for the fabric to settle, and then until evpulse has no excuse left.
    fn converge(&mut self) -> Result<()> {
        let (started, mut reminded) = (Instant::now(), Instant::now());
        loop {
            self.watch_until(Instant::now() + TICK)?;
            let all = 0..self.options.backends as usize;
            let astray = all.clone().filter(|&id| !self.truth.has_converged(id));
            let astray: Vec<_> = astray.collect();
            let unsettled = |id: &usize| self.truth.condition(*id) == Condition::Unsettled;
            let Some(id) = astray.first().copied().or(all.into_iter().find(unsettled)) else {
                break;
            };
            ensure!(
                started.elapsed() < 3 * WAIT_TIMEOUT,
                "the fabric does not settle: {} routes are wrong, and {} is {:?}",
                astray.len(),
                herd::address(id),
                self.truth.condition(id)
            );
            // A move that races with a restart of FRR can leave it with the old place.
            if reminded.elapsed() > REMINDER {
                self.say(&format!("{} backends speak up again", astray.len()));
                self.change(&astray, |herd| herd.insist(&astray))?;
                reminded = Instant::now();
            }
        }
        self.watch_until(Instant::now() + MAX_AGE)?;
        self.subject.wait_in_force()
    }

    fn watch_until(&mut self, time: Instant) -> Result<()> {
        while let Some(left) = time.checked_duration_since(Instant::now()) {
            sleep(left.min(TICK));
            self.record()?;
        }
        Ok(())
    }

    fn record(&mut self) -> Result<Instant> {
        for (at, fact) in self.rows.take()? {
            self.note(at, fact);
        }
        self.subject.record()
    }

    fn note(&mut self, at: Instant, fact: Fact) {
        self.truth.learn(fact);
        self.subject.log.push((at, Entry::Fact(fact)));
    }

    fn say(&self, what: &str) {
        if self.options.verbose {
            eprintln!("{:.3?}: {what}", self.origin.elapsed());
        }
    }

    fn apply(&mut self, fault: &Fault, on: bool) -> Result<()> {
        let (kind, ids) = (fault.kind, &fault.backends);
        let verb = if on { "begins" } else { "ends" };
        self.say(&format!("{kind:?} {verb} for {} backends", ids.len()));
        self.faults += usize::from(on);
        match (kind, on) {
            (Kind::Close, _) => self.change(ids, |herd| herd.set(ids, Service::Closed, on)),
            (Kind::Silence, _) => self.change(ids, |herd| herd.set(ids, Service::Silent, on)),
            (Kind::Withdraw, _) => self.change(ids, |herd| herd.set(ids, Service::Leaving, on)),
            (Kind::Move(steps), true) => self.change(ids, |herd| herd.migrate(ids, steps)),
            (Kind::Unlist, _) => {
                let unlisted = &mut self.subject.settings.unlisted;
                *unlisted = &*unlisted ^ &ids.iter().copied().collect();
                self.subject.reload("")
            }
            (Kind::SendDirect, _) => self.subject.switch_send_mode(on),
            (Kind::BadConfig, true) => self.subject.reload("no_such_key = 1\n"),
            (Kind::BadConfig, false) => self.subject.reload(""),
            (Kind::Cut(host), _) => self.cut(host, on),
            (Kind::RestartRouter(SPINE), true) => self.lab.spine_router().restart(),
            (Kind::RestartRouter(host), true) => self.lab.host(host).router().restart(),
            (Kind::Kill, true) => self.subject.kill(),
            (Kind::Kill, false) => self.subject.revive(),
            (Kind::Move(_) | Kind::RestartRouter(_), false) => Ok(()),
        }
    }

    /// While `work` runs, any result for these backends may be right.
    fn change(
        &mut self,
        ids: &[usize],
        work: impl FnOnce(&mut Herd<'a>) -> Result<()>,
    ) -> Result<()> {
        let describe = |stage: &mut Self, changing| {
            let now = Instant::now();
            (ids.iter()).for_each(|&id| stage.note(now, stage.herd.fact(id, changing)));
        };
        describe(self, true);
        work(&mut self.herd)?;
        describe(self, false);
        Ok(())
    }

    fn cut(&mut self, number: u8, on: bool) -> Result<()> {
        let host = self.lab.host(number);
        self.note(Instant::now(), Fact::Link(number, Link::Changing));
        if on {
            host.cut_uplink(&host.uplinks()[0])?;
        } else {
            host.mend_uplink(&host.uplinks()[0])?;
            self.wait_reachable(number)?;
        }
        let link = if on { Link::Cut } else { Link::Up };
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

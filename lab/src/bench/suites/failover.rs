//! How long new connections to a VIP fail when its host does, with evpulse and with keepalived.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::bench::Bench;
use crate::bench::figures::Figures;
use crate::vips::{Attempt, Attempts, Fault, Keepalived, Mode, Outcome, Tally, VipLab};
use crate::{Family, Lab, Routing, WAIT_TIMEOUT, wait_for, wait_until};

const ATTEMPT_INTERVAL: Duration = Duration::from_millis(10);
/// Longer than any default lease, so a host that still serves then will go on doing so.
const LONGEST_LEASE: Duration = Duration::from_secs(8);
/// Longer than an attempt waits for the answer to its SYN.
const QUIET_TIME: Duration = Duration::from_millis(1500);

/// What keeps the VIP on some host.
enum Subject {
    Evpulse,
    Keepalived(BTreeMap<u8, Keepalived>),
}

/// One subject at work on one fabric.
struct Site<'a> {
    subject: Subject,
    frontend: SocketAddr,
    lab: &'a mut VipLab,
}

pub fn beside_keepalived(bench: &Bench, figures: &mut Figures) -> Result<()> {
    for mode in Mode::BOTH {
        bench.show(&format!("building a {} fabric", mode.name()));
        let fabric = VipLab::builder(mode).fabric(Lab::builder().routing(Routing::Frr));
        let mut lab = fabric.etcd(true).bfd(mode == Mode::Routed).build()?;
        for start in [Site::with_evpulse, Site::with_keepalived] {
            let mut site = start(&mut lab)?;
            let activity = format!("{}, {}", site.label(), mode.name());
            bench.show(&activity);
            site.measure(figures).context(activity)?;
        }
        lab.close()?;
    }
    Ok(())
}

impl Site<'_> {
    fn with_evpulse(lab: &mut VipLab) -> Result<Site<'_>> {
        let frontend = lab.frontend(Family::V4, 1, 80);
        let pool = crate::pool_config("web", "blue", &lab.backend_addresses(80));
        lab.start(&lab.config(&format!(
            "{pool}frontends = [\"{frontend}\"]\nannounce = true\n"
        )))?;
        Ok(Site {
            subject: Subject::Evpulse,
            frontend,
            lab,
        })
    }

    /// Its VIP is another, so that nothing which the client has learnt of evpulse's gets in its way.
    fn with_keepalived(lab: &mut VipLab) -> Result<Site<'_>> {
        let frontend = lab.frontend(Family::V4, 2, 80);
        let start = |&host| Ok((host, Keepalived::start(lab, host, frontend)?));
        Ok(Site {
            subject: Subject::Keepalived(lab.balancers.iter().map(start).collect::<Result<_>>()?),
            frontend,
            lab,
        })
    }

    fn label(&self) -> &'static str {
        match self.subject {
            Subject::Evpulse => "evpulse",
            Subject::Keepalived(_) => "keepalived",
        }
    }

    fn measure(&mut self, figures: &mut Figures) -> Result<()> {
        let (label, mode) = (self.label(), self.lab.mode.name());
        let mut record = |event: &str, what: &str, unit, value| {
            figures.record(label, (&format!("{event}, {mode}: {what}"), unit), value);
        };
        let host = self.wait_ready()?;
        let (_, tally) = self.watch(host, |site| site.stop(host))?;
        let (lost, cut) = (tally.lost().count() as f64, tally.cut().count() as f64);
        record("Planned stop", "lost while new", "attempts", lost);
        record("Planned stop", "cut once established", "attempts", cut);
        self.heal(host, Fault::Kill)?;

        for fault in Fault::ALL {
            let host = self.wait_ready()?;
            let (began, tally) = self.watch(host, |site| site.inflict(host, fault))?;
            let failed: Vec<_> = tally.0.iter().filter(|it| !is_served(it)).collect();
            let outage = failed
                .last()
                .map(|it| it.started + ATTEMPT_INTERVAL - began);
            let millis = 1e3 * outage.unwrap_or_default().as_secs_f64();
            let holders = self.lab.holders(self.frontend.ip())?;
            let event = format!("Holder {}", fault.name());
            record(&event, "until all succeed again", "ms", millis);
            record(&event, "failed", "attempts", failed.len() as f64);
            if fault != Fault::CutOff {
                record(&event, "left with the VIP", "hosts", holders.len() as f64);
            }
            self.heal(host, fault)?;
        }
        self.wait_ready()?;
        (self.lab.balancers.clone().into_iter()).try_for_each(|host| self.remove(host))
    }

    /// Waits until every host is in its place, and returns one that serves.
    fn wait_ready(&self) -> Result<u8> {
        let (lab, to) = (&*self.lab, self.frontend);
        let host = match (&self.subject, lab.mode) {
            (Subject::Evpulse, Mode::Routed) => {
                lab.wait_served_by(to, &lab.balancers)?;
                wait_until("BFD to come up", WAIT_TIMEOUT, || {
                    Ok(lab.spine_router().bfd_sessions_up()? == lab.hosts().len())
                })?;
                lab.balancers[0]
            }
            (Subject::Evpulse, Mode::Bridged) => lab.wait_holder_and_standbys(to)?,
            (Subject::Keepalived(_), _) => lab.wait_holder(to)?,
        };
        // A fault must be as likely at any moment between two renewals or advertisements.
        sleep(Duration::from_millis(fastrand::u64(1000..2000)));
        Ok(host)
    }

    /// Does something to a host under steady attempts, and returns when that was. The attempts go on
    /// until they succeed without that host, or until it is plain that it goes on serving.
    fn watch(
        &mut self,
        host: u8,
        event: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<(Instant, Tally)> {
        let attempts = Attempts::start(&self.lab.clients[0], &[self.frontend], ATTEMPT_INTERVAL);
        attempts.flow()?;
        attempts.so_far().ensure_none_lost()?;
        let began = Instant::now();
        event(self)?;
        let own = self.lab.balances_from(host);
        wait_for("connections to succeed again", WAIT_TIMEOUT, || {
            let (mut recent, now) = (attempts.so_far(), Instant::now());
            recent.0.retain(|it| it.started + QUIET_TIME > now);
            let sources = recent.sources(self.frontend);
            let moved = !own.iter().any(|it| sources.contains(it));
            ensure!(
                !sources.is_empty() && recent.0.iter().all(is_served),
                "{recent}"
            );
            ensure!(moved || now > began + LONGEST_LEASE, "hv{host} serves");
            Ok(())
        })?;
        Ok((began, attempts.finish()?))
    }

    fn keepalived(&mut self, host: u8) -> Option<&mut Keepalived> {
        match &mut self.subject {
            Subject::Evpulse => None,
            Subject::Keepalived(all) => all.get_mut(&host),
        }
    }

    fn stop(&mut self, host: u8) -> Result<()> {
        match self.keepalived(host) {
            Some(keepalived) => keepalived.stop(),
            None => self.lab.daemon_mut(host).stop(),
        }
    }

    fn remove(&mut self, host: u8) -> Result<()> {
        self.stop(host)?;
        if let Subject::Evpulse = self.subject {
            self.lab.daemon(host).cli(&["cleanup"])?;
        }
        Ok(())
    }

    fn inflict(&mut self, host: u8, fault: Fault) -> Result<()> {
        match (self.keepalived(host), fault) {
            (Some(keepalived), Fault::Kill) => keepalived.kill(),
            (Some(keepalived), Fault::Freeze) => keepalived.pause(true),
            _ => self.lab.inflict(host, fault),
        }
    }

    fn heal(&mut self, host: u8, fault: Fault) -> Result<()> {
        match (self.keepalived(host), fault) {
            (Some(keepalived), Fault::Kill) => keepalived.restart(),
            (Some(keepalived), Fault::Freeze) => keepalived.pause(false),
            _ => self.lab.heal(host, fault),
        }
    }
}

fn is_served(attempt: &Attempt) -> bool {
    matches!(attempt.outcome, Outcome::Served(_))
}

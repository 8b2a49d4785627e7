//! A thread that stays connected to one database.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use evpulse_config::Ovn;
use tokio::runtime::{Builder, Runtime};

use super::exchange::{LinkExchange, Selections};
use super::session::{Session, SideConnections};
use super::zone_pools::ZonePools;
use crate::output::{Clock, Desired};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// To be this far behind the selections is an error.
const LONGEST_LAG: Duration = Duration::from_secs(5);
/// How long the thread is given to end. The lookup of a name may be hanging.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

pub struct DatabaseLink {
    /// They have one database, and there is at least one.
    sections: Vec<Ovn>,
    runtime: Option<Runtime>,
    exchange: Arc<LinkExchange>,
}

impl DatabaseLink {
    pub fn start(
        sections: Vec<Ovn>,
        zone_pools: Arc<ZonePools>,
        desired: Desired<'_>,
        clock: Clock,
    ) -> Result<Self> {
        let mut builder = Builder::new_multi_thread();
        let runtime = builder
            .worker_threads(1)
            .thread_name("ovsdb")
            .enable_all()
            .build();
        let runtime = runtime.context("cannot start the ovsdb thread")?;
        let exchange = Arc::new(LinkExchange::default());
        exchange.post(desired, true);
        let (theirs, shared) = (sections.clone(), exchange.clone());
        runtime.spawn(async move { stay_connected(&theirs, &zone_pools, &shared, clock).await });
        Ok(Self {
            sections,
            runtime: Some(runtime),
            exchange,
        })
    }

    pub fn sections(&self) -> &[Ovn] {
        &self.sections
    }

    pub fn post(&self, desired: Desired<'_>) {
        self.exchange.post(desired, false);
    }

    /// Waits for the last post to be applied, and returns what is wrong.
    pub fn settle(&self, deadline: Instant) -> Option<String> {
        let posted = self.exchange.last_number();
        let wait = deadline.saturating_duration_since(Instant::now());
        let report = (self.exchange.report).wait(wait, |it| it.done >= posted || it.down);
        let late = (report.behind_since).is_some_and(|since| since.elapsed() > LONGEST_LAG);
        let lag = || {
            let zone = &self.sections[0].zone;
            format!("the Southbound database of zone {zone:?} is slow to answer")
        };
        report.error.clone().or_else(|| late.then(lag))
    }

    /// Waits for the interconnect to have the statuses that were last written. False if it lacks them.
    pub fn settle_interconnect(&self, deadline: Instant) -> bool {
        let report = self.exchange.report.lock();
        let interconnect = report.interconnect.clone().filter(|_| !report.down);
        drop(report);
        interconnect.is_none_or(|it| it.wait_written(deadline))
    }

    pub fn warnings(&self) -> Vec<String> {
        self.exchange.report.lock().warnings.clone()
    }
}

impl Drop for DatabaseLink {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_timeout(SHUTDOWN_TIMEOUT);
        }
    }
}

/// Goes round the servers for ever, and stays with one for as long as it leads.
async fn stay_connected(
    sections: &[Ovn],
    zone_pools: &ZonePools,
    exchange: &LinkExchange,
    clock: Clock,
) {
    let servers = &sections[0].database.southbound;
    // Why each has failed since the last session that lasted.
    let mut causes = vec![None; servers.len()];
    // A server that lets us in and then fails us, time after time, is logged once.
    let mut losses = vec![None; servers.len()];
    let mut pause = FIRST_PAUSE;
    let (mut online, mut selections) = (HashSet::new(), Selections::default());
    for (place, server) in servers.iter().enumerate().cycle() {
        let side = SideConnections::default();
        let error = match Session::open(server, sections, &side, clock).await {
            Ok(mut session) => {
                if losses[place].is_none() {
                    tracing::info!(%server, "connected to OVN's Southbound database");
                }
                let opened = Instant::now();
                session.inherit(online);
                let Err(error) = tokio::select! {
                    end = session.run(zone_pools, exchange, &mut selections) => end,
                    never = side.run(server, sections, clock) => Ok(never),
                };
                online = session.into_online();
                let (loss, lasted) = (format!("{error:#}"), opened.elapsed() > LONGEST_PAUSE);
                if lasted || losses[place].as_ref() != Some(&loss) {
                    tracing::warn!(%server, "lost OVN's Southbound database: {loss}");
                }
                losses[place] = (!lasted).then_some(loss);
                if lasted {
                    causes.fill(None);
                    pause = FIRST_PAUSE;
                }
                error
            }
            Err(error) => error,
        };
        causes[place] = Some(format!("{server}: {error:#}"));
        if causes.iter().all(Option::is_some) {
            let all: Vec<_> = causes.iter().flatten().map(String::as_str).collect();
            (exchange.report).post(|it| (it.down, it.error) = (true, Some(all.join("; "))));
            tokio::time::sleep(pause / servers.len() as u32).await;
            pause = LONGEST_PAUSE.min(pause * 3 / 2);
        }
    }
}

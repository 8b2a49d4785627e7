//! Where requests to a VIP end up.

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use evpulse_lab::{Backend, Client, Family, WAIT_TIMEOUT, wait_for, wait_until};

use super::frontend;

/// With three backends, chance alone passes one over less than once in 10¹⁰ times.
const REQUESTS_PER_BACKEND: usize = 20;

/// A VIP's frontends in both families, as one client sees them.
#[derive(Clone, Copy)]
pub struct Frontends<'a> {
    client: &'a Client,
    vip: u8,
}

impl<'a> Frontends<'a> {
    pub fn new(client: &'a Client, vip: u8) -> Self {
        Self { client, vip }
    }

    /// Fails unless requests reach all of `backends` and nobody else; or, if there are none, are
    /// reset. The host has no route to a VIP, so one that is routed on gets another error.
    pub fn serves(self, backends: &[&Backend]) -> Result<()> {
        for family in Family::BOTH {
            let to = frontend(family, self.vip);
            if backends.is_empty() {
                refused(self.client.request(to)).with_context(|| format!("{to} must reject"))?;
                continue;
            }
            let count = REQUESTS_PER_BACKEND * backends.len();
            let (answers, wanted) = (self.client.requests(to, count)?, names(backends));
            ensure!(
                answers.keys().eq(&wanted),
                "{to} gave {answers:?}, not {wanted:?}"
            );
        }
        Ok(())
    }

    pub fn wait_serves(self, backends: &[&Backend]) -> Result<()> {
        wait_for("the selection to be served", WAIT_TIMEOUT, || {
            self.serves(backends)
        })
    }
}

fn names(backends: &[&Backend]) -> BTreeSet<String> {
    backends.iter().map(|it| it.name().to_owned()).collect()
}

fn refused(answer: Result<String>) -> Result<()> {
    match answer {
        Ok(name) => bail!("{name} answered"),
        Err(error) => match error.downcast_ref().map(io::Error::kind) {
            Some(io::ErrorKind::ConnectionRefused) => Ok(()),
            _ => Err(error),
        },
    }
}

/// The requests that [`under_requests`] has made so far.
pub struct Traffic(AtomicUsize);

impl Traffic {
    /// Waits until the present state of things has met a fair number of requests.
    pub fn flow(&self) -> Result<()> {
        let enough = self.0.load(Ordering::Relaxed) + 64;
        wait_until("more requests", WAIT_TIMEOUT, || {
            Ok(self.0.load(Ordering::Relaxed) >= enough)
        })
    }
}

/// Runs `work` under continuous requests to `vips`, and returns their number. Fails if one of them
/// fails, or is answered by any but `backends`.
pub fn under_requests(
    vips: &[Frontends<'_>],
    backends: &[&Backend],
    work: impl FnOnce(&Traffic) -> Result<()>,
) -> Result<usize> {
    const BURST: usize = 4;
    let (traffic, allowed) = (&Traffic(AtomicUsize::new(0)), names(backends));
    let burst = |(vip, family): (&Frontends<'_>, Family)| {
        let answers = vip.client.requests(frontend(family, vip.vip), BURST)?;
        let expected = answers.keys().all(|name| allowed.contains(name));
        ensure!(expected, "{answers:?} is not within {allowed:?}");
        Ok(())
    };
    let failures = std::thread::scope(|scope| {
        // Dropping the sender ends the requests, also when `work` panics.
        let (working, done) = mpsc::channel::<()>();
        let requests = scope.spawn(move || {
            let each = vips.iter().flat_map(|vip| Family::BOTH.map(|it| (vip, it)));
            let mut failures = Vec::new();
            for target in each.cycle() {
                if done.recv_timeout(Duration::from_millis(2)) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
                let number = traffic.0.fetch_add(BURST, Ordering::Relaxed);
                let failure = burst(target).err();
                failures.extend(failure.map(|error| error.context(format!("after {number}"))));
            }
            failures
        });
        traffic.flow()?;
        work(traffic)?;
        traffic.flow()?;
        drop(working);
        anyhow::Ok(requests.join().expect("the requests do not panic"))
    })?;
    let count = failures.len();
    match failures.into_iter().next() {
        Some(first) => Err(first.context(format!("{count} requests failed; this one first"))),
        None => Ok(traffic.0.load(Ordering::Relaxed)),
    }
}

//! Real requests through HAProxy, which runs the shipped config and is steered by evpulse.

mod guide;
mod limits;
mod steering;

use std::net::SocketAddr;

use anyhow::{Result, bail, ensure};
use evpulse_lab::haproxy::Haproxy;
use evpulse_lab::{Backend, Client, Daemon, Family, Lab, VNI, WAIT_TIMEOUT, wait_for};

/// How `show stat` calls a server that is up without a check of its own.
const UP: &str = "no check";
const DOWN: &str = "DOWN";

/// The backends of the shipped config across the fabric, and a client of `hv1`.
struct Rig {
    haproxy: Haproxy,
    backends: [Backend; 3],
    client: Client,
    lab: Lab,
}

impl Rig {
    /// Backends also listen on port 81. One whose check fails there still answers requests.
    fn new() -> Result<Self> {
        let lab = Lab::simulated()?;
        lab.host(1).add_svi(VNI)?;
        let backend = |host, id| lab.backend(host, id).ports(&[80, 81]).start();
        Ok(Self {
            haproxy: Haproxy::new(lab.host(1).netns())?,
            backends: [backend(2, 11)?, backend(3, 12)?, backend(4, 13)?],
            client: lab.add_client(1)?,
            lab,
        })
    }

    fn frontend(&self) -> SocketAddr {
        (self.client.link_ips(Family::V4)[0], 80).into()
    }

    /// Makes a backend pass or fail its check.
    fn set_healthy(&self, place: usize, healthy: bool) -> Result<()> {
        let backend = &self.backends[place];
        let addresses = Family::BOTH.map(|family| backend.address(family, 81));
        addresses.into_iter().try_for_each(|address| match healthy {
            true => backend.listen(address),
            false => backend.stop(address),
        })
    }

    /// Fails unless requests reach all of `names` and nobody else; or, if there are none, are shut
    /// out by a HAProxy that runs.
    fn serves(&self, names: &[&str]) -> Result<()> {
        if names.is_empty() {
            self.haproxy.statuses()?;
            return (0..3).try_for_each(|_| match self.client.request(self.frontend()) {
                Ok(name) => bail!("{name} answered"),
                Err(_) => Ok(()),
            });
        }
        let answers = self.client.requests(self.frontend(), 12)?;
        ensure!(answers.keys().eq(names), "got {answers:?}, not {names:?}");
        Ok(())
    }

    fn wait_serves(&self, names: &[&str]) -> Result<()> {
        wait_for("requests to follow", WAIT_TIMEOUT, || self.serves(names))
    }
}

/// Waits until this part of the status contains `text`, or no longer does.
fn wait_says(daemon: &Daemon, part: &str, text: &str, present: bool) -> Result<()> {
    wait_for(&format!("{text:?} to be {present}"), WAIT_TIMEOUT, || {
        let said = daemon.status_json()?[part].to_string();
        ensure!(said.contains(text) == present, "{part} is {said}");
        Ok(())
    })
}

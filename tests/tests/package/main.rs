//! evpulse as it is installed: the unit's privileges, and the package under systemd.

mod service;
mod unit;

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use evpulse_lab::{Backend, Client, Family, Lab, VNI, WAIT_TIMEOUT, plan, wait_for};

const FRONTEND: SocketAddr = SocketAddr::new(plan::vip(Family::V4, 10), 80);

/// Two backends behind a frontend on hv1.
struct Site {
    backends: [Backend; 2],
    client: Client,
    lab: Lab,
}

impl Site {
    fn new() -> Result<Self> {
        let lab = Lab::new()?;
        lab.host(1).add_svi(VNI)?;
        Ok(Self {
            backends: [lab.add_backend(2, 12)?, lab.add_backend(3, 13)?],
            client: lab.add_client(1)?,
            lab,
        })
    }

    fn address(&self, backend: usize) -> SocketAddr {
        self.backends[backend].address(Family::V4, 80)
    }

    /// It insists on native XDP, so that a privilege that is missing cannot hide behind a fallback.
    fn config(&self) -> String {
        evpulse_lab::config("web", &[self.address(0), self.address(1)])
            + &format!("frontends = [\"{FRONTEND}\"]\n")
            + "[dataplane]\nxdp_mode = \"native\"\n[output.nftables]\n"
    }

    fn wait_served_by(&self, names: &[&str]) -> Result<()> {
        wait_for(&format!("{names:?} to serve"), WAIT_TIMEOUT, || {
            let answers = self.client.requests(FRONTEND, 20)?;
            ensure!(answers.keys().eq(names), "the answers were {answers:?}");
            Ok(())
        })
    }

    /// The main job: a backend that fails leaves the frontend, and comes back when it is healed.
    fn fail_and_heal(&self) -> Result<()> {
        self.wait_served_by(&["b12", "b13"])?;
        self.backends[0].stop(self.address(0))?;
        self.wait_served_by(&["b13"])?;
        self.backends[0].listen(self.address(0))?;
        self.wait_served_by(&["b12", "b13"])
    }

    fn has_filter(&self) -> Result<bool> {
        let uplink = self.lab.host(1).netns().ip("link show eth0")?;
        Ok(uplink.contains("xdp"))
    }
}

//! Three hosts in one VRF, and what the steps share.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use evpulse_lab::routed::{L3VNI, Prefix, PrefixBackend, Subnet, Vrf};
use evpulse_lab::{
    Backend, Client, Daemon, Family, Lab, LabBuilder, Netns, WAIT_TIMEOUT, plan, pool_config,
    wait_for,
};
use evpulse_tests::addresses;
use serde_json::Value;

use crate::underlay::Underlay;

/// One emulated CPU runs all the hosts, so checks are sparse and their results last.
const CHECK: &str = r#"check = { interval = "300ms", fall = 4, max_age = "30s" }"#;

/// hv1 has subnet 0, hv2 has subnets 0 and 1, and hv3 has only the L3VNI.
pub struct Rig {
    pub vrf: Vrf,
    pub near: Subnet,
    /// b12, in subnet 0 on hv2.
    pub bridged: Backend,
    /// b13, in subnet 1 on hv2.
    pub type2: Backend,
    /// p1, at first behind hv2 and hv3.
    pub type5: PrefixBackend,
    /// In subnet 0 on hv1.
    pub client: Client,
    pub underlay: Underlay,
    pub lab: Lab,
    started: Instant,
}

impl Rig {
    pub fn new(builder: LabBuilder) -> Result<Self> {
        let started = Instant::now();
        let lab = builder.hosts(3).build()?;
        let vrf = lab.add_vrf(L3VNI, &[1, 2, 3])?;
        let (near, far) = (vrf.add_subnet(0, &[1, 2])?, vrf.add_subnet(1, &[2])?);
        Ok(Self {
            underlay: Underlay::capture(&lab, vrf.device().is_some())?,
            bridged: lab.backend(2, 12).subnet(&near).start()?,
            type2: lab.backend(2, 13).subnet(&far).start()?,
            type5: lab.add_prefix_backend(&vrf, 1, &[2, 3])?,
            client: lab.add_client_in(&near, 1, 101)?,
            vrf,
            near,
            lab,
            started,
        })
    }

    /// Runs one step, and fails if it put a tenant's packet on the underlay.
    pub fn step<T>(&self, name: &str, step: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        println!("{:.0?}: {name}", self.started.elapsed());
        let outcome = step(self).and_then(|it| self.underlay.ensure_clean().map(|()| it));
        outcome.with_context(|| format!("in the step {name:?}"))
    }

    pub fn type5_addresses(&self) -> [SocketAddr; 2] {
        Family::BOTH.map(|family| self.type5.address(family, 80))
    }

    /// Port 80 of every backend, in both families.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        let mut all = addresses(&[&self.bridged, &self.type2], 80);
        all.extend(self.type5_addresses());
        all
    }

    pub fn set_listening(&self, on: bool) -> Result<()> {
        for family in Family::BOTH {
            for backend in [&self.bridged, &self.type2] {
                let change = if on { Backend::listen } else { Backend::stop };
                change(backend, backend.address(family, 80))?;
            }
            match on {
                true => self.type5.listen(self.type5.address(family, 80))?,
                false => self.type5.stop(self.type5.address(family, 80))?,
            }
        }
        Ok(())
    }
}

/// A pool that has its tenant's name. Keys that are appended to it join the table.
pub fn pool(tenant: &str, backends: &[SocketAddr]) -> String {
    format!("{}{CHECK}\n", pool_config(tenant, tenant, backends))
}

pub fn frontends() -> [SocketAddr; 2] {
    Family::BOTH.map(|family| (plan::vip(family, 10), 80).into())
}

/// Reloads, and waits until the daemon has the new config.
pub fn reload(daemon: &Daemon, config: &str) -> Result<()> {
    let before = daemon.status()?.generation;
    daemon.reload(config)?;
    let reloaded = daemon.wait_status("the new config", |status| Ok(status.generation > before));
    reloaded.map(drop)
}

/// The whole status, from the API: a command takes seconds to start under emulation.
pub fn status(daemon: &Daemon) -> Result<Value> {
    Ok(serde_json::from_str(
        &daemon.get("/v1/status", WAIT_TIMEOUT)?,
    )?)
}

/// Waits until `wanted` holds for the status of each of `backends` in the first pool.
pub fn wait_each(
    daemon: &Daemon,
    backends: &[SocketAddr],
    what: &str,
    wanted: impl Fn(&Value) -> bool,
) -> Result<()> {
    wait_for(what, WAIT_TIMEOUT, || {
        let status = status(daemon)?;
        let all = status["pools"][0]["backends"].as_array();
        backends.iter().try_for_each(|address| {
            let mut all = all.into_iter().flatten();
            let backend = all.find(|it| it["address"] == address.to_string());
            ensure!(backend.is_some_and(&wanted), "{address} is {backend:#?}");
            Ok(())
        })
    })
}

/// Waits until the other hosts route each of `ips` to exactly the hosts `via`.
pub fn wait_host_routes(vrf: &Vrf, ips: [IpAddr; 2], via: &[u8]) -> Result<()> {
    (ips.into_iter()).try_for_each(|ip| vrf.wait_route(Prefix::host(ip), via))
}

/// Waits until requests to each frontend reach all of `names`, with none failing or going elsewhere.
pub fn wait_serves(client: &Netns, names: &[&str]) -> Result<()> {
    frontends().into_iter().try_for_each(|to| {
        wait_for(&format!("{to} to serve {names:?}"), WAIT_TIMEOUT, || {
            let answers = (0..8 * names.len()).map(|_| client.request(to));
            let mut answers = answers.collect::<Result<Vec<_>>>()?;
            answers.sort();
            answers.dedup();
            ensure!(answers == names, "it serves {answers:?}");
            Ok(())
        })
    })
}

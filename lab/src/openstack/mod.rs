//! A small OpenStack on hv1: Keystone, Neutron with OVN, and Octavia with the `ovn-evpulse`
//! provider, on MariaDB. `scripts/openstack` installs them.
//!
//! ```text
//! outside ── public ── router ── office ── client
//!                        ├────── front    for VIPs
//!                        ├────── blue     VNI 10100
//!                        └ ─ ─ ─ green    VNI 10200, with no router interface yet
//! ```

mod api;
mod networks;
mod services;

use anyhow::{Context, Result};
use rustix::process::Signal;
use serde_json::Value;

pub use self::api::Api;
pub use self::networks::GREEN_VNI;
use self::services::Services;
use crate::lab::Lab;
use crate::netns::Netns;
use crate::ovn::{Central, Suite, Vswitch};
use crate::plan::VNI;
use crate::process::{self, Process};

pub struct Cloud {
    /// The API and the driver agent, while they run.
    octavia: Option<[Process; 2]>,
    _base: [Process; 3],
    services: Services,
    /// In the network `office`. In `front`, Neutron 29 has a VIP's own port answer ARP, and drop
    /// what is then sent to members of other networks.
    pub client: Netns,
    /// In the network `public`, which is for floating IPs.
    pub outside: Netns,
    vswitch: Vswitch,
    pub ovn: Central,
}

impl Cloud {
    /// Starts all but Octavia, and makes the networks.
    pub fn start(lab: &Lab, suite: Suite) -> Result<Self> {
        lab.add_tenant(GREEN_VNI)?;
        let netns = lab.host(1).netns();
        let ovn = Central::of_suite(netns, 1, suite)?;
        let mut services = Services::install(netns, &ovn)?;
        let cloud = Self {
            octavia: None,
            _base: services.start_base()?,
            services,
            client: lab.add_netns("client")?,
            outside: lab.add_netns("outside")?,
            vswitch: Vswitch::start(lab, 1, &ovn, &[VNI, GREEN_VNI])?,
            ovn,
        };
        cloud.make_networks()?;
        lab.wait_converged(VNI)?;
        lab.wait_converged(GREEN_VNI)?;
        Ok(cloud)
    }

    /// Starts Octavia, or starts it again, with `settings` over the lab's own octavia.conf.
    pub fn start_octavia(&mut self, settings: &str) -> Result<()> {
        self.stop_octavia()?;
        let services = &self.services;
        services.configure_octavia(settings)?;
        let agent = services.start_octavia("octavia-driver-agent")?;
        let api = services.start_octavia("octavia-api")?;
        let [api, _] = self.octavia.insert([api, agent]);
        services.octavia().wait_ready(api, "providers")
    }

    /// Kills the API and the driver agent, which is several processes.
    pub fn stop_octavia(&mut self) -> Result<()> {
        let mut running = self.octavia.take().into_iter().flatten();
        running.try_for_each(|it| it.signal_group(Signal::KILL))
    }

    /// What the API and the driver agent have logged.
    pub fn octavia_logs(&self) -> Vec<String> {
        self.octavia.iter().flatten().map(Process::log).collect()
    }

    /// Has the OVN provider seem to be of `version` to whatever starts from now on.
    pub fn pretend_ovn_provider_is(&self, version: &str) -> Result<()> {
        self.services.pretend_ovn_provider_is(version)
    }

    /// Runs a bash script in which `openstack` is the real client of this cloud.
    pub fn run(&self, script: &str) -> Result<String> {
        process::run(&mut self.services.command(script), "")
    }

    /// Runs `openstack`, and reads what it prints as JSON.
    pub fn show(&self, arguments: &str) -> Result<Value> {
        let output = self.run(&format!("openstack {arguments}"))?;
        serde_json::from_str(&output).with_context(|| format!("{arguments} printed {output}"))
    }

    pub fn neutron(&self) -> Api<'_> {
        self.services.neutron()
    }

    pub fn octavia(&self) -> Api<'_> {
        self.services.octavia()
    }
}

impl Drop for Cloud {
    fn drop(&mut self) {
        let _ = self.stop_octavia();
    }
}

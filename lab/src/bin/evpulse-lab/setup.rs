//! What the demo shows and `up` leaves running: a backend on each host, and a VIP on the first.

use std::net::SocketAddr;

use anyhow::Result;
use evpulse_lab::{Backend, Client, Family, Lab, VNI, plan, pool_config};

/// The host that checks the backends and balances the VIP.
pub const BALANCER: u8 = 1;
pub const PORT: u16 = 80;
/// Where the demo runs nginx, on the backends and on the VIP.
pub const HTTP_PORT: u16 = 8080;

pub struct DemoSetup {
    pub backends: Vec<Backend>,
    pub client: Client,
}

impl DemoSetup {
    pub fn add_to(lab: &Lab) -> Result<Self> {
        lab.host(BALANCER).add_svi(VNI)?;
        let backends = (1..=plan::HOSTS).map(|host| lab.add_backend(host, 10 + host));
        Ok(Self {
            backends: backends.collect::<Result<_>>()?,
            client: lab.add_client(BALANCER)?,
        })
    }

    pub fn config(&self) -> String {
        let of_family = |family| {
            self.backends
                .iter()
                .map(move |backend| backend.address(family, PORT))
        };
        let addresses: Vec<_> = Family::BOTH.into_iter().flat_map(of_family).collect();
        let [ipv4, ipv6] = Family::BOTH.map(frontend);
        evpulse_lab::config("web", &addresses)
            + &format!("frontends = [\"{ipv4}\", \"{ipv6}\"]\n\n[output.nftables]\n")
    }

    /// A further pool for nginx on each backend, with an HTTP check.
    pub fn http_pool(&self) -> String {
        let address = |backend: &Backend| backend.address(Family::V4, HTTP_PORT);
        let addresses: Vec<_> = self.backends.iter().map(address).collect();
        let (pool, vip) = (pool_config("app", "blue", &addresses), http_frontend());
        format!(
            "{pool}frontends = [\"{vip}\"]\ncheck = {{ type = \"http\", path = \"/healthz\" }}\n"
        )
    }

    /// The topology, as a table.
    pub fn describe(&self) -> String {
        let mut table = format!("{:6}{:13}{:9}ADDRESSES\n", "HOST", "VTEP", "BACKEND");
        for backend in &self.backends {
            let host = backend.host();
            let [ipv4, ipv6] = Family::BOTH.map(|family| backend.ip(family));
            table += &format!(
                "{:6}{:13}{:9}{ipv4}  {ipv6}\n",
                host.name(),
                host.vtep(),
                backend.name()
            );
        }
        table
    }
}

pub fn http_frontend() -> SocketAddr {
    SocketAddr::new(plan::vip(Family::V4, 10), HTTP_PORT)
}

pub fn frontend(family: Family) -> SocketAddr {
    SocketAddr::new(plan::vip(family, 10), PORT)
}

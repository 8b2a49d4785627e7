//! The health service of grpcio, which `scripts/grpcio` installs.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use anyhow::Result;
use rustix::process::Signal;
use serde_json::json;

use super::Server;
use crate::certificates::Certificates;
use crate::netns::Netns;
use crate::process;

pub struct GrpcHealth {
    pub server: Server,
    statuses: BTreeMap<String, String>,
}

impl GrpcHealth {
    pub const PORT: u16 = 50051;
    pub const TLS_PORT: u16 = 50052;

    /// Starts it with the certificate `name`. It knows only the service `""`, which is `SERVING`.
    pub fn start(netns: &Netns, certificates: &Certificates, name: &str) -> Result<Self> {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/grpcio");
        let python = process::run(&mut Command::new(script), "")?;
        let mut server = Server::new(netns, "grpcio")?;
        let program = server.path("server.py");
        fs::write(&program, include_str!("grpc_health.py"))?;
        server.command_line = vec![python.trim().into(), program];
        let statuses = BTreeMap::new();
        let mut health = Self { server, statuses };
        health.write_statuses()?;
        let config = json!({
            "port": Self::PORT,
            "tls_port": Self::TLS_PORT,
            "certificate": certificates.certificate(name),
            "key": certificates.key(name),
        });
        health.server.restart_with(&config.to_string())?;
        Ok(health)
    }

    /// Gives a service a status, such as `SERVING` or `NOT_SERVING`. It does not wait for that.
    pub fn set(&mut self, service: &str, status: &str) -> Result<()> {
        self.statuses.insert(service.into(), status.into());
        self.write_statuses()?;
        self.server.process()?.signal(Signal::HUP)
    }

    fn write_statuses(&self) -> Result<()> {
        let draft = self.server.path("draft");
        fs::write(&draft, serde_json::to_vec(&self.statuses)?)?;
        Ok(fs::rename(draft, self.server.path("statuses"))?)
    }
}

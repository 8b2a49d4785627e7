//! Which hosts have a VIP, and which serve its connections.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::attempt::{Answer, Outcome, attempt};
use super::{Attempts, Tally, VipLab};
use crate::client::Client;
use crate::wait::{WAIT_TIMEOUT, wait_for};

/// Among three equal paths, chance alone leaves one out about once in 60,000 samples.
const SAMPLE_SIZE: usize = 30;
const ATTEMPT_INTERVAL: Duration = Duration::from_millis(40);

impl VipLab {
    /// Makes one connection, which must be served on its first SYN.
    pub fn ask(&self, client: &Client, to: SocketAddr) -> Result<Answer> {
        match client.netns().enter(|| Ok(attempt(to)))? {
            Outcome::Served(answer) => Ok(answer),
            outcome => bail!("the connection to {to} was {outcome:?}"),
        }
    }

    /// The host that balanced a connection which a backend saw come from this address.
    pub fn host_of(&self, from: IpAddr) -> Result<u8> {
        let mut hosts = self.balancers.iter().copied();
        let host = hosts.find(|&host| self.balances_from(host).contains(&from));
        host.with_context(|| format!("no host balances from {from}"))
    }

    /// The hosts, in order, that serve some connections of the first client. None may fail.
    pub fn served_by(&self, to: SocketAddr) -> Result<Vec<u8>> {
        let host = |_| self.host_of(self.ask(&self.clients[0], to)?.from);
        let hosts: BTreeSet<_> = (0..SAMPLE_SIZE).map(host).collect::<Result<_>>()?;
        Ok(hosts.into_iter().collect())
    }

    /// Waits until all of `hosts`, and no other, serve a frontend.
    pub fn wait_served_by(&self, to: SocketAddr, hosts: &[u8]) -> Result<()> {
        wait_for(&format!("{hosts:?} to serve {to}"), WAIT_TIMEOUT, || {
            let serving = self.served_by(to)?;
            ensure!(serving == hosts, "{serving:?} do");
            Ok(())
        })
    }

    /// The hosts, in order, that have an address on some interface.
    pub fn holders(&self, vip: IpAddr) -> Result<Vec<u8>> {
        let mut holders = Vec::new();
        for host in self.hosts() {
            let shown = host.netns().ip(&format!("address show to {vip}"))?;
            holders.extend((!shown.is_empty()).then_some(host.number()));
        }
        Ok(holders)
    }

    /// Waits until one host alone has a frontend's address and serves it, and returns that host.
    pub fn wait_holder(&self, to: SocketAddr) -> Result<u8> {
        wait_for(&format!("one host to hold {to}"), WAIT_TIMEOUT, || {
            let holders = self.holders(to.ip())?;
            ensure!(holders.len() == 1, "{holders:?} have its address");
            let serving = self.served_by(to)?;
            ensure!(serving == holders, "{holders:?} has it, {serving:?} serve");
            Ok(holders[0])
        })
    }

    /// As [`wait_holder`](Self::wait_holder) in a fleet, once every host knows that all the others
    /// could take over.
    pub fn wait_holder_and_standbys(&self, to: SocketAddr) -> Result<u8> {
        wait_for(&format!("standbys for {to}"), WAIT_TIMEOUT, || {
            self.balancers.iter().try_for_each(|&host| {
                let entry = self.daemon(host).vip(to.ip())?;
                let (announcers, standbys) = (&entry["announcers"], &entry["standbys"]);
                let count = |hosts: &Value| hosts.as_array().map_or(0, Vec::len);
                let known = count(standbys) + usize::from(entry["status"] == "standby");
                ensure!(
                    count(announcers) == 1 && known + 1 == self.balancers.len(),
                    "hv{host} has {entry:#}"
                );
                Ok(())
            })
        })?;
        self.wait_holder(to)
    }

    /// Runs `work` while the first client connects to each of `frontends` 25 times a second.
    pub fn under_attempts(
        &mut self,
        frontends: &[SocketAddr],
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Tally> {
        let attempts = Attempts::start(&self.clients[0], frontends, ATTEMPT_INTERVAL);
        attempts.flow()?;
        work(self)?;
        attempts.flow()?;
        attempts.finish()
    }
}

//! The one config file that all balancing hosts share.

use std::net::SocketAddr;

use super::{Mode, VipLab};
use crate::daemon::pool_config;
use crate::etcd::Etcd;
use crate::plan::VNI;
use crate::routed::{L3VNI, Source};

impl VipLab {
    /// A whole config: the nftables output, [`base_config`](Self::base_config) and `pools`.
    pub fn config(&self, pools: &str) -> String {
        format!("[output.nftables]\n{}{pools}", self.base_config())
    }

    /// `[fleet]` if the lab has etcd, and then the tenant `blue` with a source for each balancer.
    /// Keys that are appended to it join the tenant.
    pub fn base_config(&self) -> String {
        let fleet = self.etcd.as_ref().map(Etcd::config).unwrap_or_default();
        let mut config = format!("{fleet}\n[[tenant]]\nname = \"blue\"\nvni = {VNI}\n");
        if self.mode == Mode::Routed {
            config += &format!("l3vni = {L3VNI}\n");
        }
        for &host in &self.balancers {
            let Source { mac, ips, .. } = Source::new(0, host);
            let snat = match self.mode {
                Mode::Bridged => String::new(),
                Mode::Routed => format!(", snat = {}", list(&self.balances_from(host))),
            };
            let ips = list(&ips);
            config += &format!("sources.hv{host} = {{ mac = \"{mac}\", ips = {ips}{snat} }}\n");
        }
        config
    }

    /// A pool that announces a port of the VIP `id` in both families. Keys that are appended to it
    /// join the table.
    pub fn pool(&self, name: &str, id: u8, port: u16, backends: &[SocketAddr]) -> String {
        let (pool, frontends) = (
            pool_config(name, "blue", backends),
            list(&self.frontends(id, port)),
        );
        format!("{pool}frontends = {frontends}\nannounce = true\n")
    }
}

fn list(items: &[impl ToString]) -> String {
    format!(
        "{:?}",
        Vec::from_iter(items.iter().map(ToString::to_string))
    )
}

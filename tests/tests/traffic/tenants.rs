//! Two tenants that are alike in every address and MAC.

use anyhow::Result;
use evpulse_lab::{Backend, Client, Daemon, Lab, VNI, pool_config, tenant_config};

use crate::support::*;

struct Tenant {
    name: &'static str,
    client: Client,
    backends: [Backend; 2],
    config: String,
}

impl Tenant {
    /// Backend 11 is behind the same VTEP in both tenants, and backend 12 on `host`.
    fn new(lab: &Lab, name: &'static str, vni: u32, host: u8) -> Result<Self> {
        lab.host(1).add_svi_in_table(vni, vni)?;
        let client = lab.add_client(1)?;
        let start = |host, id| lab.backend(host, id).tenant(vni).start();
        let backends = [start(2, 11)?, start(host, 12)?];
        let config = tenant_config(name, vni)
            + &format!("ingress = [\"{}\"]\nmark = {vni}\n", client.host_port())
            + &pool_config(name, name, &addresses(&backends.each_ref(), SERVICE))
            + &frontends(1)
            + &format!("check = {{ {QUICK} }}\n");
        Ok(Self {
            name,
            client,
            backends,
            config,
        })
    }

    /// Waits until its two backends have these reasons, and its VIP serves those that are `ok`.
    fn settles(&self, daemon: &Daemon, reasons: [&str; 2]) -> Result<()> {
        daemon.wait_status(&format!("{} to be {reasons:?}", self.name), |status| {
            let seen = status.pool(self.name)?.backends.iter();
            let wanted = reasons.iter().flat_map(|reason| [reason; 2]);
            Ok(seen.map(|backend| &backend.reason).eq(wanted))
        })?;
        let healthy = self.backends.iter().zip(reasons);
        let healthy = healthy.filter_map(|(backend, reason)| (reason == "ok").then_some(backend));
        self.vip().wait_serves(&healthy.collect::<Vec<_>>())
    }

    fn vip(&self) -> Frontends<'_> {
        Frontends::new(&self.client, 1)
    }
}

#[test]
fn tenants_with_the_same_addresses_share_no_result_and_no_backend() -> Result<()> {
    const RED: u32 = 10200;
    let lab = Lab::simulated()?;
    lab.add_tenant(RED)?;
    let blue = Tenant::new(&lab, "blue", VNI, 3)?;
    let red = Tenant::new(&lab, "red", RED, 4)?;
    let config = format!("[output.nftables]\n{}{}", blue.config, red.config);
    let daemon = lab.host(1).start_daemon(&config)?;
    blue.settles(&daemon, ["ok", "ok"])?;
    red.settles(&daemon, ["ok", "ok"])?;

    for (ailing, well) in [(&blue, &red), (&red, &blue)] {
        let transitions = || -> Result<Vec<u64>> {
            let status = daemon.status()?;
            let backends = status.pool(well.name)?.backends.iter();
            Ok(backends.map(|backend| backend.transitions).collect())
        };
        let before = transitions()?;
        let [refusing, silent] = &ailing.backends;
        under_requests(&[well.vip()], &well.backends.each_ref(), |_| {
            stop(refusing, SERVICE)?;
            ailing.settles(&daemon, ["refused", "ok"])?;
            // With nobody left, its VIP rejects rather than borrow the other tenant's backends.
            silent.filter(SERVICE)?;
            ailing.settles(&daemon, ["refused", "timeout"])?;
            listen(refusing, SERVICE)?;
            silent.unfilter(SERVICE)?;
            ailing.settles(&daemon, ["ok", "ok"])
        })?;
        assert_eq!(transitions()?, before, "{} was affected", well.name);
    }
    replies_came_by_xdp(&daemon)
}

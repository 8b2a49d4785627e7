//! The life of the table `inet evpulse`, and what it needs of the host.

use anyhow::Result;
use evpulse_lab::{Lab, VNI, WAIT_TIMEOUT, tenant_config, wait_until};

use crate::support::*;

#[test]
fn the_table_asks_for_an_svi_is_repaired_and_goes_with_its_section() -> Result<()> {
    let lab = Lab::simulated()?;
    let (host, client) = (lab.host(1), lab.add_client(1)?);
    let (live, dead) = (lab.add_backend(2, 11)?, lab.add_backend(3, 12)?);
    stop(&dead, SERVICE)?;
    let vip = Frontends::new(&client, 1);
    host.netns().nft("add table inet operator")?;
    let pools = pool("web", 1, &[&live, &dead], QUICK);
    let daemon = host.start_daemon(&balancer(&pools))?;

    // Probes need no address on the host, but requests do.
    wait_health(&daemon, &[&live], "up/ok")?;
    for family in ["IPv4", "IPv6"] {
        let advice = format!("{family} address and a route on the tenant's bridge (an SVI)");
        wait_until(&advice, WAIT_TIMEOUT, || warns(&daemon, &advice))?;
    }
    host.add_svi(VNI)?;
    vip.wait_serves(&[&live])?;
    wait_until("the warnings to go", WAIT_TIMEOUT, || {
        Ok(!warns(&daemon, "SVI")?)
    })?;

    for damage in [
        "flush table inet evpulse",
        "flush map inet evpulse tcp4_serving",
        "flush set inet evpulse tcp6_leases",
        "delete table inet evpulse",
    ] {
        host.netns().nft(damage)?;
        vip.wait_serves(&[&live])?;
    }

    // Checks go on without the output, and other tables are left alone.
    reload(&daemon, &(tenant_config("blue", VNI) + &pools))?;
    wait_until("the table to go", WAIT_TIMEOUT, || {
        Ok(host.netns().nft("list tables")?.trim() == "table inet operator")
    })?;
    wait_checks(&daemon, &addresses(&[&live], SERVICE), 2)?;
    reload(&daemon, &balancer(&pools))?;
    vip.wait_serves(&[&live])?;
    replies_came_by_xdp(&daemon)
}

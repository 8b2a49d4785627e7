//! A source's host routes, as a real routing daemon redistributes them.

use std::time::Duration;

use anyhow::Result;
use evpulse_lab::routed::{Prefix, RoutedLab};
use evpulse_lab::{Family, holds_for, pool_config};

#[test]
fn it_stays_advertised_when_another_interface_goes_down() -> Result<()> {
    let lab = RoutedLab::frr()?;
    let backend = lab.backend(3, 13).subnet(&lab.far).start()?;
    let addresses = Family::BOTH.map(|family| backend.address(family, 80));
    let config = lab.vrf.tenant_config("blue", 4) + &pool_config("web", "blue", &addresses);
    let mut daemon = lab.host(4).start_daemon(&config)?;
    daemon.wait_all_up()?;

    let host = lab.host(4).netns();
    host.ip("link add guest up type veth peer name far\nlink set far up\nlink delete guest")?;
    let prefixes = lab.vrf.source(4).ips.map(Prefix::host);
    holds_for("hv3 has the routes", Duration::from_secs(2), || {
        let vteps = prefixes.map(|prefix| lab.vrf.vteps(3, prefix));
        (vteps.into_iter()).try_fold(true, |all, vteps| Ok(all && vteps? == [lab.host(4).vtep()]))
    })?;

    daemon.stop()?;
    (prefixes.into_iter()).try_for_each(|prefix| lab.vrf.wait_route(prefix, &[]))
}

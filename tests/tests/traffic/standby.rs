//! A primary with a backup, which gets requests only while the primary is out.

use anyhow::Result;
use evpulse_lab::Daemon;

use crate::support::*;

#[test]
fn a_standby_serves_only_while_the_primary_has_failed_or_is_drained() -> Result<()> {
    let (rig, [primary, standby]) = Rig::new([(2, 11), (3, 12)])?;
    let vip = rig.vip(1);
    let config = |port| {
        let check = format!("port = {port}, {LASTING}");
        let pool = pool("db", 1, &[&primary, &standby], &check) + "when_empty = \"all\"\n";
        balancer(&with_backup(pool, &standby))
    };
    let mut daemon = Daemon::new(rig.host().netns(), &config(HEALTH))?;
    daemon.start(&["--retain"])?;
    let status = wait_health(&daemon, &[&primary, &standby], "up/ok")?;
    for address in addresses(&[&standby], SERVICE) {
        assert!(!status.backend(address)?.selected);
    }
    vip.wait_serves(&[&primary])?;

    let routine_work = |daemon: &mut Daemon, serving| {
        under_requests(&[vip], &[serving], |traffic| {
            daemon.kill()?;
            daemon.start(&["--retain"])?;
            wait_health(daemon, &[&standby], "up/ok")?;
            traffic.flow()?;
            // Another port is another check, whose first verdicts are awaited.
            for port in [SERVICE, HEALTH] {
                reload(daemon, &config(port))?;
                wait_health(daemon, &[&standby], "up/ok")?;
            }
            Ok(())
        })
    };
    routine_work(&mut daemon, &primary)?;

    [HEALTH, SERVICE]
        .into_iter()
        .try_for_each(|port| stop(&primary, port))?;
    vip.wait_serves(&[&standby])?;
    routine_work(&mut daemon, &standby)?;

    listen(&primary, SERVICE)?;
    stop(&standby, HEALTH)?;
    vip.wait_serves(&[&primary])?;

    listen(&primary, HEALTH)?;
    listen(&standby, HEALTH)?;
    wait_health(&daemon, &[&primary, &standby], "up/ok")?;
    for address in addresses(&[&primary], SERVICE) {
        daemon.cli(&["drain", &address.to_string()])?;
    }
    vip.wait_serves(&[&standby])
}

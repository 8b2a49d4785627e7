//! A fabric that loses most of its VTEPs.

use anyhow::{Result, ensure};
use evpulse_lab::etcd::observer_config;
use evpulse_lab::{Lab, VNI, WAIT_TIMEOUT, wait_for};

use crate::rig::Rig;

#[test]
fn an_only_observer_goes_on_deciding_when_most_vteps_leave() -> Result<()> {
    let rig = Rig::new(Lab::simulated()?)?;
    let host = rig.lab.host(1);
    let config = observer_config(1) + &rig.etcd.config() + &rig.octavia.output_config();
    let daemon = host.start_daemon(&(config + &rig.pool()))?;
    (rig.octavia).wait(&[("steady", "ONLINE"), ("failing", "ONLINE")])?;

    // Eight more join the lab's four, and leave again.
    for (verb, vteps) in [("append", 12), ("delete", 4)] {
        let vxlan = host.vxlan(VNI);
        let row = |it| format!("fdb {verb} 00:00:00:00:00:00 dev {vxlan} dst 192.0.2.{it}\n");
        (host.netns()).bridge(&String::from_iter((101..109).map(row)))?;
        wait_for(&format!("{vteps} VTEPs"), WAIT_TIMEOUT, || {
            let record = rig.etcd.ctl(&["get", "/evpulse/hosts/hv1"])?;
            ensure!(record.contains(&format!("\"vteps\":{vteps}")), "{record}");
            Ok(())
        })?;
    }
    rig.backend.stop(rig.failing)?;
    (rig.octavia).wait(&[("steady", "ONLINE"), ("failing", "ERROR")])?;
    assert_eq!(rig.history("steady")?, ["ONLINE"]);
    assert!(!daemon.log().contains("isolated"));
    Ok(())
}

//! Rows that start `offline`, as northd makes them after OVN 26.03.

use anyhow::Result;
use evpulse_lab::ovn::{Central, Suite};
use evpulse_lab::{Daemon, Lab, WAIT_TIMEOUT, wait_for};

use crate::{
    OFFLINE, ONLINE, config, endpoint, history, mapping, nbctl, start_ovn, wait_interconnect_status,
};

const VIP: &str = "203.0.113.10:80";

/// The `ovn-nbctl` command that maps a backend, for which northd then makes a row.
fn map(host: u8) -> String {
    format!(
        " -- set Load_Balancer web {}",
        mapping(endpoint(host), "evpn")
    )
}

/// The one that gives the VIP these backends.
fn list(hosts: &[u8]) -> String {
    let backends = Vec::from_iter(hosts.iter().map(|it| endpoint(*it).to_string())).join(",");
    format!(r#" -- set Load_Balancer web 'vips:"{VIP}"="{backends}"'"#)
}

/// Starts an evpulse that finds a VIP for the backends 1 to 3 and 9, of which only 9 has a row. It has
/// no source, so no verdict ever comes, and the `max_age` outlasts the test.
fn start(lab: &Lab, ovn: &Central, keys: &str) -> Result<Daemon> {
    let web = format!(
        r#"lb-add web {VIP} {} tcp -- lr-lb-add gateway web
           ovn-nbctl --wait=sb --id=@check create Load_Balancer_Health_Check vip='"{VIP}"' \
               options:interval=600 -- set Load_Balancer web health_check=@check"#,
        endpoint(1)
    );
    nbctl(ovn, &(web + &list(&[1, 2, 3, 9]) + &map(9)))?;
    let unowned = config(ovn.unix()).replace("vni =", "owner = 'nobody'\nvni =");
    let daemon = lab.host(1).start_daemon(&(unowned + keys))?;
    wait_pooled(&daemon, 9)?;
    Ok(daemon)
}

fn wait_pooled(daemon: &Daemon, host: u8) -> Result<()> {
    wait_for("the row to be in a pool", WAIT_TIMEOUT, || {
        daemon.backend(endpoint(host)).map(drop)
    })
}

#[test]
#[ignore = "needs Debian experimental's OVN; `make matrix` runs it"]
fn only_a_backend_that_was_in_service_goes_online_before_its_verdict() -> Result<()> {
    let lab = Lab::simulated()?;
    let (ovn, ..) = &start_ovn(&lab, Suite::Experimental, None)?;
    let daemon = start(&lab, ovn, "")?;
    nbctl(ovn, &map(1))?;
    ovn.wait_status(endpoint(1), ONLINE)?;

    // One new backend comes with its mapping, and the other gets that later.
    nbctl(ovn, &(list(&[1, 2, 3, 4, 5, 9]) + &map(4)))?;
    wait_pooled(&daemon, 4)?;
    nbctl(ovn, &map(5))?;
    nbctl(ovn, &map(2))?;
    ovn.wait_status(endpoint(2), ONLINE)?;

    let find = "$(ovn-sbctl --bare --columns=_uuid find Service_Monitor ip=198.18.0.2)";
    ovn.run(&format!(
        "ovn-sbctl set Service_Monitor {find} status=offline"
    ))?;
    nbctl(ovn, &map(3))?;
    ovn.wait_status(endpoint(3), ONLINE)?;
    wait_pooled(&daemon, 3)?;
    assert_eq!(history(ovn, endpoint(2))?, [OFFLINE, ONLINE, OFFLINE]);
    for host in [4, 5, 9] {
        assert_eq!(history(ovn, endpoint(host))?, [OFFLINE], "backend {host}");
    }
    Ok(())
}

#[test]
#[ignore = "needs Debian experimental's OVN; `make matrix` runs it"]
fn beside_ovn_ic_each_such_row_ends_with_the_same_status() -> Result<()> {
    let lab = Lab::simulated()?;
    let (ovn, Some(interconnect), keys) = &start_ovn(&lab, Suite::Experimental, Some("west"))?
    else {
        panic!("there is no interconnect");
    };
    let _daemon = start(&lab, ovn, keys)?;
    nbctl(ovn, &(list(&[1, 2, 3, 4, 9]) + &map(1) + &map(4)))?;
    for (host, status) in [(1, ONLINE), (4, OFFLINE)] {
        wait_interconnect_status(interconnect, endpoint(host), status)?;
        ovn.wait_status(endpoint(host), status)?;
    }
    assert!(!history(ovn, endpoint(4))?.iter().any(|it| it == ONLINE));
    Ok(())
}

#[test]
#[ignore = "needs Debian experimental's OVN; `make matrix` runs it"]
fn a_backend_that_is_offline_stays_so_when_its_row_is_made_anew() -> Result<()> {
    let lab = Lab::simulated()?;
    let (ovn, ..) = &start_ovn(&lab, Suite::Experimental, None)?;
    let _daemon = start(&lab, ovn, "")?;
    nbctl(ovn, &map(1))?;
    nbctl(ovn, &map(9).replace("=fabric:", "=renamed:"))?;
    nbctl(ovn, "remove Load_Balancer web ip_port_mappings 198.18.0.9")?;
    nbctl(ovn, &(map(9) + &map(2)))?;
    ovn.wait_status(endpoint(2), ONLINE)?;
    assert_eq!(history(ovn, endpoint(9))?, [OFFLINE; 3]);
    Ok(())
}

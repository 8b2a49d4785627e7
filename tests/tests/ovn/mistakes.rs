//! The warnings of load balancers that are set up wrongly.

use anyhow::Result;
use evpulse_lab::Lab;
use evpulse_lab::ovn::{Central, Interconnect};

use crate::{balancer, config, endpoint, mapping, nbctl, section, wait_warnings};

/// A checked load balancer `lbNUMBER` with the VIP `203.0.113.NUMBER:80`.
fn checked(number: u8, hosts: &[u8]) -> String {
    let backends = Vec::from_iter(hosts.iter().copied().map(endpoint));
    balancer(
        &format!("lb{number}"),
        "tcp",
        &format!("203.0.113.{number}:80"),
        &backends,
    )
}

fn in_zone(number: u8, zone: &str) -> String {
    checked(number, &[number]).replace(":evpn", &format!(":{zone}"))
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn each_mistake_is_named_until_it_is_mended_and_nothing_right_is() -> Result<()> {
    let lab = Lab::simulated()?;
    let ovn = Central::start(lab.host(1).netns())?;
    let daemon = lab.host(1).start_daemon(&config(ovn.unix()))?;
    let _neighbour =
        (lab.host(2)).start_daemon(&section(ovn.unix()).replace("'evpn'", "'evpn2'"))?;

    // These are older than the mistakes, so a warning of theirs would come no later.
    let local = checked(1, &[1, 2, 3]).replace(
        &mapping(endpoint(2), "evpn"),
        "ip_port_mappings:198.18.0.2=vm:198.18.0.250",
    );
    let right = [
        "ls-add here -- lsp-add here vm".to_owned(),
        local.replace(&mapping(endpoint(3), "evpn"), &mapping(endpoint(3), "east")),
        in_zone(4, "evpn2"),
        " -- lb-add unchecked 203.0.113.5:80 198.18.0.1:80,198.18.0.5:80 tcp -- lr-lb-add gateway unchecked".to_owned(),
        checked(6, &[6, 7]).replace(&mapping(endpoint(7), "evpn"), ""),
    ];
    nbctl(&ovn, &right.concat())?;
    daemon.wait_backend(endpoint(6), "down", "no-route")?;
    nbctl(
        &ovn,
        &format!("set Load_Balancer lb6 {}", mapping(endpoint(7), "evpn")),
    )?;

    let wrong = [
        checked(10, &[10, 11]).replace(&mapping(endpoint(11), "evpn"), ""),
        checked(12, &[12, 13]).replace("0.13=fabric:198.18.0.250:evpn", "0.13=fabric:198.18.0.250"),
        in_zone(14, "evnp"),
        checked(15, &[15]),
    ];
    nbctl(
        &ovn,
        &(wrong.concat() + "; ovn-nbctl --wait=sb lr-lb-del gateway lb15"),
    )?;
    wait_warnings(
        &daemon,
        &[
            "backend 198.18.0.11:80 of VIP 203.0.113.10:80 has no health check",
            "backend 198.18.0.13:80 of VIP 203.0.113.12:80 has no health check",
            "nothing checks zone \"evnp\"",
            "backend 198.18.0.15:80 is behind no VIP",
        ],
    )?;

    let map = |number, host| {
        format!(
            " -- set Load_Balancer lb{number} {}",
            mapping(endpoint(host), "evpn")
        )
    };
    nbctl(
        &ovn,
        &("lr-lb-add gateway lb15".to_owned() + &map(10, 11) + &map(12, 13) + &map(14, 14)),
    )?;
    wait_warnings(&daemon, &[])
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn the_interconnect_tells_a_real_zone_from_one_that_does_not_exist() -> Result<()> {
    let lab = Lab::simulated()?;
    let ovn = Central::start(lab.host(1).netns())?;
    let interconnect = Interconnect::start(lab.spine())?;
    interconnect.sbctl("create Availability_Zone name=evpn2")?;
    nbctl(&ovn, &(in_zone(1, "evpn2") + &in_zone(2, "nowhere")))?;
    let config = config(ovn.unix()) + &format!("ic_southbound = '{}'", interconnect.unix());
    let daemon = lab.host(1).start_daemon(&config)?;
    wait_warnings(&daemon, &["nothing checks zone \"nowhere\""])
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn a_row_that_stays_local_when_its_mapping_gets_the_zone_is_named() -> Result<()> {
    let lab = Lab::simulated()?;
    let ovn = Central::start(lab.host(1).netns())?;
    let daemon = lab.host(1).start_daemon(&config(ovn.unix()))?;
    let local = checked(1, &[1]).replace(":evpn", "");
    nbctl(&ovn, &format!("ls-add here -- lsp-add here fabric {local}"))?;
    let remap = format!("set Load_Balancer lb1 {}", mapping(endpoint(1), "evpn"));
    nbctl(&ovn, &remap)?;
    wait_warnings(&daemon, &["198.18.0.1:80 is still checked by OVN itself"])?;

    nbctl(&ovn, &remap.replace("=fabric:", "=renamed:"))?;
    daemon.wait_backend(endpoint(1), "down", "no-route")?;
    wait_warnings(&daemon, &[])
}
